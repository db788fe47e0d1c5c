//! A pod.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Kind, Labels, ObjectName, Owner, Placement, Resources};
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
    /// Only those that the cluster autoscaler defines.
    pub annotations: Labels,
    pub node: Option<NodeName>,
    /// The scheduler has tried, and found no node for it.
    pub unschedulable: bool,
    pub phase: PodPhase,
    pub ready: bool,
    /// When the first of its running containers started, by its host's clock.
    pub started_at: Option<Timestamp>,
    /// Its restart policy is not `Always`.
    pub runs_once: bool,
    /// The end of its grace period, once it has been told to stop.
    pub due_to_end: Option<Timestamp>,
    pub finalizers: Vec<String>,
    pub mirror: bool,
    pub critical: bool,
    pub controller: Option<Owner>,
    pub empty_dirs: Vec<EmptyDir>,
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
pub struct EmptyDir {
    pub name: String,
    /// Its medium is `Memory` or huge pages.
    pub in_memory: bool,
}

impl Pod {
    pub fn is_live(&self) -> bool {
        self.phase != PodPhase::Finished && self.due_to_end.is_none()
    }

    /// It was deleted and nothing of it runs, but a finalizer keeps the object.
    pub fn is_only_held_by_finalizers(&self) -> bool {
        self.due_to_end.is_some() && self.started_at.is_none() && !self.finalizers.is_empty()
    }

    /// Another pod owns it and relies on it, as a virtual machine does on the pod that holds its hotplugged disk.
    pub fn is_attendant(&self) -> bool {
        self.controller
            .as_ref()
            .is_some_and(|it| matches!(&it.kind, Kind::Other(kind) if kind == "Pod"))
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
