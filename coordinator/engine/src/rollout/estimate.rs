//! How long a run will still take, if its other nodes are like those that are done.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use jiff::Timestamp;

use super::{Capacity, Phase, Rollout, Stage, State, Turn, Verdict};
use crate::Span;

impl Rollout {
    /// `None` until a node is done, and unless it runs. `slots` is the cluster's limit, where that is known to bind.
    /// It leaves out what only people and the calendar decide.
    pub fn time_left(&self, slots: Option<usize>, now: Timestamp) -> Option<Span> {
        let done = self.turns.iter().filter(|turn| turn.verdict() == Some(Verdict::Done));
        let (count, total) =
            done.fold((0, 0), |(count, total), turn| (count + 1, total + worked(turn, now)));
        let each = total.checked_div(count).filter(|_| self.state() == State::Running)?;
        let left = |turn: &Turn| each.saturating_sub(worked(turn, now));
        let (servers, workers): (Vec<_>, Vec<_>) = self
            .turns
            .iter()
            .filter(|turn| turn.stage != Stage::Ended)
            .partition(|turn| turn.roles.is_server());
        let (under_way, queued): (Vec<_>, Vec<_>) =
            workers.into_iter().partition(|turn| turn.stage == Stage::Active);
        let widest = Capacity::of(self).window().min(slots.unwrap_or(usize::MAX)).max(1);

        let under_way = under_way.into_iter().map(left);
        let for_workers = match self.header.spec.batches {
            Some(checkpoint) => {
                let batch = each + checkpoint.soak.duration().as_secs();
                under_way.max().unwrap_or(0) + batch * queued.len().div_ceil(widest) as u64
            }
            None => through_a_window(under_way, queued.into_iter().map(left), widest),
        };
        Some(Span::seconds(for_workers + servers.into_iter().map(left).sum::<u64>()))
    }
}

/// The seconds that it has spent outside the queue.
fn worked(turn: &Turn, now: Timestamp) -> u64 {
    let stints = &turn.timeline.stints;
    let ends = stints.iter().skip(1).map(|next| next.since).chain([turn.ended_at.unwrap_or(now)]);
    let at_work = stints.iter().zip(ends).filter(|(stint, _)| stint.phase != Phase::Queued);
    let seconds = at_work.map(|(stint, end)| end.duration_since(stint.since).as_secs_f64());
    seconds.sum::<f64>().round() as u64
}

/// When the last one ends, if each that ends makes room for two until `widest` are under way.
fn through_a_window(
    under_way: impl Iterator<Item = u64>,
    mut queued: impl Iterator<Item = u64>,
    widest: usize,
) -> u64 {
    let (mut ends, mut now): (BinaryHeap<_>, _) = (under_way.map(Reverse).collect(), 0);
    ends.extend(ends.is_empty().then_some(Reverse(0)));
    while let Some(Reverse(end)) = ends.pop() {
        now = end;
        let room = widest.saturating_sub(ends.len()).min(2);
        ends.extend(queued.by_ref().take(room).map(|takes| Reverse(now + takes)));
    }
    now
}

#[cfg(test)]
mod tests {
    use super::super::{Control, Stint};
    use super::*;
    use crate::spec::{Amount, Checkpoint, RolloutSpec};

    fn at(seconds: u64) -> Timestamp {
        Span::seconds(seconds).after(Timestamp::UNIX_EPOCH)
    }

    /// The first of nine nodes took 60 seconds and a long wait in the queue. The second began at 1000.
    fn nine_nodes(limit: usize) -> Rollout {
        let stint = |phase, since| Stint { phase, since: at(since), waited_for: Vec::new() };
        let mut turns = vec![Turn::default(); 9];
        turns[0].timeline.stints =
            vec![stint(Phase::Prepare, 0), stint(Phase::Queued, 10), stint(Phase::Drain, 950)];
        turns[0].end(false, at(1000));
        (turns[1].stage, turns[1].timeline.stints) =
            (Stage::Active, vec![stint(Phase::Drain, 1000)]);
        let spec =
            RolloutSpec { max_unavailable: Some(Amount::Nodes(limit)), ..RolloutSpec::default() };
        Rollout::new("r".into(), 1, spec, turns, "", at(0))
    }

    #[test]
    fn follows_the_window_the_budget_the_servers_and_the_batches() {
        let left =
            |run: &Rollout, slots| run.time_left(slots, at(1020)).unwrap().duration().as_secs();
        let mut wide = nine_nodes(4);
        assert_eq!(left(&nine_nodes(1), None), 40 + 7 * 60);
        assert_eq!(left(&wide, None), 40 + 3 * 60, "two, four, and the last");
        assert_eq!(left(&wide, Some(1)), 40 + 7 * 60);
        wide.header.spec.batches = Some(Checkpoint { soak: Span::seconds(100), approve: false });
        assert_eq!(left(&wide, None), 40 + 2 * 160);
        wide.turns[2..5].iter_mut().for_each(|turn| turn.roles.etcd = true);
        assert_eq!(left(&wide, None), 40 + 3 * 60 + 160);
    }

    #[test]
    fn says_nothing_without_a_node_to_go_by_or_while_paused() {
        let (mut fresh, mut paused) = (nine_nodes(1), nine_nodes(1));
        fresh.turns.remove(0);
        paused.header.control = Control::Paused;
        assert_eq!([fresh, paused].map(|run| run.time_left(None, at(1020))), [None, None]);
    }
}
