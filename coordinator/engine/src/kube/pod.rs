//! A pod, and where it may run.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Kind, Labels, Node, NodeTerm, ObjectName, Owner, Resources, Selector, Taint};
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
    pub labels: Arc<Labels>,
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
    pub requests: Arc<Resources>,
    pub placement: Arc<Placement>,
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

    /// Replicas share these fields, which make up most of a pod's size.
    pub(super) fn share_with(&mut self, sibling: &Self) {
        fn share<T: PartialEq>(ours: &mut Arc<T>, theirs: &Arc<T>) {
            if ours == theirs {
                *ours = Arc::clone(theirs);
            }
        }
        share(&mut self.labels, &sibling.labels);
        share(&mut self.requests, &sibling.requests);
        share(&mut self.placement, &sibling.placement);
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
