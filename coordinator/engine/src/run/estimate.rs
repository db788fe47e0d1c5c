//! How long a run will still take, if its other nodes are like those that are done.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use jiff::Timestamp;

use super::{Capacity, Run, RunState};
use crate::HumanDuration;
use crate::lifecycle::{NodeOperation, Phase};

impl Run {
    /// `None` until a node is done, and unless it runs. `slots` is the cluster's limit, where that is known to bind.
    /// It leaves out what only people and the calendar decide.
    pub fn time_left(&self, slots: Option<usize>, now: Timestamp) -> Option<HumanDuration> {
        if self.state() != RunState::Running {
            return None;
        }
        let done = self.operations.iter().filter(|op| op.is_done());
        let (count, total) =
            done.fold((0, 0), |(count, total), op| (count + 1, total + worked(op, now)));
        let each = total.checked_div(count)?;
        let left = |op: &NodeOperation| each.saturating_sub(worked(op, now));
        let (servers, workers): (Vec<_>, Vec<_>) = self
            .operations
            .iter()
            .filter(|op| !op.is_finished())
            .partition(|op| op.roles.is_server());
        let (under_way, queued): (Vec<_>, Vec<_>) =
            workers.into_iter().partition(|op| op.is_active() && !op.is_preparing_ahead());
        let widest = Capacity::of(self).window().min(slots.unwrap_or(usize::MAX)).max(1);

        let under_way = under_way.into_iter().map(left);
        let for_workers = match self.meta.spec.batches {
            Some(pause) => {
                let batch = each + pause.soak.duration().as_secs();
                under_way.max().unwrap_or(0) + batch * queued.len().div_ceil(widest) as u64
            }
            None => through_a_window(under_way, queued.into_iter().map(left), widest),
        };
        Some(HumanDuration::seconds(for_workers + servers.into_iter().map(left).sum::<u64>()))
    }
}

/// The seconds that it has spent outside the queue.
fn worked(op: &NodeOperation, now: Timestamp) -> u64 {
    let spans = &op.timeline.spans;
    let ends = spans.iter().skip(1).map(|next| next.since).chain([op.finished_at().unwrap_or(now)]);
    let at_work = spans.iter().zip(ends).filter(|(span, _)| span.phase != Phase::Queued);
    let seconds = at_work.map(|(span, end)| end.duration_since(span.since).as_secs_f64());
    seconds.sum::<f64>().round() as u64
}

/// When the last one ends, if each that ends makes room for two until `widest` are under way.
fn through_a_window(
    under_way: impl Iterator<Item = u64>,
    mut queued: impl Iterator<Item = u64>,
    widest: usize,
) -> u64 {
    let (mut ends, mut now): (BinaryHeap<_>, _) = (under_way.map(Reverse).collect(), 0);
    if ends.is_empty() {
        ends.push(Reverse(0));
    }
    while let Some(Reverse(end)) = ends.pop() {
        now = end;
        let room = widest.saturating_sub(ends.len()).min(2);
        ends.extend(queued.by_ref().take(room).map(|takes| Reverse(now + takes)));
    }
    now
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::{Action, Change, Control, Event, PhaseSpan, State, Status, Timeline};
    use crate::spec::{Amount, RolloutSpec, WavePause};

    fn at(seconds: u64) -> Timestamp {
        HumanDuration::seconds(seconds).after(Timestamp::UNIX_EPOCH)
    }

    /// The first of nine nodes took 60 seconds and a long wait in the queue. The second began at 1000.
    fn nine_nodes(limit: usize) -> Run {
        let span = |phase, since| PhaseSpan { phase, since: at(since), waited_for: Vec::new() };
        let queued = NodeOperation::new(
            "h".into(),
            Action::InPlace(Change::Steps),
            &"c".into(),
            &"n".into(),
        );
        let running = |spans| {
            let (state, timeline) =
                (State::Running(Default::default()), Timeline { spans, ..Timeline::default() });
            queued.clone().with_status(Status {
                state,
                timeline,
                wave: Some(0),
                ..Status::default()
            })
        };
        let mut operations = vec![queued.clone(); 9];
        operations[0] = running(vec![
            span(Phase::Prepare, 0),
            span(Phase::Queued, 10),
            span(Phase::Drain, 950),
        ]);
        operations[0]
            .apply(Event::Finished { keeps_lease: false, after: Default::default() }, at(1000))
            .unwrap();
        operations[1] = running(vec![span(Phase::Drain, 1000)]);
        let spec = RolloutSpec {
            max_unavailable: Some(crate::spec::Pace::Fixed(Amount::Nodes(limit))),
            ..RolloutSpec::default()
        };
        Run::new("r".into(), 1, spec, operations, "", at(0))
    }

    #[test]
    fn follows_the_window_the_budget_the_servers_and_the_batches() {
        let left = |run: &Run, slots| run.time_left(slots, at(1020)).unwrap().duration().as_secs();
        let mut wide = nine_nodes(4);
        assert_eq!(left(&nine_nodes(1), None), 40 + 7 * 60);
        assert_eq!(left(&wide, None), 40 + 3 * 60, "two, four, and the last");
        assert_eq!(left(&wide, Some(1)), 40 + 7 * 60);
        wide.meta.spec.batches =
            Some(WavePause { soak: HumanDuration::seconds(100), approve: false });
        assert_eq!(left(&wide, None), 40 + 2 * 160);
        wide.operations[2..5].iter_mut().for_each(|op| op.roles.etcd = true);
        assert_eq!(left(&wide, None), 40 + 3 * 60 + 160);
    }

    #[test]
    fn says_nothing_without_a_node_to_go_by_or_while_paused() {
        let (mut fresh, mut paused) = (nine_nodes(1), nine_nodes(1));
        fresh.operations.remove(0);
        paused.meta.control = Control::Paused;
        assert_eq!([fresh, paused].map(|run| run.time_left(None, at(1020))), [None, None]);
    }
}
