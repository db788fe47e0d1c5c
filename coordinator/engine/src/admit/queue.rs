//! Whose turn it is when a slot is free.

use jiff::Timestamp;

use crate::rollout::{Rollout, Stage};

/// Those with a node in the queue, each with its place. Rollouts go the oldest first. A host's request
/// goes before those that have had a node out since it asked, so that neither kind starves the other.
pub(super) fn in_order(rollouts: &[Rollout]) -> impl Iterator<Item = (usize, &Rollout)> {
    let is_waiting =
        |(_, run): &(usize, &Rollout)| run.turns.iter().any(|turn| turn.stage == Stage::Queued);
    let mut last_served = Timestamp::MIN;
    let mut queue = Vec::new();
    for (place, run) in rollouts.iter().enumerate().filter(is_waiting) {
        let moves = run.turns.iter().flat_map(|turn| [turn.started_at(), turn.ended_at]).flatten();
        let mut since = moves.fold(run.header.applied_at, Timestamp::max);
        if run.header.request.is_none() {
            last_served = last_served.max(since);
            since = last_served;
        }
        queue.push((since, place, run));
    }
    queue.sort_by_key(|(since, place, _)| (*since, *place));
    queue.into_iter().map(|(_, place, run)| (place, run))
}
