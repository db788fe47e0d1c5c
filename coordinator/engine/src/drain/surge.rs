//! Starting a Deployment's replacements before its pods are evicted.
//!
//! The Deployment is scaled up by as many pods as it has on the node. Each of those goes once another is ready, and
//! the count then comes down by one, so that a budget that is a share of it has room again.

use super::{Policy, SingleReplica};
use crate::NodeName;
use crate::fit::Room;
use crate::kube::{Kind, Owner, Pod, Snapshot, Surge, Workload};

/// The Deployment to surge, or already surged, for this pod's sake.
pub fn wanted<'a>(
    snapshot: &'a Snapshot,
    pod: &'a Pod,
    policy: &Policy,
) -> Option<(&'a Owner, &'a Workload)> {
    let asked = (policy.surge || policy.single_replica == SingleReplica::Surge)
        && !policy.says(snapshot, pod, |rule| rule.allow_downtime);
    if !(asked && pod.ready && pod.is_live()) {
        return None;
    }
    let owner = snapshot.workload_of(pod).filter(|owner| owner.kind == Kind::Deployment)?;
    let deployment = snapshot.active_workload(owner)?;
    (policy.surge || deployment.own_replicas() == 1).then_some((owner, deployment))
}

/// What rules extra pods out.
pub fn obstacle(snapshot: &Snapshot, pod: &Pod, owner: &Owner, policy: &Policy) -> Option<String> {
    let (deployment, node) = (snapshot.workloads.get(owner)?, pod.node.as_ref()?);
    if let Some((name, _)) = snapshot.autoscalers.iter().find(|(_, target)| *target == owner) {
        Some(format!("autoscaler {name} sets its replicas"))
    } else if let Some((name, _)) = snapshot.volumes_of(pod).find(|(_, it)| it.single_writer) {
        Some(format!("its volume {name} allows only one writer"))
    } else if deployment.recreates && policy.single_replica != SingleReplica::Surge {
        Some("its strategy is Recreate, so it may not tolerate extra pods".into())
    } else if deployment.cannot_create {
        Some("the API refuses its new pods, as over a quota".into())
    } else if snapshot.ready_pods(owner) < deployment.replicas {
        Some("not all of its pods are ready".into())
    } else {
        let mut room = Room::in_service(snapshot);
        room.take_out([node], false);
        let misfits = pods_on(snapshot, owner, node).find_map(|pod| room.place(pod).err())?;
        Some(format!("it fits on no other node ({misfits})"))
    }
}

/// What to do about one Deployment that has pods to evict.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Its pods are evicted as any others are.
    GiveUp,
    /// Another node's drain has it scaled up.
    AwaitOther(NodeName),
    /// It is to have this surge, and this many of its pods may go now.
    Hold(Surge, usize),
}

/// `leaving` is how many of its ready pods the drain has yet to remove from the node of `pod`, which is one of them.
pub(super) fn next(snapshot: &Snapshot, pod: &Pod, leaving: usize, policy: &Policy) -> Step {
    let (Some((owner, deployment)), Some(node)) = (wanted(snapshot, pod, policy), &pod.node) else {
        return Step::GiveUp;
    };
    let (from, node) = (deployment.own_replicas(), node.clone());
    let Some(surge) = &deployment.surge else {
        return match obstacle(snapshot, pod, owner, policy) {
            Some(_) => Step::GiveUp,
            None => Step::Hold(Surge { node, from, to: from + leaving }, 0),
        };
    };
    let elsewhere =
        snapshot.ready_pods(owner) - pods_on(snapshot, owner, &node).filter(|it| it.ready).count();
    // The pods that it makes for evicted ones are not needed, and go again when the count comes down.
    let viable =
        snapshot.live_pods(owner).filter(|it| !it.unschedulable && it.node != pod.node).count();
    let is_stuck = viable < from
        && (deployment.cannot_create || snapshot.unschedulable_pods(owner).next().is_some());
    if surge.node != node {
        Step::AwaitOther(surge.node.clone())
    } else if surge.to != deployment.replicas || is_stuck {
        Step::GiveUp
    } else {
        Step::Hold(
            Surge { node, from, to: surge.to.min(from + leaving) },
            (elsewhere + leaving).saturating_sub(from),
        )
    }
}

pub fn pods_on<'a>(
    snapshot: &'a Snapshot,
    owner: &'a Owner,
    node: &NodeName,
) -> impl Iterator<Item = &'a Pod> {
    snapshot
        .pods
        .on(node)
        .filter(move |pod| pod.is_live() && snapshot.workload_of(pod) == Some(owner))
}
