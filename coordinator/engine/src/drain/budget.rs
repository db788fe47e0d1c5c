//! Reading a PodDisruptionBudget: "not yet" as against "never".

use std::collections::BTreeSet;

use super::fate::Blocker;
use super::{Policy, surge};
use crate::checks::Check;
use crate::cluster::{Demand, DisruptionBudget, ObjectName, Pod, PodPhase, Snapshot};

/// The budgets that the API server would consult. It lets a pod that is not running go unasked.
pub fn guarding<'a>(
    snapshot: &'a Snapshot,
    pod: &'a Pod,
) -> Vec<(&'a ObjectName, &'a DisruptionBudget)> {
    if pod.phase != PodPhase::Running || pod.due_to_end.is_some() {
        return Vec::new();
    }
    snapshot.budgets.covering(pod)
}

/// Whether it would refuse even with every pod healthy, and `extra` more of them.
pub(super) fn never_allows(
    snapshot: &Snapshot,
    pod: &Pod,
    budget: &DisruptionBudget,
    extra: usize,
) -> bool {
    if !pod.ready && budget.lets_unready_pods_go {
        return false;
    }
    let expected = || expected_pods(snapshot, pod, budget) + extra;
    match budget.demand {
        Demand::Nothing => false,
        Demand::Available(needed) => needed >= expected(),
        // These two are shares of a controller's scale.
        Demand::AvailablePercent(percent) => {
            pod.controller.is_none() || (expected() * percent).div_ceil(100) >= expected()
        }
        Demand::Unavailable { any } => pod.controller.is_none() || !any,
    }
}

/// The pods that it covers, and those that their workloads have yet to make.
fn expected_pods(snapshot: &Snapshot, pod: &Pod, budget: &DisruptionBudget) -> usize {
    let covered: Vec<_> = snapshot
        .pods
        .in_namespace(&pod.name.namespace)
        .filter(|other| other.is_live() && budget.covers(other))
        .collect();
    let owners: BTreeSet<_> =
        covered.iter().filter_map(|other| snapshot.workload_of(other)).collect();
    let missing = |owner| {
        Some(
            snapshot
                .workloads
                .get(owner)?
                .replicas
                .saturating_sub(snapshot.live_pods(owner).count()),
        )
    };
    covered.len() + owners.into_iter().filter_map(missing).sum::<usize>()
}

/// Why `budget` keeps `pod` for now.
pub fn explain(
    snapshot: &Snapshot,
    pod: &Pod,
    (name, budget): (&ObjectName, &DisruptionBudget),
    policy: &Policy,
) -> Blocker {
    let DisruptionBudget { healthy, needed, .. } = budget;
    let surge_to_come = surge::wanted(snapshot, pod, policy).is_some_and(|(owner, deployment)| {
        deployment.surged_for.is_none() && surge::obstacle(snapshot, pod, owner).is_none()
    });
    if !never_allows(snapshot, pod, budget, usize::from(surge_to_come)) {
        let cause = match healthy > needed {
            true => format!("is in line behind other evictions under budget {name}"),
            false => format!("budget {name} protects for now: {healthy} healthy, {needed} needed"),
        };
        let remedy = format!("kubectl -n {} describe pdb {}", name.namespace, name.name);
        return Blocker { remedy, ..Blocker::passing(snapshot, pod, cause) };
    }
    // A database's operator moves the guarded role to another instance, and a storage operator lifts its own budget.
    let has_understudy = snapshot
        .workload_of(pod)
        .is_some_and(|owner| snapshot.live_pods(owner).any(|other| !budget.covers(other)));
    if has_understudy || pod.serves_storage() {
        let cause = format!("budget {name} protects until its operator reacts to the cordon");
        return Blocker {
            check: Some(Check::BudgetNeedsOperator),
            ..Blocker::passing(snapshot, pod, cause)
        };
    }
    let subject = snapshot.subject(pod);
    let remedy = format!(
        "add a replica, relax budget {name}, or say `drain.workloads: [{{name: {subject}, allowDowntime: true}}]`"
    );
    Blocker::passing(
        snapshot,
        pod,
        format!("budget {name} can never let go, even with every pod healthy"),
    )
    .lasting(Check::BudgetNeverAllows, remedy)
}
