//! What would go wrong if these nodes were drained. `plan` and `doctor` both ask here.

mod fit;
mod others;
mod volumes;

use std::collections::BTreeMap;

use jiff::Timestamp;

pub use volumes::{LocalVolume, local_volumes};
pub(crate) use volumes::{is_system_directory, local_volumes_of};

use crate::NodeName;
use crate::drain::{self, PodAction, Policy, budget, surge};
use crate::finding::{Check, Finding, Severity};
use crate::kube::{Kind, Pod, Snapshot};

pub struct Scope<'a> {
    pub nodes: &'a [NodeName],
    pub policy: &'a Policy,
    /// Whether pods can wait for their own node to come back.
    pub nodes_return: bool,
    pub has_gate: bool,
    pub now: Timestamp,
}

/// One finding for each check and object, blockers first, without those that are waived.
pub fn findings(snapshot: &Snapshot, scope: &Scope<'_>) -> Vec<Finding> {
    let mut found = Found::default();
    let mut room = fit::Room::of(snapshot, scope);
    for node in scope.nodes {
        room.vacate();
        for pod in snapshot.pods.on(node).filter(|pod| pod.is_live()) {
            match drain::pod_action(snapshot, pod, scope.policy, scope.now) {
                PodAction::Stays | PodAction::Completes => continue,
                PodAction::Refused(blocker) => {
                    let check = blocker.check.unwrap_or(Check::UnmanagedPod);
                    found.add(Severity::Blocker, check, snapshot.subject(pod), node, || {
                        (blocker.to_string(), blocker.remedy.clone())
                    });
                }
                PodAction::Evicted => guard(snapshot, pod, node, scope.policy, &mut found),
                PodAction::Deleted => {}
            }
            downtime(snapshot, pod, node, scope.policy, &mut found);
            fit::check(snapshot, pod, node, scope, &mut room, &mut found);
        }
        for volume in local_volumes(snapshot, node).into_iter().filter(|volume| volume.in_use) {
            let message = format!(
                "volume {} is at {} on {node}, and no drain moves it",
                volume.name, volume.path
            );
            found.add(Severity::Warning, Check::LocalData, &volume.name, node, || (message, "its pod is without that data until the node is back; replicate it if that matters".into()));
        }
    }
    others::check(snapshot, scope, &mut found);
    let mut findings: Vec<_> = found
        .0
        .into_iter()
        .filter(|(key, _)| !scope.policy.waived.contains(key))
        .map(|(_, finding)| finding)
        .collect();
    findings.sort_by_key(|finding| finding.severity);
    findings
}

#[derive(Default)]
struct Found(BTreeMap<(Check, String), Finding>);

impl Found {
    /// `words` gives the message and the remedy.
    fn add(
        &mut self,
        severity: Severity,
        check: Check,
        object: &impl ToString,
        node: &NodeName,
        words: impl FnOnce() -> (String, String),
    ) {
        let finding = self.0.entry((check, object.to_string())).or_insert_with(|| {
            let (message, remedy) = words();
            Finding {
                check: check.to_string(),
                severity,
                object: object.to_string(),
                nodes: Vec::new(),
                message,
                remedy,
            }
        });
        if finding.nodes.last() != Some(node) {
            finding.nodes.push(node.clone());
        }
    }
}

fn guard(snapshot: &Snapshot, pod: &Pod, node: &NodeName, policy: &Policy, found: &mut Found) {
    // A budget that allows an eviction now is in no one's way.
    let Some(&(name, budget)) =
        budget::guarding(snapshot, pod).first().filter(|(_, budget)| budget.allowed == 0)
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

fn downtime(snapshot: &Snapshot, pod: &Pod, node: &NodeName, policy: &Policy, found: &mut Found) {
    let Some(owner) = snapshot.workload_of(pod).filter(|owner| owner.kind != Kind::Job) else {
        return;
    };
    if policy.says(snapshot, pod, |rule| rule.allow_downtime)
        || snapshot.live_pods(owner).any(|other| other.ready && other.node != pod.node)
    {
        return;
    }
    let (check, message, remedy) = match surge::wanted(snapshot, pod, policy) {
        Some(_) => {
            let Some(obstacle) = surge::obstacle(snapshot, pod, owner) else { return };
            (
                Check::SurgeRuledOut,
                format!(
                    "{owner} cannot be given a second pod, since {obstacle}; it is down while it moves"
                ),
                "run a second replica, or roll when it may be down",
            )
        }
        None if snapshot.live_pods(owner).count() == 1 => {
            let remedy = "run a second replica with pod anti-affinity; for a Deployment, `drain.singleReplica: Surge` also serves";
            (
                Check::SingleReplica,
                format!("{owner} has one replica, and is down while it moves"),
                remedy,
            )
        }
        None => (
            Check::AllReplicasOnOneNode,
            format!("{owner} has no ready replica outside {node}"),
            "spread it with pod anti-affinity, and give it a disruption budget",
        ),
    };
    found.add(Severity::Warning, check, &owner.name, node, || (message, remedy.to_owned()));
}
