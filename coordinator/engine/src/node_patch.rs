//! What noderoll writes on a Node, and how it takes off only what it put there.

use std::collections::BTreeMap;

use crate::kube::{Assigned, Node, Taint};
use crate::registry::{POOL_LABEL, PoolMetadata};
use crate::spec::Effect;
use crate::{ClusterName, NodeName, PoolName, Uid};

/// Shows which rollout holds the node lease.
pub const LEASE: &str = "noderoll/lease";
/// Written in the same patch as our cordon. Without it, a cordon is someone else's.
pub const OWN_CORDON: &str = "noderoll/cordon";
const OWN_EXCLUSION: &str = "noderoll/load-balancer-exclusion";
/// Written in the same patch as our out-of-service taint. Without it, that taint is someone else's.
const OWN_OUT_OF_SERVICE: &str = "noderoll/out-of-service";
const EXCLUSION: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const STATUS: &str = "noderoll/upgrade-status";
const QUARANTINED: &str = "Quarantined";
/// Keeps pods off a new Node until it has its labels, taints and cordon back.
pub const HOLDING_TAINT: &str = "noderoll/joining";

/// Keeps pods off a Node that is about to be removed. A cordon would also take it out of some load balancers.
const RETIRING_TAINT: &str = "noderoll/retiring";
/// Has the scheduler prefer other Nodes to one that a rollout has yet to drain.
const UPCOMING: &str = "noderoll/upcoming";
/// Lists the labels and taints that a pool gave the Node, so that one which it no longer gives can be taken off.
const GIVEN: &str = "noderoll/given";

/// Keys that the kubelet, a controller or a network plugin derives afresh for a new Node. An old value would mislead.
const DERIVED: [&str; 36] = [
    "alpha.kubernetes.io/",
    "beta.kubernetes.io/",
    "cluster.x-k8s.io/",
    "csi.volume.kubernetes.io/",
    "etcd.k3s.cattle.io/",
    "etcd.rke2.cattle.io/",
    "feature.node.kubernetes.io/",
    "flannel.alpha.coreos.com/backend-",
    "flannel.alpha.coreos.com/kube-subnet-manager",
    "flannel.alpha.coreos.com/public-ip",
    "io.cilium.",
    "k3s.io/",
    "kubeadm.alpha.kubernetes.io/",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "management.cattle.io/",
    "network.cilium.io/",
    "nfd.node.kubernetes.io/",
    "node.alpha.kubernetes.io/",
    "node.cilium.io/",
    "node.cloudprovider.kubernetes.io/",
    "noderoll/cordon",
    "noderoll/draining",
    "noderoll/joining",
    "noderoll/lease",
    "noderoll/load-balancer-exclusion",
    "noderoll/out-of-service",
    "noderoll/retiring",
    "noderoll/upcoming",
    "noderoll/upgrade-status",
    "projectcalico.org/IPv",
    "projectcalico.org/Wireguard",
    "rke.cattle.io/",
    "rke2.io/",
    "volumes.kubernetes.io/",
];

/// Annotations by which a person tells flannel the node's address.
const ADDRESS_PINS: [&str; 2] = [
    "flannel.alpha.coreos.com/public-ip-overwrite",
    "flannel.alpha.coreos.com/public-ipv6-overwrite",
];

/// A change to one version of one Node. `None` removes a label or an annotation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePatch {
    pub node: NodeName,
    pub uid: Uid,
    pub resource_version: String,
    pub unschedulable: Option<bool>,
    pub labels: BTreeMap<String, Option<String>>,
    pub annotations: BTreeMap<String, Option<String>>,
    pub taints: Option<Vec<Taint>>,
    pub assigned: Option<Assigned>,
}

/// What the operator put on a Node, saved before it is deleted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedNodeMetadata {
    /// The metadata is restored only in this cluster.
    pub cluster: ClusterName,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) taints: Vec<Taint>,
    pub(crate) cordoned: bool,
    pub(crate) assigned: Option<Assigned>,
}

impl SavedNodeMetadata {
    pub fn of(cluster: &ClusterName, node: &Node) -> Self {
        let is_derived = |key: &str| {
            DERIVED.iter().any(|prefix| key.starts_with(prefix)) && !ADDRESS_PINS.contains(&key)
        };
        let theirs = |map: &BTreeMap<String, String>| {
            map.clone().into_iter().filter(|(key, _)| !is_derived(key)).collect()
        };
        let mut labels: BTreeMap<_, _> = theirs(&node.labels);
        if node.annotations.contains_key(OWN_EXCLUSION) {
            labels.remove(EXCLUSION);
        }
        let by_a_person = |taint: &&Taint| !is_derived(&taint.key) && !taint.is_automatic();
        Self {
            cluster: cluster.clone(),
            labels,
            annotations: theirs(&node.annotations),
            taints: node.taints.iter().filter(by_a_person).cloned().collect(),
            cordoned: node.unschedulable && !has_own_cordon(node),
            assigned: Some(node.assigned_by_hand.clone()).filter(|it| *it != Assigned::default()),
        }
    }

    /// For a node that gets a new address. A pin of another, such as its NAT gateway's, still holds.
    pub(crate) fn unpin_addresses(&mut self, of: &Node) {
        self.annotations.retain(|key, value| {
            !(ADDRESS_PINS.contains(&key.as_str()) && of.addresses.contains(value))
        });
    }

    /// What a replacement takes over from `node`.
    pub fn handed_down(cluster: &ClusterName, node: &Node) -> Self {
        Self {
            annotations: BTreeMap::new(),
            cordoned: false,
            assigned: None,
            ..Self::of(cluster, node)
        }
    }

    /// The taint of a new server that is to run no workloads.
    pub fn dedicated(cluster: &ClusterName) -> Self {
        Self {
            cluster: cluster.clone(),
            taints: vec![Taint::of_dedicated_server()],
            ..Self::default()
        }
    }

    pub fn given(cluster: &ClusterName, given: PoolMetadata) -> Self {
        let annotations = [(GIVEN.to_owned(), listing(&given))].into();
        Self {
            cluster: cluster.clone(),
            labels: given.labels,
            annotations,
            taints: given.taints,
            ..Self::default()
        }
    }

    /// A Node that does not exist yet, for the plan: it has this metadata, and is otherwise like `model`.
    pub(crate) fn imagine(&self, name: &NodeName, model: &Node) -> Node {
        let mut labels = model.labels.clone();
        labels.retain(|key, _| key.contains("kubernetes.io/") && !key.starts_with("node-role."));
        labels.insert("kubernetes.io/hostname".into(), name.to_string());
        labels.extend(self.labels.clone());
        Node {
            name: name.clone(),
            labels,
            taints: self.taints.clone(),
            ready: true,
            allocatable: model.allocatable.clone(),
            ..Node::default()
        }
    }
}

fn listing(given: &PoolMetadata) -> String {
    let taints = given.taints.iter().map(|taint| format!("{}:{}", taint.key, taint.effect));
    given
        .labels
        .keys()
        .filter(|key| *key != POOL_LABEL)
        .cloned()
        .chain(taints)
        .collect::<Vec<_>>()
        .join(",")
}

/// What a Node should have while no operation is at work on it.
#[derive(Default)]
pub struct Idle<'a> {
    pub leased: bool,
    pub retiring: Option<Effect>,
    pub upcoming: bool,
    pub pool: Option<&'a PoolName>,
    /// Set if its pool keeps its labels and taints up to date.
    pub given: Option<PoolMetadata>,
}

pub fn is_retiring(node: &Node) -> bool {
    has_taint(node, RETIRING_TAINT)
}

pub fn is_joining(node: &Node) -> bool {
    has_taint(node, HOLDING_TAINT)
}

fn has_taint(node: &Node, key: &str) -> bool {
    node.taints.iter().any(|taint| taint.key == key)
}

pub fn has_own_cordon(node: &Node) -> bool {
    node.annotations.contains_key(OWN_CORDON)
}

pub fn is_quarantined(node: &Node) -> bool {
    node.labels.get(STATUS).is_some_and(|status| status == QUARANTINED)
}

/// Shows the lease, cordons the node and takes it out of external load balancers.
pub fn cordon(node: &Node, rollout: &str) -> Option<NodePatch> {
    edit(node, |node| take(node, rollout))
}

/// Gives a Node that has just registered what was saved, and our cordon in place of the holding taint.
pub fn restore(
    node: &Node,
    metadata: Option<&SavedNodeMetadata>,
    rollout: &str,
) -> Option<NodePatch> {
    edit(node, |node| {
        node.taints.retain(|taint| taint.key != HOLDING_TAINT);
        if let Some(metadata) = metadata {
            node.labels.extend(metadata.labels.clone());
            for (key, value) in &metadata.annotations {
                node.annotations.entry(key.clone()).or_insert_with(|| value.clone());
            }
            for taint in &metadata.taints {
                match node
                    .taints
                    .iter_mut()
                    .find(|present| present.key == taint.key && present.effect == taint.effect)
                {
                    Some(present) => *present = taint.clone(),
                    None => node.taints.push(taint.clone()),
                }
            }
            node.unschedulable |= metadata.cordoned;
            let Assigned { provider_id, pod_cidrs } = metadata.assigned.clone().unwrap_or_default();
            node.assigned.provider_id = node.assigned.provider_id.take().or(provider_id);
            node.assigned.pod_cidrs = node.assigned.pod_cidrs.take().or(pod_cidrs);
        }
        take(node, rollout);
    })
}

pub fn uncordon(node: &Node) -> Option<NodePatch> {
    edit(node, give_back)
}

/// The Node without our retiring taint and, with `uncordons`, without our cordon.
pub(crate) fn imagine_given_back(node: &Node, uncordons: bool) -> Node {
    let mut node = node.clone();
    set_taint(&mut node, RETIRING_TAINT, None);
    if uncordons {
        give_back(&mut node);
    }
    node
}

/// Labels a node that stays cordoned. A node that a person has uncordoned meanwhile is left alone.
pub fn quarantine(node: &Node) -> Option<NodePatch> {
    edit(node, |node| {
        if node.unschedulable {
            node.labels.insert(STATUS.into(), QUARANTINED.into());
        }
    })
}

/// Only for a node whose power has been seen to be off.
pub fn put_out_of_service(node: &Node) -> Option<NodePatch> {
    edit(node, |node| {
        let taint = Taint::of_out_of_service();
        if !has_taint(node, &taint.key) {
            node.taints.push(taint);
            node.annotations.insert(OWN_OUT_OF_SERVICE.into(), "true".into());
        }
    })
}

pub fn put_in_service(node: &Node) -> Option<NodePatch> {
    edit(node, lift_out_of_service)
}

fn lift_out_of_service(node: &mut Node) {
    if node.annotations.remove(OWN_OUT_OF_SERVICE).is_some() {
        lift(node, &Taint::of_out_of_service());
    }
}

pub fn release(node: &Node) -> Option<NodePatch> {
    edit(node, |node| {
        node.annotations.remove(LEASE);
        lift(node, &Taint::of_drain());
    })
}

/// Brings an idle Node up to date. Once a person has uncordoned it, our labels and annotations must go, or
/// it would stay out of load balancers and their next cordon would pass for ours.
pub fn reconcile_idle(
    node: &Node,
    Idle { leased, retiring, upcoming, pool, given }: Idle<'_>,
) -> Option<NodePatch> {
    let traced = [LEASE, OWN_CORDON, OWN_EXCLUSION, OWN_OUT_OF_SERVICE]
        .iter()
        .any(|key| node.annotations.contains_key(*key));
    let is_in_order = node.labels.get(POOL_LABEL).map(String::as_str) == pool.map(PoolName::as_str)
        && is_retiring(node) == retiring.is_some()
        && has_taint(node, UPCOMING) == upcoming;
    if !traced && !is_quarantined(node) && is_in_order && given.is_none() {
        return None;
    }
    edit(node, |node| {
        if !node.unschedulable {
            give_back(node);
        }
        // The taint says that the machine is off, which is no longer so.
        if node.ready {
            lift_out_of_service(node);
        }
        if !leased {
            node.annotations.remove(LEASE);
        }
        lift(node, &Taint::of_drain());
        set_taint(node, RETIRING_TAINT, retiring);
        set_taint(node, UPCOMING, upcoming.then_some(Effect::PreferNoSchedule));
        node.labels.remove(POOL_LABEL);
        node.labels.extend(pool.map(|pool| (POOL_LABEL.to_owned(), pool.to_string())));
        given.into_iter().for_each(|given| apply_pool_metadata(node, given));
    })
}

fn set_taint(node: &mut Node, key: &str, effect: Option<Effect>) {
    match effect {
        Some(_) if has_taint(node, key) => {}
        Some(effect) => node.taints.push(Taint {
            key: key.into(),
            effect: effect.to_string(),
            ..Taint::default()
        }),
        None => node.taints.retain(|taint| taint.key != key),
    }
}

fn apply_pool_metadata(node: &mut Node, given: PoolMetadata) {
    let earlier = node.annotations.insert(GIVEN.into(), listing(&given)).unwrap_or_default();
    let was_given = |entry: &str| earlier.split(',').any(|it| it == entry);
    node.labels.retain(|key, _| !was_given(key));
    node.labels.extend(given.labels);
    let is_superseded = |taint: &Taint| {
        was_given(&format!("{}:{}", taint.key, taint.effect))
            || given.taints.iter().any(|it| (&it.key, &it.effect) == (&taint.key, &taint.effect))
    };
    node.taints.retain(|taint| given.taints.contains(taint) || !is_superseded(taint));
    let missing: Vec<_> =
        given.taints.iter().filter(|taint| !node.taints.contains(taint)).cloned().collect();
    node.taints.extend(missing);
}

fn take(node: &mut Node, rollout: &str) {
    node.annotations.insert(LEASE.into(), rollout.into());
    node.labels.remove(STATUS);
    set_taint(node, UPCOMING, None);
    set_taint(node, &Taint::of_drain().key, Some(Effect::PreferNoSchedule));
    if !node.unschedulable {
        node.unschedulable = true;
        node.annotations.insert(OWN_CORDON.into(), rollout.into());
    }
    if !node.labels.contains_key(EXCLUSION) {
        node.labels.insert(EXCLUSION.into(), "noderoll".into());
        node.annotations.insert(OWN_EXCLUSION.into(), rollout.into());
    }
}

fn lift(node: &mut Node, taint: &Taint) {
    set_taint(node, &taint.key, None);
}

fn give_back(node: &mut Node) {
    lift_out_of_service(node);
    lift(node, &Taint::of_drain());
    node.labels.remove(STATUS);
    if node.annotations.remove(OWN_CORDON).is_some() {
        node.unschedulable = false;
        // Kubernetes would lift it a moment later, by when the next node's pods have gone elsewhere.
        lift(node, &Taint::of_cordon());
    }
    // kubeadm sets the same label, with no value, on a server that joins.
    let is_ours = node.labels.get(EXCLUSION).is_some_and(|value| value == "noderoll");
    if node.annotations.remove(OWN_EXCLUSION).is_some() && is_ours {
        node.labels.remove(EXCLUSION);
    }
}

/// The patch that `change` amounts to, or `None` if the node is that way already.
fn edit(before: &Node, change: impl FnOnce(&mut Node)) -> Option<NodePatch> {
    let mut after = before.clone();
    change(&mut after);
    let patch = NodePatch {
        unschedulable: (after.unschedulable != before.unschedulable).then_some(after.unschedulable),
        labels: difference(&before.labels, &after.labels),
        annotations: difference(&before.annotations, &after.annotations),
        taints: (after.taints != before.taints).then_some(after.taints),
        assigned: (after.assigned != before.assigned).then_some(after.assigned),
        ..NodePatch::default()
    };
    let (node, uid, resource_version) = (after.name, after.uid, after.resource_version);
    (patch != NodePatch::default()).then_some(NodePatch { node, uid, resource_version, ..patch })
}

fn difference(
    before: &BTreeMap<String, String>,
    after: &BTreeMap<String, String>,
) -> BTreeMap<String, Option<String>> {
    let changed =
        before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key));
    changed.map(|key| (key.clone(), after.get(key).cloned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_person_assigned_comes_back_but_for_a_pin_of_an_old_address() {
        let by_hand = Assigned { provider_id: Some("metal://7".into()), pod_cidrs: None };
        let pins = ADDRESS_PINS
            .map(String::from)
            .into_iter()
            .zip(["10.0.0.1".into(), "2001:db8::1".into()]);
        let old = Node {
            assigned: Assigned { pod_cidrs: Some(vec!["10.244.1.0/24".into()]), ..by_hand.clone() },
            assigned_by_hand: by_hand.clone(),
            annotations: pins.collect(),
            addresses: vec!["10.0.0.1".into()],
            ..Node::default()
        };
        let restored = |saved: &_| {
            let patch = restore(&Node::default(), Some(saved), "a").unwrap();
            (patch.assigned, ADDRESS_PINS.map(|key| patch.annotations.contains_key(key)))
        };
        let mut saved = SavedNodeMetadata::of(&"c".into(), &old);
        assert_eq!(restored(&saved), (Some(by_hand), [true, true]));
        saved.unpin_addresses(&old);
        assert_eq!(restored(&saved).1, [false, true]);
        assert_eq!(
            restored(&SavedNodeMetadata::handed_down(&"c".into(), &old)),
            (None, [false, false])
        );
    }

    #[test]
    fn our_cordon_goes_together_with_its_taint_and_a_persons_keeps_it() {
        let other = Taint { key: "disk".into(), ..Taint::of_cordon() };
        let taints = vec![Taint::of_cordon(), other.clone()];
        let mut node = Node { unschedulable: true, taints, ..Node::default() };
        assert!(uncordon(&node).is_none());

        node.annotations.insert(OWN_CORDON.into(), "patch".into());
        let lifted = uncordon(&node).map(|patch| (patch.unschedulable, patch.taints));
        assert_eq!(lifted, Some((Some(false), Some(vec![other]))));
    }
}
