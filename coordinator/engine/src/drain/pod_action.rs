//! What a drain does with one pod. The order of the questions is kubectl's.

use std::fmt;

use jiff::Timestamp;

use super::{Policy, budget, scratch};
use crate::HumanDuration;
use crate::finding::Check;
use crate::kube::{ObjectName, Owner, Pod, PodPhase, Snapshot};

/// Past a pod's grace period. A kubelet that cannot be reached confirms nothing, so waiting longer would not help.
const UNREACHABLE_PATIENCE: HumanDuration = HumanDuration::seconds(1);
/// Past the same. A finalizer gets time for its work, but its stopped pod has nothing left to lose.
const FINALIZER_PATIENCE: HumanDuration = HumanDuration::minutes(1);

pub(super) const EVICTING: &str = "is being evicted";
pub(super) const STOPPING: &str = "is stopping";

#[derive(Debug, PartialEq)]
pub enum PodAction {
    Stays,
    /// It is left to run to its end.
    Completes,
    Evicted,
    /// Removed without asking its budget.
    Deleted,
    /// Nothing on the node is evicted while such a pod is there.
    Refused(Blocker),
}

/// Why a pod or a volume is still on the node.
#[derive(Clone, Debug, PartialEq)]
pub struct Blocker {
    pub check: Option<Check>,
    pub object: String,
    pub owner: Option<Owner>,
    pub cause: String,
    pub waiting_helps: bool,
    pub remedy: String,
}

impl Blocker {
    pub(super) fn passing(snapshot: &Snapshot, pod: &Pod, cause: impl Into<String>) -> Self {
        let ObjectName { namespace, name } = &pod.name;
        Self {
            check: None,
            object: format!("pod {}", pod.name),
            owner: snapshot.workload_of(pod).cloned(),
            cause: cause.into(),
            waiting_helps: true,
            remedy: format!("kubectl -n {namespace} describe pod {name}"),
        }
    }

    /// Whether the pod is simply on its way.
    pub fn is_routine(&self) -> bool {
        [EVICTING, STOPPING].contains(&self.cause.as_str())
    }

    pub(super) fn lasting(self, check: Check, remedy: impl Into<String>) -> Self {
        Self { check: Some(check), waiting_helps: false, remedy: remedy.into(), ..self }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = self.owner.as_ref().map(|owner| format!(" of {owner}")).unwrap_or_default();
        write!(f, "{}{owner}, which {}", self.object, self.cause)
    }
}

pub fn pod_action(snapshot: &Snapshot, pod: &Pod, policy: &Policy, now: Timestamp) -> PodAction {
    let unselected =
        policy.kubectl.pod_selector.as_ref().is_some_and(|selector| !selector.matches(&pod.labels));
    if !policy.enabled
        || unselected
        || pod.labels.contains_key(super::INSTALL_LABEL)
        || given_up_at(snapshot, pod, policy).is_some_and(|at| at <= now)
        || policy.says(snapshot, pod, |rule| rule.skip)
    {
        return PodAction::Stays;
    }
    if pod.phase == PodPhase::Finished {
        return if pod.mirror { PodAction::Stays } else { removal(snapshot, pod, policy) };
    }
    let refuse = |check, cause: &str, remedy: String| {
        PodAction::Refused(Blocker::passing(snapshot, pod, cause).lasting(check, remedy))
    };
    let may_lose_it = policy.delete_unmanaged_pods
        || pod.labels.contains_key(super::PROBE_LABEL)
        || policy.waives_for(snapshot, pod, Check::UnmanagedPod);
    let force = || {
        "give it a controller, or accept its loss with `drain.deleteUnmanagedPods` (--force)"
            .to_owned()
    };
    match pod
        .controller
        .as_ref()
        .filter(|_| pod.is_daemon())
        .map(|owner| snapshot.workloads.contains_key(owner))
    {
        Some(true) if policy.kubectl.refuse_daemons => {
            return refuse(
                Check::DaemonSet,
                "would only be recreated on this node",
                "leave it there with --ignore-daemonsets".into(),
            );
        }
        Some(true) => return PodAction::Stays,
        Some(false) if !may_lose_it => {
            return refuse(
                Check::UnmanagedPod,
                "has outlived its DaemonSet, so nothing would replace it",
                force(),
            );
        }
        Some(false) | None => {}
    }
    if pod.mirror {
        return PodAction::Stays;
    }
    if policy.says(snapshot, pod, |rule| rule.wait_for_completion) {
        return PodAction::Completes;
    }
    let may_lose_data = policy.delete_empty_dir_data
        || policy.waives_for(snapshot, pod, Check::EmptyDir)
        || policy.says(snapshot, pod, |rule| rule.delete_empty_dir_data);
    let data = if may_lose_data { Vec::new() } else { scratch::volumes_with_data(pod) };
    if !data.is_empty() {
        let subject = snapshot.subject(pod);
        let remedy = format!(
            "accept that with `drain.workloads: [{{name: {subject}, deleteEmptyDirData: true}}]` (--delete-emptydir-data), \
             or annotate its pods `{}: {}`",
            scratch::SAFE_VOLUMES,
            data.join(",")
        );
        return refuse(
            Check::EmptyDir,
            &format!("would lose its emptyDir data in {}", data.join(", ")),
            remedy,
        );
    }
    if pod.controller.is_none() && !may_lose_it {
        return refuse(
            Check::UnmanagedPod,
            "has no controller, so nothing would replace it",
            force(),
        );
    }
    removal(snapshot, pod, policy)
}

fn removal(snapshot: &Snapshot, pod: &Pod, policy: &Policy) -> PodAction {
    let budgets = budget::guarding(snapshot, pod);
    let downtime_allowed = policy.says(snapshot, pod, |rule| rule.allow_downtime);
    match budgets[..] {
        _ if policy.kubectl.disable_eviction => PodAction::Deleted,
        [] => PodAction::Evicted,
        [(name, budget)] => {
            let overruled = downtime_allowed || policy.waives(Check::BudgetNeverAllows, name);
            let serves_nothing = downtime_allowed && !pod.ready && budget.refuses(pod);
            if serves_nothing || overruled && budget::never_allows(snapshot, pod, budget, 0) {
                PodAction::Deleted
            } else {
                PodAction::Evicted
            }
        }
        _ if downtime_allowed || policy.waives_for(snapshot, pod, Check::OverlappingBudgets) => {
            PodAction::Deleted
        }
        _ => {
            let names: Vec<_> = budgets.iter().map(|(name, _)| name.to_string()).collect();
            let cause = format!(
                "matches the PodDisruptionBudgets {}, and Kubernetes cannot evict a pod that matches more than one",
                names.join(" and ")
            );
            PodAction::Refused(Blocker::passing(snapshot, pod, cause).lasting(
                Check::OverlappingBudgets,
                "narrow their selectors, or delete all but one",
            ))
        }
    }
}

/// When the drain stops waiting for a pod that was told to stop.
pub(super) fn given_up_at(snapshot: &Snapshot, pod: &Pod, policy: &Policy) -> Option<Timestamp> {
    let due_to_end = pod.due_to_end?;
    let patience = policy
        .kubectl
        .skip_wait_after
        .or(is_out_of_reach(snapshot, pod).then_some(UNREACHABLE_PATIENCE))
        .or(pod.is_only_held_by_finalizers().then_some(FINALIZER_PATIENCE))?;
    Some(patience.after(due_to_end))
}

fn is_out_of_reach(snapshot: &Snapshot, pod: &Pod) -> bool {
    pod.node.as_ref().and_then(|node| snapshot.nodes.get(node)).is_some_and(|node| node.unreachable)
}
