//! The controller that repairs nodes which stay NotReady.
//!
//! One repair is a run of the rollout `repair/NODE`, whose one operation tries the remedies that keep the host.
//! If they fail, or none applies, the host's pool may replace it. A repair that needs a person is a halted run.

use jiff::Timestamp;

use crate::advice::node_name;
use crate::countdown::{self, Countdown, SkipReason};
use crate::host::Mark;
use crate::lifecycle::{
    Action, Control, Event, Failure, IllegalTransition, NodeOperation, Origin, OutcomeKind, Task,
};
use crate::run::{CONTROLLER, Run, all_operations};
use crate::spec::{Nodes, PoolSpec, Remedy, RolloutSpec};
use crate::{ClusterName, HostId, HumanDuration, NodeName, Observed};

/// A host that has needed no repair for this long starts counting afresh.
const FORGIVEN_AFTER: HumanDuration = HumanDuration::minutes(24 * 60);
const WRONG_ENTRY: OutcomeKind = OutcomeKind::Failed(Failure::WrongPowerEntry);

pub(crate) enum Need {
    Nothing,
    Run(Box<Run>),
    At(Timestamp),
}

/// The node whose power entry has proved wrong, until a person has dealt with its operation.
pub fn wrong_entry<'a>(runs: &'a [Run], observed: &Observed<'_>) -> Option<&'a NodeName> {
    if observed.clusters.values().all(|view| view.spec.power.is_none()) {
        return None;
    }
    let is_wrong = |(run, op): &(&Run, &NodeOperation)| {
        op.outcome_kind() == Some(WRONG_ENTRY) && (op.is_open() || !run.is_aborted())
    };
    all_operations(runs).find(is_wrong).map(|(_, op)| &op.from.name)
}

/// Why nothing is repaired in a cluster that has repair on.
pub fn stopped(cluster: &ClusterName, runs: &[Run], observed: &Observed<'_>) -> Option<SkipReason> {
    let calm = countdown::check_cluster(cluster, observed)?;
    check_entries(runs, observed).and(calm).err()
}

fn check_entries(runs: &[Run], observed: &Observed<'_>) -> Result<(), SkipReason> {
    wrong_entry(runs, observed).map_or(Ok(()), |node| Err(SkipReason::WrongEntry(node.clone())))
}

/// The operations that have the host, or have left it to a person.
fn holders<'a>(host: &'a HostId, runs: &'a [Run]) -> impl Iterator<Item = &'a NodeOperation> {
    let holds_it = |(run, op): &(&Run, &NodeOperation)| {
        let is_to_repair = op.action == Action::Repair && !op.is_finished();
        op.host == *host
            && (op.lease.is_some()
                || op.is_active()
                || is_to_repair
                || op.has_failed() && run.is_unfinished())
    };
    all_operations(runs).filter(holds_it).map(|(_, op)| op)
}

fn last_repair<'a>(host: &HostId, runs: &'a [Run]) -> Option<&'a Run> {
    runs.iter()
        .rfind(|run| run.meta.is_repair() && run.operations.iter().any(|op| op.host == *host))
}

/// How many repairs of its host have followed each other closely, up to this run. `None` for any other kind of run.
pub fn in_a_row(run: &Run, now: Timestamp) -> Option<usize> {
    let (Origin::Repair { number }, op) = (&run.meta.origin, run.operations.first()?) else {
        return None;
    };
    if op.finished_at().is_some_and(|at| FORGIVEN_AFTER.after(at) <= now) {
        return Some(0);
    }
    Some(number.saturating_sub(usize::from(op.outcome_kind() == Some(OutcomeKind::Unneeded))))
}

/// When a node's next repair begins, or why none will. `None` for one that is Ready, and while repair is off.
pub fn countdown(host: &HostId, runs: &[Run], observed: &Observed<'_>) -> Option<Countdown> {
    let due = countdown::to_repair(host, observed)?;
    let (cluster, node) = observed.node_of(host)?;
    let after = observed.clusters.get(cluster)?.spec.repair.after;
    let ended_at = last_repair(host, runs).and_then(|run| run.operations.first()?.finished_at());
    Some(check_entries(runs, observed).and(due).and_then(|due| {
        let is_set_aside = node.unschedulable || observed.registry.is_revoked(host);
        if is_set_aside || holders(host, runs).next().is_some() {
            Err(SkipReason::Taken)
        } else if !has_remedy(host, observed) {
            Err(SkipReason::NoRemedy)
        } else {
            Ok(ended_at.map_or(due, |ended_at| due.max(after.after(ended_at))))
        }
    }))
}

fn has_remedy(host: &HostId, observed: &Observed<'_>) -> bool {
    Remedy::ON_THE_HOST.into_iter().any(|remedy| countdown::applies(remedy, host, observed))
}

/// When a pool's node will be replaced, or why it will not. `None` for one that is reachable, and while that is off.
pub fn replacement(
    host: &HostId,
    pool: &PoolSpec,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Option<Countdown> {
    let check_runs = || {
        let (repairs, others): (Vec<_>, Vec<_>) =
            holders(host, runs).partition(|op| op.action == Action::Repair);
        if !others.is_empty() {
            return Err(SkipReason::Taken);
        }
        check_entries(runs, observed)?;
        let is_exhausted = match repairs.last() {
            Some(repair) => repair.is_finished(),
            None => observed.is_marked(host, Mark::WrittenOff) || !has_remedy(host, observed),
        };
        if is_exhausted { Ok(()) } else { Err(SkipReason::MilderRemedies) }
    };
    countdown::to_replace(host, pool, check_runs, observed)
}

pub(crate) fn need(runs: &[Run], observed: &Observed<'_>) -> Result<Need, IllegalTransition> {
    let hosts = countdown::unhealthy_hosts(observed);
    let due = hosts.iter().filter_map(|host| Some((countdown(host, runs, observed)?.ok()?, host)));
    Ok(match due.min() {
        Some((at, _)) if at > observed.now => Need::At(at),
        Some((_, host)) => start(host, runs, observed)?.map_or(Need::Nothing, Need::Run),
        None => Need::Nothing,
    })
}

fn start(
    host: &HostId,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Option<Box<Run>>, IllegalTransition> {
    let Some((cluster, node)) = observed.node_of(host) else { return Ok(None) };
    let Ok(view) = observed.cluster(cluster) else { return Ok(None) };
    let mut op = NodeOperation::new(host.clone(), Action::Repair, cluster, &node.name);
    op.roles = observed.roles(host, Some(node));
    let name = format!("repair/{}", node_name(cluster, &node.name));
    let spec = RolloutSpec {
        cluster: cluster.clone(),
        nodes: Nodes { names: Some(vec![node.name.clone()]), ..Nodes::default() },
        ..RolloutSpec::default()
    };
    let most = view.spec.repair.max_repairs;
    // The count starts afresh once a person has seen to a host that was given up.
    let earlier = last_repair(host, runs).and_then(|run| in_a_row(run, observed.now));
    let number = earlier.filter(|earlier| *earlier <= most).unwrap_or(0) + 1;
    let mut run = Run::next(&name.into(), spec, vec![op], CONTROLLER, runs, observed.now);
    run.meta.origin = Origin::Repair { number };
    if number > most {
        let reason = format!(
            "given up: it is NotReady again, and `maxRepairs` is {most}; find the cause, then retry for one more repair, or skip it"
        );
        let given_up = Event::Abandoned(OutcomeKind::Failed(Failure::Task), reason);
        run.operations[0].apply(given_up, observed.now)?;
    }
    Ok(Some(Box::new(run)))
}

/// Ends the repairs that have lost their purpose, and gives their places.
pub(crate) fn withdraw(
    runs: &mut [Run],
    observed: &Observed<'_>,
) -> Result<Vec<usize>, IllegalTransition> {
    let (entries, mut changed) = (check_entries(runs, observed), Vec::new());
    for (index, run) in runs.iter_mut().enumerate().filter(|(_, run)| run.meta.is_repair()) {
        let is_left_alone = run.is_aborted() || run.needs_resync();
        let Some(op) = run.operations.first_mut().filter(|_| !is_left_alone) else { continue };
        // A cordon that is on its way could land after the cleanup, and stay.
        if op.task() == Some(Task::Cordon) && op.started().is_some() {
            continue;
        }
        if op.outcome().is_none() && !op.has_changed_host {
            let Some(reason) = why_not_due(op, &entries, observed) else { continue };
            op.apply(Event::Cancelled(OutcomeKind::Unneeded, reason), observed.now)?;
            changed.push(index);
        } else if has_been_seen_to(op, observed) {
            run.meta.control = Control::Aborted;
            changed.push(index);
        }
    }
    Ok(changed)
}

/// A repair may wait long for the guard, and must not act on what held when it was queued.
fn why_not_due(
    op: &NodeOperation,
    entries: &Result<(), SkipReason>,
    observed: &Observed<'_>,
) -> Option<String> {
    match countdown::to_repair(&op.host, observed).map(|due| entries.clone().and(due)) {
        Some(Ok(at)) if at <= observed.now => None,
        Some(Ok(_)) => Some("its countdown has started afresh".into()),
        Some(Err(spared)) => Some(format!("spared: {spared}")),
        None if observed.node_of(&op.host).is_some_and(|(_, node)| node.ready) => {
            Some("it is Ready again".into())
        }
        None => Some("repair is off, or its Node cannot be read".into()),
    }
}

/// A failed repair needs no one any more once a person has put the host back in service, or it has been removed.
fn has_been_seen_to(op: &NodeOperation, observed: &Observed<'_>) -> bool {
    let is_gone =
        || observed.cluster(&op.from.cluster).is_ok() && observed.node_of(&op.host).is_none();
    op.has_failed()
        && !op.is_open()
        && op.outcome_kind() != Some(WRONG_ENTRY)
        && (op.has_changed_host || is_gone())
}
