//! Whether a node, and the workloads that it displaced, are as well as before.

use std::collections::BTreeSet;

use crate::NodeName;
use crate::drain::Policy;
use crate::finding::Check;
use crate::kube::{Kind, Node, Owner, Snapshot};
use crate::node_patch::HOLDING_TAINT;

/// How a node's workloads stood just before its cordon.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    /// Each workload with a pod on the node, and how many ready pods it had in all.
    pub(crate) ready: Vec<(Owner, usize)>,
    /// DaemonSets that were failing on the node already, and so cannot fail its verification.
    pub(crate) unhealthy: Vec<Owner>,
}

impl Baseline {
    pub fn of(snapshot: &Snapshot, node: &NodeName, policy: &Policy) -> Self {
        let pods = || snapshot.pods.on(node).filter(|pod| pod.is_live() && !pod.mirror);
        // A pod that runs to completion is not expected back, and neither is one that the operator knows to fit nowhere else.
        let displaced = pods().filter(|pod| {
            !pod.is_daemon() && !policy.says(snapshot, pod, |rule| rule.wait_for_completion)
        });
        let expected_back = |owner: &&Owner| {
            owner.kind != Kind::Job && !policy.waives(Check::FitsNowhere, &owner.name)
        };
        let workloads: BTreeSet<_> =
            displaced.filter_map(|pod| snapshot.workload_of(pod)).filter(expected_back).collect();
        let node_is_ready = snapshot.nodes.get(node).is_some_and(|node| node.ready);
        Self {
            ready: workloads
                .into_iter()
                .map(|owner| (owner.clone(), snapshot.ready_pods(owner)))
                .collect(),
            unhealthy: pods()
                .filter(|pod| node_is_ready && pod.is_daemon() && !pod.ready)
                .filter_map(|pod| pod.controller.clone())
                .collect(),
        }
    }

    /// The workloads that have fewer ready pods than before, and still want them.
    pub fn lagging(&self, snapshot: &Snapshot) -> impl Iterator<Item = String> {
        let lag = |(owner, before): &(Owner, usize)| {
            let wanted = match (&owner.kind, snapshot.workloads.get(owner)) {
                (Kind::Other(_), _) => *before,
                (_, workload) => workload?.replicas.min(*before),
            };
            let ready = snapshot.ready_pods(owner);
            (ready < wanted).then(|| format!("{owner} has {ready} of {wanted} ready"))
        };
        self.ready.iter().filter_map(lag)
    }
}

/// The DaemonSets that belong on `node` and have no ready pod there, whether or not one has been made yet.
pub fn unready_daemons<'a>(
    snapshot: &'a Snapshot,
    node: &Node,
    baseline: Option<&Baseline>,
) -> Vec<&'a Owner> {
    let taints =
        || node.taints.iter().filter(|taint| !taint.is_automatic() && taint.key != HOLDING_TAINT);
    let belonging = snapshot.workloads.of_kind(&Kind::DaemonSet).filter(|(_, set)| {
        set.placement.selects(node) && taints().all(|taint| set.placement.tolerates(taint))
    });
    let has_ready_pod = |owner| {
        snapshot
            .pods
            .on(&node.name)
            .any(|pod| pod.ready && pod.is_live() && pod.controller.as_ref() == Some(owner))
    };
    let excused = |owner| baseline.is_some_and(|baseline| baseline.unhealthy.contains(owner));
    belonging
        .map(|(owner, _)| owner)
        .filter(|owner| !has_ready_pod(owner) && !excused(owner))
        .collect()
}
