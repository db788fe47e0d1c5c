//! A pod, and where it may run.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    Kind, Labels, Node, NodeTerm, ObjectName, Owner, Resources, Selector, Taint, in_namespace,
};
use crate::{NodeName, Uid};

const STORAGE_NAMESPACES: [&str; 6] = [
    "longhorn-system",
    "mayastor",
    "openebs",
    "openshift-storage",
    "piraeus-datastore",
    "rook-ceph",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: ObjectName,
    pub uid: Uid,
    pub labels: Labels,
    pub node: Option<NodeName>,
    pub phase: PodPhase,
    pub ready: bool,
    /// The end of its grace period, once it has been told to stop.
    pub due_to_end: Option<Timestamp>,
    pub finalizers: Vec<String>,
    pub mirror: bool,
    pub critical: bool,
    pub controller: Option<Owner>,
    pub has_empty_dir: bool,
    pub host_paths: Vec<String>,
    pub claims: Vec<String>,
    pub requests: Resources,
    pub placement: Placement,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodPhase {
    Pending,
    #[default]
    Running,
    /// Succeeded or Failed.
    Finished,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    pub node_selector: Labels,
    /// A node must match one; empty for any node.
    pub affinity: Vec<NodeTerm>,
    pub tolerations: Vec<Toleration>,
    pub anti_affinity: Vec<AntiAffinity>,
}

/// An empty key or effect matches any; so does a `value` of `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Toleration {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
}

/// It may not share a value of the node label `topology` with these pods of its namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct AntiAffinity {
    pub pods: Selector,
    pub topology: String,
}

impl Pod {
    pub fn is_live(&self) -> bool {
        self.phase != PodPhase::Finished && self.due_to_end.is_none()
    }

    pub fn is_daemon(&self) -> bool {
        self.controller.as_ref().is_some_and(|owner| owner.kind == Kind::DaemonSet)
    }

    /// Whether other pods' volumes may depend on it.
    pub fn serves_storage(&self) -> bool {
        STORAGE_NAMESPACES.contains(&self.name.namespace.as_str())
    }
}

impl Placement {
    pub fn selects(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && NodeTerm::any_matches(&self.affinity, node)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let covers = |toleration: &Toleration| {
            (toleration.key.is_empty() || toleration.key == taint.key)
                && (toleration.effect.is_empty() || toleration.effect == taint.effect)
                && toleration.value.as_ref().is_none_or(|value| *value == taint.value)
        };
        !taint.keeps_pods_off() || self.tolerations.iter().any(covers)
    }
}

/// A cluster's pods, by name and by node.
#[derive(Clone, Debug, Default)]
pub struct Pods {
    by_name: BTreeMap<ObjectName, Pod>,
    by_node: BTreeMap<NodeName, BTreeSet<ObjectName>>,
}

impl Pods {
    pub fn insert(&mut self, pod: Pod) {
        self.remove(&pod.name);
        if let Some(node) = &pod.node {
            self.by_node.entry(node.clone()).or_default().insert(pod.name.clone());
        }
        self.by_name.insert(pod.name.clone(), pod);
    }

    pub fn remove(&mut self, name: &ObjectName) {
        let Some(node) = self.by_name.remove(name).and_then(|pod| pod.node) else { return };
        if self.by_node.get_mut(&node).is_some_and(|names| names.remove(name) && names.is_empty()) {
            self.by_node.remove(&node);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Pod> {
        self.by_name.values()
    }

    pub fn on(&self, node: &NodeName) -> impl Iterator<Item = &Pod> + use<'_> {
        self.by_node.get(node).into_iter().flatten().filter_map(|name| self.by_name.get(name))
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Pod> {
        in_namespace(&self.by_name, namespace).map(|(_, pod)| pod)
    }
}
