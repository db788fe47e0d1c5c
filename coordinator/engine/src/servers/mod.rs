//! Control-plane and etcd hosts: what they say of themselves, and when one may be taken.

mod guard;
mod plane;
pub mod references;
pub mod skew;
mod survey;

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use guard::{Allowances, Danger, Move};
pub use plane::{Datastore, Etcd, Member, Plane, Tally};
pub use survey::{ApiServer, ApiSurvey, EtcdId, Listing, MemberId, Reference, Survey, Testimony};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "control-plane", alias = "controlPlane")]
    Controlplane,
    Etcd,
    Worker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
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

/// The host in a URL or a `HOST:PORT`.
pub fn host_in(url: &str) -> &str {
    let authority = url.split_once("://").map_or(url, |(_, rest)| rest);
    match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => authority.split([':', '/']).next(),
    }
    .unwrap_or_default()
}

/// Whether `host`, an address or a name with or without its domain, is one of `names`.
fn is_among(host: &str, names: &[&str]) -> bool {
    let short = host.split('.').next().filter(|_| host.parse::<std::net::IpAddr>().is_err());
    let is_it =
        |name: &&str| [Some(host), short].iter().flatten().any(|it| it.eq_ignore_ascii_case(name));
    !host.is_empty() && names.iter().any(is_it)
}
