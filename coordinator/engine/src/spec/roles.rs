//! What a host does in its cluster.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "control-plane", alias = "controlPlane")]
    Controlplane,
    Etcd,
    Worker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Roles {
    pub control_plane: bool,
    pub etcd: bool,
    pub worker: bool,
}

impl Default for Roles {
    fn default() -> Self {
        Self::from(&[Role::Worker][..])
    }
}

impl From<&[Role]> for Roles {
    fn from(roles: &[Role]) -> Self {
        Self {
            control_plane: roles.contains(&Role::Controlplane),
            etcd: roles.contains(&Role::Etcd),
            worker: roles.contains(&Role::Worker),
        }
    }
}

impl Roles {
    pub fn is_server(self) -> bool {
        self.control_plane || self.etcd
    }

    /// Whether a host of these roles is set up as one of `other` is. A taint makes no difference to that.
    pub fn is_like(self, other: Self) -> bool {
        (self.control_plane, self.etcd) == (other.control_plane, other.etcd)
    }
}

impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all =
            [(self.control_plane, "controlplane"), (self.etcd, "etcd"), (self.worker, "worker")];
        let held: Vec<_> = all.iter().filter(|(held, _)| *held).map(|(_, name)| *name).collect();
        f.write_str(&held.join(","))
    }
}
