//! One look at every etcd member and every API server, each asked directly.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;

use crate::{ClusterName, HostId, Uid};

#[derive(Clone, Debug, Default)]
pub struct ControlPlaneProbe {
    /// No answer in it is older than this.
    pub began_at: Timestamp,
    /// From each host that runs etcd, or why it said nothing.
    pub etcd: BTreeMap<HostId, Result<EtcdStatus, String>>,
    /// The hosts whose agents say that their etcd does not run.
    pub stopped: BTreeSet<HostId>,
    pub clusters: BTreeMap<ClusterName, Result<ApiProbe, String>>,
}

impl ControlPlaneProbe {
    /// `None` if the cluster was not asked, or did not answer.
    pub(crate) fn api_of(&self, cluster: &ClusterName) -> Option<&ApiProbe> {
        self.clusters.get(cluster)?.as_ref().ok()
    }

    /// Whether a member is alone in its etcd, while a healthy etcd with the same id does not know it.
    ///
    /// etcd derives the id from the founder's address, so a founder that starts afresh gets the same one again.
    pub(crate) fn is_stray(&self, status: &EtcdStatus) -> bool {
        let disowns_it = |other: &EtcdStatus| {
            other.etcd == status.etcd
                && other.error.is_none()
                && other.members.iter().all(|member| member.id != status.member)
        };
        status.members.len() == 1 && self.etcd.values().flatten().any(disowns_it)
    }
}

/// What one etcd member reports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EtcdStatus {
    pub etcd: EtcdId,
    pub member: MemberId,
    pub leader: MemberId,
    pub members: Vec<EtcdMember>,
    pub alarms: Vec<String>,
    /// Why a read through it fails. One that works shows that it has a quorum, and has caught up with it.
    pub error: Option<String>,
    pub raft_index: u64,
    pub version: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EtcdMember {
    pub id: MemberId,
    /// It is empty until the member has started.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub learner: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ApiProbe {
    /// The UID of `kube-system`, which tells one cluster from another.
    pub identity: Uid,
    /// The version of whichever server the kubeconfig leads to.
    pub version: String,
    pub servers: Vec<ApiServer>,
    /// Where the cluster tells joining hosts to go, as `HOST:PORT`.
    pub published: Option<String>,
    /// kubeadm's configuration has no `controlPlaneEndpoint`.
    pub lacks_endpoint: bool,
    /// The version that kubeadm's configuration has.
    pub kubeadm_version: String,
    pub references: Vec<Reference>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiServer {
    pub address: String,
    /// Why it is not ready, if it is not.
    pub error: Option<String>,
    pub version: String,
}

/// A setting that names a way to the API.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub setting: String,
    pub host: String,
    /// The addresses that the coordinator resolves `host` to.
    pub addresses: Vec<String>,
    /// This is the coordinator's own kubeconfig, from which it fails over by itself.
    pub is_ours: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EtcdId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemberId(pub u64);

/// In hex, as `etcdctl` writes and takes them.
impl fmt::Display for EtcdId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}
