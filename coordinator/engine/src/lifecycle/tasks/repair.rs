//! The tasks of a repair. Each remedy is tried only while the node is still down and still due.

use super::steps::on_host;
use super::timeouts::{self, BUILT_IN};
use super::{Context, NotDone, TaskResult, control_plane, emit, fail, wait_for};
use crate::Wait;
use crate::countdown::{self, SkipReason};
use crate::job::AgentWork;
use crate::kube::Node;
use crate::lifecycle::{Event, OutcomeKind, Task};
use crate::spec::{Reboot, Remedy};

fn node<'a>(cx: &Context<'a>) -> TaskResult<&'a Node> {
    let node = cx.op.saved.node.as_ref().map(|of| cx.node(of)).transpose()?.flatten();
    node.map_or_else(|| fail("its Node was deleted or replaced"), Ok)
}

pub fn is_ready(cx: &Context<'_>) -> TaskResult<bool> {
    Ok(node(cx)?.ready)
}

pub fn before_remedy(cx: &Context<'_>) -> TaskResult {
    let Task::Remedy(remedy) = cx.task else { return Ok(()) };
    if is_ready(cx)? {
        return emit(Event::RemedySkipped);
    }
    cx.await_returning_agent()?;
    if !countdown::applies(remedy, &cx.op.host, cx.observed) {
        return emit(Event::RemedySkipped);
    }
    if remedy == Remedy::PowerCycle {
        return emit(Event::TaskDone);
    }
    require_due(cx)
}

pub fn before_cut(cx: &Context<'_>) -> TaskResult {
    if is_ready(cx)? {
        return emit(Event::RemedySkipped);
    }
    if !countdown::applies(Remedy::PowerCycle, &cx.op.host, cx.observed) {
        return fail("the cluster's `repair` no longer allows it");
    }
    require_due(cx)
}

/// Much may have changed since the repair began, as when the remedy before this one took minutes.
fn require_due(cx: &Context<'_>) -> TaskResult {
    if let Some(node) = cx.run.wrong_entry {
        return fail(SkipReason::WrongEntry(node.clone()).to_string());
    }
    match countdown::to_repair(&cx.op.host, cx.observed) {
        Some(Ok(at)) if at <= cx.observed.now => control_plane::guard(cx),
        Some(Ok(at)) => {
            let wait = Wait::For(format!("its restarted countdown to end at {at:.0}"));
            Err(NotDone::WaitingUntil(wait, at))
        }
        Some(Err(spared)) => wait_for(format!("repair to be allowed: {spared}")),
        None => fail("its host is no longer bound to its Node"),
    }
}

/// A step that was held up on its way to the host is not sent once the node has recovered without it.
fn on_unhealthy_host(cx: &Context<'_>) -> TaskResult {
    let is_resumed = cx.op.started().is_some_and(|it| it.at <= cx.observed.leader_since);
    let is_held_up = is_resumed || !cx.observed.is_connected(&cx.op.host);
    if is_held_up && is_ready(cx)? {
        return emit(Event::TaskDone);
    }
    control_plane::guard_again(cx)
}

pub fn restart_kubelet(cx: &Context<'_>) -> TaskResult {
    on_unhealthy_host(cx)?;
    let timeout = timeouts::recovery(cx).unwrap_or(BUILT_IN);
    on_host(cx, AgentWork::RestartKubelet, timeout, "the restart of its kubelet")
}

/// The node is not drained first, since only its kubelet could end its pods.
pub fn reboot(cx: &Context<'_>) -> TaskResult {
    on_unhealthy_host(cx)?;
    let timeout = timeouts::boot(cx).unwrap_or(BUILT_IN);
    on_host(cx, AgentWork::Reboot(Reboot::Always), timeout, "the reboot")
}

pub fn await_recovery(cx: &Context<'_>) -> TaskResult {
    if is_ready(cx)? { Ok(()) } else { wait_for("its Node to be Ready") }
}

/// Follows the last remedy. A host that nothing was done to is let go, to be tried again.
pub fn conclude(cx: &Context<'_>) -> TaskResult {
    let failures = &cx.op.saved.failed_remedies;
    let reason = if failures.is_empty() {
        "no remedy applied".to_owned()
    } else {
        format!("no remedy helped. {}", failures.join(". "))
    };
    match (is_ready(cx)?, cx.op.has_changed_host) {
        (true, true) => Ok(()),
        (false, true) => fail(reason),
        (true, false) => emit(Event::Cancelled(OutcomeKind::Unneeded, "it is Ready again".into())),
        (false, false) => emit(Event::Cancelled(OutcomeKind::Skipped, reason)),
    }
}
