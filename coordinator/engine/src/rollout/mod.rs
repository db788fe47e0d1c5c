//! One run of a rollout, as the store keeps it.

mod capacity;
mod commands;
mod estimate;
mod history;
mod itinerary;
mod requeue;
mod revision;
mod rollback;
mod squaring;
mod task;
mod timeline;
mod turn;

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use capacity::Capacity;
pub use commands::{Refusal, write_off};
pub use history::{RUNS_KEPT, superseded};
pub use itinerary::itinerary;
pub use rollback::reversible;
pub use squaring::{Recollection, square};
pub use task::{Phase, Task};
pub use timeline::{Portrait, Stint, Timeline};
pub use turn::{Begun, Ending, Failure, Identity, Lease, Memory, Part, Seat, Stage, Turn, Verdict};

use crate::requests::Request;
use crate::spec::{BlueGreen, RolloutSpec};
use crate::{ChangeName, ClusterName, LeaseId, RolloutName, RunId, StepId, Wait};

#[derive(Clone, Debug, PartialEq)]
pub struct Rollout {
    pub header: Header,
    /// In the order that they are to go.
    pub turns: Vec<Turn>,
}

/// All but the turns, which are stored one by one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub name: RolloutName,
    pub run: u32,
    pub applied_at: Timestamp,
    pub applied_by: String,
    pub spec: RolloutSpec,
    /// What the file said before each edit, for the turns that had begun.
    pub earlier: Vec<RolloutSpec>,
    pub direction: Direction,
    pub control: Control,
    /// The last wave that a person has approved.
    pub approved: Option<u32>,
    /// Set if the run changes the pool of its name.
    pub pool: Option<PoolRun>,
    /// Set if a host asked for it.
    pub request: Option<Request>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRun {
    pub blue_green: Option<BlueGreen>,
    /// No one asked for it.
    pub automatic: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    Forward,
    /// A rollback of the run before.
    Back {
        automatic: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    Go,
    Paused,
    Aborted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Paused,
    Halted,
    Aborted,
    Succeeded,
    /// Finished, with nodes skipped, quarantined or written off.
    Incomplete,
    RolledBack,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "Running",
            Self::Paused => "Paused",
            Self::Halted => "Halted",
            Self::Aborted => "Aborted",
            Self::Succeeded => "Succeeded",
            Self::Incomplete => "Incomplete",
            Self::RolledBack => "RolledBack",
        })
    }
}

impl Header {
    /// The time keeps it apart from a run of the same name and number that was deleted.
    pub fn id(&self) -> RunId {
        format!("{}.{}.{:x}", self.name, self.run, self.applied_at.as_microsecond()).into()
    }

    pub fn is_request_for(&self, change: &ChangeName) -> bool {
        self.request.as_ref().is_some_and(|request| request.change == *change)
    }

    pub fn spec_of(&self, turn: &Turn) -> &RolloutSpec {
        self.earlier.get(turn.revision).unwrap_or(&self.spec)
    }

    /// The cluster whose nodes it takes.
    pub fn cluster(&self) -> &ClusterName {
        match (&self.spec.move_to, self.direction) {
            (Some(target), Direction::Back { .. }) => &target.cluster,
            _ => &self.spec.cluster,
        }
    }

    pub fn lease_id(&self, turn: &Turn) -> LeaseId {
        // A surge node has two turns.
        let second = if turn.part == Part::Unsurge { "-out" } else { "" };
        format!("{}.{}{second}.{}", self.id(), turn.host, turn.attempt).into()
    }

    pub fn step_id(&self, turn: &Turn) -> StepId {
        format!("{}.{}", self.lease_id(turn), turn.position).into()
    }
}

impl Rollout {
    pub fn new(
        name: RolloutName,
        run: u32,
        spec: RolloutSpec,
        turns: Vec<Turn>,
        by: &str,
        now: Timestamp,
    ) -> Self {
        let header = Header {
            name,
            run,
            applied_at: now,
            applied_by: by.to_owned(),
            spec,
            earlier: Vec::new(),
            direction: Direction::Forward,
            control: Control::Go,
            approved: None,
            pool: None,
            request: None,
        };
        Self { header, turns }
    }

    pub fn next_number(rollouts: &[Self], name: &RolloutName) -> u32 {
        let runs = rollouts.iter().filter(|rollout| rollout.header.name == *name);
        runs.map(|rollout| rollout.header.run).max().unwrap_or(0) + 1
    }

    /// The last run of this name, with its place.
    pub(crate) fn latest<'a>(
        rollouts: &'a [Self],
        name: &RolloutName,
    ) -> Option<(usize, &'a Self)> {
        rollouts.iter().enumerate().rfind(|(_, rollout)| rollout.header.name == *name)
    }

    pub fn has_changed_a_host(&self) -> bool {
        self.turns.iter().any(|turn| turn.memory.changed)
    }

    pub fn state(&self) -> State {
        let left_out =
            |turn: &Turn| !matches!(turn.verdict(), Some(Verdict::Done | Verdict::Unneeded));
        let all_ended = self.turns.iter().all(|turn| turn.stage == Stage::Ended);
        match self.header.control {
            Control::Aborted => State::Aborted,
            _ if self.is_halted() || all_ended && self.turns.iter().any(Turn::has_failed) => {
                State::Halted
            }
            _ if all_ended && self.turns.iter().any(left_out) => State::Incomplete,
            _ if all_ended && self.header.direction != Direction::Forward => State::RolledBack,
            _ if all_ended => State::Succeeded,
            Control::Paused => State::Paused,
            Control::Go if self.is_unsquared() => State::Paused,
            Control::Go => State::Running,
        }
    }

    /// Whether it could still start a node, now or once a person has dealt with a failure.
    pub fn is_unfinished(&self) -> bool {
        matches!(self.state(), State::Running | State::Paused | State::Halted)
    }

    pub fn active_turns(&self) -> impl Iterator<Item = &Turn> {
        self.turns.iter().filter(|turn| turn.stage == Stage::Active)
    }

    pub fn has_work(&self) -> bool {
        self.turns.iter().any(|turn| turn.stage != Stage::Ended)
    }

    /// `maxFailures` forgives only a task's failure, and never the canary's or a server's.
    pub fn is_halted(&self) -> bool {
        let failed = || self.turns.iter().filter(|turn| turn.has_failed());
        let unforgivable = |turn: &Turn| {
            turn.wave == Some(0)
                || turn.roles.is_server()
                || matches!(turn.verdict(), Some(Verdict::Failed(Failure::Gate | Failure::Drain)))
        };
        failed().count() > self.header.spec.max_failures || failed().any(unforgivable)
    }

    /// How many of its own nodes may be out at once.
    pub fn limit(&self) -> usize {
        Capacity::of(self).limit()
    }

    pub fn blue_green(&self) -> Option<BlueGreen> {
        self.header.pool?.blue_green
    }

    /// What the drained nodes of a blue-green change wait for.
    pub fn standby(&self) -> Option<Wait> {
        let soak = self.blue_green()?.soak;
        let old = || self.turns.iter().filter(|turn| turn.stands_by && turn.stage != Stage::Ended);
        Some(match self.header.control {
            // Some are gone already, so there is no way back that waiting would keep open.
            _ if self.turns.iter().any(|turn| turn.stands_by && turn.memory.changed) => {
                return None;
            }
            _ if self.is_halted() => Wait::Halted,
            Control::Paused => Wait::Paused,
            Control::Go | Control::Aborted => {
                let drained_at: Option<Vec<_>> =
                    old().map(|turn| turn.memory.standing_by_since).collect();
                Wait::Standby {
                    until: drained_at
                        .and_then(|times| times.into_iter().max())
                        .map(|last| soak.after(last)),
                }
            }
        })
    }
}
