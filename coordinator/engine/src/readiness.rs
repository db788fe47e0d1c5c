//! Whether a node is as well as it was before its change.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::drain::Policy;
use crate::kube::{Kind, Node, Owner, Pod, Snapshot, Workload};
use crate::node_patch::HOLDING_TAINT;
use crate::{NodeName, Uid};

/// How a node's workloads stood just before its cordon.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    /// Each workload that is expected to be ready again, and how many ready pods it had in all.
    pub(crate) ready: Vec<(Owner, usize)>,
    /// DaemonSets that had no ready pod on the node, and so cannot fail its verification.
    pub(crate) unhealthy: Vec<Owner>,
}

/// A pod whose containers were seen running in one boot of its host.
///
/// The time is only ever compared with the same field of the pod, since a host's clock may be set while it boots.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub(crate) pod: Uid,
    pub(crate) started_at: Timestamp,
    pub(crate) boot_id: String,
}

impl Baseline {
    pub fn of(snapshot: &Snapshot, name: &NodeName, policy: &Policy) -> Self {
        let node = snapshot.nodes.get(name);
        let pods = || snapshot.pods.on(name).filter(|pod| pod.is_live() && !pod.mirror);
        let is_expected_back = |pod: &&Pod| match pod.is_daemon() {
            true => pod.ready,
            false => !pod.runs_once && !policy.says(snapshot, pod, |rule| rule.wait_for_completion),
        };
        let workloads: BTreeSet<_> =
            pods().filter(is_expected_back).filter_map(|pod| snapshot.workload_of(pod)).collect();
        // On a node that is down no pod is ready, and the change may well be meant to mend that.
        let was_broken = |owner: &&Owner| {
            node.is_some_and(|node| node.ready)
                || pods().all(|pod| pod.controller.as_ref() != Some(owner))
        };
        let unready = node.into_iter().flat_map(|node| unready_daemons(snapshot, node));
        Self {
            ready: workloads.into_iter().map(|it| (it.clone(), snapshot.ready_pods(it))).collect(),
            unhealthy: unready.filter(was_broken).cloned().collect(),
        }
    }

    /// Adds the workloads that an earlier attempt displaced, which may not have recovered.
    pub fn with_displaced(mut self, earlier: Option<&Self>) -> Self {
        self.ready.extend(earlier.into_iter().flat_map(|it| it.ready.clone()));
        self.ready.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        self.ready.dedup_by(|later, first| later.0 == first.0);
        self
    }
}

/// The DaemonSets that belong on `node` and have no ready pod there, whether or not one has been made yet.
pub fn unready_daemons<'a>(snapshot: &'a Snapshot, node: &Node) -> Vec<&'a Owner> {
    let pods =
        snapshot.pods.on(&node.name).filter(|pod| pod.is_daemon() && pod.ready && pod.is_live());
    let ready: Vec<_> = pods.filter_map(|pod| pod.controller.as_ref()).collect();
    let sets = snapshot.workloads.of_kind(&Kind::DaemonSet);
    sets.filter(|(owner, set)| {
        !ready.contains(owner) && belongs(set, node) && snapshot.active_workload(owner).is_some()
    })
    .map(|(it, _)| it)
    .collect()
}

/// Those of them that the node's change may be to blame for.
pub fn broken_daemons<'a>(
    snapshot: &'a Snapshot,
    node: &Node,
    baseline: Option<&Baseline>,
) -> Vec<&'a Owner> {
    let is_broken_everywhere = |owner: &Owner| {
        let mut others =
            snapshot.nodes.values().filter(|it| it.is_serving() && it.name != node.name);
        let is_wanted = |set| others.any(|other| belongs(set, other));
        snapshot.ready_pods(owner) == 0 && snapshot.workloads.get(owner).is_some_and(is_wanted)
    };
    let counts = |owner: &&Owner| match baseline {
        Some(before) if before.unhealthy.contains(owner) => false,
        Some(before) if before.ready.iter().any(|(its, _)| its == *owner) => true,
        // The node or the DaemonSet is new, so only the other nodes can tell.
        _ => !is_broken_everywhere(owner),
    };
    unready_daemons(snapshot, node).into_iter().filter(counts).collect()
}

fn belongs(set: &Workload, node: &Node) -> bool {
    let mut taints = node.taints.iter().filter(|it| !it.is_automatic() && it.key != HOLDING_TAINT);
    set.placement.selects(node) && taints.all(|it| set.placement.tolerates(it))
}

/// Adds the pods that now run on the node.
pub fn sight_pods(snapshot: &Snapshot, node: &Node, sightings: &mut Vec<Sighting>) {
    for pod in snapshot.pods.on(&node.name).filter(|pod| !pod.mirror) {
        if let Some(started_at) = pod.started_at.filter(|_| sighting_of(pod, sightings).is_none()) {
            let (pod, boot_id) = (pod.uid.clone(), node.boot_id.clone());
            sightings.push(Sighting { pod, started_at, boot_id });
        }
    }
}

/// The pods that show as ready only because the kubelet has not reported them since the host booted.
pub fn stale_pods<'a>(snapshot: &'a Snapshot, node: &Node, sightings: &[Sighting]) -> Vec<&'a Pod> {
    let is_stale =
        |pod: &&Pod| sighting_of(pod, sightings).is_some_and(|it| it.boot_id != node.boot_id);
    snapshot.pods.on(&node.name).filter(|pod| pod.ready && pod.is_live()).filter(is_stale).collect()
}

fn sighting_of<'a>(pod: &Pod, sightings: &'a [Sighting]) -> Option<&'a Sighting> {
    sightings.iter().find(|it| it.pod == pod.uid && Some(it.started_at) == pod.started_at)
}
