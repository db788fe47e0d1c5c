//! The decisions of noderoll, with no I/O and no clock.

mod ids;
mod scalar;
mod span;
pub mod spec;

pub use ids::{ClusterName, HostId, LeaseId, NodeName, RolloutName, StepId, Uid};
pub use span::Span;
