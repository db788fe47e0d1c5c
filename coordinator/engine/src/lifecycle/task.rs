//! Every task, and the one table of what each is.
//!
//! To add a task, give it a variant and a row here, a place in `workflow.rs`, and a function under `tasks/`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::tasks::{
    Context, TaskResult, control_plane, machines, membership, node, power, repair, requests,
    settle, steps, timeouts,
};
use crate::HumanDuration;
use crate::spec::Remedy;

/// The numbers are places in the rollout's `prepare`, `steps`, `undo` and `gates`, or in a template's `steps`.
///
/// A task is stored under its name. One that is renamed must keep the old name here, and a test of `records` checks that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Needed,
    Prepare(usize),
    /// The built-in steps download what they need, and say whether the host needs them.
    Download,
    /// Goes back to the queue until the scheduler grants the node lease.
    #[serde(rename = "Lease")]
    AcquireLease,
    /// Takes a spare host, or has a driver create a machine.
    #[serde(rename = "Provide")]
    Provision,
    SetUp(usize),
    GateBefore(usize),
    /// Asks whether the host could leave and join right now.
    Preflight,
    /// Saves a snapshot of etcd on a host that stays.
    Snapshot,
    /// Points other nodes away from a server that is to leave.
    Repoint,
    Cordon,
    BeforeDrain,
    Drain,
    /// Waits until the pods of a node that leaves for good run elsewhere, while it can still take them back.
    AwaitReplacements,
    /// Copies to the coordinator what a reinstall, or the vendor's script, would destroy.
    SaveSettings,
    MoveLeader,
    Stop,
    RemoveMember,
    /// Runs a custom cluster's leave hook on the coordinator, for a host that is off.
    #[serde(rename = "Farewell")]
    RunLeaveHook,
    Deregister,
    Uninstall,
    Clean,
    /// Leaves the host to the caller of `begin`, until that says `finish`.
    #[serde(rename = "HandOver")]
    AwaitCaller,
    Step(usize),
    Undo(usize),
    #[serde(rename = "KeepChanges")]
    DisarmReverts,
    /// Has the power bear out `confirmedOff`.
    ConfirmOff,
    /// Begins one remedy of a repair. If it, or a task after it, fails, the repair goes on at the next.
    Remedy(Remedy),
    /// Reads the power, before it is cut or relied on.
    CheckPower,
    PowerOff,
    /// Taints a node that is off as out of service, and waits for its pods and volumes to go.
    MovePods,
    PowerOn,
    AwaitBoot,
    /// Gives the remedy time to make the node Ready.
    AwaitRecovery(Remedy),
    /// Follows the last remedy, and fails if none has helped.
    Repaired,
    LiftOutOfService,
    CheckMounts,
    Join,
    Heartbeat,
    #[serde(rename = "Serve")]
    VerifyControlPlane,
    Verify,
    /// A gate that must pass before workloads return.
    GateCordoned(usize),
    AfterJoin,
    Uncordon,
    /// Ends the failure or the quarantine of a node that `noderoll uncordon` has verified.
    Readmit,
    Settle,
    GateAfter(usize),
    /// Revokes the identity of a host that is confirmed off.
    Revoke,
    #[serde(rename = "Standby")]
    BlueGreenSoak,
    #[serde(rename = "Destroy")]
    DeleteMachine,
    #[serde(rename = "Forget")]
    DeleteMachineRecord,
    /// Scales down again what an unfinished drain scaled up.
    #[serde(rename = "PutBack")]
    RestoreReplicas,
    /// Cordons a failed node again, if it still has a Node.
    #[serde(rename = "Fence")]
    Recordon,
    Quarantine,
    Release,
    OnFailure,
}

/// What operators see: several tasks in a row, under one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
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
    RestartKubelet,
    Reboot,
    CheckPower,
    PowerOff,
    MovePods,
    PowerOn,
}

pub(super) struct Row {
    /// `None` for a task that shows under the phase around it.
    pub phase: Option<Phase>,
    pub impact: Impact,
    pub when: When,
    pub hosts: Hosts,
    /// How long it may take once it has started. `None` if something else ends it.
    pub timeout: fn(&Context<'_>) -> Option<HumanDuration>,
    /// What must hold just before it starts.
    pub check: fn(&Context<'_>) -> TaskResult,
    pub run: fn(&Context<'_>) -> TaskResult,
}

/// What starting the task means for the host.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Impact {
    None,
    /// It runs one of the operator's programs, which cannot be stopped and is no part of the change.
    Hook,
    Cordon,
    /// The host is no longer as it was found.
    Change,
    /// The same, and the host is outside its cluster until a `Join` has ended.
    Detach,
}

/// Where the task stands in a workflow, which decides where a retry resumes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum When {
    /// Up to the rollout's last step, or in a cleanup.
    Early,
    AfterSteps,
    /// The change is complete. The task checks it, or puts the node back in service.
    AfterChange,
}

/// The hosts whose workflows keep the task.
#[derive(Clone, Copy)]
pub(super) enum Hosts {
    All,
    Servers,
    /// Those that have a Node.
    Nodes,
}

impl Task {
    #[rustfmt::skip]
    pub(super) fn row(self) -> Row {
        use {Hosts::*, Impact as I, Phase as P, When::*, control_plane as cp, timeouts as t};
        let (anytime, agent) = (|_: &Context<'_>| Ok(()), |cx: &Context<'_>| cx.require_agent());
        let row = |phase, impact, when, hosts, timeout, check, run| Row { phase, impact, when, hosts, timeout, check, run };
        match self {
            //                               phase               impact     when         hosts    timeout        check                       run
            Self::Needed              => row(Some(P::Prepare),  I::Hook,   Early,       All,     t::built_in,   agent,                      steps::needed),
            Self::Prepare(_)          => row(Some(P::Prepare),  I::Hook,   Early,       All,     t::step,       agent,                      steps::step),
            Self::Download            => row(Some(P::Prepare),  I::Hook,   Early,       All,     t::download,   agent,                      steps::download),
            Self::AcquireLease        => row(None,              I::None,   Early,       All,     t::none,       steps::requeue,             anytime),
            Self::Provision           => row(Some(P::Create),   I::None,   Early,       All,     t::none,       anytime,                    machines::provision),
            Self::SetUp(_)            => row(Some(P::Steps),    I::Change, Early,       All,     t::step,       agent,                      steps::step),
            Self::GateBefore(_)       => row(Some(P::Gate),     I::None,   Early,       All,     t::gate,       anytime,                    steps::gate),
            Self::Preflight           => row(None,              I::None,   Early,       All,     t::usual,      agent,                      membership::ask_preflight),
            Self::Snapshot            => row(Some(P::Snapshot), I::None,   Early,       Servers, t::built_in,   cp::guard,                  cp::snapshot),
            Self::Repoint             => row(Some(P::Cordon),   I::None,   Early,       Servers, t::usual,      anytime,                    cp::repoint),
            Self::Cordon              => row(Some(P::Cordon),   I::Cordon, Early,       Nodes,   t::usual,      node::before_cordon,        node::cordon),
            Self::BeforeDrain         => row(None,              I::Hook,   Early,       All,     t::step,       steps::skip_unless_set,     steps::step),
            Self::Drain               => row(Some(P::Drain),    I::None,   Early,       Nodes,   t::drain,      anytime,                    node::drain),
            Self::AwaitReplacements   => row(None,              I::None,   Early,       Nodes,   t::settle,     anytime,                    settle::replacements),
            Self::SaveSettings        => row(Some(P::Leave),    I::None,   Early,       All,     t::usual,      agent,                      membership::save_settings),
            Self::MoveLeader          => row(None,              I::None,   Early,       Servers, t::usual,      anytime,                    cp::move_leader),
            Self::Stop                => row(Some(P::Leave),    I::Detach, Early,       All,     t::membership, membership::before_stop,    membership::stop),
            Self::RemoveMember        => row(Some(P::Leave),    I::Detach, Early,       Servers, t::usual,      membership::before_removal, cp::remove_member),
            Self::RunLeaveHook        => row(Some(P::Leave),    I::Change, Early,       All,     t::membership, membership::is_gone,        membership::leave_hook),
            Self::Deregister          => row(Some(P::Leave),    I::Detach, Early,       All,     t::membership, membership::is_gone,        membership::deregister),
            Self::Uninstall           => row(Some(P::Leave),    I::None,   Early,       All,     t::built_in,   agent,                      membership::uninstall),
            Self::Clean               => row(Some(P::Clean),    I::None,   Early,       All,     t::built_in,   agent,                      membership::clean),
            Self::AwaitCaller         => row(Some(P::Steps),    I::Change, Early,       All,     t::hold,       steps::before_change,       requests::await_caller),
            Self::Step(_)             => row(Some(P::Steps),    I::Change, Early,       All,     t::step,       steps::before_change,       steps::change),
            Self::Undo(_)             => row(Some(P::Steps),    I::Change, Early,       All,     t::step,       steps::before_change,       steps::change),
            Self::DisarmReverts       => row(Some(P::Steps),    I::None,   AfterSteps,  All,     t::built_in,   agent,                      steps::disarm_reverts),
            Self::ConfirmOff          => row(Some(P::CheckPower), I::None, Early,       All,     t::power,      power::before_reading,      power::confirm_off),
            Self::Remedy(Remedy::RestartKubelet)
                                      => row(Some(P::RestartKubelet), I::Change, Early, All,     t::restart,    repair::before_remedy,      repair::restart_kubelet),
            Self::Remedy(Remedy::Reboot)
                                      => row(Some(P::Reboot),   I::Change, Early,       All,     t::boot,       repair::before_remedy,      repair::reboot),
            Self::Remedy(_)           => row(None,              I::None,   Early,       All,     t::usual,      repair::before_remedy,      anytime),
            Self::CheckPower          => row(Some(P::CheckPower), I::None, Early,       All,     t::power,      power::before_reading,      power::check),
            Self::PowerOff            => row(Some(P::PowerOff), I::Change, Early,       All,     t::power,      power::before_off,          power::off),
            Self::MovePods            => row(Some(P::MovePods), I::None,   Early,       Nodes,   t::usual,      anytime,                    power::move_pods),
            Self::PowerOn             => row(Some(P::PowerOn),  I::Change, Early,       All,     t::power,      power::before_on,           power::on),
            Self::AwaitBoot           => row(Some(P::PowerOn),  I::None,   Early,       All,     t::boot,       anytime,                    power::await_boot),
            Self::AwaitRecovery(_)    => row(Some(P::Verify),   I::None,   Early,       Nodes,   t::recovery,   anytime,                    repair::await_recovery),
            Self::Repaired            => row(None,              I::None,   Early,       Nodes,   t::usual,      anytime,                    repair::conclude),
            Self::LiftOutOfService    => row(None,              I::None,   AfterChange, Nodes,   t::usual,      anytime,                    power::lift_taint),
            Self::CheckMounts         => row(Some(P::Verify),   I::None,   AfterChange, All,     t::built_in,   agent,                      power::check_mounts),
            Self::Join                => row(Some(P::Join),     I::Detach, AfterSteps,  All,     t::membership, membership::before_join,    membership::join),
            Self::Heartbeat           => row(Some(P::Verify),   I::None,   AfterChange, Nodes,   t::verify,     anytime,                    node::heartbeat),
            Self::VerifyControlPlane  => row(Some(P::Verify),   I::None,   AfterChange, Servers, t::verify,     anytime,                    cp::verify),
            Self::Verify              => row(Some(P::Verify),   I::None,   AfterChange, Nodes,   t::verify,     anytime,                    node::verify),
            Self::GateCordoned(_)     => row(Some(P::Gate),     I::None,   AfterChange, Nodes,   t::gate,       anytime,                    steps::gate),
            Self::AfterJoin           => row(None,              I::Hook,   AfterChange, All,     t::step,       steps::skip_unless_set,     steps::step),
            Self::Uncordon            => row(Some(P::Uncordon), I::None,   AfterChange, Nodes,   t::usual,      anytime,                    node::uncordon),
            Self::Readmit             => row(None,              I::None,   AfterChange, All,     t::usual,      anytime,                    node::readmit),
            Self::Settle              => row(Some(P::Settle),   I::None,   AfterChange, All,     t::settle,     anytime,                    settle::settle),
            Self::GateAfter(_)        => row(Some(P::Gate),     I::None,   AfterChange, All,     t::gate,       anytime,                    steps::gate),
            Self::Revoke              => row(Some(P::Leave),    I::None,   AfterSteps,  All,     t::usual,      anytime,                    machines::revoke),
            Self::BlueGreenSoak       => row(Some(P::Soak),     I::None,   Early,       All,     t::none,       anytime,                    machines::soak),
            Self::DeleteMachine       => row(Some(P::Delete),   I::Change, AfterSteps,  All,     t::none,       machines::before_delete,    machines::delete),
            Self::DeleteMachineRecord => row(None,              I::None,   AfterSteps,  All,     t::usual,      anytime,                    machines::delete_record),
            Self::RestoreReplicas     => row(None,              I::None,   Early,       All,     t::usual,      anytime,                    node::restore_replicas),
            Self::Recordon            => row(None,              I::None,   Early,       All,     t::usual,      anytime,                    node::cordon),
            Self::Quarantine          => row(None,              I::None,   Early,       All,     t::usual,      anytime,                    node::quarantine),
            Self::Release             => row(None,              I::None,   AfterChange, All,     t::usual,      anytime,                    node::release),
            Self::OnFailure           => row(None,              I::Hook,   Early,       All,     t::step,       steps::skip_unless_set,     steps::step),
        }
    }

    pub fn phase(self) -> Option<Phase> {
        self.row().phase
    }

    pub fn changes_host(self) -> bool {
        matches!(self.row().impact, Impact::Change | Impact::Detach)
    }

    /// Its place in the rollout's `steps`.
    pub(crate) fn step(&self) -> Option<usize> {
        if let Self::Step(index) = self { Some(*index) } else { None }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queued => "Queued",
            Self::Prepare => "Prepare",
            Self::Create => "Create",
            Self::Gate => "Gate",
            Self::Snapshot => "Snapshot",
            Self::Cordon => "Cordon",
            Self::Drain => "Drain",
            Self::Leave => "Leave",
            Self::Clean => "Clean",
            Self::Steps => "Steps",
            Self::Join => "Join",
            Self::Verify => "Verify",
            Self::Uncordon => "Uncordon",
            Self::Settle => "Settle",
            Self::Soak => "Soak",
            Self::Delete => "Delete",
            Self::RestartKubelet => "RestartKubelet",
            Self::Reboot => "Reboot",
            Self::CheckPower => "CheckPower",
            Self::PowerOff => "PowerOff",
            Self::MovePods => "MovePods",
            Self::PowerOn => "PowerOn",
        })
    }
}
