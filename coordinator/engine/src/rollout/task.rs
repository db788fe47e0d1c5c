//! The tasks of the one life cycle, and the order that each method takes them in.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Direction;
use crate::spec::{Method, Probe, RolloutSpec, Uninstaller};

/// The numbers are places in the rollout's `prepare`, `steps`, `undo` and `gates`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Needed,
    Prepare(usize),
    /// Back to the queue, until the budget allows the node lease.
    Lease,
    GateBefore(usize),
    /// Could the host leave and join right now?
    Preflight,
    Cordon,
    Drain,
    /// Keeps on the coordinator what a reinstall, or the vendor's script, would destroy.
    SaveSettings,
    Stop,
    Deregister,
    Uninstall,
    Clean,
    Step(usize),
    Undo(usize),
    /// Disarms the reverts.
    KeepChanges,
    Join,
    Heartbeat,
    Verify,
    /// A gate that is passed before workloads return.
    GateCordoned(usize),
    Uncordon,
    Settle,
    GateAfter(usize),
    /// Ends the identity of a host that is confirmed off.
    Revoke,
    /// Undoes what an unfinished drain scaled up.
    PutBack,
    /// Cordons a failed node again, if it still has a Node.
    Fence,
    Quarantine,
    Release,
}

/// What operators see: a run of tasks under one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Prepare,
    Gate,
    Cordon,
    Drain,
    Leave,
    Clean,
    Steps,
    Join,
    Verify,
    Uncordon,
    Settle,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Task {
    /// `None` for bookkeeping, which shows under the phase around it.
    pub fn phase(self) -> Option<Phase> {
        Some(match self {
            Self::Needed | Self::Prepare(_) => Phase::Prepare,
            Self::GateBefore(_) | Self::GateCordoned(_) | Self::GateAfter(_) => Phase::Gate,
            Self::Cordon => Phase::Cordon,
            Self::Drain => Phase::Drain,
            Self::SaveSettings | Self::Stop | Self::Deregister | Self::Uninstall | Self::Revoke => {
                Phase::Leave
            }
            Self::Clean => Phase::Clean,
            Self::Step(_) | Self::Undo(_) | Self::KeepChanges => Phase::Steps,
            Self::Join => Phase::Join,
            Self::Heartbeat | Self::Verify => Phase::Verify,
            Self::Uncordon => Phase::Uncordon,
            Self::Settle => Phase::Settle,
            Self::Lease
            | Self::Preflight
            | Self::PutBack
            | Self::Fence
            | Self::Quarantine
            | Self::Release => return None,
        })
    }

    /// Once one of these has begun, the host is no longer as we found it.
    pub fn changes_the_host(self) -> bool {
        matches!(self, Self::Stop | Self::Deregister | Self::Step(_) | Self::Undo(_) | Self::Join)
    }

    pub fn comes_after_the_change(self) -> bool {
        matches!(
            self,
            Self::Heartbeat
                | Self::Verify
                | Self::GateCordoned(_)
                | Self::Uncordon
                | Self::Settle
                | Self::GateAfter(_)
                | Self::Release
        )
    }
}

/// Every task of one host's turn, in order.
pub fn itinerary(spec: &RolloutSpec, direction: Direction, confirmed_off: bool) -> VecDeque<Task> {
    let forward = direction == Direction::Forward;
    let gates = |cordoned: bool, task: fn(usize) -> Task| {
        let gates = spec.gates.iter().enumerate();
        gates
            .filter(move |(_, gate)| matches!(gate.probe, Probe::PodNetwork(_)) == cordoned)
            .map(move |(index, _)| task(index))
    };
    let mut tasks = VecDeque::new();
    if forward && !confirmed_off {
        tasks.extend(spec.needed.as_ref().map(|_| Task::Needed));
        tasks.extend((0..spec.prepare.len()).map(Task::Prepare));
    }
    tasks.push_back(Task::Lease);
    if confirmed_off {
        tasks.extend([Task::Cordon, Task::Deregister, Task::Revoke, Task::Settle]);
        return tasks;
    }
    // A rollback is the cure for a failing gate, so it cannot wait for one.
    if forward {
        tasks.extend(gates(false, Task::GateBefore));
    }
    if spec.method != Method::InPlace {
        tasks.push_back(Task::Preflight);
    }
    if spec.method != Method::Add {
        tasks.extend([Task::Cordon, Task::Drain]);
    }
    if spec.method.leaves() {
        tasks.push_back(Task::Preflight);
        tasks.extend(
            (spec.reinstalls() || spec.method.joins() && spec.uninstall == Uninstaller::Script)
                .then_some(Task::SaveSettings),
        );
        tasks.extend([Task::Stop, Task::Deregister, Task::Uninstall, Task::Clean]);
    }
    let (steps, task): (_, fn(usize) -> Task) =
        if forward { (&spec.steps, Task::Step) } else { (&spec.undo, Task::Undo) };
    tasks.extend((0..steps.len()).map(task));
    tasks.extend(steps.iter().any(|step| step.revert().is_some()).then_some(Task::KeepChanges));
    if spec.method != Method::Remove {
        // A Node that has just registered needs no further proof that its kubelet is alive.
        tasks
            .extend([if spec.method.joins() { Task::Join } else { Task::Heartbeat }, Task::Verify]);
        tasks.extend(gates(true, Task::GateCordoned));
        tasks.push_back(Task::Uncordon);
    }
    tasks.extend((spec.method != Method::Add).then_some(Task::Settle));
    tasks.extend(gates(false, Task::GateAfter));
    tasks.push_back(Task::Release);
    tasks
}
