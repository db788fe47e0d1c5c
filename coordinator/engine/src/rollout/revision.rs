//! How an edit of a rollout reaches a node that had stopped short, once it is retried.

use std::collections::VecDeque;

use super::{Direction, Part, Task, Turn, itinerary};
use crate::spec::{Method, RolloutSpec};

/// Whether a turn that began under `old` can go on under `new`.
pub(super) fn can_follow(turn: &Turn, old: &RolloutSpec, new: &RolloutSpec) -> bool {
    if !turn.memory.changed {
        return old.method == new.method;
    }
    // How the host leaves, and what is saved before it does, cannot change halfway.
    let way =
        |spec: &RolloutSpec| (spec.method, spec.move_to.clone(), spec.uninstall, spec.reinstalls());
    turn.part == Part::Selected && way(old) == way(new)
}

/// Turns what a changed host has left to do under `old` into the same under `new`.
///
/// The steps go on from the one that failed, or from an earlier one that the edit has changed.
pub(super) fn revise(
    todo: &VecDeque<Task>,
    turn: &Turn,
    old: &RolloutSpec,
    new: &RolloutSpec,
) -> VecDeque<Task> {
    let whole = itinerary(new, Direction::Forward, turn);
    let next_step = todo.iter().find_map(Task::step);
    let unchanged =
        old.steps.iter().zip(&new.steps).take_while(|(old, new)| old.kind == new.kind).count();
    let first = next_step.map_or(unchanged, |next| next.min(unchanged));
    // The steps of the other methods are for a host that is outside its cluster.
    let can_run_steps = next_step.is_some() || turn.memory.out || turn.method == Method::InPlace;
    let is_to_run = |task: &Task| can_run_steps && task.step().is_some_and(|index| index >= first);
    let steps: Vec<_> = whole.iter().copied().filter(is_to_run).collect();

    let mut revised: VecDeque<_> = todo
        .iter()
        .copied()
        .take_while(|task| task.step().is_none() && !task.follows_the_steps())
        .collect();
    if !steps.is_empty() && !revised.contains(&Task::Drain) && !turn.memory.out {
        revised.extend([Task::Cordon, Task::BeforeDrain, Task::Drain]);
    }
    revised.retain(|task| whole.contains(task) || Task::LEAVING.contains(task));
    revised.extend(&steps);
    let is_still_to_do = |task: &Task| match task {
        Task::KeepChanges => todo.contains(task) || !steps.is_empty(),
        Task::Join => todo.contains(task),
        _ => task.follows_the_steps(),
    };
    revised.extend(whole.iter().copied().filter(is_still_to_do));
    revised
}

impl Task {
    /// Its place in the rollout's `steps`.
    pub(crate) fn step(&self) -> Option<usize> {
        match self {
            Self::Step(index) => Some(*index),
            _ => None,
        }
    }

    fn follows_the_steps(self) -> bool {
        self.comes_after_the_change()
            || matches!(
                self,
                Self::KeepChanges | Self::Join | Self::Destroy | Self::Forget | Self::Revoke
            )
    }
}
