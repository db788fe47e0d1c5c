//! Reading a PodDisruptionBudget: "not yet" as against "never".

use std::collections::BTreeSet;

use super::pod_action::Blocker;
use super::{Policy, surge};
use crate::finding::Check;
use crate::kube::{Demand, DisruptionBudget, ObjectName, Owner, Pod, PodPhase, Snapshot};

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
    // Its own workload mostly has enough, which spares a search of the namespace for every pod.
    let are_too_few = |needs_all: &dyn Fn(usize) -> bool| {
        let siblings = snapshot.workload_of(pod).into_iter().flat_map(|it| snapshot.live_pods(it));
        needs_all(siblings.filter(|other| budget.covers(other)).count() + extra)
            && needs_all(expected_pods(snapshot, pod, budget) + extra)
    };
    match budget.demand {
        Demand::Nothing => false,
        Demand::Available(needed) => are_too_few(&|pods| needed >= pods),
        // These two forms are shares of a controller's scale.
        Demand::AvailablePercent(percent) => {
            pod.controller.is_none() || are_too_few(&|pods| (pods * percent).div_ceil(100) >= pods)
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

/// Whether something may move the pod or lift its budget, once it sees the cordon or a request for an eviction.
pub(super) fn has_operator(snapshot: &Snapshot, pod: &Pod, budget: &DisruptionBudget) -> bool {
    // Some databases' operators set no owner, and move the guarded role to another instance.
    let has_understudy = |owner| snapshot.live_pods(owner).any(|other| !budget.covers(other));
    budget.has_owner
        || snapshot.owners(pod).any(Owner::is_custom)
        || pod.serves_storage()
        || snapshot.workload_of(pod).is_some_and(has_understudy)
}

/// Why `budget` keeps `pod` for now.
pub fn explain(
    snapshot: &Snapshot,
    pod: &Pod,
    (name, budget): (&ObjectName, &DisruptionBudget),
    policy: &Policy,
) -> Blocker {
    let DisruptionBudget { healthy, needed, .. } = budget;
    let subject = snapshot.subject(pod);
    let allow_downtime = format!("`drain.workloads: [{{name: {subject}, allowDowntime: true}}]`");
    let surge_to_come = surge::wanted(snapshot, pod, policy).is_some_and(|(owner, deployment)| {
        deployment.surge.is_none() && surge::obstacle(snapshot, pod, owner, policy).is_none()
    });
    if !never_allows(snapshot, pod, budget, usize::from(surge_to_come)) {
        if !pod.ready && budget.refuses(pod) {
            let cause = format!(
                "is not ready, but is still protected by PodDisruptionBudget {name}: {healthy} healthy, {needed} needed"
            );
            let remedy = format!(
                "fix its workload, give the PodDisruptionBudget `unhealthyPodEvictionPolicy: AlwaysAllow`, or set {allow_downtime}"
            );
            return Blocker { remedy, ..Blocker::passing(snapshot, pod, cause) };
        }
        let cause = match healthy > needed {
            true => format!("is waiting for other evictions under PodDisruptionBudget {name}"),
            false => format!(
                "is protected for now by PodDisruptionBudget {name}: {healthy} healthy, {needed} needed"
            ),
        };
        let remedy = format!("kubectl -n {} describe pdb {}", name.namespace, name.name);
        return Blocker { remedy, ..Blocker::passing(snapshot, pod, cause) };
    }
    if has_operator(snapshot, pod, budget) {
        let cause = format!(
            "is protected by PodDisruptionBudget {name} until its operator reacts to the cordon or the eviction"
        );
        return Blocker {
            check: Some(Check::BudgetNeedsOperator),
            remedy: format!(
                "check that its operator moves it; if it cannot, add a replica or set {allow_downtime}"
            ),
            ..Blocker::passing(snapshot, pod, cause)
        };
    }
    let remedy =
        format!("add a replica, relax PodDisruptionBudget {name}, or set {allow_downtime}");
    Blocker::passing(
        snapshot,
        pod,
        format!(
            "can never be evicted under PodDisruptionBudget {name}, even with every pod healthy"
        ),
    )
    .lasting(Check::BudgetNeverAllows, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::{Kind, Selector};

    #[test]
    fn a_budget_that_one_workload_cannot_satisfy_may_be_satisfied_by_the_others_under_it() {
        let pod = |name: &str, set: &str| Pod {
            name: ObjectName::new("a", name),
            controller: Some(Owner { kind: Kind::StatefulSet, name: ObjectName::new("a", set) }),
            phase: PodPhase::Running,
            ready: true,
            ..Pod::default()
        };
        let mut snapshot = Snapshot::default();
        for (name, set) in [("db-0", "db"), ("db-1", "db"), ("arbiter-0", "arbiter")] {
            snapshot.pods.insert(pod(name, set));
        }
        let never = |demand| {
            let selector = Some(Selector::default());
            let budget = DisruptionBudget { selector, demand, ..Default::default() };
            never_allows(&snapshot, &pod("db-0", "db"), &budget, 0)
        };
        assert_eq!([1, 2, 3].map(Demand::Available).map(never), [false, false, true]);
        assert_eq!([50, 66, 67].map(Demand::AvailablePercent).map(never), [false, false, true]);
    }
}
