//! Giving a one-replica Deployment a second pod before its first goes.

use super::{Policy, SingleReplica};
use crate::kube::{Kind, Owner, Pod, Snapshot, Workload};

/// The Deployment to surge, or already surged, for this pod's sake.
pub fn wanted<'a>(
    snapshot: &'a Snapshot,
    pod: &'a Pod,
    policy: &Policy,
) -> Option<(&'a Owner, &'a Workload)> {
    let asked = policy.single_replica == SingleReplica::Surge
        && !policy.says(snapshot, pod, |rule| rule.allow_downtime);
    if !(asked && pod.ready && pod.is_live()) {
        return None;
    }
    let owner = snapshot.workload_of(pod).filter(|owner| owner.kind == Kind::Deployment)?;
    let deployment = snapshot.workloads.get(owner)?;
    (deployment.replicas == 1 || deployment.surged_for.is_some()).then_some((owner, deployment))
}

/// What rules a second pod out.
pub fn obstacle(snapshot: &Snapshot, pod: &Pod, deployment: &Owner) -> Option<String> {
    let autoscaler = snapshot.autoscalers.iter().find(|(_, target)| *target == deployment);
    let volume = || snapshot.volumes_of(pod).find(|(_, volume)| volume.single_writer);
    (autoscaler.map(|(name, _)| format!("autoscaler {name} sets its replicas")))
        .or_else(|| volume().map(|(name, _)| format!("its volume {name} takes a single writer")))
}
