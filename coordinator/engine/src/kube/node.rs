//! A Node.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Labels;
use crate::{ClusterName, NodeName, Uid};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: NodeName,
    pub uid: Uid,
    pub resource_version: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
    pub ready: bool,
    /// Its kubelet has gone silent, so it will confirm no pod's end.
    pub unreachable: bool,
    /// When it got the taint `node.kubernetes.io/unreachable`.
    pub unreachable_since: Option<Timestamp>,
    pub machine_id: String,
    pub boot_id: String,
    pub kubelet_version: String,
    pub addresses: Vec<String>,
    pub allocatable: Resources,
    pub volumes_attached: Vec<String>,
    pub assigned: Assigned,
    /// The part of `assigned` that neither the kubelet nor a controller set, and that a new Node would therefore lack.
    pub assigned_by_hand: Assigned,
}

/// The fields of a Node's `spec` that can be set once, and never changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assigned {
    pub provider_id: Option<String>,
    pub pod_cidrs: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
    /// A patch replaces the whole list, and would otherwise erase this.
    pub time_added: Option<Timestamp>,
}

/// One Node object. A Node that is deleted and registered again under its name is another.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeRef {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub uid: Uid,
}

impl NodeRef {
    pub(crate) fn of(cluster: &ClusterName, node: &Node) -> Self {
        Self { cluster: cluster.clone(), node: node.name.clone(), uid: node.uid.clone() }
    }
}

/// Thousandths of each resource, by Kubernetes' name for it.
pub type Resources = BTreeMap<String, i128>;

impl Node {
    /// The 34 of `v1.34.3+k3s1`.
    pub fn minor_version(&self) -> Option<u32> {
        super::minor_version(&self.kubelet_version)
    }

    pub fn is_serving(&self) -> bool {
        self.ready && !self.unschedulable
    }
}

impl Taint {
    pub fn of_dedicated_server() -> Self {
        Self {
            key: "node-role.kubernetes.io/control-plane".into(),
            effect: "NoSchedule".into(),
            ..Self::default()
        }
    }

    /// What Kubernetes puts on a cordoned node.
    pub fn of_cordon() -> Self {
        Self {
            key: "node.kubernetes.io/unschedulable".into(),
            effect: "NoSchedule".into(),
            ..Self::default()
        }
    }

    /// What a rollout adds to its cordon. A pod that tolerates every `NoSchedule` taint still avoids this one.
    pub fn of_drain() -> Self {
        Self {
            key: "noderoll/draining".into(),
            effect: "PreferNoSchedule".into(),
            ..Self::default()
        }
    }

    /// Vouches that the machine is off, so that Kubernetes moves its pods and volumes without its kubelet.
    pub fn of_out_of_service() -> Self {
        Self {
            key: "node.kubernetes.io/out-of-service".into(),
            value: "nodeshutdown".into(),
            effect: "NoExecute".into(),
            time_added: None,
        }
    }

    pub fn keeps_pods_off(&self) -> bool {
        self.effect != "PreferNoSchedule"
    }

    /// Whether Kubernetes sets it from the Node's conditions or its cordon.
    pub fn is_automatic(&self) -> bool {
        self.key.starts_with("node.kubernetes.io/")
    }
}
