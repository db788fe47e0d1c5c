//! The lab: real hosts with systemd, containerd and the kubelet on one Linux machine, and noderoll run on them.
//!
//! `docs/testing.md` shows how to write a test with it.

mod browser;
mod cache;
mod cluster;
mod coordinator;
mod fleet;
mod harness;
mod host;
mod host_record;
mod installation;
mod k3s;
mod lab;
mod lived_in;
mod manifests;
mod outages;
mod packages;
mod paths;
mod postgres;
mod process;
mod restarts;
mod traffic;
mod wait;

pub use browser::Browser;
pub use cache::require;
pub use cluster::{Cluster, Layout, WEB, WEB_PORT};
pub use coordinator::{Coordinator, METRICS, WEBHOOK_PORT};
pub use fleet::{Fleet, WORKERS, document, rollout};
pub use harness::{Shared, alone, end_the_kept_lab};
pub use host::{Host, UNTIL_RELEASED};
pub use host_record::HostRecord;
pub use installation::{Daemon, Installation};
pub use k3s::{K3sCluster, Tool, WorkerSetup};
pub use lab::{GATEWAY, Lab};
pub use lived_in::LivedIn;
pub use manifests::Workload;
pub use outages::{OutageWatch, Outages};
pub use paths::{built_program, example, repository};
pub use postgres::Postgres;
pub use process::{Outcome, Process, Run};
pub use traffic::{Tally, Traffic};
pub use wait::{PATIENCE, in_parallel, wait_for, wait_until};
