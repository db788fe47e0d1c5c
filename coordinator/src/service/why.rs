//! `noderoll why`: what blocks a node, whose that is, whether waiting helps, and the next command.

use std::collections::BTreeMap;

use anyhow::Result;
use noderoll_engine::checks::{self, Scope};
use noderoll_engine::drain::Blocker;
use noderoll_engine::finding::{Check, Severity};
use noderoll_engine::host::Mark;
use noderoll_engine::lifecycle::{NodeOperation, OutcomeKind};
use noderoll_engine::run::{OperationIndex, Run};
use noderoll_engine::spec::RolloutSpec;
use noderoll_engine::{HostId, Observed, Wait, repair, requests};
use noderoll_proto::v1::{Explanation, Reason};

use super::{Coordinator, names};
use crate::status;

impl Coordinator {
    pub async fn why(&self, name: &str) -> Result<Explanation> {
        let cache = self.state.lock().await;
        cache.infra.observe(|observed| {
            let host = names::host(&cache.runs, observed, name)?;
            Ok(explain(&host, name, &cache.runs, &cache.waits, observed))
        })
    }
}

/// Explains each unfinished operation of the host, the active one first. If there is none, it explains
/// the last run.
fn explain(
    host: &HostId,
    name: &str,
    runs: &[Run],
    waits: &BTreeMap<OperationIndex, Wait>,
    observed: &Observed<'_>,
) -> Explanation {
    let mut operations = Vec::new();
    for (index, run) in runs.iter().enumerate().rev() {
        let own = run.operations.iter().enumerate().filter(|(_, op)| op.host == *host);
        operations.extend(own.map(|(place, op)| (run, op, waits.get(&(index, place)))));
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

    let mut reasons: Vec<_> =
        operations.iter().flat_map(|(run, op, wait)| in_rollout(run, op, *wait)).collect();
    if operations.first().is_none_or(|(_, op, _)| !op.is_active()) {
        reasons.extend(next_remedy(host, name, runs, observed));
        let spec = operations.first().map(|(run, op, _)| run.meta.spec_of(op));
        reasons.extend(drain_blockers(host, name, spec.unwrap_or(&Default::default()), observed));
    }
    let refused = requests::refused(observed).filter(|request| request.host == *host);
    reasons.extend(refused.map(|request| Reason {
        what: format!("its request for {} was refused: {}", request.change, request.reason),
        whose: format!("host {}", status::name_of(host, observed)),
        waiting_helps: false,
        next_command: String::new(),
    }));
    let standings: Vec<_> = operations.iter().map(|(run, op, _)| standing(run, op)).collect();
    let summary = if standings.is_empty() {
        format!("{name} is in no rollout")
    } else {
        format!("{name}: {}", standings.join("; "))
    };
    Explanation { node: name.to_owned(), summary, reasons }
}

fn standing(run: &Run, op: &NodeOperation) -> String {
    let purpose = if op.action.removes_surge() { ", for its removal as a surge node" } else { "" };
    format!("{} in rollout {}{purpose}", status::phase(op), run.meta.name)
}

fn in_rollout(run: &Run, op: &NodeOperation, wait: Option<&Wait>) -> Vec<Reason> {
    let of_blocker = |blocker: &Blocker| Reason {
        what: format!("{} {}", blocker.object, blocker.cause),
        whose: blocker.owner.as_ref().map(ToString::to_string).unwrap_or_default(),
        waiting_helps: blocker.waiting_helps,
        next_command: blocker.remedy.clone(),
    };
    match wait {
        Some(Wait::Drain(blockers)) => blockers.iter().map(of_blocker).collect(),
        None if matches!(
            op.outcome_kind(),
            Some(OutcomeKind::Done | OutcomeKind::Unneeded | OutcomeKind::Cancelled)
        ) =>
        {
            Vec::new()
        }
        _ => {
            let status = status::node_status(run, op, wait);
            let whose = format!("rollout {}, applied by {}", run.meta.name, run.meta.applied_by);
            vec![Reason {
                what: status.detail,
                whose,
                waiting_helps: wait.is_some_and(|wait| !wait.needs_a_person()),
                next_command: status.next_command,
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
    let next_command = if waiting_helps {
        format!("to prevent that, noderoll hold {name}")
    } else {
        String::new()
    };
    Some(Reason { what, whose: "repair".into(), waiting_helps, next_command })
}

/// Finds what would stop a drain that began now.
fn drain_blockers(
    host: &HostId,
    name: &str,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> Vec<Reason> {
    let lasting = |what: &str, whose: &str, next_command| Reason {
        what: what.into(),
        whose: whose.into(),
        waiting_helps: false,
        next_command,
    };
    let mut reasons = Vec::new();
    if observed.is_marked(host, Mark::Held) {
        reasons.push(lasting("it is held", "", format!("noderoll release {name}")));
    }
    if !observed.is_connected(host) {
        reasons.push(lasting(
            "it has no connected agent",
            "",
            format!("on {name}: noderoll-agent status"),
        ));
    }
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
                let reason = lasting(&finding.message, &finding.object, finding.remedy);
                reasons.push(Reason { waiting_helps, ..reason });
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
        let (hosts, marks, probe, registry) = Default::default();
        let observed = Observed::new(now, now, &hosts, &marks, BTreeMap::new(), &probe, &registry);
        let mut waits = BTreeMap::from([((0, 0), Wait::Paused), ((0, 1), Wait::Held)]);

        let both = explain(&"h".into(), "s1", &runs, &waits, &observed);
        let commands: Vec<_> = both.reasons.iter().map(|it| it.next_command.as_str()).collect();
        assert_eq!(
            commands[..2],
            ["noderoll resume a", "noderoll release s1, or noderoll skip a s1"]
        );

        let admitted = Event::Admitted { wave: 0, lease: None, before: Default::default() };
        for event in [admitted, Event::Finished { keeps_lease: false, after: Default::default() }] {
            runs[0].operations[0].apply(event, now).unwrap();
        }
        waits.remove(&(0, 0));
        let removal = explain(&"h".into(), "s1", &runs, &waits, &observed);
        assert_eq!(removal.summary, "s1: Queued in rollout a, for its removal as a surge node");
        assert_eq!(removal.reasons[0].what, "waits for its hold to be released");
    }
}
