//! Keeping timeouts and soaks true when someone sets the wall clock.
//!
//! Stored times are those of the wall clock, since they must outlast the process. Between passes the engine's time
//! runs on by a clock that cannot be set. When the two part, every time that a deadline counts from is moved along.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::lifecycle::{Event, IllegalTransition};
use crate::run::Run;

/// Reading two clocks takes time, and NTP slews. Neither comes to this between two passes.
const SMALLEST_JUMP: Duration = Duration::from_secs(1);

/// The wall clock as it was last read, and the process's uptime at that moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    wall: Timestamp,
    uptime: Duration,
}

/// How far the wall clock was set: forward, or if negative, back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Jump(pub SignedDuration);

impl Clock {
    /// For an uptime that starts now.
    pub fn starting_at(wall: Timestamp) -> Self {
        Self { wall, uptime: Duration::ZERO }
    }

    /// What the wall clock shows at this uptime, unless it has been set since it was read.
    pub fn at(self, uptime: Duration) -> Timestamp {
        self.wall.checked_add(uptime.saturating_sub(self.uptime)).unwrap_or(Timestamp::MAX)
    }

    /// Goes by this reading from now on, and says whether the wall clock was set since the last.
    pub fn read(&mut self, wall: Timestamp, uptime: Duration) -> Option<Jump> {
        let difference = wall.duration_since(self.at(uptime));
        *self = Self { wall, uptime };
        (difference.unsigned_abs() >= SMALLEST_JUMP).then_some(Jump(difference))
    }
}

impl Jump {
    pub fn shift(self, time: &mut Timestamp) {
        *time = time.checked_add(self.0).unwrap_or(*time);
    }

    /// Moves the times of the runs that may still go on, and gives their places.
    pub fn shift_runs(
        self,
        runs: &mut [Run],
        now: Timestamp,
    ) -> Result<Vec<usize>, IllegalTransition> {
        let mut shifted = Vec::new();
        for (index, run) in runs.iter_mut().enumerate() {
            if run.has_work() || run.is_unfinished() {
                run.operations
                    .iter_mut()
                    .try_for_each(|op| op.apply(Event::ClockSet(self.0), now))?;
                shifted.push(index);
            }
        }
        Ok(shifted)
    }
}
