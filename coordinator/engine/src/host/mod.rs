//! An enrolled host, as its agent last described it.

pub mod binding;
pub mod clone_detection;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;

use self::clone_detection::Boots;
use crate::{HostId, NodeName};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub id: HostId,
    /// The labels that it was enrolled with, or given since.
    pub labels: BTreeMap<String, String>,
    /// Goes up when a fresh OS enrols as this host. That OS has none of the old one's journal.
    pub enrollment: u32,
    pub facts: Facts,
    pub boots: Boots,
    pub connected: bool,
    /// The coordinator runs on it.
    pub hosts_coordinator: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub hostname: String,
    pub machine_id: String,
    /// The UUID that the firmware gives, where there is one.
    pub hardware_id: String,
    pub boot_id: String,
    pub os: String,
    pub kernel: String,
    pub architecture: String,
    /// The address of the default route comes first.
    pub addresses: Vec<String>,
    pub agent_version: String,
    pub allow_scripts: bool,
    pub hooks: BTreeSet<String>,
    /// What each hook declares. `None` if the agent is so old that it gives every variable to every hook.
    pub hook_variables: Option<BTreeMap<String, BTreeSet<String>>>,
    /// The fingerprint of the CA that its agent trusts. `None` if the agent is too old to be given another.
    pub authority: Option<String>,
    pub reboot_required: bool,
    /// By the host's own clock.
    pub booted_at: Option<Timestamp>,
    /// When the first of its distribution's certificates expires.
    pub certificates_expire_at: Option<Timestamp>,
    pub installation: Option<Installation>,
    pub installation_error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Installation {
    pub distribution: Distribution,
    pub version: String,
    pub control_plane: bool,
    pub etcd: bool,
    /// Its etcd is a service of its own, and no part of the distribution.
    pub etcd_service: bool,
    pub running: bool,
    /// The name in the kubelet's own certificate.
    pub node_name: Option<NodeName>,
    /// The URL that it was joined through.
    pub server: String,
    pub storage: Storage,
}

/// Where a server keeps the cluster's state.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Storage {
    #[default]
    Unknown,
    Sql,
    /// The endpoints that its API server uses.
    Etcd(Vec<String>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Distribution {
    #[default]
    Kubeadm,
    K3s,
    Rke2,
    Rke,
    RancherDocker,
    RancherSystemAgent,
    Custom,
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kubeadm => "kubeadm",
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
            Self::Rke => "rke",
            Self::RancherDocker => "rancher-docker",
            Self::RancherSystemAgent => "rancher-system-agent",
            Self::Custom => "custom",
        })
    }
}

impl Host {
    pub fn distribution(&self) -> Option<Distribution> {
        self.facts.installation.as_ref().map(|installation| installation.distribution)
    }

    /// Whether it is in no cluster, and so may be added to one.
    pub fn is_spare(&self) -> bool {
        let joined = |installation: &Installation| {
            installation.node_name.is_some() || installation.control_plane || installation.etcd
        };
        self.facts.installation_error.is_none()
            && !self.facts.installation.as_ref().is_some_and(joined)
    }
}

/// What a person has declared of a host, with `hold` or `write-off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// No rollout touches it.
    Held,
    /// It is not expected back, and no longer counts as unavailable.
    WrittenOff,
}

pub type Marks = BTreeSet<(HostId, Mark)>;
