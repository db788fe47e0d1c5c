//! The part of a turn that belongs to the caller of `begin`.

use super::{Context, Progress};
use crate::rollout::{Turn, Verdict};
use crate::{Span, Wait, requests};

/// Long enough for a caller to find a restarted coordinator or agent again.
const CALLER_PATIENCE: Span = Span::minutes(1);

/// A drained host that no one is there to take goes back to work.
pub(super) fn caller_is_there(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(abandoned_at) = requests::abandoned_at(cx.header, turn, cx.world) else {
        return Progress::Done;
    };
    let until = abandoned_at.min(CALLER_PATIENCE.after(turn.reached_at.max(cx.world.awake_since)));
    if cx.world.now < until {
        return Progress::Pending(Wait::Caller { until }, Vec::new());
    }
    turn.back_out(Verdict::Cancelled, "its caller left during the drain", cx.world.now);
    Progress::Moved
}

pub(super) fn hand_over(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(request) = cx.header.request.as_ref().filter(|request| !request.finished) else {
        return Progress::Done;
    };
    let node =
        cx.world.node_of(&turn.host).filter(|(cluster, _)| cx.world.cluster(cluster).is_ok());
    if node.is_some_and(|(_, node)| !node.unschedulable) {
        turn.stop_short(Verdict::Skipped, "a person put it back in service", &[], cx.world.now);
        turn.end(true, cx.world.now);
        return Progress::Moved;
    }
    Progress::Pending(Wait::Holder(request.change.clone()), Vec::new())
}
