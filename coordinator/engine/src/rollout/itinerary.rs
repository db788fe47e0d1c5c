//! The order in which each method takes the tasks.

use std::collections::VecDeque;

use super::{Direction, Part, Task, Turn};
use crate::spec::{Method, Probe, RolloutSpec, Uninstaller};

/// Every task of one host's turn, in order.
pub fn itinerary(spec: &RolloutSpec, direction: Direction, turn: &Turn) -> VecDeque<Task> {
    let (forward, method) = (direction == Direction::Forward, turn.method);
    let gates = |cordoned: bool, task: fn(usize) -> Task| {
        let gates = spec.gates.iter().enumerate();
        gates
            .filter(move |(_, gate)| matches!(gate.probe, Probe::PodNetwork(_)) == cordoned)
            .map(move |(index, _)| task(index))
    };
    let has_steps = turn.has_steps(spec);
    let mut tasks = VecDeque::new();
    if forward && has_steps {
        tasks.extend(spec.needed.as_ref().map(|_| Task::Needed));
        tasks.extend((0..spec.prepare.len()).map(Task::Prepare));
    }
    tasks.push_back(Task::Lease);
    let disposal =
        [turn.is_made().then_some(Task::Destroy), turn.machine.as_ref().map(|_| Task::Forget)];
    let disposal = disposal.into_iter().flatten().filter(|_| method == Method::Remove);
    match (turn.part, &turn.machine) {
        (Part::Supply, Some(machine)) => {
            tasks.push_back(Task::Provide);
            tasks.extend((0..machine.made_as.steps.len()).map(Task::SetUp));
        }
        (Part::Banish, _) => {
            tasks.extend([Task::Stop, Task::Deregister, Task::Uninstall, Task::Clean]);
            tasks.extend(disposal);
            tasks.retain(|task| task.suits(turn));
            return tasks;
        }
        // Its machine goes first, so that nothing runs on it when its pods start elsewhere.
        (Part::Scrap, _) => {
            tasks.extend([
                Task::Snapshot,
                Task::Repoint,
                Task::Destroy,
                Task::RemoveMember,
                Task::Farewell,
                Task::Deregister,
            ]);
            tasks.extend(turn.is_made().then_some(Task::Forget));
            tasks.retain(|task| task.suits(turn));
            return tasks;
        }
        _ => {}
    }
    if turn.confirmed_off {
        tasks.extend([
            Task::Snapshot,
            Task::Repoint,
            Task::Cordon,
            Task::RemoveMember,
            Task::Farewell,
        ]);
        tasks.push_back(Task::Deregister);
        tasks.extend(disposal.chain([Task::Revoke, Task::Settle]));
        tasks.retain(|task| task.suits(turn));
        return tasks;
    }
    // A rollback is the cure for a failing gate, so it cannot wait for one.
    if forward {
        tasks.extend(gates(false, Task::GateBefore));
    }
    tasks.extend((method != Method::InPlace).then_some(Task::Preflight));
    tasks.push_back(Task::Snapshot);
    tasks.extend(method.leaves().then_some(Task::Repoint));
    if method != Method::Add {
        tasks.push_back(Task::Cordon);
        tasks.extend(spec.hooks.before_drain.as_ref().map(|_| Task::BeforeDrain));
        tasks.push_back(Task::Drain);
        if turn.stands_by {
            tasks.extend(
                [Task::Settle]
                    .into_iter()
                    .chain(gates(false, Task::GateAfter))
                    .chain([Task::Standby]),
            );
        }
        tasks.extend(method.leaves().then_some(Task::Preflight));
        let loses_its_settings =
            spec.reinstalls() || method.joins() && spec.uninstall == Uninstaller::Script;
        tasks.extend(loses_its_settings.then_some(Task::SaveSettings));
        tasks.push_back(Task::MoveLeader);
    }
    if method.leaves() {
        tasks.extend(Task::LEAVING);
    }
    let (steps, task): (_, fn(usize) -> Task) =
        if forward { (&spec.steps, Task::Step) } else { (&spec.undo, Task::Undo) };
    tasks.extend(turn.requested.then_some(Task::HandOver));
    if has_steps {
        tasks.extend((0..steps.len()).map(task));
        tasks.extend(steps.iter().any(|step| step.revert().is_some()).then_some(Task::KeepChanges));
    }
    if method != Method::Remove {
        // A Node that has just registered needs no further proof that its kubelet is alive.
        tasks.extend([
            if method.joins() { Task::Join } else { Task::Heartbeat },
            Task::Serve,
            Task::Verify,
        ]);
        tasks.extend(gates(true, Task::GateCordoned));
        tasks.extend(spec.hooks.after_join.as_ref().map(|_| Task::AfterJoin));
        tasks.push_back(Task::Uncordon);
    }
    tasks.extend((method != Method::Add).then_some(Task::Settle));
    tasks.extend(gates(false, Task::GateAfter));
    tasks.extend(disposal);
    tasks.push_back(Task::Release);
    tasks.retain(|task| task.suits(turn));
    tasks
}

impl Task {
    fn suits(self, turn: &Turn) -> bool {
        match self {
            Self::Snapshot
            | Self::Repoint
            | Self::MoveLeader
            | Self::RemoveMember
            | Self::Serve => turn.roles.is_server(),
            Self::Cordon
            | Self::Drain
            | Self::Heartbeat
            | Self::Verify
            | Self::GateCordoned(_)
            | Self::Uncordon => !turn.nodeless,
            // What is about to be deleted need not be cleaned.
            Self::Uninstall | Self::Clean => {
                let lasts = turn.machine.as_ref().is_some_and(|it| it.lasting_host().is_some());
                !turn.is_made() || lasts || turn.method != Method::Remove
            }
            _ => true,
        }
    }
}
