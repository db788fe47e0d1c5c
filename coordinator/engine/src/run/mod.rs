//! One run of a rollout, and what follows from the states of its operations.

mod capacity;
mod estimate;
mod history;
mod workloads;

use std::fmt;

use jiff::Timestamp;

pub use capacity::Capacity;
pub(crate) use capacity::{Counts, Tally};
pub use history::{RUNS_KEPT, superseded};

use crate::lifecycle::{
    Action, Control, Direction, Failure, NodeOperation, Origin, OutcomeKind, Removal, RunMeta,
    workflow,
};
use crate::spec::RolloutSpec;
use crate::{HostId, RolloutName, Wait};

/// Who a run is recorded as applied by, when the coordinator starts it by itself.
pub(crate) const CONTROLLER: &str = "noderoll";

/// The place of a run among all runs, and of an operation in that run.
pub type OperationIndex = (usize, usize);

#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub meta: RunMeta,
    /// In the order in which they are to start.
    pub operations: Vec<NodeOperation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    Running,
    Paused,
    Halted,
    Aborted,
    Succeeded,
    /// Finished, with nodes skipped, quarantined or written off.
    Incomplete,
    RolledBack,
}

impl fmt::Display for RunState {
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

/// Every operation of every run, each with its run.
pub fn all_operations(runs: &[Run]) -> impl Iterator<Item = (&Run, &NodeOperation)> {
    runs.iter().flat_map(|run| run.operations.iter().map(move |op| (run, op)))
}

impl Run {
    pub fn new(
        name: RolloutName,
        run: u32,
        spec: RolloutSpec,
        operations: Vec<NodeOperation>,
        by: &str,
        now: Timestamp,
    ) -> Self {
        let meta = RunMeta {
            name,
            run,
            applied_at: now,
            applied_by: by.to_owned(),
            author: None,
            spec,
            earlier: Vec::new(),
            origin: Origin::Rollout,
            direction: Direction::Forward,
            control: Control::Go,
            approved: None,
            aborted_by: None,
        };
        Self { meta, operations }
    }

    /// The next run of this name, in which each operation has its whole workflow before it.
    pub(crate) fn next(
        name: &RolloutName,
        spec: RolloutSpec,
        operations: Vec<NodeOperation>,
        by: &str,
        runs: &[Self],
        now: Timestamp,
    ) -> Self {
        let planned = |op: NodeOperation| {
            let tasks = workflow(&op, &spec, Direction::Forward);
            op.with_tasks(tasks)
        };
        let operations = operations.into_iter().map(planned).collect();
        Self::new(name.clone(), Self::next_number(runs, name), spec, operations, by, now)
    }

    pub(crate) fn next_number(runs: &[Self], name: &RolloutName) -> u32 {
        let numbers = runs.iter().filter(|run| run.meta.name == *name).map(|run| run.meta.run);
        numbers.max().unwrap_or(0) + 1
    }

    /// The last run of this name, with its place.
    pub fn latest<'a>(runs: &'a [Self], name: &RolloutName) -> Option<(usize, &'a Self)> {
        runs.iter().enumerate().rfind(|(_, run)| run.meta.name == *name)
    }

    pub fn state(&self) -> RunState {
        let is_left_out = |op: &NodeOperation| {
            !matches!(op.outcome_kind(), Some(OutcomeKind::Done | OutcomeKind::Unneeded))
                && !self.meta.has_replaced(op)
        };
        let (is_over, operations) = (!self.has_work(), || self.operations.iter());
        match self.meta.control {
            Control::Aborted => RunState::Aborted,
            _ if self.is_halted() || is_over && operations().any(|op| op.has_failed()) => {
                RunState::Halted
            }
            _ if is_over && operations().any(is_left_out) => RunState::Incomplete,
            _ if is_over && self.meta.direction != Direction::Forward => RunState::RolledBack,
            _ if is_over => RunState::Succeeded,
            Control::Go if !self.needs_resync() => RunState::Running,
            Control::Go | Control::Paused => RunState::Paused,
        }
    }

    /// Whether it could still start a node, now or once a person has dealt with a failure.
    pub fn is_unfinished(&self) -> bool {
        matches!(self.state(), RunState::Running | RunState::Paused | RunState::Halted)
    }

    pub fn is_aborted(&self) -> bool {
        self.meta.control == Control::Aborted
    }

    /// `maxFailures` forgives only a task's failure, and never the canary's or a server's.
    pub fn is_halted(&self) -> bool {
        let mut failed = self.operations.iter().filter(|op| op.has_failed()).enumerate();
        failed.any(|(earlier, op)| {
            earlier >= self.meta.spec.max_failures
                || op.wave == Some(0)
                || op.roles.is_server()
                || matches!(
                    op.outcome_kind(),
                    Some(OutcomeKind::Failed(
                        Failure::Gate | Failure::Drain | Failure::WrongPowerEntry
                    ))
                )
        })
    }

    pub fn active_operations(&self) -> impl Iterator<Item = &NodeOperation> {
        self.operations.iter().filter(|op| op.is_active())
    }

    pub fn has_work(&self) -> bool {
        self.operations.iter().any(|op| !op.is_finished())
    }

    pub fn has_lease(&self) -> bool {
        self.operations.iter().any(|op| op.lease.is_some())
    }

    pub fn has_changed_a_host(&self) -> bool {
        self.operations.iter().any(|op| op.has_changed_host)
    }

    /// It was restored from a backup, and not all of its hosts have said how far they got.
    pub fn needs_resync(&self) -> bool {
        self.operations.iter().any(|op| op.needs_resync)
    }

    pub fn needs_resync_of(&self, host: &HostId) -> bool {
        self.operations.iter().any(|op| op.needs_resync && op.host == *host)
    }

    /// What the drained nodes of a blue-green change wait for.
    pub(crate) fn blue_green_wait(&self) -> Option<Wait> {
        let soak = self.meta.blue_green()?.soak;
        let old =
            || self.operations.iter().filter(|op| op.action == Action::Remove(Removal::BlueGreen));
        // Once one is gone, there is no way back that waiting would keep open.
        if old().any(|op| op.has_changed_host) {
            return None;
        }
        Some(match self.meta.control {
            _ if self.is_halted() => Wait::Halted,
            Control::Paused => Wait::Paused,
            Control::Go | Control::Aborted => {
                let times = old().filter(|op| !op.is_finished()).map(|op| op.soaking_since);
                let last = times.collect::<Option<Vec<_>>>().into_iter().flatten().max();
                Wait::BlueGreenSoak { until: last.map(|last| soak.after(last)) }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::{Change, Event};

    #[test]
    fn a_node_that_an_edit_has_dropped_does_not_make_the_run_incomplete() {
        let (action, now) = (Action::InPlace(Change::Steps), Timestamp::UNIX_EPOCH);
        let mut op = NodeOperation::new("h".into(), action, &"c".into(), &"n".into());
        op.apply(Event::Cancelled(OutcomeKind::Cancelled, String::new()), now).unwrap();
        let mut run = Run::new("r".into(), 1, RolloutSpec::default(), vec![op], "", now);
        assert_eq!(run.state(), RunState::Incomplete);
        run.meta.earlier.push(RolloutSpec::default());
        assert_eq!(run.state(), RunState::Succeeded);
    }
}
