//! The guarantees, worked out from the model and not with the engine's own arithmetic.

use std::collections::BTreeSet;

use noderoll_engine::HostId;
use noderoll_engine::rollout::{Rollout, Stage, Verdict};

use crate::model::Model;

fn leased(rollout: &Rollout) -> BTreeSet<&HostId> {
    rollout.turns.iter().filter(|turn| turn.lease.is_some()).map(|turn| &turn.host).collect()
}

pub fn after_a_tick(before: &[Rollout], after: &[Rollout], model: &Model) {
    let node =
        |host: &HostId| model.snapshot.nodes.get(model.hosts.get(host)?.facts.hostname.as_str());
    let down = model
        .hosts
        .keys()
        .filter(|host| node(host).is_none_or(|node| !node.ready || node.unschedulable));
    let counted_before: BTreeSet<_> = before.iter().flat_map(leased).chain(down.clone()).collect();
    let leased_after: BTreeSet<_> = after.iter().flat_map(leased).collect();
    let counted: BTreeSet<_> = leased_after.iter().copied().chain(down).collect();

    // Where machines come and go, `pools.rs` counts the nodes in service instead.
    for (before, after) in before.iter().zip(after).filter(|_| model.estate.templates.is_empty()) {
        if leased(after).iter().any(|host| !counted_before.contains(host)) {
            assert!(
                counted.len() <= after.limit(),
                "{counted:?} are unavailable, and {} may be",
                after.limit()
            );
        }
        for (_, is) in before
            .turns
            .iter()
            .zip(&after.turns)
            .filter(|(was, is)| was.lease.is_some() && is.lease.is_none())
        {
            let is_ours_no_more = node(&is.host)
                .is_some_and(|node| !node.annotations.contains_key("noderoll/cordon"));
            let handed_over = is.stage == Stage::Ended && leased_after.contains(&is.host);
            assert!(
                handed_over
                    || is_ours_no_more
                        && (!is.memory.changed
                            || is.verdict() == Some(Verdict::Done) && !is.memory.out),
                "a slot was freed for nothing: {is:?}"
            );
        }
    }
    let holders: usize = after.iter().map(|rollout| leased(rollout).len()).sum();
    assert_eq!(holders, leased_after.len(), "a host has two leases");
}

pub fn at_the_end(rollouts: &[Rollout], model: &Model) {
    assert_eq!(model.snapshot.nodes.len(), model.hosts.len());
    for node in model.snapshot.nodes.values() {
        assert!(
            node.annotations.is_empty() && node.taints.is_empty() && node.labels.len() == 1,
            "traces are left on {node:?}"
        );
        assert_eq!(node.unschedulable, model.theirs.contains(&node.name));
    }
    for rollout in rollouts {
        for turn in &rollout.turns {
            let runs = &model.hook_runs[&(turn.host.clone(), rollout.header.name.to_string())];
            assert!(
                runs.last() == Some(&true) && runs.len() <= turn.attempt as usize + 1,
                "{runs:?} in {} attempts",
                turn.attempt + 1
            );
        }
    }
}
