//! What a pod requires of its node, and of the pods beside it.

use super::{Labels, Node, NodeTerm, Pod, Selector, Taint};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    pub node_selector: Labels,
    /// A node must match one; empty for any node.
    pub affinity: Vec<NodeTerm>,
    pub tolerations: Vec<Toleration>,
    pub host_ports: Vec<HostPort>,
    pub pod_affinity: Vec<PodTerm>,
    pub anti_affinity: Vec<PodTerm>,
    pub spread: Vec<Spread>,
}

/// An empty key or effect matches any; so does a `value` of `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Toleration {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostPort {
    pub port: i32,
    pub protocol: String,
    /// `None` for every address.
    pub address: Option<String>,
}

/// Some pods, and the node label whose value says which nodes count as beside them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodTerm {
    pub pods: Selector,
    /// Empty for all.
    pub namespaces: Vec<String>,
    pub topology: String,
}

/// A topology spread constraint that says `DoNotSchedule`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spread {
    pub term: PodTerm,
    pub max_skew: usize,
    /// Otherwise even a cordoned node counts as a place that should have its share.
    pub honors_taints: bool,
}

impl Placement {
    pub fn selects(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && NodeTerm::any_matches(&self.affinity, node)
    }

    /// Whether the taint lets the pod onto its node.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        !taint.keeps_pods_off() || self.has_toleration_for(taint)
    }

    pub fn has_toleration_for(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| {
            (toleration.key.is_empty() || toleration.key == taint.key)
                && (toleration.effect.is_empty() || toleration.effect == taint.effect)
                && toleration.value.as_ref().is_none_or(|value| *value == taint.value)
        })
    }
}

impl HostPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && self.address.as_ref().zip(other.address.as_ref()).is_none_or(|(a, b)| a == b)
    }
}

impl PodTerm {
    pub fn matches(&self, pod: &Pod) -> bool {
        (self.namespaces.is_empty() || self.namespaces.iter().any(|it| *it == pod.name.namespace))
            && self.pods.matches(&pod.labels)
    }
}
