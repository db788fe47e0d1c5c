//! The tasks of each action, in order.

use super::Task::{self, *};
use super::task::Hosts;
use super::{Action, Direction, NodeOperation, Removal, Tasks, built_in};
use crate::spec::{self, Probe, RolloutSpec, Uninstaller};

pub(super) const LEAVE: [Task; 5] = [Stop, RemoveMember, Deregister, Uninstall, Clean];

/// What a step has put before it when it needs a power cycle.
pub(super) const POWER_CYCLE: [Task; 4] = [CheckPower, PowerOff, PowerOn, AwaitBoot];

/// Every task of one attempt that goes well.
pub fn workflow(op: &NodeOperation, spec: &RolloutSpec, direction: Direction) -> Tasks {
    let flow = Workflow { op, spec, is_forward: direction == Direction::Forward };
    let own = match op.action {
        Action::InPlace(_) => flow.in_place(),
        Action::Rejoin(_) => flow.rejoin(),
        Action::Add(_) => flow.add(),
        Action::Repair => flow.repair(),
        Action::Remove(Removal::ConfirmedOff) => flow.remove_confirmed_off(),
        Action::Remove(Removal::Unreachable) => flow.remove_unreachable(),
        Action::Remove(Removal::Revoked) => {
            [flow.leave(&[Stop, Deregister]), flow.dispose()].concat()
        }
        Action::Remove(
            Removal::Drained | Removal::ScaleDown | Removal::BlueGreen | Removal::Surge,
        ) => flow.remove(),
    };
    let tasks = flow.prepare().into_iter().chain([AcquireLease]).chain(own);
    tasks.filter(|task| applies(*task, op)).collect()
}

/// The tasks with which `noderoll uncordon` verifies a node as it is, and puts it back in service.
pub(crate) fn readmission(op: &NodeOperation, spec: &RolloutSpec) -> Vec<Task> {
    let flow = Workflow { op, spec, is_forward: true };
    // A revert must not go off later, under a node that is in service.
    let is_armed = op.has_changed_host
        && op.outcome().is_some_and(|outcome| outcome.unfinished.contains(&DisarmReverts));
    let tasks = [
        vec![Heartbeat],
        only_if(is_armed, DisarmReverts),
        flow.return_to_service(),
        vec![Readmit],
    ];
    tasks.concat().into_iter().filter(|task| applies(*task, op)).collect()
}

fn applies(task: Task, op: &NodeOperation) -> bool {
    match task.row().hosts {
        Hosts::All => true,
        Hosts::Servers => op.roles.is_server(),
        Hosts::Nodes => !op.nodeless,
    }
}

struct Workflow<'a> {
    op: &'a NodeOperation,
    spec: &'a RolloutSpec,
    is_forward: bool,
}

impl Workflow<'_> {
    fn in_place(&self) -> Vec<Task> {
        let before = [self.gates_before(), vec![Snapshot], self.drain(), vec![MoveLeader]];
        let after = [vec![Heartbeat], self.return_to_service(), vec![Settle], self.gates_after()];
        [before.concat(), self.change(), after.concat(), vec![Release]].concat()
    }

    /// A Node that has just registered needs no `Heartbeat` to show that its kubelet is alive.
    fn rejoin(&self) -> Vec<Task> {
        let after = [vec![Join], self.return_to_service(), vec![Settle], self.gates_after()];
        [self.take_out(), self.change(), after.concat(), vec![Release]].concat()
    }

    fn add(&self) -> Vec<Task> {
        let before = [self.provision(), self.gates_before(), vec![Preflight, Snapshot]];
        let after = [vec![Join], self.return_to_service(), self.gates_after()];
        [before.concat(), self.change(), after.concat(), vec![Release]].concat()
    }

    fn remove(&self) -> Vec<Task> {
        let after = [vec![Settle], self.gates_after(), self.dispose()];
        [self.take_out(), self.change(), after.concat(), vec![Release]].concat()
    }

    fn remove_confirmed_off(&self) -> Vec<Task> {
        let before = vec![ConfirmOff, Snapshot, Repoint, Cordon];
        let leave = vec![ConfirmOff, RemoveMember, RunLeaveHook, Deregister];
        [before, leave, self.dispose(), vec![Revoke, Settle]].concat()
    }

    /// The machine goes first, so that nothing runs on it when its pods start elsewhere.
    fn remove_unreachable(&self) -> Vec<Task> {
        let stop = vec![Snapshot, Repoint, CheckPower, PowerOff, DeleteMachine];
        let leave = vec![RemoveMember, RunLeaveHook, Deregister];
        [stop, leave, only_if(self.op.has_driver(), DeleteMachineRecord)].concat()
    }

    /// The taint goes before `Verify`, since it keeps most DaemonSets' pods off the node.
    fn repair(&self) -> Vec<Task> {
        let mut tasks = vec![Cordon];
        for remedy in spec::Remedy::ON_THE_HOST {
            tasks.push(Remedy(remedy));
            if remedy == spec::Remedy::PowerCycle {
                tasks.extend([CheckPower, PowerOff, MovePods, PowerOn, AwaitBoot]);
            }
            tasks.push(AwaitRecovery(remedy));
        }
        tasks.extend([Repaired, Heartbeat, CheckMounts, LiftOutOfService]);
        [tasks, self.return_to_service(), vec![Release]].concat()
    }

    fn prepare(&self) -> Vec<Task> {
        if !self.op.has_steps(self.spec) {
            return Vec::new();
        } else if !self.is_forward {
            return only_if(built_in::undoable(self.spec).is_some(), Download);
        }
        let steps = (0..self.spec.prepare.len()).map(Prepare).collect();
        let download = only_if(built_in::preparable(self.spec).next().is_some(), Download);
        [only_if(self.spec.needed.is_some(), Needed), steps, download].concat()
    }

    fn provision(&self) -> Vec<Task> {
        match &self.op.machine {
            Some(machine) if self.op.action.provisions() => {
                let steps = (0..machine.template_spec.steps.len()).map(SetUp);
                [Provision].into_iter().chain(steps).collect()
            }
            _ => Vec::new(),
        }
    }

    fn drain(&self) -> Vec<Task> {
        let hook = only_if(self.spec.hooks.before_drain.is_some(), BeforeDrain);
        let mut tasks = [vec![Cordon], hook, vec![Drain]].concat();
        if self.op.action == Action::Remove(Removal::BlueGreen) {
            tasks.extend([vec![Settle], self.gates_after(), vec![BlueGreenSoak]].concat());
        }
        tasks
    }

    /// From a node in service to a host outside its cluster.
    fn take_out(&self) -> Vec<Task> {
        let by_script = self.spec.uninstall == Uninstaller::Script;
        let loses_settings = self.spec.reinstalls() || self.op.method().joins() && by_script;
        let replacements = only_if(self.op.leaves_for_good(), AwaitReplacements);
        let before =
            [self.gates_before(), vec![Preflight, Snapshot, Repoint], self.drain(), replacements];
        let last_checks = [vec![Preflight], only_if(loses_settings, SaveSettings)];
        let leave = self.leave(&[MoveLeader, Stop, RemoveMember, Deregister]);
        [before.concat(), last_checks.concat(), leave].concat()
    }

    /// A machine that is about to be deleted need not be cleaned.
    fn leave(&self, first: &[Task]) -> Vec<Task> {
        let machine = self.op.machine.as_ref();
        let vanishes = machine.is_some_and(|it| it.has_driver && it.generic_address().is_none());
        if vanishes && matches!(self.op.action, Action::Remove(_)) {
            first.to_vec()
        } else {
            [first, &[Uninstall, Clean]].concat()
        }
    }

    fn change(&self) -> Vec<Task> {
        let mut tasks = only_if(self.op.action.is_requested(), AwaitCaller);
        if self.op.has_steps(self.spec) {
            let (steps, task): (_, fn(usize) -> Task) = if self.is_forward {
                (&self.spec.steps[..], Step)
            } else {
                (self.spec.undo_steps(), Undo)
            };
            tasks.extend((0..steps.len()).map(task));
            tasks.extend(only_if(steps.iter().any(|step| step.arms_a_revert()), DisarmReverts));
        }
        tasks
    }

    fn return_to_service(&self) -> Vec<Task> {
        let hook = only_if(self.spec.hooks.after_join.is_some(), AfterJoin);
        let gates = self.gates(true, GateCordoned);
        [vec![VerifyControlPlane, Verify], gates, hook, vec![Uncordon]].concat()
    }

    fn dispose(&self) -> Vec<Task> {
        let record = only_if(self.op.machine.is_some(), DeleteMachineRecord);
        [only_if(self.op.has_driver(), DeleteMachine), record].concat()
    }

    /// A rollback is the cure for a failing gate, so it cannot wait for one.
    fn gates_before(&self) -> Vec<Task> {
        if self.is_forward { self.gates(false, GateBefore) } else { Vec::new() }
    }

    fn gates_after(&self) -> Vec<Task> {
        self.gates(false, GateAfter)
    }

    /// A `podNetwork` gate is passed while the node is still cordoned, and any other before and after its change.
    fn gates(&self, cordoned: bool, task: fn(usize) -> Task) -> Vec<Task> {
        let gates = self.spec.gates.iter().enumerate();
        let due = gates.filter(|(_, gate)| matches!(gate.probe, Probe::PodNetwork(_)) == cordoned);
        due.map(|(index, _)| task(index)).collect()
    }
}

fn only_if(condition: bool, task: Task) -> Vec<Task> {
    if condition { vec![task] } else { Vec::new() }
}
