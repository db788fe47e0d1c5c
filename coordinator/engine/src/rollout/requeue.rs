//! Another attempt at a turn that stopped short: what it forgets, and where it takes up its tasks.

use std::collections::VecDeque;

use jiff::Timestamp;

use super::{
    Direction, Failure, Memory, Phase, Rollout, Stage, Task, Turn, Verdict, itinerary, revision,
};
use crate::spec::RolloutSpec;

impl Rollout {
    pub(crate) fn requeue(&mut self, index: usize, now: Timestamp) {
        let Some(turn) = self.turns.get_mut(index) else { return };
        let (old, new) = (self.header.spec_of(turn), &self.header.spec);
        let (newest, direction) = (self.header.earlier.len(), self.header.direction);
        // A rollback undoes each node by the file that changed it.
        let keeps_its_file = turn.memory.changed && direction != Direction::Forward;
        if turn.revision == newest || keeps_its_file || !revision::can_follow(turn, old, new) {
            turn.todo = resumption(turn, old, direction);
        } else {
            turn.todo = if turn.memory.changed {
                revision::revise(&resumption(turn, old, direction), turn, old, new)
            } else {
                resumption(turn, new, direction)
            };
            turn.revision = newest;
            if let Some(edited) = new.overrides.get(&turn.origin.name) {
                turn.env.clone_from(&edited.env);
            }
        }
        if !turn.memory.changed && (turn.lease.is_none() || turn.scrapping().is_some()) {
            turn.memory = Memory { carried: turn.memory.carried.take(), ..Memory::default() };
        }
        (turn.memory.redrains, turn.memory.in_disorder, turn.memory.failure_told) =
            (0, false, false);
        turn.timeline.enter(Phase::Queued, turn.ended_at.unwrap_or(now));
        if let Some(ending) = &turn.ending {
            turn.timeline.note(&format!("a retry, since {}", ending.reason));
        }
        turn.attempt += 1;
        turn.named = false;
        turn.stage = Stage::Queued;
        (turn.ending, turn.ended_at, turn.begun, turn.reached_at) = (None, None, None, now);
    }
}

/// What a retry does: the task that failed, after making sure again of what that task relies on.
fn resumption(turn: &Turn, spec: &RolloutSpec, direction: Direction) -> VecDeque<Task> {
    let whole = itinerary(spec, direction, turn);
    let from = |first: &dyn Fn(Task) -> bool| {
        whole.iter().copied().skip_while(|task| !first(*task)).collect::<Vec<_>>()
    };
    let reverted = turn.verdict() == Some(Verdict::Failed(Failure::Reverted));
    let rest = match turn.unfinished.front() {
        _ if !turn.memory.changed => return whole,
        // What is left of a machine that could not be scrapped, its Node too, goes before it is made again.
        _ if turn.scrapping().is_some() => {
            [turn.scrapping().unwrap_or_default(), &from(&|task| task == Task::Provide)].concat()
        }
        // Half a server may be a member of etcd, or of an etcd of its own, so it leaves and is cleaned first.
        Some(Task::Join) if turn.roles.is_server() && !reverted => {
            Task::LEAVING.into_iter().chain(turn.unfinished.iter().copied()).collect()
        }
        Some(Task::Destroy | Task::Forget) => turn.unfinished.iter().copied().collect(),
        Some(task) if task.comes_after_the_change() && turn.stands_by && !reverted => {
            turn.unfinished.iter().copied().collect()
        }
        Some(task) if task.comes_after_the_change() && !reverted => {
            from(&Task::comes_after_the_change)
        }
        Some(_) if !reverted => {
            let drained = [Task::Cordon, Task::BeforeDrain, Task::Drain]
                .into_iter()
                .filter(|task| whole.contains(task));
            drained
                .chain(turn.unfinished.iter().copied().skip_while(|task| {
                    matches!(task, Task::Lease | Task::Cordon | Task::BeforeDrain | Task::Drain)
                }))
                .collect()
        }
        _ => return from(&|task| task == Task::Lease).into(),
    };
    [Task::Lease].into_iter().chain(rest).collect()
}
