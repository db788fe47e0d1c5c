//! The decisions of noderoll, with no I/O and no clock.
//!
//! [`reconcile::reconcile`] drives every run: [`schedule`] says which hosts may start, and [`lifecycle`] what each
//! does next. The modules are listed in layers, and each imports only from those before it.

// Values.
pub mod advice;
mod duration;
mod ids;
mod scalar;
pub mod text;

// A cluster, and its drain.
pub mod drain;
pub mod finding;
mod fit;
pub mod kube;

// What operators write, and what is known of hosts and machines.
pub mod host;
pub mod install;
pub mod node_patch;
pub mod power;
pub mod probe;
pub mod registry;
pub mod spec;

// Whether a node has recovered, and what would stop a drain.
pub mod checks;
pub mod diagnosis;
pub mod readiness;
mod settle;

// One moment, and what can be told from it.
pub mod contention;
pub mod control_plane;
pub mod countdown;
pub mod job;
pub mod observed;
mod wait;

// Runs, and the state machine of each node in them.
pub mod lifecycle;
pub mod run;
pub mod schedule;

// What makes and changes runs.
pub mod commands;
pub mod draft;
pub mod plan;
pub mod pools;
pub mod repair;
pub mod requests;
pub mod restore;
pub mod scheduled;
mod supply;

// What the coordinator calls.
pub mod clock;
mod idle_nodes;
pub mod reconcile;
mod records;

pub use advice::Advice;
pub use duration::HumanDuration;
pub use ids::{
    ChangeName, ClusterName, CredentialName, DriverName, HostId, LeaseId, NodeName, PoolName,
    RolloutName, RunId, StepId, TemplateName, Uid, UserName,
};
pub use observed::Observed;
pub use text::some_of;
pub use wait::{Cause, Outage, Wait};
