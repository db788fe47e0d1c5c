//! Whether a pod would fit on another node: the scheduler's hard constraints, and none of its preferences.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Check, Found, Scope, Severity};
use crate::NodeName;
use crate::kube::{Node, NodeTerm, Owner, Pod, Resources, Snapshot};

/// What each node that stays in service has left to give, while the pods of one node are placed.
pub(super) struct Room<'a> {
    nodes: Vec<(&'a Node, Resources)>,
    placed: Vec<(usize, &'a Pod)>,
    /// Where each workload's last pod went. Its next is likely to fit there too, however few nodes suit it.
    last_fit: HashMap<&'a Owner, usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Misfit {
    Selector,
    Taint,
    Volume,
    AntiAffinity,
    Requests,
}

impl<'a> Room<'a> {
    pub(super) fn of(snapshot: &'a Snapshot, scope: &Scope<'_>) -> Self {
        let leaving = BTreeSet::from_iter(if scope.nodes_return { &[] } else { scope.nodes });
        let left = |node: &'a Node| {
            let mut free = node.allocatable.clone();
            snapshot
                .pods
                .on(&node.name)
                .filter(|pod| pod.is_live())
                .for_each(|pod| take(&mut free, pod, 1));
            (node, free)
        };
        let nodes = snapshot
            .nodes
            .values()
            .filter(|node| node.is_serving() && !leaving.contains(&node.name))
            .map(left)
            .collect();
        Self { nodes, placed: Vec::new(), last_fit: HashMap::new() }
    }

    /// Forgets the pods that were placed, before those of the next node.
    pub(super) fn vacate(&mut self) {
        for (place, pod) in self.placed.drain(..) {
            take(&mut self.nodes[place].1, pod, -1);
        }
    }
}

fn take(free: &mut Resources, pod: &Pod, times: i128) {
    for (resource, amount) in pod.requests.iter() {
        *free.entry(resource.clone()).or_default() -= amount * times;
    }
}

/// Places the pod, so that the next one from its node finds that much less room.
pub(super) fn check<'a>(
    snapshot: &'a Snapshot,
    pod: &'a Pod,
    from: &NodeName,
    scope: &Scope<'_>,
    room: &mut Room<'a>,
    found: &mut Found,
) {
    let Some(owner) = snapshot.workload_of(pod).filter(|_| !pod.is_daemon()) else { return };
    let (rivals, first) = (rivals(snapshot, pod), room.last_fit.get(owner).copied().unwrap_or(0));
    let mut misfits: BTreeMap<Misfit, usize> = BTreeMap::new();
    for place in (first..room.nodes.len()).chain(0..first) {
        let (node, free) = &mut room.nodes[place];
        match misfit(snapshot, pod, &rivals, node, free) {
            _ if node.name == *from => {}
            Some(misfit) => *misfits.entry(misfit).or_default() += 1,
            None => {
                room.placed.push((place, pod));
                room.last_fit.insert(owner, place);
                return take(free, pod, 1);
            }
        }
    }
    // Room can be made by preemption, and a pod that it may not be beside can move.
    let certain = misfits.keys().all(|misfit| *misfit < Misfit::AntiAffinity);
    let severity =
        if certain && !scope.nodes_return { Severity::Blocker } else { Severity::Warning };
    found.add(severity, Check::FitsNowhere, &owner.name, from, || {
        let reasons: Vec<_> = misfits.iter().map(|(misfit, nodes)| format!("{nodes} ruled out by {}", misfit.words())).collect();
        let reasons = if reasons.is_empty() { "none is in service".into() } else { reasons.join(", ") };
        let until = if scope.nodes_return { "until its node is back" } else { "for good" };
        let message = format!("pod {} of {owner} fits on no other node ({reasons}), and would be Pending {until}", pod.name);
        (message, format!("add a node that suits it, or accept that with `waive: [{{check: {}, object: {}}}]`", Check::FitsNowhere, owner.name))
    });
}

fn misfit(
    snapshot: &Snapshot,
    pod: &Pod,
    rivals: &Domains<'_>,
    node: &Node,
    free: &Resources,
) -> Option<Misfit> {
    if !pod.placement.selects(node) {
        Some(Misfit::Selector)
    } else if !node.taints.iter().all(|taint| pod.placement.tolerates(taint)) {
        Some(Misfit::Taint)
    } else if !snapshot
        .volumes_of(pod)
        .all(|(_, volume)| NodeTerm::any_matches(&volume.affinity, node))
    {
        Some(Misfit::Volume)
    } else if node.labels.iter().any(|label| rivals.contains(&label)) {
        Some(Misfit::AntiAffinity)
    } else {
        let short = |(resource, amount): (&String, &i128)| {
            *amount > 0 && free.get(resource).is_none_or(|left| left < amount)
        };
        pod.requests.iter().any(short).then_some(Misfit::Requests)
    }
}

/// Node labels, each with its value.
type Domains<'a> = BTreeSet<(&'a String, &'a String)>;

/// Where there is a pod that it may not be beside.
fn rivals<'a>(snapshot: &'a Snapshot, pod: &'a Pod) -> Domains<'a> {
    let domains = pod.placement.anti_affinity.iter().flat_map(|rule| {
        let rivals = snapshot.pods.in_namespace(&pod.name.namespace).filter(|other| {
            other.node != pod.node && other.is_live() && rule.pods.matches(&other.labels)
        });
        rivals.filter_map(|rival| {
            snapshot.nodes.get(rival.node.as_ref()?)?.labels.get_key_value(&rule.topology)
        })
    });
    domains.collect()
}

impl Misfit {
    fn words(self) -> &'static str {
        match self {
            Self::Selector => "its node selector or affinity",
            Self::Taint => "a taint",
            Self::Volume => "its volume",
            Self::AntiAffinity => "its anti-affinity",
            Self::Requests => "its requests",
        }
    }
}
