//! The tasks of the one life cycle, and the order that each method takes them in.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Direction, Part, Turn};
use crate::spec::{Method, Probe, RolloutSpec, Uninstaller};

/// The numbers are places in the rollout's `prepare`, `steps`, `undo` and `gates`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Needed,
    Prepare(usize),
    /// Back to the queue, until the budget allows the node lease.
    Lease,
    /// Takes a spare host, or has a driver make a machine.
    Provide,
    /// A step of its template.
    SetUp(usize),
    GateBefore(usize),
    /// Could the host leave and join right now?
    Preflight,
    /// Of etcd, on a host that stays.
    Snapshot,
    /// Points other nodes away from a server that is to leave.
    Repoint,
    Cordon,
    BeforeDrain,
    Drain,
    /// Keeps on the coordinator what a reinstall, or the vendor's script, would destroy.
    SaveSettings,
    MoveLeader,
    Stop,
    RemoveMember,
    /// The coordinator's leave hook, for a host that is off.
    Farewell,
    Deregister,
    Uninstall,
    Clean,
    /// To the caller of `begin`, until it says `finish`.
    HandOver,
    Step(usize),
    Undo(usize),
    /// Disarms the reverts.
    KeepChanges,
    Join,
    Heartbeat,
    /// A server votes again, and serves the same cluster.
    Serve,
    Verify,
    /// A gate that is passed before workloads return.
    GateCordoned(usize),
    AfterJoin,
    Uncordon,
    Settle,
    GateAfter(usize),
    /// Ends the identity of a host that is confirmed off.
    Revoke,
    /// Drained, it waits for the soak of a blue-green change.
    Standby,
    /// Its driver deletes its machine.
    Destroy,
    /// Its machine is struck off.
    Forget,
    /// Undoes what an unfinished drain scaled up.
    PutBack,
    /// Cordons a failed node again, if it still has a Node.
    Fence,
    Quarantine,
    Release,
    OnFailure,
}

/// What operators see: a run of tasks under one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// For its lease, or for a retry.
    Queued,
    Prepare,
    Create,
    Gate,
    Snapshot,
    Cordon,
    Drain,
    Leave,
    Clean,
    Steps,
    Join,
    Verify,
    Uncordon,
    Settle,
    Soak,
    Delete,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Task {
    pub(crate) const BACK_IN_SERVICE: [Self; 4] =
        [Self::PutBack, Self::AfterJoin, Self::Uncordon, Self::Release];

    pub(super) const LEAVING: [Self; 5] =
        [Self::Stop, Self::RemoveMember, Self::Deregister, Self::Uninstall, Self::Clean];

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
            Self::Uninstall | Self::Clean => !turn.is_made() || turn.method != Method::Remove,
            _ => true,
        }
    }

    /// `None` for bookkeeping, which shows under the phase around it.
    pub fn phase(self) -> Option<Phase> {
        Some(match self {
            Self::Needed | Self::Prepare(_) => Phase::Prepare,
            Self::GateBefore(_) | Self::GateCordoned(_) | Self::GateAfter(_) => Phase::Gate,
            Self::Provide => Phase::Create,
            Self::Standby => Phase::Soak,
            Self::Destroy => Phase::Delete,
            Self::Snapshot => Phase::Snapshot,
            Self::Repoint | Self::Cordon => Phase::Cordon,
            Self::Drain => Phase::Drain,
            Self::SaveSettings
            | Self::Stop
            | Self::RemoveMember
            | Self::Farewell
            | Self::Deregister
            | Self::Uninstall
            | Self::Revoke => Phase::Leave,
            Self::Clean => Phase::Clean,
            Self::HandOver | Self::SetUp(_) | Self::Step(_) | Self::Undo(_) | Self::KeepChanges => {
                Phase::Steps
            }
            Self::Join => Phase::Join,
            Self::Heartbeat | Self::Serve | Self::Verify => Phase::Verify,
            Self::Uncordon => Phase::Uncordon,
            Self::Settle => Phase::Settle,
            Self::BeforeDrain
            | Self::AfterJoin
            | Self::OnFailure
            | Self::Lease
            | Self::Forget
            | Self::Preflight
            | Self::MoveLeader
            | Self::PutBack
            | Self::Fence
            | Self::Quarantine
            | Self::Release => return None,
        })
    }

    /// Once one of these has begun, the host is no longer as we found it.
    pub fn changes_the_host(self) -> bool {
        matches!(
            self,
            Self::Stop
                | Self::RemoveMember
                | Self::Farewell
                | Self::Deregister
                | Self::Step(_)
                | Self::Undo(_)
                | Self::SetUp(_)
                | Self::HandOver
                | Self::Destroy
                | Self::Join
        )
    }

    pub fn comes_after_the_change(self) -> bool {
        matches!(
            self,
            Self::Heartbeat
                | Self::Serve
                | Self::Verify
                | Self::GateCordoned(_)
                | Self::AfterJoin
                | Self::Uncordon
                | Self::Settle
                | Self::GateAfter(_)
                | Self::Release
        )
    }
}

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
