//! `noderoll why`: what blocks a node, whose that is, whether waiting helps, and the next command.

use anyhow::Result;
use noderoll_engine::advice::{noderoll, on_host};
use noderoll_engine::checks::{self, Scope};
use noderoll_engine::drain::Blocker;
use noderoll_engine::finding::{Check, Severity};
use noderoll_engine::host::Mark;
use noderoll_engine::lifecycle::{NodeOperation, OutcomeKind};
use noderoll_engine::run::{OperationIndex, Run};
use noderoll_engine::spec::RolloutSpec;
use noderoll_engine::{Advice, HostId, Observed, Wait, node_patch, repair, requests};
use noderoll_proto::v1::{Explanation, Reason};

use super::diagnosis::Subject;
use super::{Coordinator, names};
use crate::state::{Cache, MarkNotes};
use crate::status;

impl Coordinator {
    pub async fn why(&self, name: &str, with_journals: bool) -> Result<Explanation> {
        let cache = self.state.lock().await;
        let host = names::host_in(&cache, name)?;
        let mut explanation = explain(&cache, &host, name);
        let op = operations_of(&host, &cache.runs).first().map(|(_, op, _)| *op);
        let subject = Subject::of(&cache, &host, op);
        drop(cache);
        if let Some(subject) = subject {
            self.diagnose(&subject, with_journals, &mut explanation).await;
        }
        Ok(explanation)
    }
}

/// Lists each unfinished operation of the host, the active one first. If there is none, it lists those of the last run.
fn operations_of<'a>(
    host: &HostId,
    runs: &'a [Run],
) -> Vec<(&'a Run, &'a NodeOperation, OperationIndex)> {
    let mut operations = Vec::new();
    for (index, run) in runs.iter().enumerate().rev() {
        let own = run.operations.iter().enumerate().filter(|(_, op)| op.host == *host);
        operations.extend(own.map(|(place, op)| (run, op, (index, place))));
    }
    let is_open = |run: &Run, op: &NodeOperation| {
        !op.is_finished() || op.lease.is_some() || op.has_failed() && run.is_unfinished()
    };
    if operations.iter().any(|(run, op, _)| is_open(run, op)) {
        operations.retain(|(run, op, _)| is_open(run, op));
        operations.sort_by_key(|(_, op, _)| (!op.is_active(), op.lease.is_none()));
    } else if let Some(newest) = operations.first().map(|(run, ..)| run.meta.id()) {
        operations.retain(|(run, ..)| run.meta.id() == newest);
    }
    operations
}

fn explain(cache: &Cache, host: &HostId, name: &str) -> Explanation {
    let operations = operations_of(host, &cache.runs);
    let mut reasons: Vec<_> =
        operations.iter().flat_map(|(.., index)| in_rollout(cache, *index)).collect();
    if operations.first().is_none_or(|(_, op, _)| !op.is_active()) {
        let spec = operations.first().map(|(run, op, _)| run.meta.spec_of(op));
        cache.infra.observe(|observed| {
            reasons.extend(next_remedy(host, name, &cache.runs, observed));
            reasons.extend(of_host(host, name, &cache.infra.mark_notes, observed));
            reasons.extend(drain_blockers(host, spec.unwrap_or(&Default::default()), observed));
        });
    }
    cache.infra.observe(|observed| {
        let refused = requests::refused(observed).filter(|request| request.host == *host);
        reasons.extend(refused.map(|request| Reason {
            what: format!("its request for {} was refused: {}", request.change, request.reason),
            whose: format!("host {}", status::name_of(host, observed)),
            ..Reason::default()
        }));
    });
    let standings: Vec<_> = operations.iter().map(|(run, op, _)| standing(run, op)).collect();
    let summary = if standings.is_empty() {
        format!("{name} is in no rollout")
    } else {
        format!("{name}: {}", standings.join("; "))
    };
    let failed_in = operations.iter().filter(|(_, op, _)| op.has_failed());
    let workloads_down =
        failed_in.flat_map(|(run, ..)| status::workloads_down(cache, run)).collect();
    Explanation {
        node: name.to_owned(),
        summary,
        reasons,
        workloads_down,
        ..Explanation::default()
    }
}

/// Returns a reason for which waiting does not help.
fn reason(what: impl Into<String>, Advice { fix, commands }: Advice) -> Reason {
    let mut commands = commands.into_iter();
    Reason {
        what: what.into(),
        fix,
        next_command: commands.next().unwrap_or_default(),
        other_commands: commands.collect(),
        ..Reason::default()
    }
}

fn standing(run: &Run, op: &NodeOperation) -> String {
    let purpose = if op.action.removes_surge() { ", for its removal as a surge node" } else { "" };
    format!("{} in rollout {}{purpose}", status::phase(op), run.meta.name)
}

fn in_rollout(cache: &Cache, index: OperationIndex) -> Vec<Reason> {
    let run = &cache.runs[index.0];
    let (op, wait) = (&run.operations[index.1], cache.standing.waits.get(&index));
    let status = status::timed_status(cache, index);
    let of_blocker = |blocker: &Blocker| Reason {
        whose: blocker.owner.as_ref().map(ToString::to_string).unwrap_or_default(),
        waiting_helps: blocker.waiting_helps,
        waiting_since: status.waiting_since.clone(),
        ..reason(
            format!("{} {}", blocker.object, blocker.cause),
            Advice::of_remedy(&blocker.remedy),
        )
    };
    match (wait, op.outcome_kind()) {
        (Some(Wait::Drain(blockers)), _) => blockers.iter().map(of_blocker).collect(),
        (None, Some(OutcomeKind::Done | OutcomeKind::Unneeded | OutcomeKind::Cancelled)) => {
            Vec::new()
        }
        _ => {
            let mut commands = [vec![status.next_command], status.other_commands].concat();
            if !status::is_newest(&cache.runs, index.0) {
                commands.retain(|it| {
                    !it.starts_with("noderoll retry") && !it.starts_with("noderoll skip")
                });
            }
            vec![Reason {
                whose: format!("rollout {}, applied by {}", run.meta.name, run.meta.applied_by),
                waiting_helps: wait.is_some_and(|wait| !wait.needs_a_person()),
                waiting_since: status.waiting_since,
                times_out_at: status.times_out_at,
                ..reason(status.detail, Advice { fix: status.fix, commands })
            }]
        }
    }
}

/// What repair will do for a node that is down.
fn next_remedy(host: &HostId, name: &str, runs: &[Run], observed: &Observed<'_>) -> Option<Reason> {
    let pool = observed.registry.machines.get(host).and_then(|machine| machine.pool.as_ref());
    let pool = pool.and_then(|pool| observed.registry.pools.get(pool));
    let replacement = pool.and_then(|pool| repair::replacement(host, &pool.spec, runs, observed));
    let (what, waiting_helps) = match (repair::countdown(host, runs, observed), replacement) {
        (Some(Ok(at)), _) => (format!("it is NotReady, and its repair begins at {at:.0}"), true),
        (_, Some(Ok(at))) => (format!("it is down, and is to be replaced at {at:.0}"), true),
        (Some(Err(spared)), _) | (_, Some(Err(spared))) => {
            (format!("it is down, and no repair will begin: {spared}"), false)
        }
        (None, None) => return None,
    };
    let hold = Advice::run([noderoll(&["hold", name])]).after("to prevent that, hold the node");
    let advice = if waiting_helps { hold } else { Advice::default() };
    Some(Reason { whose: "repair".into(), waiting_helps, ..reason(what, advice) })
}

/// Finds what keeps every rollout from the host.
fn of_host(host: &HostId, name: &str, notes: &MarkNotes, observed: &Observed<'_>) -> Vec<Reason> {
    let by =
        |mark| notes.of(host, mark, observed).map(|by| format!(" by {by}")).unwrap_or_default();
    let node = observed.node_of(host).map(|(_, node)| node);
    let mut reasons = Vec::new();
    if observed.is_marked(host, Mark::Held) {
        let release = Advice::run([noderoll(&["release", name])]);
        reasons.push(reason(format!("it is held{}", by(Mark::Held)), release));
    }
    if observed.is_marked(host, Mark::WrittenOff) {
        reasons
            .push(reason(format!("it was written off{}", by(Mark::WrittenOff)), Advice::default()));
    }
    if node.is_some_and(|node| node.unschedulable && node_patch::is_quarantined(node)) {
        reasons.push(reason("it is quarantined", Advice::run([noderoll(&["uncordon", name])])));
    }
    if !observed.is_connected(host) {
        let address =
            node.map_or(name.rsplit('/').next().unwrap_or(name), |node| node.name.as_str());
        let status = on_host(address, &["systemctl", "status", "noderoll-agent"]);
        reasons.push(reason("it has no connected agent", Advice::run([status])));
    }
    reasons
}

/// Finds what would stop a drain that began now.
fn drain_blockers(host: &HostId, spec: &RolloutSpec, observed: &Observed<'_>) -> Vec<Reason> {
    let mut reasons = Vec::new();
    for (cluster, view) in &observed.clusters {
        let nodes: Vec<_> = view
            .snapshot
            .nodes
            .values()
            .filter(|node| observed.host_of(cluster, node) == *host)
            .map(|node| node.name.clone())
            .collect();
        let policy = observed.drain_policy(cluster, spec);
        let scope = Scope::one_at_a_time(&nodes, &policy, observed.now);
        for finding in checks::findings(view.snapshot, &scope) {
            let waiting_helps = finding.check == Check::BudgetExhausted.to_string();
            if waiting_helps || finding.severity == Severity::Blocker {
                let reason = reason(finding.message, Advice::of_remedy(&finding.remedy));
                reasons.push(Reason { waiting_helps, whose: finding.object, ..reason });
            }
        }
    }
    reasons
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use noderoll_engine::lifecycle::Source;
    use noderoll_engine::lifecycle::{Action, Event, Removal};

    use super::*;

    #[test]
    fn a_surge_node_is_explained_by_its_removal_once_it_has_been_added() {
        let op = |action| NodeOperation::new("h".into(), action, &"c".into(), &"s1".into());
        let now = Timestamp::UNIX_EPOCH;
        let operations = vec![op(Action::Add(Source::Surge)), op(Action::Remove(Removal::Surge))];
        let mut runs = [Run::new("a".into(), 1, Default::default(), operations, "admin", now)];
        let standings = |runs: &[Run]| {
            let operations = operations_of(&"h".into(), runs);
            operations.iter().map(|(run, op, _)| standing(run, op)).collect::<Vec<_>>()
        };
        let removal = "Queued in rollout a, for its removal as a surge node";
        assert_eq!(standings(&runs), ["Queued in rollout a", removal]);

        let admitted = Event::Admitted { wave: Some(0), lease: None, before: Default::default() };
        for event in [admitted, Event::Finished { keeps_lease: false, after: Default::default() }] {
            runs[0].operations[0].apply(event, now).unwrap();
        }
        assert_eq!(standings(&runs), [removal]);
    }
}
