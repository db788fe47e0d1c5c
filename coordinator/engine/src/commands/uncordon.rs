//! `noderoll uncordon`: verifying a failed or quarantined node as it is, and putting it back in service.
//!
//! The operation that left the node out does this as a cleanup. It keeps its outcome and its lease until the node has
//! passed, so a halted rollout takes no other node on the strength of a command that may yet fail.

use super::RunRefusal;
use crate::advice::node_name;
use crate::host::Mark;
use crate::kube::NodeRef;
use crate::lifecycle::{
    Action, Change, Event, NodeOperation, OutcomeKind, Saved, Stop, readmission,
};
use crate::run::{OperationIndex, Run, all_operations};
use crate::spec::RolloutSpec;
use crate::{HostId, Observed, node_patch};

/// Returns the run to store, and the place of the operation that verifies the node. The run may be a new one.
pub fn uncordon(
    host: &HostId,
    name: &str,
    by: &str,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<(OperationIndex, Run), RunRefusal> {
    if let Some((run, _)) = all_operations(runs).find(|(_, op)| op.host == *host && op.is_active())
    {
        return Err(RunRefusal::InProgress(name.into(), run.meta.name.clone()));
    }
    if observed.is_marked(host, Mark::Held) {
        return Err(RunRefusal::OnHold(name.into()));
    }
    let node = observed.node_of(host);
    let is_quarantined = node.is_some_and(|(_, it)| node_patch::is_quarantined(it));
    let has_own_cordon = node.is_some_and(|(_, it)| node_patch::has_own_cordon(it));
    let is_left_cordoned =
        node.is_some_and(|(_, it)| it.unschedulable) && (is_quarantined || has_own_cordon);
    let ((index, place), mut run) = match (left_out_by(host, is_left_cordoned, runs), node) {
        (Some(found), _) => (found, runs[found.0].clone()),
        (None, Some((cluster, node))) if is_left_cordoned => {
            ((runs.len(), 0), for_forgotten(host, &NodeRef::of(cluster, node), by, runs, observed)?)
        }
        (None, Some((_, node))) if node.unschedulable => {
            return Err(RunRefusal::CordonedByOthers(node.name.clone()));
        }
        (None, _) => return Err(RunRefusal::NotLeftOut(name.into())),
    };
    run.require_resynced()?;
    let op = &mut run.operations[place];
    // A host that has lost its kubelet's certificate may not be bound to its Node just now.
    let node = node.map(|(cluster, node)| NodeRef::of(cluster, node)).or(op.saved.node.clone());
    if op.is_detached() || node.is_none() && !op.nodeless {
        return Err(RunRefusal::NoNodeToVerify(node_name(&op.from.cluster, &op.from.name)));
    }
    let tasks = readmission(op, run.meta.spec_of(op));
    let Some(outcome) = op.outcome() else { return Err(RunRefusal::NotLeftOut(name.into())) };
    // Only the last attempt is kept in the reason, so that it does not grow with each.
    let first = outcome.reason.split(REQUESTED).next().unwrap_or_default();
    let stop = Stop::new(outcome.kind, format!("{first}{REQUESTED}"), &tasks);
    let saved = Box::new(Saved { node, ..op.saved.clone() });
    op.apply(Event::Interrupted(stop), observed.now)?;
    op.apply(Event::Saved(saved), observed.now)?;
    Ok(((index, place), run))
}

const REQUESTED: &str = "; uncordon was requested";

/// Finds the operation that holds the host's lease, or else the last one that left its node cordoned.
fn left_out_by(host: &HostId, is_left_cordoned: bool, runs: &[Run]) -> Option<OperationIndex> {
    let mut own = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let operations = run.operations.iter().enumerate().filter(|(_, op)| op.host == *host);
        own.extend(operations.map(|(place, op)| ((index, place), op)));
    }
    let holder = own.iter().find(|(_, op)| op.lease.is_some());
    let is_left_out = |op: &NodeOperation| {
        is_left_cordoned && op.is_finished() && op.is_disrupted() && !op.is_done()
    };
    let left_out = own.iter().filter(|(_, op)| is_left_out(op));
    holder.or(left_out.max_by_key(|(_, op)| op.finished_at())).map(|(index, _)| *index)
}

/// A quarantine outlasts the record of its rollout, so such a node gets a run of its own.
fn for_forgotten(
    host: &HostId,
    of: &NodeRef,
    by: &str,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Run, RunRefusal> {
    let mut op =
        NodeOperation::new(host.clone(), Action::InPlace(Change::Steps), &of.cluster, &of.node);
    op.roles = observed.roles(host, observed.node(&of.cluster, &of.node));
    let reason = "left cordoned by a rollout that has been deleted".into();
    op.apply(Event::Abandoned(OutcomeKind::Quarantined, reason), observed.now)?;
    let name = format!("uncordon@{}", of.node).into();
    let spec = RolloutSpec { cluster: of.cluster.clone(), ..RolloutSpec::default() };
    let number = Run::next_number(runs, &name);
    Ok(Run::new(name, number, spec, vec![op], by, observed.now))
}
