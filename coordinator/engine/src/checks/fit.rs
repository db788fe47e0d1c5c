//! Whether a pod would fit on another node: the scheduler's hard constraints, and none of its preferences.

use std::collections::BTreeMap;

use super::{Check, Found, Scope, Severity};
use crate::NodeName;
use crate::cluster::{Node, NodeTerm, Pod, Resources, Snapshot};

/// What each node in service has left to give.
#[derive(Clone)]
pub(super) struct Room<'a>(Vec<(&'a Node, Resources)>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Misfit {
    Selector,
    Taint,
    Volume,
    AntiAffinity,
    Requests,
}

impl<'a> Room<'a> {
    pub(super) fn of(snapshot: &'a Snapshot) -> Self {
        let left = |node: &'a Node| {
            let mut free = node.allocatable.clone();
            snapshot
                .pods
                .on(&node.name)
                .filter(|pod| pod.is_live())
                .for_each(|pod| take(&mut free, pod));
            (node, free)
        };
        Self(snapshot.nodes.values().filter(|node| node.is_serving()).map(left).collect())
    }
}

fn take(free: &mut Resources, pod: &Pod) {
    for (resource, amount) in &pod.requests {
        *free.entry(resource.clone()).or_default() -= amount;
    }
}

/// Places the pod, so that the next one from its node finds that much less room.
pub(super) fn check(
    snapshot: &Snapshot,
    pod: &Pod,
    from: &NodeName,
    scope: &Scope<'_>,
    room: &mut Room<'_>,
    found: &mut Found,
) {
    let Some(owner) = snapshot.workload_of(pod).filter(|_| !pod.is_daemon()) else { return };
    let stays = |node: &Node| {
        node.name != *from && (scope.nodes_return || !scope.nodes.contains(&node.name))
    };
    let mut misfits: BTreeMap<Misfit, usize> = BTreeMap::new();
    for (node, free) in room.0.iter_mut().filter(|(node, _)| stays(node)) {
        match misfit(snapshot, pod, node, free) {
            Some(misfit) => *misfits.entry(misfit).or_default() += 1,
            None => return take(free, pod),
        }
    }
    // Room can be made by preemption, and a rival pod may move.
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

fn misfit(snapshot: &Snapshot, pod: &Pod, node: &Node, free: &Resources) -> Option<Misfit> {
    if !pod.placement.selects(node) {
        Some(Misfit::Selector)
    } else if !node.taints.iter().all(|taint| pod.placement.tolerates(taint)) {
        Some(Misfit::Taint)
    } else if !snapshot
        .volumes_of(pod)
        .all(|(_, volume)| NodeTerm::any_matches(&volume.affinity, node))
    {
        Some(Misfit::Volume)
    } else if has_a_rival(snapshot, pod, node) {
        Some(Misfit::AntiAffinity)
    } else {
        let short = |(resource, amount): (&String, &i128)| {
            *amount > 0 && free.get(resource).is_none_or(|left| left < amount)
        };
        pod.requests.iter().any(short).then_some(Misfit::Requests)
    }
}

fn has_a_rival(snapshot: &Snapshot, pod: &Pod, node: &Node) -> bool {
    pod.placement.anti_affinity.iter().any(|rule| {
        let Some(domain) = node.labels.get(&rule.topology) else { return false };
        let rivals = snapshot.pods.in_namespace(&pod.name.namespace).filter(|other| {
            other.node != pod.node && other.is_live() && rule.pods.matches(&other.labels)
        });
        rivals
            .filter_map(|rival| snapshot.nodes.get(rival.node.as_ref()?))
            .any(|host| host.labels.get(&rule.topology) == Some(domain))
    })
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
