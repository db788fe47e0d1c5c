//! Where another attempt at an operation resumes, and how an edit of the rollout reaches it.

use super::task::When;
use super::workflow::{LEAVE, POWER_CYCLE};
use super::{
    Action, Direction, Event, Failure, NodeOperation, OutcomeKind, Removal, RunMeta, Task, Tasks,
    workflow,
};
use crate::spec::{Method, RolloutSpec};

const DRAIN: [Task; 3] = [Task::Cordon, Task::BeforeDrain, Task::Drain];

/// `unfinished` is what the last attempt is taken to have left undone.
pub(crate) fn retry(
    op: &NodeOperation,
    unfinished: &Tasks,
    meta: &RunMeta,
    by_name: bool,
) -> Event {
    let (old, new, newest) = (meta.spec_of(op), &meta.spec, meta.earlier.len());
    let resume = |spec| resumption(op, unfinished, spec, meta.direction);
    // A rollback undoes each node by the file that changed it.
    let keeps_its_file = op.has_changed_host && meta.direction != Direction::Forward;
    if op.revision == newest || keeps_its_file || !can_follow(op, old, new) {
        let (revision, env) = (op.revision, op.env.clone());
        return Event::Retried { tasks: powered_on(op, resume(old)), revision, env, by_name };
    }
    let tasks = if op.has_changed_host { revise(&resume(old), op, old, new) } else { resume(new) };
    let env = new.overrides.get(&op.from.name).map_or(&op.env, |edited| &edited.env).clone();
    Event::Retried { tasks: powered_on(op, tasks), revision: newest, env, by_name }
}

/// A host that the last attempt may have left off is powered on first, unless it was meant to stay off.
fn powered_on(op: &NodeOperation, mut tasks: Tasks) -> Tasks {
    if op.saved.power.is_cut
        && !op.action.is_confirmed_off()
        && let Some(place) = tasks.iter().position(|task| *task == Task::AcquireLease)
    {
        tasks.insert(place + 1, Task::PowerOn);
        tasks.insert(place + 2, Task::AwaitBoot);
    }
    tasks
}

/// The task that failed and those after it, preceded by whatever makes sure again of what that task relies on.
fn resumption(
    op: &NodeOperation,
    unfinished: &Tasks,
    spec: &RolloutSpec,
    direction: Direction,
) -> Tasks {
    let whole = workflow(op, spec, direction);
    if !op.has_changed_host || op.action == Action::Repair {
        return whole;
    }
    let from = |is_first: &dyn Fn(&Task) -> bool| {
        whole.iter().copied().skip_while(|task| !is_first(task)).collect::<Vec<_>>()
    };
    let is_after_change = |task: &Task| task.row().when == When::AfterChange;
    let mut left = Vec::from(unfinished.clone());
    // A step's power cycle starts over with its step.
    left.retain(|task| !POWER_CYCLE.contains(task) || whole.contains(task));
    let was_reverted = op.outcome_kind() == Some(OutcomeKind::Failed(Failure::Reverted));
    let rest = match (op.deprovisioning(), left.first()) {
        // What is left of the last machine, with its Node, goes before another is created.
        (Some(cleanup), _) => [cleanup, &from(&|task| *task == Task::Provision)].concat(),
        (_, Some(Task::DeleteMachine | Task::DeleteMachineRecord)) => left,
        (_, failed) if failed.is_none() || was_reverted => {
            return from(&|task| *task == Task::AcquireLease).into();
        }
        // The server may be a member of etcd, or have founded its own, so it leaves and is cleaned first.
        (_, Some(Task::Join)) if op.roles.is_server() => [&LEAVE[..], &left].concat(),
        // A blue-green removal has such tasks before its change too, so the first of them is not the place to resume.
        (_, Some(task)) if is_after_change(task) => match op.action {
            Action::Remove(Removal::BlueGreen) => left,
            _ => from(&is_after_change),
        },
        _ => {
            let is_repeated = |task: &Task| *task == Task::AcquireLease || DRAIN.contains(task);
            let drain = DRAIN.into_iter().filter(|task| whole.contains(task));
            drain.chain(left.into_iter().skip_while(is_repeated)).collect()
        }
    };
    [Task::AcquireLease].into_iter().chain(rest).collect()
}

/// Whether an operation that began under `old` can go on under `new`.
fn can_follow(op: &NodeOperation, old: &RolloutSpec, new: &RolloutSpec) -> bool {
    if !op.has_changed_host {
        return old.method == new.method;
    }
    // How the host leaves, and what is saved before it does, cannot change halfway.
    let way =
        |spec: &RolloutSpec| (spec.method, spec.move_to.clone(), spec.uninstall, spec.reinstalls());
    op.action.is_selected() && way(old) == way(new)
}

/// Turns what a changed host has left to do under `old` into the same under `new`.
///
/// The steps go on from the one that failed, or from an earlier one that the edit has changed.
fn revise(left: &Tasks, op: &NodeOperation, old: &RolloutSpec, new: &RolloutSpec) -> Tasks {
    let whole = workflow(op, new, Direction::Forward);
    let next_step = left.iter().find_map(Task::step);
    let unchanged =
        old.steps.iter().zip(&new.steps).take_while(|(old, new)| old.kind == new.kind).count();
    let first = next_step.map_or(unchanged, |next| next.min(unchanged));
    // The steps of the other methods are for a host that is outside its cluster.
    let can_run_steps = next_step.is_some() || op.is_detached() || op.method() == Method::InPlace;
    let is_to_run = |task: &Task| can_run_steps && task.step().is_some_and(|index| index >= first);
    let steps: Vec<_> = whole.iter().copied().filter(is_to_run).collect();

    let precedes_steps = |task: &Task| task.step().is_none() && task.row().when == When::Early;
    let mut revised: Tasks = left.iter().copied().take_while(precedes_steps).collect();
    if !steps.is_empty() && !revised.contains(&Task::Drain) && !op.is_detached() {
        revised.extend(DRAIN);
    }
    revised.retain(|task| whole.contains(task) || LEAVE.contains(task));
    revised.extend(&steps);
    let is_still_to_do = |task: &Task| match task {
        Task::DisarmReverts => left.contains(task) || !steps.is_empty(),
        Task::Join => left.contains(task),
        _ => task.row().when > When::Early,
    };
    revised.extend(whole.iter().copied().filter(is_still_to_do));
    revised
}
