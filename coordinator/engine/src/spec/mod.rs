//! The files that operators write.

mod cluster;

pub use cluster::{ClusterSpec, Credential, CustomSpec, JoinSpec, RancherSpec, RkeSpec};
