//! The lab: real hosts with systemd, containerd and the kubelet on one Linux machine, and noderoll run on them.
//!
//! The tests are in `tests/tests/`. One looks like this:
//!
//! ```text
//! use anyhow::Result;
//! use noderoll_tests::{Fleet, Shared, WORKERS, rollout};
//!
//! static FLEET: Shared<Fleet> = Shared::new(|lab| Fleet::start(lab, 3));
//!
//! #[test]
//! #[ignore = "needs root and the lab"]
//! fn a_hook_runs_once_on_each_worker() -> Result<()> {
//!     FLEET.test(|_lab, fleet| {
//!         fleet.install_hook("greet", "echo hello from $NODEROLL_NODE")?;
//!         let file = rollout("greet", &[WORKERS, "steps: [{hook: greet}]"]);
//!         fleet.coordinator.apply(&file)?.exited(0)?;
//!         assert_eq!(fleet.runs("greet")?, [1, 1, 1]);
//!         fleet.cluster.require_no_traces()
//!     })
//! }
//! ```
//!
//! Tests on one `Shared` set-up share its cluster, so one that passes must leave it fit for the next.
//! `alone` gives a test an empty lab of its own. A failure prints the lab's logs, rollouts, nodes, pods
//! and events, and discards the lab. A test that joins a host ends by restarting it, since a join is proved only by what is on the disk.
//!
//! | Use | To |
//! |---|---|
//! | `Fleet` | Get a cluster, a coordinator, and an agent on every host |
//! | `Lab::boot`, `boot_virtual_machine`, `Host` | Boot a host, run a script on it, cut its power or wipe its disk |
//! | `Host::with_packages`, `offer_an_upgrade`, `pose_as` | Make real packages and repositories on a host, and give it dnf or zypper |
//! | `Host::tune_by_hand`, `HostRecord` | See that a host comes back as it was |
//! | `Cluster`, `Workload` | Run kubectl, and make workloads and budgets |
//! | `LivedIn` | Fill a `Fleet` with the workloads of an ordinary cluster |
//! | `Cluster::require_back_after_reboot`, `require_back_after_restart` | Cut a host's power or restart its kubelet, and see its Node come back |
//! | `Coordinator` | Run `noderoll` and its `install`, enrol hosts, and kill or restart the coordinator |
//! | `Traffic`, `OutageWatch` | Count lost requests, and the nodes that were out at once |
//! | `Installation`, `Postgres`, `Browser` | Run both programs on loopback with no lab, a database, and headless Chromium |
//! | `wait_for`, `wait_until` | Wait for a condition, with a deadline |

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
