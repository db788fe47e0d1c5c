//! How many nodes a run may take, given the machines that it has added so far.

use std::cell::OnceCell;

use super::Run;
use crate::Wait;
use crate::lifecycle::{Action, Direction, NodeOperation, Removal, Source};
use crate::spec::Effect;

/// Counts of a run's operations.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counts {
    /// The machines that templates provide: all of them, and those that have begun, finished and succeeded.
    additions: usize,
    additions_begun: usize,
    additions_over: usize,
    verified: usize,
    /// The pool's machines that the run removes.
    removals: usize,
    /// Those of them, and of the surge nodes, that are gone.
    gone: usize,
    paced: usize,
    paced_over: usize,
}

pub struct Capacity<'a> {
    run: &'a Run,
    counts: Counts,
    /// `maxUnavailable` and `maxSurge`, as numbers.
    unavailable: usize,
    surge: usize,
    /// The run is neither aborted nor halted. That takes another pass, and few callers ask.
    is_going: OnceCell<bool>,
}

/// Whether an operation is being counted, or taken out of the count before it changes.
#[derive(Clone, Copy)]
pub(crate) enum Tally {
    Add,
    Remove,
}

impl Tally {
    pub fn count(self, count: &mut usize, applies: bool) {
        match self {
            Self::Add => *count += usize::from(applies),
            Self::Remove => *count -= usize::from(applies),
        }
    }
}

impl Counts {
    pub fn count(&mut self, run: &Run, op: &NodeOperation, tally: Tally) {
        let is_over = op.is_finished() && !op.has_failed();
        if op.action.provisions() {
            tally.count(&mut self.additions, true);
            tally.count(&mut self.additions_begun, op.wave.is_some() || op.is_finished());
            tally.count(&mut self.additions_over, is_over);
            tally.count(&mut self.verified, op.is_done());
        } else if op.action.removes_surge() {
            // One that was never verified added no slot, so its removal takes none away.
            let addition = run.operations.iter().find(|other| other.host == op.host);
            tally.count(&mut self.gone, is_over && addition.is_some_and(|it| it.is_done()));
        } else if op.action.is_paced() && op.after.is_none() {
            tally.count(&mut self.paced, true);
            tally.count(&mut self.paced_over, is_over);
            tally.count(&mut self.removals, !op.action.is_selected());
            tally.count(&mut self.gone, !op.action.is_selected() && is_over);
        }
    }
}

impl<'a> Capacity<'a> {
    pub fn of(run: &'a Run) -> Self {
        let mut counts = Counts::default();
        run.operations.iter().for_each(|op| counts.count(run, op, Tally::Add));
        Self::with(run, counts)
    }

    pub(crate) fn with(run: &'a Run, counts: Counts) -> Self {
        let (unavailable, surge) = run.meta.spec.margins(counts.paced);
        let surge = if run.meta.blue_green().is_some() { counts.additions } else { surge };
        Self { run, counts, unavailable, surge, is_going: OnceCell::new() }
    }

    /// How many more nodes are in service than there will be at the end; negative for fewer.
    pub fn excess(&self) -> isize {
        let Counts { additions, verified, removals, gone, .. } = self.counts;
        let to_come = if self.run.meta.is_pool_change() { additions } else { 0 };
        let excess = (verified + removals).cast_signed() - (gone + to_come).cast_signed();
        let most = if self.run.meta.blue_green().is_some() { removals } else { self.surge.max(1) };
        excess.min(most.cast_signed())
    }

    /// How many nodes may be unavailable. Each verified surge node adds one.
    pub fn limit(&self) -> usize {
        let limit = self.unavailable.saturating_add_signed(self.excess());
        if self.run.meta.direction == Direction::Forward { limit } else { limit.max(1) }
    }

    /// How many of the nodes that the run takes may be under way at once.
    pub fn window(&self) -> usize {
        let batch = self.run.meta.blue_green().map(|it| it.batch_size.of(self.counts.paced));
        batch.unwrap_or(self.unavailable.saturating_add(self.surge)).max(1)
    }

    /// Whether the new nodes are there that must be before an old one is touched.
    fn is_supplied(&self) -> bool {
        let (meta, counts) = (&self.run.meta, &self.counts);
        let is_rolling = meta.is_pool_change() && meta.blue_green().is_none();
        counts.additions_over == counts.additions
            || is_rolling && (self.surge == 0 || counts.verified > 0)
    }

    /// The taint that keeps evicted pods off a node that is about to go. With no surge they may need that node.
    pub fn retiring_taint(&self, op: &NodeOperation) -> Option<Effect> {
        let is_going = || !self.run.is_aborted() && !self.run.is_halted();
        let is_due = if op.action.scales_down() {
            *self.is_going.get_or_init(is_going) && self.is_supplied()
        } else {
            op.action.removes_surge() && self.counts.paced_over == self.counts.paced
        };
        let is_soft = self.surge == 0 && self.counts.additions > 0;
        let effect = if is_soft { Effect::PreferNoSchedule } else { Effect::NoSchedule };
        (is_due && !op.is_finished()).then_some(effect)
    }

    /// An unhealthy node gives no capacity that would have to be made up for first.
    pub fn allows(&self, op: &NodeOperation, is_unhealthy: bool) -> Result<(), Wait> {
        let counts = &self.counts;
        let is_allowed = match op.action {
            Action::Add(Source::Pool | Source::Surge) => op.wave.is_some() || self.may_provision(),
            Action::Remove(Removal::Surge) => {
                let is_at_work =
                    |it: &NodeOperation| !it.action.removes_surge() && !it.is_finished();
                counts.paced_over == counts.paced
                    || self.run.is_aborted() && !self.run.operations.iter().any(is_at_work)
            }
            Action::Remove(Removal::Revoked | Removal::ConfirmedOff | Removal::Unreachable) => true,
            Action::Repair => true,
            _ if is_unhealthy || op.wave.is_some() || self.is_supplied() && self.limit() > 0 => {
                true
            }
            _ => return Err(Wait::Capacity { coming: counts.additions_over < counts.additions }),
        };
        if is_allowed { Ok(()) } else { Err(Wait::Queue) }
    }

    /// One machine proves the template before two more are created.
    fn may_provision(&self) -> bool {
        let Counts { additions, additions_begun: begun, additions_over: over, verified, .. } =
            self.counts;
        let room = if self.run.meta.is_pool_change() {
            let growth = additions.saturating_sub(self.counts.removals);
            self.surge + growth + self.counts.gone + (over - verified)
        } else {
            additions
        };
        begun < room && begun - over <= verified
    }

    pub fn note_start(&mut self, op: &NodeOperation) {
        self.counts.additions_begun += usize::from(op.action.provisions() && op.wave.is_none());
    }
}
