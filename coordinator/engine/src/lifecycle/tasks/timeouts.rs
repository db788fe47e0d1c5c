//! How long the engine gives a task that has started. Where the job has a timeout of its own, this is only a backstop.

use super::{Context, steps};
use crate::HumanDuration;
use crate::lifecycle::Task;
use crate::lifecycle::built_in::download_timeout;
use crate::spec::{Remedy, RepairSpec, StepKind};

/// How long a task may wait for its agent or its cluster before it can start, and how long past a job's
/// own timeout we wait to hear how it ended. It covers a server's slow boot.
pub const PATIENCE: HumanDuration = HumanDuration::minutes(10);
/// For what the agent does by itself. Stopping pods and unmounting a slow volume can take minutes.
pub const BUILT_IN: HumanDuration = HumanDuration::minutes(10);
/// `rke up` visits every host of the cluster, and Rancher provisions at its own pace.
pub const MEMBERSHIP: HumanDuration = HumanDuration::minutes(45);
/// Agents pause between attempts to connect, and are slow to leave a frozen leader, so they return in any order.
pub(crate) const AGENTS_RETURN_WITHIN: HumanDuration = HumanDuration::seconds(15);
/// A person waits for `noderoll uncordon`, and has said that the node is healthy already.
const READMISSION: HumanDuration = HumanDuration::minutes(1);

type Timeout = Option<HumanDuration>;

/// A driver has a timeout of its own, and a soak has an end.
pub fn none(_: &Context<'_>) -> Timeout {
    None
}

pub fn usual(_: &Context<'_>) -> Timeout {
    Some(PATIENCE)
}

pub fn built_in(_: &Context<'_>) -> Timeout {
    Some(BUILT_IN.plus(PATIENCE))
}

pub fn download(cx: &Context<'_>) -> Timeout {
    Some(download_timeout(cx.spec).plus(PATIENCE))
}

pub fn membership(_: &Context<'_>) -> Timeout {
    Some(MEMBERSHIP.plus(PATIENCE))
}

pub fn drain(cx: &Context<'_>) -> Timeout {
    Some(cx.drain_policy().timeout.plus(PATIENCE))
}

pub fn gate(cx: &Context<'_>) -> Timeout {
    Some(steps::current_gate(cx)?.timeout.plus(PATIENCE))
}

pub fn verify(cx: &Context<'_>) -> Timeout {
    Some(if cx.op.is_being_readmitted() { READMISSION } else { cx.spec.verify_timeout })
}

pub fn settle(cx: &Context<'_>) -> Timeout {
    Some(cx.spec.settle_timeout)
}

pub fn hold(cx: &Context<'_>) -> Timeout {
    Some(cx.meta.request()?.hold)
}

/// One job makes up to this many calls of the fence agent.
const MOST_POWER_CALLS: usize = 6;

pub fn power(cx: &Context<'_>) -> Timeout {
    let power = cx.observed.clusters.get(&cx.op.from.cluster).and_then(|it| it.spec.power.as_ref());
    let call = power.map_or(HumanDuration::ZERO, |power| power.timeout);
    Some([call; MOST_POWER_CALLS].into_iter().fold(PATIENCE, HumanDuration::plus))
}

fn repair(cx: &Context<'_>) -> RepairSpec {
    let cluster = cx.observed.clusters.get(&cx.op.from.cluster);
    cluster.map(|view| view.spec.repair.clone()).unwrap_or_default()
}

/// A power cycle has the time of the step that asked for it.
pub fn boot(cx: &Context<'_>) -> Timeout {
    let step = cx.op.tasks().get(1).and_then(|task| cx.op.step_of(*task, cx.spec));
    step.and_then(|step| step.timeout()).or(Some(repair(cx).boot_timeout))
}

/// A remedy gets as long as the node was given to recover by itself, and at least what a kubelet needs to start.
pub fn recovery(cx: &Context<'_>) -> Timeout {
    let repair = repair(cx);
    Some(match cx.task {
        Task::AwaitRecovery(Remedy::PowerCycle) => repair.boot_timeout,
        Task::AwaitRecovery(Remedy::Reboot) => repair.after.max(HumanDuration::minutes(2)),
        _ => repair.after.max(HumanDuration::minutes(1)),
    })
}

/// The agent times the restart itself, and must be heard before the host is rebooted.
pub fn restart(cx: &Context<'_>) -> Timeout {
    Some(recovery(cx)?.plus(AGENTS_RETURN_WITHIN))
}

pub fn step(cx: &Context<'_>) -> Timeout {
    let step = cx.op.step_of(cx.task, cx.spec)?;
    let times_itself = match step.kind {
        StepKind::Run { .. } | StepKind::BuiltIn(_) | StepKind::PowerCycle => true,
        // An agent that is still connected says that the host did not go down, and why.
        StepKind::Reboot(_) => cx.observed.is_connected(&cx.op.host),
        StepKind::Manual(_) | StepKind::Reinstall(_) => false,
    };
    if times_itself { Some(step.timeout()?.plus(PATIENCE)) } else { step.timeout() }
}
