//! The guarantees, worked out from the model and not with the engine's own arithmetic.

use std::collections::BTreeSet;

use noderoll_engine::HostId;
use noderoll_engine::kube::Node;
use noderoll_engine::lifecycle::{Failure, NodeOperation, OutcomeKind};
use noderoll_engine::run::Run;
use noderoll_engine::spec::Method;

use crate::model::{Model, keeps_pods_off};

fn leased(run: &Run) -> impl Iterator<Item = &NodeOperation> {
    run.operations.iter().filter(|op| op.lease.is_some())
}

fn taken(run: &Run) -> impl Iterator<Item = &HostId> {
    leased(run).filter(|op| op.method() != Method::Add).map(|op| &op.host)
}

fn pairs<'a>(
    before: &'a [Run],
    after: &'a [Run],
) -> impl Iterator<Item = (&'a NodeOperation, &'a NodeOperation)> {
    before
        .iter()
        .zip(after)
        .flat_map(|(before, after)| before.operations.iter().zip(&after.operations))
}

pub fn after_a_tick(before: &[Run], after: &[Run], model: &Model) {
    leases_are_exclusive(after);
    no_other_rollout_takes_a_failed_host(before, after, model);
    // Where machines come and go, `pools.rs` counts the nodes in service instead.
    if model.registry.templates.is_empty() {
        the_budget_holds(before, after, model);
        no_slot_is_freed_for_nothing(before, after, model);
    }
}

pub fn leases_are_exclusive(after: &[Run]) {
    let mut holders: Vec<_> = after
        .iter()
        .flat_map(|run| leased(run).filter(|op| !op.needs_resync))
        .map(|op| &op.host)
        .collect();
    holders.sort();
    assert!(holders.windows(2).all(|pair| pair[0] != pair[1]), "a host has two leases");
    let servers = after.iter().flat_map(leased).filter(|op| op.roles.is_server());
    assert!(servers.count() <= 1, "two servers are out");
}

fn no_other_rollout_takes_a_failed_host(before: &[Run], after: &[Run], model: &Model) {
    for run in before {
        let is_left_out =
            |op: &&NodeOperation| op.is_finished() && !op.needs_resync && !is_mended(op, model);
        for failed in leased(run).filter(is_left_out) {
            let takes_it =
                |op: &NodeOperation| op.host == failed.host && op.method() != Method::Remove;
            let mut others = after.iter().filter(|other| other.meta.name != run.meta.name);
            assert!(
                !others.any(|other| leased(other).any(takes_it)),
                "{} failed in {}, and another rollout has taken it",
                failed.host,
                run.meta.name
            );
        }
    }
}

fn the_budget_holds(before: &[Run], after: &[Run], model: &Model) {
    // A host that one run lets go may be taken anew by another in the same pass.
    let had = |place: usize, host: &HostId| {
        let is_kept = |run: &Run| taken(run).any(|it| it == host);
        let is_handed_over = |(was, is): (&NodeOperation, &NodeOperation)| {
            was.host == *host
                && was.lease.is_some()
                && (is.is_disrupted() || is.has_changed_host)
                && is.has_failed()
                && !is_mended(is, model)
                && (is.outcome().is_some_and(|it| it.cleanup_failed)
                    || is.outcome_kind() != Some(OutcomeKind::Failed(Failure::Drain)))
        };
        before.get(place).is_some_and(is_kept) || pairs(before, after).any(is_handed_over)
    };
    let held =
        after.iter().enumerate().flat_map(|(place, run)| taken(run).map(move |host| (place, host)));
    let (still_taken, newly_taken): (Vec<_>, Vec<_>) =
        held.partition(|(place, host)| had(*place, host));
    if newly_taken.is_empty() {
        return;
    }
    let joining: Vec<_> = after
        .iter()
        .flat_map(leased)
        .filter(|op| op.method() == Method::Add)
        .map(|op| &op.host)
        .collect();
    let is_down = |host: &&HostId| {
        model
            .snapshot
            .nodes
            .get(host.as_str())
            .is_some_and(|node| !node.ready || node.unschedulable)
            && !joining.contains(host)
    };

    let counted: BTreeSet<_> = model
        .hosts
        .keys()
        .filter(is_down)
        .chain(still_taken.into_iter().map(|(_, host)| host))
        .collect();
    let added = |run| taken(run).filter(|host| !counted.contains(host)).count();
    let all_added: usize = after.iter().map(added).sum();
    for (place, run) in after.iter().enumerate() {
        let limit = model.limits.get(&run.meta.name);
        let is_at_work = |run: &Run| run.active_operations().next().is_some() && !run.is_halted();
        let binds_others =
            limit.is_some() && before.get(place).is_some_and(is_at_work) && is_at_work(run);
        let (added, limit) =
            (if binds_others { all_added } else { added(run) }, *limit.unwrap_or(&1));
        assert!(
            added == 0 || counted.len() + added <= limit,
            "{added} were taken beside {counted:?}, and {} allows {limit}:\n{}\n{}",
            run.meta.name,
            sketch(before),
            sketch(after)
        );
    }
}

fn sketch(runs: &[Run]) -> String {
    let operations = runs.iter().flat_map(|run| {
        leased(run).map(move |op| {
            format!("{} ({}) has {} at {:?}", run.meta.name, run.state(), op.host, op.task())
        })
    });
    operations.collect::<Vec<_>>().join("; ")
}

fn no_slot_is_freed_for_nothing(before: &[Run], after: &[Run], model: &Model) {
    for (_, is) in
        pairs(before, after).filter(|(was, is)| was.lease.is_some() && is.lease.is_none())
    {
        let is_ours_no_more =
            model.snapshot.nodes.get(is.host.as_str()).is_some_and(|node| !bears_our_cordon(node));
        let is_done = is.outcome_kind() == Some(OutcomeKind::Done);
        let is_sound = is_ours_no_more && (!is.has_changed_host || is_done && !is.is_detached())
            || is_done && is.method() == Method::Remove
            || !is.is_disrupted();
        let handed_over =
            || is.is_finished() && after.iter().flat_map(leased).any(|op| op.host == is.host);
        assert!(
            is_sound || is_mended(is, model) || handed_over(),
            "a slot was freed for nothing: {is:?}"
        );
    }
}

/// No one may come back to a host's own request, so its slot is free once the node serves again.
fn is_mended(op: &NodeOperation, model: &Model) -> bool {
    let serves = |node: &Node| node.ready && !keeps_pods_off(node) && !bears_our_cordon(node);
    op.action.is_requested() && model.snapshot.nodes.get(op.host.as_str()).is_some_and(serves)
}

fn bears_our_cordon(node: &Node) -> bool {
    node.annotations.contains_key("noderoll/cordon")
}

pub fn at_the_end(runs: &[Run], model: &Model) {
    assert_eq!(model.snapshot.nodes.len(), model.hosts.len());
    assert!(
        [0, 3].contains(&model.etcd.members.len()) && runs.iter().flat_map(leased).next().is_none()
    );
    for node in model.snapshot.nodes.values() {
        assert!(
            node.annotations.is_empty() && node.taints.is_empty() && node.labels.len() == 1,
            "traces are left on {node:?}"
        );
        assert_eq!(node.unschedulable, model.theirs.contains(&node.name));
    }
    for run in runs.iter().filter(|run| run.meta.request().is_none()) {
        for op in &run.operations {
            let runs = &model.hook_runs[&(op.host.clone(), run.meta.name.to_string())];
            assert!(
                runs.last() == Some(&true) && runs.len() <= op.attempt as usize + 1,
                "{runs:?} in {} attempts",
                op.attempt + 1
            );
        }
    }
}
