//! The tasks that wait for the workloads which a drain displaced.

use super::{Context, NotDone, TaskResult, emit, node, wait_for};
use crate::lifecycle::{Event, OutcomeKind, Stop};
use crate::settle::Settling;
use crate::spec::Method;
use crate::text::{first_of, some_of};
use crate::{HumanDuration, Wait};

/// How long an operator gets to make the pods that are missing.
const OPERATORS_ACT_WITHIN: HumanDuration = HumanDuration::seconds(30);

pub fn replacements(cx: &Context<'_>) -> TaskResult {
    if node::attached(cx).is_none() {
        return Ok(());
    }
    recovered(cx, true).map(drop)
}

pub fn settle(cx: &Context<'_>) -> TaskResult {
    let down = recovered(cx, cx.op.method() == Method::Remove && cx.op.outcome().is_none())?;
    match cx.op.outcome().filter(|it| it.kind == OutcomeKind::Quarantined && !down.is_empty()) {
        Some(outcome) => {
            let reason =
                format!("{}; until it is back in service, {}", outcome.reason, some_of(&down));
            let cleanup = cx.op.tasks().iter().skip(1).copied().collect();
            emit(Event::Stopped(Stop { kind: outcome.kind, reason, cleanup }))
        }
        None => Ok(()),
    }
}

/// Says what stays down.
fn recovered(cx: &Context<'_>, is_leaving: bool) -> TaskResult<Vec<String>> {
    let (Some(baseline), Some(lease)) = (&cx.op.saved.baseline, &cx.op.lease) else {
        return Ok(Vec::new());
    };
    let node = cx.op.saved.node.as_ref().filter(|node| node.cluster == lease.cluster);
    let settling = Settling {
        snapshot: cx.snapshot(&lease.cluster)?,
        baseline,
        spec: cx.spec,
        node: node.map(|it| &it.node),
        is_leaving,
        operators_have_acted: true,
    };
    if let Some(lagging) = first_of(settling.lagging()) {
        return wait_for(format!("evicted workloads to be ready again: {lagging}"));
    }
    // An operator may have been displaced itself, so its time counts from now.
    if let Some(missing) = first_of(Settling { operators_have_acted: false, ..settling }.lagging())
    {
        let (now, since) = (cx.observed.now, cx.op.saved.recovered_at);
        cx.save(|saved| saved.recovered_at = since.or(Some(now)))?;
        let acted_at = OPERATORS_ACT_WITHIN.after(since.unwrap_or(now));
        if now < acted_at {
            let wait = Wait::For(format!("operators to recreate the evicted pods: {missing}"));
            return Err(NotDone::WaitingUntil(wait, acted_at));
        }
    }
    Ok(settling.staying_down())
}
