//! The arithmetic of a run that adds machines so that it can take others.

use std::cell::OnceCell;

use super::{Control, Direction, Part, Rollout, Stage, Turn, Verdict};
use crate::Wait;
use crate::spec::Effect;

pub struct Capacity<'a> {
    rollout: &'a Rollout,
    /// `maxUnavailable` and `maxSurge`, as numbers.
    unavailable: usize,
    surge: usize,
    supplies: usize,
    supplies_begun: usize,
    supplies_ended: usize,
    verified: usize,
    /// The pool's machines that the run removes.
    retirements: usize,
    /// Those and the surge nodes that serve no more.
    gone: usize,
    paced: usize,
    paced_ended: usize,
    /// Neither aborted nor halted. It takes a look at every turn, and few callers ask.
    is_going: OnceCell<bool>,
}

impl<'a> Capacity<'a> {
    pub fn of(rollout: &'a Rollout) -> Self {
        let mut it = Self {
            rollout,
            unavailable: 0,
            surge: 0,
            supplies: 0,
            supplies_begun: 0,
            supplies_ended: 0,
            verified: 0,
            retirements: 0,
            gone: 0,
            paced: 0,
            paced_ended: 0,
            is_going: OnceCell::new(),
        };
        rollout.turns.iter().for_each(|turn| it.count(turn));
        let (unavailable, surge) = rollout.header.spec.margins(it.paced);
        Self {
            unavailable,
            surge: if rollout.blue_green().is_some() { it.supplies } else { surge },
            ..it
        }
    }

    fn count(&mut self, turn: &Turn) {
        let has_ended = turn.stage == Stage::Ended;
        let over = usize::from(has_ended && !turn.has_failed());
        match turn.part {
            Part::Supply => {
                self.supplies += 1;
                self.supplies_begun += usize::from(turn.wave.is_some() || has_ended);
                self.supplies_ended += over;
                self.verified += usize::from(has_ended && turn.verdict() == Some(Verdict::Done));
            }
            Part::Retire | Part::Scrap => {
                self.retirements += 1;
                self.gone += over;
            }
            // One that was never verified added no slot, so its going takes none away.
            Part::Unsurge => {
                let supply = self.rollout.turns.iter().find(|other| other.host == turn.host);
                if supply.is_some_and(|supply| supply.verdict() == Some(Verdict::Done)) {
                    self.gone += over;
                }
            }
            Part::Selected | Part::Banish => {}
        }
        if turn.part.is_paced() && turn.after.is_none() {
            self.paced += 1;
            self.paced_ended += over;
        }
    }

    fn is_pools(&self) -> bool {
        self.rollout.header.pool.is_some()
    }

    /// How many more nodes are in service than there will be at the end; negative for fewer.
    pub fn excess(&self) -> isize {
        let to_come = if self.is_pools() { self.supplies } else { 0 };
        let excess =
            (self.verified + self.retirements).cast_signed() - (self.gone + to_come).cast_signed();
        let most =
            if self.rollout.blue_green().is_some() { self.retirements } else { self.surge.max(1) };
        excess.min(most.cast_signed())
    }

    /// How many nodes may be unavailable. Each verified surge node adds one.
    pub fn limit(&self) -> usize {
        let limit = self.unavailable.saturating_add_signed(self.excess());
        if self.rollout.header.direction == Direction::Forward { limit } else { limit.max(1) }
    }

    /// How many of the nodes that it takes may be under way at once.
    pub fn window(&self) -> usize {
        self.rollout
            .blue_green()
            .map_or(self.unavailable + self.surge, |it| it.batch_size.of(self.paced))
            .max(1)
    }

    /// Whether the new nodes are there that should be before an old one is touched.
    fn is_supplied(&self) -> bool {
        let all_first = !self.is_pools() || self.rollout.blue_green().is_some();
        self.supplies_ended == self.supplies || !all_first && (self.surge == 0 || self.verified > 0)
    }

    /// The taint that keeps evicted pods off the nodes that have yet to go. With no surge they may need those nodes.
    pub fn fence(&self, turn: &Turn) -> Option<Effect> {
        let is_going =
            || self.rollout.header.control != Control::Aborted && !self.rollout.is_halted();
        let is_due = match turn.part {
            Part::Retire => *self.is_going.get_or_init(is_going) && self.is_supplied(),
            Part::Unsurge => self.paced_ended == self.paced,
            _ => false,
        };
        let is_soft = self.surge == 0 && self.supplies > 0;
        (is_due && turn.stage != Stage::Ended).then_some(if is_soft {
            Effect::PreferNoSchedule
        } else {
            Effect::NoSchedule
        })
    }

    /// An `ailing` node gives no capacity that would have to be made up for first.
    pub fn allows(&self, turn: &Turn, ailing: bool) -> Result<(), Wait> {
        let is_allowed = match turn.part {
            Part::Banish => true,
            // One machine proves the template before two more are made.
            Part::Supply => {
                let room = if self.is_pools() {
                    let skipped = self.supplies_ended - self.verified;
                    self.surge
                        + self.supplies.saturating_sub(self.retirements)
                        + self.gone
                        + skipped
                } else {
                    self.supplies
                };
                turn.wave.is_some()
                    || self.supplies_begun < room
                        && self.supplies_begun - self.supplies_ended <= self.verified
            }
            Part::Unsurge => {
                let is_at_work =
                    |other: &Turn| other.part != Part::Unsurge && other.stage != Stage::Ended;
                self.paced_ended == self.paced
                    || self.rollout.header.control == Control::Aborted
                        && !self.rollout.turns.iter().any(is_at_work)
            }
            _ if ailing || turn.confirmed_off || turn.wave.is_some() => true,
            _ if self.is_supplied() && self.limit() > 0 => true,
            _ => return Err(Wait::Capacity { coming: self.supplies_ended < self.supplies }),
        };
        if is_allowed { Ok(()) } else { Err(Wait::Turn) }
    }

    pub fn note_start(&mut self, turn: &Turn) {
        self.supplies_begun += usize::from(turn.part == Part::Supply && turn.wave.is_none());
    }
}
