//! `noderoll why`: what blocks a node, whose that is, whether waiting helps, and the next command.

use anyhow::Result;
use noderoll_engine::checks::{self, Scope, Severity};
use noderoll_engine::drain::{Blocker, Policy};
use noderoll_engine::host::Mark;
use noderoll_engine::rollout::{Rollout, Stage, Turn, Verdict};
use noderoll_engine::{HostId, Wait, World};
use noderoll_proto::v1::{Explanation, Reason};

use super::{Control, names, views};

impl Control {
    pub async fn why(&self, name: &str) -> Result<Explanation> {
        let state = self.state.lock().await;
        state.fleet.look(|world| {
            let host = names::host(&state.rollouts, world, name)?;
            let of_host = |(index, rollout): (usize, &'_ Rollout)| {
                let (place, _) =
                    rollout.turns.iter().enumerate().find(|(_, turn)| turn.host == host)?;
                Some((index, place))
            };
            let turns: Vec<_> =
                state.rollouts.iter().enumerate().rev().filter_map(of_host).collect();
            let at = |&(index, place): &(usize, usize)| {
                (
                    &state.rollouts[index],
                    &state.rollouts[index].turns[place],
                    state.waits.get(&(index, place)),
                )
            };
            let open = turns
                .iter()
                .map(at)
                .filter(|(_, turn, _)| turn.stage != Stage::Ended || turn.lease.is_some());
            let current = open
                .min_by_key(|(_, turn, _)| turn.stage != Stage::Active)
                .or(turns.first().map(at));

            let mut reasons = current
                .map(|(rollout, turn, wait)| in_rollout(rollout, turn, wait))
                .unwrap_or_default();
            if current.is_none_or(|(_, turn, _)| turn.stage != Stage::Active) {
                let policy = current
                    .map(|(rollout, turn, _)| rollout.header.spec_of(turn).drain_policy())
                    .unwrap_or_default();
                reasons.extend(at_rest(&host, name, &policy, world));
            }
            let summary = match current {
                Some((rollout, turn, _)) => {
                    format!("{name}: {} in rollout {}", views::phase(turn), rollout.header.name)
                }
                None => format!("{name} is in no rollout"),
            };
            Ok(Explanation { node: name.to_owned(), summary, reasons })
        })
    }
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
            let status = views::node_status(rollout, turn, wait);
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

/// What would stop a drain that began now.
fn at_rest(host: &HostId, name: &str, policy: &Policy, world: &World<'_>) -> Vec<Reason> {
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
