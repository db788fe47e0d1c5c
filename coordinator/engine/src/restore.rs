//! After a restore from a backup, a run goes on only once each host's journal has said how far it really got.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::lifecycle::{
    Event, Failure, IllegalTransition, NodeOperation, OutcomeKind, Status, Task,
};
use crate::run::Run;
use crate::spec::{Place, StepKind};
use crate::{HostId, Observed, RunId, StepId, node_patch};

/// For each run, the host's operation as it stood when the host began its last step of that run.
pub type Checkpoints = BTreeMap<RunId, NodeOperation>;

/// Anything may have happened since the backup to a host that the run was not done with.
pub fn mark_restored(run: &mut Run, now: Timestamp) -> Result<(), IllegalTransition> {
    let may_be_retried = !run.is_aborted();
    for op in &mut run.operations {
        if op.is_open() || op.has_failed() && may_be_retried {
            op.apply(Event::Restored, now)?;
        }
    }
    Ok(())
}

/// Brings all of a host's operations up to date at once, since only the last to have had the host can have it still.
///
/// Gives the hooks that may have begun on the lost coordinator. The caller must keep them from beginning again.
pub fn resync(
    runs: &mut [Run],
    host: &HostId,
    checkpoints: &Checkpoints,
    observed: &Observed<'_>,
) -> Result<Vec<StepId>, IllegalTransition> {
    let mut begun_hooks = Vec::new();
    let node = observed.node_of(host).map(|(_, node)| node);
    let last_leased =
        checkpoints.values().filter(|op| op.lease.is_some()).map(|op| op.reached_at).max();
    for Run { meta, operations } in runs {
        // A Node that has just joined shows no lease yet, and neither does one that is about to be cordoned.
        let is_released = node.is_some_and(|node| {
            let holder = node.annotations.get(node_patch::LEASE).map(String::as_str);
            holder != Some(meta.name.as_str()) && !node_patch::is_joining(node)
        });
        for op in operations.iter_mut().filter(|op| op.host == *host && op.needs_resync) {
            let newer = checkpoints.get(&meta.id()).filter(|it| {
                // An edit since the backup may have changed the action. Only a surge node has two in one run.
                it.action.removes_surge() == op.action.removes_surge()
                    && !meta.has_replaced(op)
                    && (it.attempt, it.position) >= (op.attempt, op.position)
            });
            let knows_its_file = |it: &NodeOperation| it.revision <= meta.earlier.len();
            if let Some(newer) = newer
                && !knows_its_file(newer)
                && newer.lease.is_none()
                && newer.outcome().is_none()
            {
                give_up_preparing(op, newer, observed.now)?;
                continue;
            }
            op.apply(Event::Resynced(newer.cloned().map(Box::new)), observed.now)?;
            let was_cordoned = op.has_changed_host
                || matches!(
                    op.task(),
                    Some(Task::BeforeDrain | Task::Drain | Task::AwaitReplacements)
                );
            let is_past = last_leased > Some(op.reached_at) || is_released && was_cordoned;
            // Any other operation goes on: its step's outcome is in the journal, and what follows is safe to repeat.
            if op.lease.is_some() && (is_past || !knows_its_file(op)) {
                conclude(op, is_past, observed)?;
            }
            let step = op.running_step(meta.spec_of(op)).map(|step| &step.kind);
            if let Some(StepKind::Run { place: Place::Coordinator, .. }) = step {
                begun_hooks.push(meta.step_id(op));
            }
        }
    }
    Ok(begun_hooks)
}

/// The tasks of a lost edit would run only some of the restored file's steps, and one of them may still be running.
fn give_up_preparing(
    op: &mut NodeOperation,
    newer: &NodeOperation,
    now: Timestamp,
) -> Result<(), IllegalTransition> {
    let as_planned = op.clone().with_status(Status::clone(newer));
    op.apply(Event::Resynced(Some(Box::new(as_planned))), now)?;
    let reason = "it has prepared for an edit that the backup does not have; apply that again if you want it, then resume the rollout";
    op.apply(Event::Abandoned(OutcomeKind::Failed(Failure::Task), reason.into()), now)
}

/// A node is back in service after a rollback or a person's uncordon too, so that alone proves no success.
fn conclude(
    op: &mut NodeOperation,
    is_past: bool,
    observed: &Observed<'_>,
) -> Result<(), IllegalTransition> {
    if op.is_done() {
        return if is_past { op.apply(Event::Recovered, observed.now) } else { Ok(()) };
    } else if is_past && op.has_passed() {
        let after = observed.host_snapshot(&op.host);
        return op.apply(Event::Finished { keeps_lease: false, after }, observed.now);
    }
    let reason = "neither the backup nor the host's journal shows that it succeeded; check the host, then retry or skip it";
    op.apply(Event::Abandoned(OutcomeKind::Failed(Failure::Task), reason.into()), observed.now)?;
    // Its steps may have been undone since, so a retry starts from the first.
    if is_past { op.apply(Event::Recovered, observed.now) } else { Ok(()) }
}
