//! `noderoll why`: what blocks a node, whose that is, whether waiting helps, and the next command.

use std::collections::BTreeMap;

use anyhow::Result;
use noderoll_engine::admit::Slot;
use noderoll_engine::checks::{self, Scope, Severity};
use noderoll_engine::drain::{Blocker, Policy};
use noderoll_engine::host::Mark;
use noderoll_engine::rollout::{Part, Rollout, Stage, Turn, Verdict};
use noderoll_engine::{HostId, Wait, World};
use noderoll_proto::v1::{Explanation, Reason};

use super::{Coordinator, names};
use crate::status;

impl Coordinator {
    pub async fn why(&self, name: &str) -> Result<Explanation> {
        let cache = self.state.lock().await;
        cache.infra.observe(|world| {
            let host = names::host(&cache.rollouts, world, name)?;
            Ok(explain(&host, name, &cache.rollouts, &cache.waits, world))
        })
    }
}

/// Explains each unfinished turn of the host, the active one first. If there is none, it explains
/// the last run.
fn explain(
    host: &HostId,
    name: &str,
    rollouts: &[Rollout],
    waits: &BTreeMap<Slot, Wait>,
    world: &World<'_>,
) -> Explanation {
    let mut turns = Vec::new();
    for (index, rollout) in rollouts.iter().enumerate().rev() {
        let own = rollout.turns.iter().enumerate().filter(|(_, turn)| turn.host == *host);
        turns.extend(own.map(|(place, turn)| (rollout, turn, waits.get(&(index, place)))));
    }
    let is_open = |rollout: &Rollout, turn: &Turn| {
        turn.stage != Stage::Ended
            || turn.lease.is_some()
            || turn.has_failed() && rollout.is_unfinished()
    };
    if turns.iter().any(|(rollout, turn, _)| is_open(rollout, turn)) {
        turns.retain(|(rollout, turn, _)| is_open(rollout, turn));
        turns.sort_by_key(|(_, turn, _)| (turn.stage != Stage::Active, turn.lease.is_none()));
    } else if let Some(newest) = turns.first().map(|(rollout, ..)| rollout.header.id()) {
        turns.retain(|(rollout, ..)| rollout.header.id() == newest);
    }

    let mut reasons: Vec<_> =
        turns.iter().flat_map(|(rollout, turn, wait)| in_rollout(rollout, turn, *wait)).collect();
    if turns.first().is_none_or(|(_, turn, _)| turn.stage != Stage::Active) {
        let policy =
            turns.first().map(|(rollout, turn, _)| rollout.header.spec_of(turn).drain_policy());
        reasons.extend(drain_blockers(host, name, &policy.unwrap_or_default(), world));
    }
    let standings: Vec<_> =
        turns.iter().map(|(rollout, turn, _)| standing(rollout, turn)).collect();
    let summary = if standings.is_empty() {
        format!("{name} is in no rollout")
    } else {
        format!("{name}: {}", standings.join("; "))
    };
    Explanation { node: name.to_owned(), summary, reasons }
}

fn standing(rollout: &Rollout, turn: &Turn) -> String {
    let purpose = if turn.part == Part::Unsurge { ", for its removal as a surge node" } else { "" };
    format!("{} in rollout {}{purpose}", status::phase(turn), rollout.header.name)
}

fn in_rollout(rollout: &Rollout, turn: &Turn, wait: Option<&Wait>) -> Vec<Reason> {
    let of_blocker = |blocker: &Blocker| Reason {
        what: format!("{} {}", blocker.object, blocker.cause),
        whose: blocker.owner.as_ref().map(ToString::to_string).unwrap_or_default(),
        waiting_helps: blocker.waiting_helps,
        next_command: blocker.remedy.clone(),
    };
    match wait {
        Some(Wait::Drain(blockers)) => blockers.iter().map(of_blocker).collect(),
        None if matches!(
            turn.verdict(),
            Some(Verdict::Done | Verdict::Unneeded | Verdict::Cancelled)
        ) =>
        {
            Vec::new()
        }
        _ => {
            let status = status::node_status(rollout, turn, wait);
            let whose = format!(
                "rollout {}, applied by {}",
                rollout.header.name, rollout.header.applied_by
            );
            vec![Reason {
                what: status.detail,
                whose,
                waiting_helps: wait.is_some_and(|wait| !wait.needs_a_person()),
                next_command: status.next_command,
            }]
        }
    }
}

/// Finds what would stop a drain that began now.
fn drain_blockers(host: &HostId, name: &str, policy: &Policy, world: &World<'_>) -> Vec<Reason> {
    let lasting = |what: &str, whose: &str, next_command| Reason {
        what: what.into(),
        whose: whose.into(),
        waiting_helps: false,
        next_command,
    };
    let mut reasons = Vec::new();
    if world.is_marked(host, Mark::Held) {
        reasons.push(lasting("it is held", "", format!("noderoll release {name}")));
    }
    if !world.is_connected(host) {
        reasons.push(lasting(
            "it has no connected agent",
            "",
            format!("on {name}: noderoll-agent status"),
        ));
    }
    for (cluster, view) in &world.clusters {
        let nodes: Vec<_> = view
            .snapshot
            .nodes
            .values()
            .filter(|node| world.host_of(cluster, node) == *host)
            .map(|node| node.name.clone())
            .collect();
        let findings = checks::findings(
            view.snapshot,
            &Scope { nodes: &nodes, policy, nodes_return: true, has_gate: true, now: world.now },
        );
        let blockers = findings.into_iter().filter(|finding| finding.severity == Severity::Blocker);
        reasons.extend(
            blockers.map(|finding| lasting(&finding.message, &finding.object, finding.remedy)),
        );
    }
    reasons
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use noderoll_engine::rollout::{Ending, Identity};

    use super::*;

    #[test]
    fn a_surge_node_is_explained_by_its_removal_once_it_has_been_added() {
        let origin = Identity { name: "s1".into(), ..Identity::default() };
        let turn =
            |part| Turn { host: "h".into(), part, origin: origin.clone(), ..Turn::default() };
        let now = Timestamp::UNIX_EPOCH;
        let turns = vec![turn(Part::Supply), turn(Part::Unsurge)];
        let mut runs = [Rollout::new("a".into(), 1, Default::default(), turns, "admin", now)];
        let (hosts, marks, survey, estate) = Default::default();
        let world = World::new(now, now, &hosts, &marks, BTreeMap::new(), &survey, &estate);
        let mut waits = BTreeMap::from([((0, 0), Wait::Paused), ((0, 1), Wait::Held)]);

        let both = explain(&"h".into(), "s1", &runs, &waits, &world);
        let commands: Vec<_> = both.reasons.iter().map(|it| it.next_command.as_str()).collect();
        assert_eq!(
            commands[..2],
            ["noderoll resume a", "noderoll release s1, or noderoll skip a s1"]
        );

        runs[0].turns[0].stage = Stage::Ended;
        runs[0].turns[0].ending = Some(Ending { verdict: Verdict::Done, reason: String::new() });
        waits.remove(&(0, 0));
        let removal = explain(&"h".into(), "s1", &runs, &waits, &world);
        assert_eq!(removal.summary, "s1: Queued in rollout a, for its removal as a surge node");
        assert_eq!(removal.reasons[0].what, "waits for its hold to be released");
    }
}
