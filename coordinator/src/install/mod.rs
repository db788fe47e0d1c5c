//! Puts the agent on a cluster's hosts through the Kubernetes API, with no SSH.
//!
//! Each node gets a privileged pod that only waits. Short scripts are then run through it, in the host's own
//! namespaces and with the host's own programs. The agent and the token travel on their standard input, so neither is
//! ever in an object of the cluster. The decisions are in [`noderoll_engine::install`].

mod pods;
mod program;
mod shell;
mod visit;

pub use self::pods::{Pods, sweep};
pub use self::program::AgentProgram;
pub use self::visit::{Outcome, Shared, Visit};
