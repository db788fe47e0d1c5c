//! The tasks that create a machine, and that delete one.

use super::{Context, TaskResult, control_plane, emit, fail};
use crate::Wait;
use crate::countdown;
use crate::job::Work;
use crate::lifecycle::{Action, Event, OutcomeKind, Removal};

const UNREACHABLE: Action = Action::Remove(Removal::Unreachable);

pub fn provision(cx: &Context<'_>) -> TaskResult {
    let Some(machine) = cx.op.machine.clone() else { return Ok(()) };
    let what = format!("the creation of its machine by driver {}", machine.template_spec.driver);
    cx.run_logged(Work::Provision(machine), what)
}

/// An unreachable node is deleted before its etcd member is removed, and may have come back by then.
pub fn before_delete(cx: &Context<'_>) -> TaskResult {
    if cx.op.action != UNREACHABLE {
        return Ok(());
    }
    if !cx.op.has_changed_host {
        require_still_down(cx)?;
    }
    control_plane::guard(cx)?;
    if cx.op.saved.etcd.is_one_of_two {
        return fail(
            "it is one of two voters, and etcd would have no quorum without it; bring it back",
        );
    }
    Ok(())
}

/// The operation may have been queued for hours, as for a maintenance window.
fn require_still_down(cx: &Context<'_>) -> TaskResult {
    let (observed, is_automatic) = (cx.observed, cx.meta.is_automatic());
    let node = cx.op.saved.node.as_ref().map(|node| cx.node(node)).transpose()?.flatten();
    let is_still_due = cx.run.wrong_entry.is_none()
        && observed.registry.pools.get(cx.meta.name.as_str()).is_some_and(|pool| {
            let due = countdown::to_replace(&cx.op.host, &pool.spec, || Ok(()), observed);
            matches!(due, Some(Ok(at)) if at <= observed.now)
        });
    if node.is_some_and(|node| node.ready) || is_automatic && !is_still_due {
        let kind = if is_automatic { OutcomeKind::Unneeded } else { OutcomeKind::Skipped };
        let reason = "it came back, or was spared, before it was deleted";
        return emit(Event::Cancelled(kind, reason.into()));
    }
    Ok(())
}

pub fn delete(cx: &Context<'_>) -> TaskResult {
    let work = Work::DeleteMachine { or_revoke: cx.op.action == UNREACHABLE };
    cx.run_logged(work, "the deletion of its machine")
}

pub fn delete_record(cx: &Context<'_>) -> TaskResult {
    // A revoked machine may still exist, and stays on record until it is deleted or has been cleaned.
    if cx.op.action == UNREACHABLE && cx.observed.registry.is_revoked(&cx.op.host) {
        return Ok(());
    }
    cx.run(Work::DeleteMachineRecord, "the record of its machine to be deleted")
}

pub fn revoke(cx: &Context<'_>) -> TaskResult {
    cx.run(Work::Revoke, "its identity to be revoked")
}

/// The old nodes of a blue-green change stay, drained, until all of them have been so for long enough.
pub fn soak(cx: &Context<'_>) -> TaskResult {
    match cx.run.soak {
        Some(Wait::BlueGreenSoak { until: Some(until) }) if *until <= cx.observed.now => Ok(()),
        Some(wait) => Err(wait.clone().into()),
        None => Ok(()),
    }
}
