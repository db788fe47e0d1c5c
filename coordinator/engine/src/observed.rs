//! Everything that a decision may look at, as of one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use crate::drain::Policy;
use crate::host::binding::{Binding, Bindings};
use crate::host::{Distribution, Host, Installation, Mark, Marks};
use crate::kube::{Node, Snapshot};
use crate::power::Switch;
use crate::probe::ControlPlaneProbe;
use crate::registry::PoolRegistry;
use crate::spec::{ClusterSpec, Roles, RolloutSpec};
use crate::{ChangeName, ClusterName, HostId, NodeName, PoolName, Uid};

const CONTROL_PLANE_ROLES: [&str; 3] = ["control-plane", "controlplane", "master"];
const ROLE: &str = "node-role.kubernetes.io/";

#[derive(Clone)]
pub struct Observed<'a> {
    pub now: Timestamp,
    /// When this coordinator began to lead. Time before that counts towards no timeout.
    pub leader_since: Timestamp,
    pub hosts: &'a BTreeMap<HostId, Host>,
    pub marks: &'a Marks,
    pub clusters: BTreeMap<ClusterName, ClusterView<'a>>,
    pub bindings: Arc<Bindings>,
    pub probe: &'a ControlPlaneProbe,
    pub registry: &'a PoolRegistry,
    /// This is carried over from the last pass.
    pub healthy_since: HealthySince,
    pub callers: Callers,
    pub coordinator_hooks: CoordinatorHooks,
}

/// The variables that each hook on the coordinator declares, as of the last `RefreshFacts`.
pub type CoordinatorHooks = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone)]
pub struct ClusterView<'a> {
    pub spec: &'a ClusterSpec,
    pub snapshot: &'a Snapshot,
    pub error: Option<ClusterError>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ClusterError {
    /// The snapshot may be stale, or empty.
    #[error("its API server is unreachable: {0}")]
    Unreachable(String),
    #[error("it is owned by another installation, {0}")]
    Foreign(String),
    /// These are UIDs of `kube-system`.
    #[error(
        "its kubeconfig now leads to another cluster, with the UID {found} and not {pinned}; \
         point it back, or to move on purpose, apply the Cluster with `uid: {found}`"
    )]
    Other { pinned: Uid, found: Uid },
    #[error("it is not registered")]
    Unknown,
}

/// Since when each of these has held without a break, as far as this coordinator has seen.
pub type HealthySince = BTreeMap<Condition, Timestamp>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// The pool's cluster is in sight, with no more nodes down than the pool puts up with.
    Healthy(PoolName),
    /// In that calm, the member has no Node. Nothing in the cluster says since when.
    NodeDeleted(HostId),
    /// The host's Node is NotReady, while its cluster is in sight and has no more nodes down than `repair` allows.
    NotReady(HostId),
}

/// Whether a call of `begin` is open for each request.
pub type Callers = BTreeMap<(HostId, ChangeName), Caller>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    Present,
    LeftAt(Timestamp),
}

/// Facts of a host and its Node by name, for a report to compare.
pub type HostSnapshot = BTreeMap<String, String>;

impl<'a> Observed<'a> {
    pub fn new(
        now: Timestamp,
        leader_since: Timestamp,
        hosts: &'a BTreeMap<HostId, Host>,
        marks: &'a Marks,
        clusters: BTreeMap<ClusterName, ClusterView<'a>>,
        probe: &'a ControlPlaneProbe,
        registry: &'a PoolRegistry,
    ) -> Self {
        let bindings = Self::bind(hosts, &clusters);
        Self {
            now,
            leader_since,
            hosts,
            marks,
            clusters,
            bindings,
            probe,
            registry,
            healthy_since: BTreeMap::new(),
            callers: Callers::new(),
            coordinator_hooks: CoordinatorHooks::new(),
        }
    }

    pub fn bind(
        hosts: &BTreeMap<HostId, Host>,
        clusters: &BTreeMap<ClusterName, ClusterView<'_>>,
    ) -> Arc<Bindings> {
        let nodes = clusters
            .iter()
            .flat_map(|(name, view)| view.snapshot.nodes.values().map(move |node| (name, node)));
        Arc::new(Bindings::of(hosts.values(), nodes))
    }

    /// The same moment, with a registry that is only a draft.
    pub fn with<'b>(&'b self, registry: &'b PoolRegistry) -> Observed<'b> {
        Observed { registry, ..self.clone() }
    }

    /// Gives the cluster only while our view of it can be trusted.
    pub fn cluster(&self, name: &ClusterName) -> Result<&ClusterView<'a>, ClusterError> {
        let view = self.clusters.get(name).ok_or(ClusterError::Unknown)?;
        view.error.clone().map_or(Ok(view), Err)
    }

    /// The rollout's `drain` over that of the cluster, with the waivers that bear on it.
    pub fn drain_policy(&self, cluster: &ClusterName, spec: &RolloutSpec) -> Policy {
        let waived = spec.waive.iter().map(|it| (it.check, it.object.clone())).collect();
        let of_cluster = self.clusters.get(cluster).map(|view| &view.spec.drain);
        let layers = of_cluster.into_iter().chain([&spec.drain]);
        layers.fold(Policy { waived, ..Policy::default() }, |below, settings| settings.over(below))
    }

    pub fn node(&self, cluster: &ClusterName, name: &NodeName) -> Option<&'a Node> {
        self.clusters.get(cluster)?.snapshot.nodes.get(name)
    }

    pub fn nodes(&self, cluster: &ClusterName) -> impl Iterator<Item = &'a Node> + use<'a> {
        let snapshot = self.clusters.get(cluster).map(|view| view.snapshot);
        snapshot.into_iter().flat_map(|snapshot| snapshot.nodes.values())
    }

    pub fn node_of(&self, host: &HostId) -> Option<(&ClusterName, &'a Node)> {
        let (cluster, name) = self.bindings.node_of(host)?;
        Some((cluster, self.node(cluster, name)?))
    }

    /// A Node without an agent gets an id of its own, so that it too can be counted, held and written off.
    pub fn host_of(&self, cluster: &ClusterName, node: &Node) -> HostId {
        match self.bindings.binding_of(cluster, &node.name) {
            Some(Binding::Bound(host)) => host.clone(),
            _ => Self::agentless_id(node),
        }
    }

    fn agentless_id(node: &Node) -> HostId {
        format!("node-{}", node.uid).into()
    }

    /// A mark that was put on a Node before its agent enrolled still holds.
    pub fn is_marked(&self, host: &HostId, mark: Mark) -> bool {
        let before_enrolment = || {
            self.node_of(host)
                .is_some_and(|(_, node)| self.marks.contains(&(Self::agentless_id(node), mark)))
        };
        !self.marks.is_empty() && (self.marks.contains(&(host.clone(), mark)) || before_enrolment())
    }

    /// Every id that a mark on `host` may be stored under.
    pub fn aliases(&self, host: &HostId) -> Vec<HostId> {
        self.node_of(host)
            .map(|(_, node)| Self::agentless_id(node))
            .into_iter()
            .chain([host.clone()])
            .collect()
    }

    /// The host's power. A name that is another host's Node leads to that host's entry, and so gives none.
    pub fn switch(&self, cluster: &ClusterName, host: &HostId, name: &NodeName) -> Option<Switch> {
        let bound = self.bindings.binding_of(cluster, name);
        let is_anothers = matches!(bound, Some(Binding::Bound(other)) if other != host);
        let name = if is_anothers { &host.as_str().into() } else { name };
        Switch::of(self.clusters.get(cluster)?.spec, host, name)
    }

    pub fn is_connected(&self, host: &HostId) -> bool {
        self.hosts.get(host).is_some_and(|host| host.connected)
    }

    pub fn installation(&self, host: &HostId) -> Option<&'a Installation> {
        self.hosts.get(host)?.facts.installation.as_ref()
    }

    /// The host's roles, as its agent or the labels and taints of its Node show them.
    pub fn roles(&self, host: &HostId, node: Option<&Node>) -> Roles {
        let installed = self.installation(host);
        let labelled = node.map(Self::labelled_roles);
        let is_dedicated =
            |node: &Node| node.taints.iter().any(|taint| taint.key.starts_with(ROLE));
        let mut roles = Roles {
            control_plane: installed.is_some_and(|installed| installed.control_plane)
                || labelled.is_some_and(|it| it.control_plane),
            etcd: installed.is_some_and(|installed| installed.etcd)
                || labelled.is_some_and(|it| it.etcd),
            worker: node.is_some_and(|node| !is_dedicated(node)),
        };
        roles.worker |= !roles.is_server();
        roles
    }

    /// A kubelet may not give its own Node these labels.
    pub(crate) fn labelled_roles(node: &Node) -> Roles {
        let roles = || node.labels.keys().filter_map(|key| key.strip_prefix(ROLE));
        let control_plane = roles().any(|role| CONTROL_PLANE_ROLES.contains(&role));
        Roles { control_plane, etcd: roles().any(|role| role == "etcd"), worker: false }
    }

    pub fn is_server(&self, host: &HostId, node: Option<&Node>) -> bool {
        self.roles(host, node).is_server()
    }

    /// The cluster's control-plane and etcd Nodes, with or without an agent.
    pub fn servers(&self, cluster: &ClusterName) -> impl Iterator<Item = (HostId, &'a Node)> {
        self.nodes(cluster)
            .map(move |node| (self.host_of(cluster, node), node))
            .filter(|(host, node)| self.is_server(host, Some(node)))
    }

    /// A control-plane host in service, through which `joiner` can become a server.
    pub fn join_server_for(
        &self,
        cluster: &ClusterName,
        joiner: &HostId,
    ) -> Option<(HostId, &'a Node)> {
        self.servers(cluster).find(|(host, node)| {
            host != joiner
                && self.is_connected(host)
                && node.ready
                && self.roles(host, Some(node)).control_plane
        })
    }

    /// The hosts that run the cluster's Nodes.
    pub fn members(&self, cluster: &ClusterName) -> impl Iterator<Item = (&'a Host, &'a Node)> {
        self.nodes(cluster)
            .filter_map(move |node| Some((self.hosts.get(&self.host_of(cluster, node))?, node)))
    }

    /// A host of these roles in service, whose settings and programs would suit `joiner`.
    pub fn peer_for(
        &self,
        cluster: &ClusterName,
        joiner: &Host,
        roles: Roles,
    ) -> Option<(&'a Host, &'a Node)> {
        let suits = |(host, node): &(&Host, &Node)| {
            host.id != joiner.id
                && !self.registry.is_revoked(&host.id)
                && host.connected
                && node.ready
                && self.roles(&host.id, Some(node)).is_like(roles)
        };
        let drawbacks = |(host, node): &(&Host, &Node)| {
            (host.facts.architecture != joiner.facts.architecture, node.unschedulable)
        };
        let peers = || self.members(cluster).filter(suits);
        peers()
            .find(|peer| drawbacks(peer) == (false, false))
            .or_else(|| peers().min_by_key(drawbacks))
    }

    pub(crate) fn host_snapshot(&self, host: &HostId) -> HostSnapshot {
        let mut facts = Vec::new();
        if let Some(host) = self.hosts.get(host).map(|host| &host.facts) {
            facts.extend([
                ("hostname", host.hostname.as_str()),
                ("address", host.addresses.first().map_or("", String::as_str)),
                ("os", &host.os),
                ("kernel", &host.kernel),
                ("bootId", &host.boot_id),
            ]);
        }
        if let Some((cluster, node)) = self.node_of(host) {
            facts.extend([
                ("cluster", cluster.as_str()),
                ("node", node.name.as_str()),
                ("nodeUid", node.uid.as_str()),
                ("kubelet", &node.kubelet_version),
            ]);
        }
        let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
        known.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    /// How hosts leave and join this cluster. `host` is one that is, or was, in it.
    pub fn distribution(&self, cluster: &ClusterName, host: Option<&Host>) -> Distribution {
        let view = self.clusters.get(cluster);
        if view.is_some_and(|view| view.spec.custom.is_some()) {
            return Distribution::Custom;
        }
        let by_version = |node: &Node| match node.kubelet_version.split_once('+') {
            Some((_, build)) if build.starts_with("k3s") => Some(Distribution::K3s),
            Some((_, build)) if build.starts_with("rke2") => Some(Distribution::Rke2),
            _ => None,
        };
        host.and_then(Host::distribution)
            .or_else(|| {
                let worker = self
                    .members(cluster)
                    .find(|(host, node)| !self.is_server(&host.id, Some(node)));
                worker.or_else(|| self.members(cluster).next())?.0.distribution()
            })
            .or_else(|| view?.spec.rke.as_ref().map(|_| Distribution::Rke))
            .or_else(|| view?.snapshot.nodes.values().find_map(by_version))
            .unwrap_or_default()
    }
}
