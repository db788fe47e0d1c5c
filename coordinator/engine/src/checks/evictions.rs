//! What the eviction of one pod would run into, and what it would cost.

use super::{Check, Found, Severity};
use crate::NodeName;
use crate::drain::{Policy, budget, surge};
use crate::kube::{Kind, Owner, Pod, Snapshot};

pub(super) const JOB_RIGHTS: &str =
    "let noderoll list and watch Jobs and CronJobs, as examples/rbac does";

pub(super) fn guard(
    snapshot: &Snapshot,
    pod: &Pod,
    node: &NodeName,
    policy: &Policy,
    found: &mut Found,
) {
    // A budget that allows an eviction now is in no one's way.
    let Some(&(name, budget)) =
        budget::guarding(snapshot, pod).first().filter(|(_, budget)| budget.refuses(pod))
    else {
        return;
    };
    let blocker = budget::explain(snapshot, pod, (name, budget), policy);
    if blocker.check.is_none() && surge::wanted(snapshot, pod, policy).is_some() {
        return;
    }
    let severity = if blocker.waiting_helps { Severity::Warning } else { Severity::Blocker };
    found.add(severity, blocker.check.unwrap_or(Check::BudgetExhausted), name, node, || {
        (blocker.to_string(), blocker.remedy.clone())
    });
}

pub(super) fn downtime(
    snapshot: &Snapshot,
    pod: &Pod,
    node: &NodeName,
    policy: &Policy,
    found: &mut Found,
) {
    let Some(owner) = snapshot.workload_of(pod).filter(|_| !pod.runs_once) else {
        return;
    };
    if policy.says(snapshot, pod, |rule| rule.allow_downtime)
        || snapshot.live_pods(owner).any(|other| other.ready && other.node != pod.node)
    {
        return;
    }
    let (check, message, remedy) = match surge::wanted(snapshot, pod, policy) {
        Some(_) => {
            let Some(obstacle) = surge::obstacle(snapshot, pod, owner, policy) else { return };
            (
                Check::SurgeRuledOut,
                format!(
                    "{owner} cannot be given a second pod, since {obstacle}; it is down while it moves"
                ),
                "run a second replica, or roll when it may be down",
            )
        }
        None if snapshot.live_pods(owner).count() == 1 => {
            let remedy = "run a second replica with pod anti-affinity; for a Deployment, `drain.singleReplica: Surge` works too";
            (
                Check::SingleReplica,
                format!("{owner} has one replica, and is down while it moves"),
                remedy,
            )
        }
        None => (
            Check::AllReplicasOnOneNode,
            format!("{owner} has no ready replica outside {node}"),
            "spread it with pod anti-affinity, and give it a PodDisruptionBudget",
        ),
    };
    found.add(Severity::Warning, check, &owner.name, node, || (message, remedy.to_owned()));
}

/// A pod that runs to completion, and that nothing is known to run again.
pub(super) fn lost_work(snapshot: &Snapshot, pod: &Pod, node: &NodeName, found: &mut Found) {
    let Some(owner) = pod.controller.as_ref().filter(|_| pod.runs_once) else { return };
    let subject = snapshot.subject(pod);
    let wait = || {
        format!(
            "let it finish with `drain.workloads: [{{name: {subject}, waitForCompletion: true}}]`"
        )
    };
    let words = match snapshot.workloads.get(owner) {
        Some(job) if job.has_no_retry_left => (
            format!(
                "{owner} has no retry left under its `backoffLimit`, so an eviction fails it for good"
            ),
            wait(),
        ),
        None if owner.kind == Kind::Job && snapshot.forbidden.contains("jobs") => (
            format!(
                "noderoll may not read {owner}, so it cannot tell whether that survives an eviction"
            ),
            JOB_RIGHTS.into(),
        ),
        // A budget shows that its operator expects evictions, and has a way to meet them.
        None if owner.is_custom()
            && !pod.serves_storage()
            && budget::guarding(snapshot, pod).is_empty() =>
        {
            (
                format!("{owner} runs pod {} once, so an eviction may fail it for good", pod.name),
                wait(),
            )
        }
        _ => return,
    };
    found.add(Severity::Warning, Check::JobFails, subject, node, || words);
}

/// A StatefulSet that goes in order makes no pod after one that is not ready.
pub(super) fn lost_turn(snapshot: &Snapshot, pod: &Pod, node: &NodeName, found: &mut Found) {
    let is_stuck = |owner: &&Owner| {
        snapshot
            .workloads
            .get(owner)
            .is_some_and(|it| it.is_ordered && snapshot.ready_pods(owner) < it.replicas)
    };
    let Some(owner) = pod.controller.as_ref().filter(is_stuck) else { return };
    let ordinal = |pod: &Pod| pod.name.name.rsplit('-').next()?.parse::<u32>().ok();
    if let Some(earlier) =
        snapshot.live_pods(owner).find(|it| !it.ready && ordinal(it) < ordinal(pod))
    {
        found.add(Severity::Warning, Check::NotMadeAgain, &owner.name, node, || {
            let message = format!(
                "{owner} would not recreate pod {} while {} is not ready",
                pod.name, earlier.name
            );
            (
                message,
                format!(
                    "fix that first: kubectl -n {} describe pod {}",
                    earlier.name.namespace, earlier.name.name
                ),
            )
        });
    }
}
