//! The part of an operation that belongs to the caller of `begin`.

use super::{Context, TaskResult, emit};
use crate::lifecycle::{Event, OutcomeKind};
use crate::{HumanDuration, Wait};

/// Long enough for a caller to find a restarted coordinator or agent again.
const CALLER_PATIENCE: HumanDuration = HumanDuration::minutes(1);

/// A drained host goes back to work if its caller is not there to take it.
pub fn require_caller(cx: &Context<'_>) -> TaskResult {
    let Some(abandoned_at) = cx.meta.abandoned_at(cx.op, cx.observed) else { return Ok(()) };
    let since = cx.op.reached_at.max(cx.observed.leader_since);
    let until = abandoned_at.min(CALLER_PATIENCE.after(since));
    if cx.observed.now < until {
        return Err(Wait::Caller { until }.into());
    }
    emit(cx.op.withdrawal("the host's `begin` command ended during the drain"))
}

pub fn await_caller(cx: &Context<'_>) -> TaskResult {
    let Some(request) = cx.meta.request().filter(|request| !request.finished) else {
        return Ok(());
    };
    match cx.observed.node_of(&cx.op.host) {
        Some((cluster, node)) if !node.unschedulable && cx.observed.cluster(cluster).is_ok() => {
            emit(Event::Abandoned(OutcomeKind::Skipped, "a person put it back in service".into()))
        }
        _ => Err(Wait::Holder(request.change.clone()).into()),
    }
}
