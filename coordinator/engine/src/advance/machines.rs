//! The tasks that make a machine, and do away with one.

use super::steps::worded;
use super::{Context, Progress};
use crate::Wait;
use crate::cluster::Node;
use crate::job::Work;
use crate::pools::auto_replace::countdown;
use crate::rollout::{Memory, Part, Seat, Turn, Verdict};

pub(super) fn provide(turn: &Turn, cx: &Context<'_>) -> Progress {
    let Some(machine) = turn.machine.clone() else { return Progress::Done };
    let what = format!("the making of its machine by driver {}", machine.made_as.driver);
    worded(turn, Work::Provide(Box::new(machine)), what, cx)
}

/// A node that was given up for dead, and is heard from in time, stays.
pub(super) fn still_dead(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    if turn.memory.changed {
        return Progress::Done;
    }
    let is_automatic = cx.header.pool.is_some_and(|pool| pool.automatic);
    // It may have queued for hours, as for a window. The only rollout that has it now is this one.
    let is_still_due = cx.world.estate.pools.get(cx.header.name.as_str()).is_some_and(|pool| {
        matches!(countdown(&turn.host, &pool.spec, &[], cx.world), Some(Ok(at)) if at <= cx.world.now)
    });
    let seat = turn.memory.seat.clone();
    let mut decide = |node: Option<&Node>| {
        let stays = node.is_some_and(|node| node.ready) || is_automatic && !is_still_due;
        if !stays {
            return Progress::Done;
        }
        turn.back_out(
            if is_automatic { Verdict::Unneeded } else { Verdict::Skipped },
            "it came back, or was spared, before it was deleted",
            cx.world.now,
        );
        Progress::Moved
    };
    match seat {
        Some(seat) => cx.observe(&seat, |_, node| decide(node)),
        None => decide(None),
    }
}

pub(super) fn destroy(turn: &Turn, cx: &Context<'_>) -> Progress {
    worded(
        turn,
        Work::Destroy { or_revoke: turn.part == Part::Scrap },
        "the deletion of its machine",
        cx,
    )
}

pub(super) fn forget(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    // It may still exist, and stays on record until it is deleted or has been cleaned.
    if turn.part == Part::Scrap && cx.world.estate.is_revoked(&turn.host) {
        return Progress::Done;
    }
    cx.run(turn, Work::Forget, "its machine to be struck off").and_then(|| {
        if turn.part == Part::Supply {
            // Nothing is left of the attempt, so a retry starts afresh.
            turn.memory = Memory { carried: turn.memory.carried.take(), ..Memory::default() };
        }
        Progress::Done
    })
}

/// Its kubelet may have registered a Node at any moment until it was stopped.
pub(super) fn find_its_node(turn: &mut Turn, cx: &Context<'_>) {
    if matches!(turn.part, Part::Banish | Part::Supply) {
        let seat = cx.world.node_of(&turn.host).map(|(cluster, node)| Seat::of(cluster, node));
        turn.memory.seat = seat.or(turn.memory.seat.take());
    }
}

/// The old nodes of a blue-green change stay, drained, until all of them have been so for long enough.
pub(super) fn stand_by(cx: &Context<'_>) -> Progress {
    match &cx.standby {
        Some(Wait::Standby { until: Some(until) }) if *until <= cx.world.now => Progress::Done,
        Some(wait) => Progress::Pending(wait.clone(), Vec::new()),
        None => Progress::Done,
    }
}
