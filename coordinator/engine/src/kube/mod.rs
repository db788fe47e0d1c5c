//! As much of a Kubernetes cluster as decisions need.

mod indexes;
mod node;
mod placement;
mod pod;
mod selector;
mod version;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

pub use indexes::{Budgets, Pods, Volumes, Workloads};
pub use node::{Assigned, Node, NodeRef, Resources, Taint};
pub use placement::{HostPort, Placement, PodTerm, Spread, Toleration};
pub use pod::{EmptyDir, Pod, PodPhase};
pub use selector::{NodeTerm, Operator, Requirement, Selector};

pub use version::{Version, minor_version};

use crate::{NodeName, Uid};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub nodes: BTreeMap<NodeName, Node>,
    pub pods: Pods,
    pub budgets: Budgets,
    pub workloads: Workloads,
    /// What each HorizontalPodAutoscaler scales.
    pub autoscalers: BTreeMap<ObjectName, Owner>,
    pub volumes: Volumes,
    /// The node and volume of each VolumeAttachment.
    pub attachments: BTreeMap<String, (NodeName, String)>,
    /// Whether each namespace is being deleted.
    pub terminating: BTreeMap<String, bool>,
    /// Those of `jobs`, `cronjobs` and `namespaces` that we may not list, and therefore lack.
    pub forbidden: BTreeSet<String>,
}

/// Owner references are plain data, and may form a loop.
const LONGEST_OWNER_CHAIN: usize = 8;

/// A part of a snapshot, whose change may be waited for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Node(NodeName),
    PodsOn(NodeName),
    Budget(ObjectName),
    AnyPod,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ObjectName {
    pub namespace: SmolStr,
    pub name: SmolStr,
}

/// The controller of a pod or of a workload.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    pub kind: Kind,
    pub name: ObjectName,
}

/// Only Kubernetes' own kinds have variants: an extension's `DaemonSet` is `Other`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    DaemonSet,
    Deployment,
    ReplicaSet,
    StatefulSet,
    Job,
    CronJob,
    Other(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    pub uid: Uid,
    pub replicas: usize,
    pub controller: Option<Owner>,
    /// Where a DaemonSet wants its pods.
    pub placement: Placement,
    /// The `nodeName` in its template, with which its pods bypass the scheduler.
    pub node_name: Option<NodeName>,
    /// It is being deleted, and makes no more pods.
    pub deleting: bool,
    /// It is a StatefulSet that makes a pod only while those before it are ready.
    pub is_ordered: bool,
    /// It is a Job that the loss of one more pod would fail.
    pub has_no_retry_left: bool,
    /// It is a Deployment that stops its old pods before it starts new ones.
    pub recreates: bool,
    /// It is a Deployment whose new pods the API refuses, as over a quota.
    pub cannot_create: bool,
    pub surge: Option<Surge>,
}

/// The replicas that we have added to a Deployment, for the drain of one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Surge {
    pub node: NodeName,
    /// The count that it had.
    pub from: usize,
    /// The count that we last gave it. Any other is someone else's.
    pub to: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionBudget {
    pub resource_version: String,
    /// `None` selects no pod.
    pub selector: Option<Selector>,
    pub demand: Demand,
    pub lets_unready_pods_go: bool,
    /// Some operator made it, and may change it.
    pub has_owner: bool,
    pub allowed: usize,
    pub healthy: usize,
    pub needed: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Demand {
    #[default]
    Nothing,
    Available(usize),
    AvailablePercent(usize),
    /// `maxUnavailable`, as a number or a percentage: either rounds up.
    Unavailable {
        any: bool,
    },
}

/// A PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    /// Set for a `local` or `hostPath` volume.
    pub path: Option<String>,
    /// The nodes that can reach it; empty for all.
    pub affinity: Vec<NodeTerm>,
    pub claim: Option<ObjectName>,
    pub single_writer: bool,
}

impl Snapshot {
    /// What a person would call the pod's workload: a Deployment, and not its ReplicaSet.
    pub fn workload_of<'a>(&'a self, pod: &'a Pod) -> Option<&'a Owner> {
        let owner = pod.controller.as_ref()?;
        let above = self.workloads.get(owner).filter(|_| owner.kind == Kind::ReplicaSet);
        above.and_then(|set| set.controller.as_ref()).or(Some(owner))
    }

    /// The pod's controller, that one's controller, and so on, as far as the kinds are Kubernetes' own.
    pub fn owners<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Owner> {
        let above = |owner: &&Owner| self.workloads.get(owner)?.controller.as_ref();
        std::iter::successors(pod.controller.as_ref(), above).take(LONGEST_OWNER_CHAIN)
    }

    /// Every name by which a rule or a waiver may mean the pod.
    pub fn names_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a ObjectName> {
        let own = pod.controller.is_none().then_some(&pod.name);
        self.owners(pod).map(|owner| &owner.name).chain(own)
    }

    /// The one that findings use. A CronJob's outlasts those of its Jobs.
    pub fn subject<'a>(&'a self, pod: &'a Pod) -> &'a ObjectName {
        let schedule = self.owners(pod).nth(1).filter(|owner| owner.kind == Kind::CronJob);
        schedule.or(self.workload_of(pod)).map_or(&pod.name, |owner| &owner.name)
    }

    /// `None` if the workload makes no more pods. Nothing in one says that its namespace is being deleted.
    pub fn active_workload(&self, owner: &Owner) -> Option<&Workload> {
        let is_doomed = self.terminating.get(owner.name.namespace.as_str()) == Some(&true);
        self.workloads.get(owner).filter(|it| !it.deleting && !is_doomed)
    }

    /// The only node on which the pod's controller will make another.
    pub fn pinned_node<'a>(&'a self, pod: &Pod) -> Option<&'a NodeName> {
        self.workloads.pinned_node(pod.controller.as_ref()?)
    }

    /// Whether a cordon does nothing to keep the pod's replacement off a node.
    pub fn ignores_cordon(&self, pod: &Pod) -> bool {
        static CORDON: LazyLock<Taint> = LazyLock::new(Taint::of_cordon);
        pod.placement.tolerates(&CORDON) || self.pinned_node(pod).is_some()
    }

    /// The pods of a workload that have neither ended nor been told to.
    pub fn live_pods<'a>(&'a self, workload: &'a Owner) -> impl Iterator<Item = &'a Pod> {
        self.controllers(workload).flat_map(|it| self.pods.of(it)).filter(|pod| pod.is_live())
    }

    /// The live pods of a workload for which the scheduler has found no node.
    pub fn unschedulable_pods<'a>(&'a self, workload: &'a Owner) -> impl Iterator<Item = &'a Pod> {
        self.controllers(workload).flat_map(|it| self.pods.unschedulable(it))
    }

    /// Counted from the pods, since a workload's own status lags behind an eviction.
    pub fn ready_pods(&self, workload: &Owner) -> usize {
        self.controllers(workload).map(|it| self.pods.count_ready(it)).sum()
    }

    /// Those whose pods have this for their [`Self::workload_of`].
    fn controllers<'a>(&'a self, workload: &'a Owner) -> impl Iterator<Item = &'a Owner> {
        let is_subordinate = workload.kind == Kind::ReplicaSet
            && self.workloads.get(workload).is_some_and(|set| set.controller.is_some());
        self.workloads.replica_sets_of(workload).chain((!is_subordinate).then_some(workload))
    }

    pub fn volumes_of<'a>(
        &'a self,
        pod: &'a Pod,
    ) -> impl Iterator<Item = (&'a String, &'a Volume)> {
        pod.claims.iter().flat_map(|claim| self.volumes.bound_to(&pod.name.sibling(claim)))
    }
}

impl Workload {
    pub fn surged_for(&self) -> Option<&NodeName> {
        self.surge.as_ref().map(|surge| &surge.node)
    }

    /// The count that it is to have without its surge.
    pub fn own_replicas(&self) -> usize {
        self.surge.as_ref().filter(|it| it.to == self.replicas).map_or(self.replicas, |it| it.from)
    }
}

impl Owner {
    /// Whether its kind is one that some operator defines.
    pub fn is_custom(&self) -> bool {
        matches!(&self.kind, Kind::Other(kind) if kind != "ReplicationController")
    }
}

impl DisruptionBudget {
    /// Whether the API server would turn down an eviction of the pod now.
    pub fn refuses(&self, pod: &Pod) -> bool {
        let is_met = self.healthy >= self.needed && self.needed > 0;
        self.allowed == 0 && (pod.ready || !(self.lets_unready_pods_go || is_met))
    }

    pub fn covers(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

impl ObjectName {
    pub fn new(namespace: impl AsRef<str>, name: impl AsRef<str>) -> Self {
        Self { namespace: SmolStr::new(namespace), name: SmolStr::new(name) }
    }

    pub fn sibling(&self, name: &str) -> Self {
        Self::new(&self.namespace, name)
    }
}

impl FromStr for ObjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [namespace, name]
                if !namespace.is_empty() && !name.is_empty() && !text.contains('*') =>
            {
                Ok(Self::new(namespace, name))
            }
            _ => Err(format!("{text:?} does not name one object; write NAMESPACE/NAME")),
        }
    }
}

impl TryFrom<String> for ObjectName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ObjectName> for String {
    fn from(name: ObjectName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match &self.kind {
            Kind::DaemonSet => "DaemonSet",
            Kind::Deployment => "Deployment",
            Kind::ReplicaSet => "ReplicaSet",
            Kind::StatefulSet => "StatefulSet",
            Kind::Job => "Job",
            Kind::CronJob => "CronJob",
            Kind::Other(kind) => kind,
        };
        write!(f, "{kind} {}", self.name)
    }
}
