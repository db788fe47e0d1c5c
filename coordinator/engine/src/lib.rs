//! The decisions of noderoll, with no I/O and no clock.
//!
//! [`tick::tick`] drives every rollout: [`admit`] says which hosts may start, and [`advance`] what each does next.

pub mod admit;
pub mod advance;
pub mod binding;
pub mod checks;
pub mod clock;
pub mod cluster;
pub mod draft;
pub mod drain;
pub mod host;
mod ids;
pub mod imprint;
pub mod job;
pub mod plan;
pub mod pools;
pub mod recovery;
pub mod requests;
pub mod rollout;
mod scalar;
pub mod servers;
mod span;
pub mod spec;
pub mod suggest;
pub mod tick;
mod tidy;
pub mod twins;
mod wait;
pub mod world;

pub use ids::{
    ChangeName, ClusterName, CredentialName, DriverName, HostId, LeaseId, NodeName, PoolName,
    RolloutName, RunId, StepId, TemplateName, Uid, UserName,
};
pub use span::Span;
pub use wait::{Wait, some_of};
pub use world::World;
