//! How long the engine gives a task that has started. Where the job has a timeout of its own, this is only a backstop.

use super::{Context, steps};
use crate::HumanDuration;
use crate::lifecycle::built_in::download_timeout;
use crate::spec::StepKind;

/// How long a task may wait for its agent or its cluster before it can start, and how long past a job's
/// own timeout we wait to hear how it ended. It covers a server's slow boot.
pub const PATIENCE: HumanDuration = HumanDuration::minutes(10);
/// For what the agent does by itself. Stopping pods and unmounting a slow volume can take minutes.
pub const BUILT_IN: HumanDuration = HumanDuration::minutes(10);
/// `rke up` visits every host of the cluster, and Rancher provisions at its own pace.
pub const MEMBERSHIP: HumanDuration = HumanDuration::minutes(45);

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
    Some(cx.spec.verify_timeout)
}

pub fn settle(cx: &Context<'_>) -> Timeout {
    Some(cx.spec.settle_timeout)
}

pub fn hold(cx: &Context<'_>) -> Timeout {
    Some(cx.meta.request()?.hold)
}

pub fn step(cx: &Context<'_>) -> Timeout {
    let step = cx.op.step_of(cx.task, cx.spec)?;
    let times_itself = match step.kind {
        StepKind::Run { .. } | StepKind::BuiltIn(_) => true,
        // An agent that is still connected says that the host did not go down, and why.
        StepKind::Reboot(_) => cx.observed.is_connected(&cx.op.host),
        StepKind::Manual(_) | StepKind::Reinstall(_) => false,
    };
    if times_itself { Some(step.timeout()?.plus(PATIENCE)) } else { step.timeout() }
}
