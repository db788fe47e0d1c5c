//! The tasks that the operator wrote: the `needed` probe, steps, hooks and gates.

use std::fmt::Display;

use super::timeouts::BUILT_IN;
use super::{Context, NotDone, TaskResult, control_plane, emit, fail, node, power, reword};
use crate::job::{AgentWork, BuiltInCall, Env, Report, StepParams, Work};
use crate::lifecycle::{Action, Direction, Event, Failure, OutcomeKind, Stop, Task, built_in};
use crate::spec::{Gate, Method, Needed, NewAddress, Place, Program, Reboot, Step, StepKind};
use crate::{HumanDuration, Wait};

pub fn environment(cx: &Context<'_>) -> Env {
    let (op, joins_as) = (cx.op, cx.op.joins_as());
    let address = match joins_as.address {
        Some(NewAddress::Fixed(address)) => address.to_string(),
        Some(NewAddress::Auto) | None => String::new(),
    };
    let failure = match op.outcome() {
        Some(outcome) if op.has_failed() => outcome.reason.replace('\0', ""),
        _ => String::new(),
    };
    let version = cx.spec.kubernetes_version.clone().map(String::from).unwrap_or_default();
    let ours = [
        ("NODEROLL_NODE", op.from.name.to_string()),
        ("NODEROLL_ROLLOUT", cx.meta.name.to_string()),
        ("NODEROLL_NEW_NAME", joins_as.name.to_string()),
        ("NODEROLL_NEW_ADDRESS", address),
        ("NODEROLL_FAILURE", failure),
        ("NODEROLL_ROLES", op.roles.to_string()),
        ("NODEROLL_CONFIRMED_OFF", if op.action.is_confirmed_off() { "true" } else { "" }.into()),
        ("NODEROLL_KUBERNETES_VERSION", version),
    ];
    let mut env = cx.spec.env.clone();
    env.extend(op.env.clone());
    env.extend(ours.map(|(name, value)| (name.to_owned(), value)));
    env
}

pub fn params(cx: &Context<'_>, timeout: HumanDuration) -> StepParams {
    StepParams {
        lease: cx.op.lease.as_ref().map(|_| cx.meta.lease_id(cx.op)),
        enrollment: cx.op.started().map_or(0, |started| started.enrollment),
        timeout,
        env: environment(cx),
    }
}

/// Has the host's own agent do `work`.
pub fn on_host(
    cx: &Context<'_>,
    work: AgentWork,
    timeout: HumanDuration,
    what: impl Display,
) -> TaskResult {
    let Some(Report::Reverted(message)) = cx.report() else {
        return cx.run_logged(Work::Agent(params(cx, timeout), work), what);
    };
    // The host joins again as who it was. It stays cordoned, because the change did not happen.
    let (left, mut cleanup) = (cx.op.tasks(), Vec::new());
    if cx.op.is_detached() && left.contains(&Task::Join) {
        cleanup = vec![Task::Join, Task::VerifyControlPlane, Task::Verify];
        cleanup.retain(|task| left.contains(task));
    }
    let reason = format!("the host reverted its change: {message}");
    emit(Event::Stopped(Stop { kind: OutcomeKind::Failed(Failure::Reverted), reason, cleanup }))
}

pub fn needed(cx: &Context<'_>) -> TaskResult {
    match (cx.spec.needed.clone(), cx.report()) {
        (None, _) => Ok(()),
        (Some(Needed::Program(program)), Some(Report::Failed { exit_code: Some(1), .. })) => {
            unneeded(cx, format!("{program} reports that no change is needed"))
        }
        (Some(Needed::Program(program)), _) => {
            let what = format!("the `needed` probe, {program}");
            on_host(cx, AgentWork::Run { program, rerunnable: true, revert: None }, BUILT_IN, what)
        }
        (Some(Needed::Tests(tests)), Some(Report::Unneeded)) => unneeded(cx, tests.to_string()),
        (Some(Needed::Tests(tests)), _) => {
            on_host(cx, AgentWork::BuiltIn(BuiltInCall::Test(tests)), BUILT_IN, "the `needed` test")
        }
    }
}

/// Has the built-in steps do what they can while the node serves, and say whether it needs them.
pub fn download(cx: &Context<'_>) -> TaskResult {
    if cx.meta.direction != Direction::Forward {
        return check_undo(cx);
    }
    let may_reboot = |step: &Step| step.kind == StepKind::Reboot(Reboot::IfRequired);
    // A hook cannot say that it has nothing to do, and any other method is a change in itself.
    let steps_decide = cx.op.method() == Method::InPlace
        && cx.spec.steps.iter().all(|step| step.built_in().is_some() || may_reboot(step));
    if steps_decide && cx.report() == Some(&Report::Unneeded) {
        return unneeded(cx, "no step has anything to do".into());
    }
    let work = |(_, step)| built_in::work(step, Some(cx.meta), cx.op, cx.spec, cx.observed);
    let call = BuiltInCall::Prepare {
        steps: built_in::preparable(cx.spec).map(work).collect(),
        reboot_if_required: steps_decide && cx.spec.steps.iter().any(may_reboot),
    };
    let what = "the preparation of its steps";
    on_host(cx, AgentWork::BuiltIn(call), built_in::download_timeout(cx.spec), what)
}

fn check_undo(cx: &Context<'_>) -> TaskResult {
    let work = |step| built_in::work(step, Some(cx.meta), cx.op, cx.spec, cx.observed);
    let steps = built_in::undoable(cx.spec).map(work).into_iter().collect();
    let call = BuiltInCall::Prepare { steps, reboot_if_required: false };
    let what = "the check that its network can be put back";
    on_host(cx, AgentWork::BuiltIn(call), built_in::download_timeout(cx.spec), what)
}

/// An operation that a person has ended meanwhile keeps that outcome.
fn unneeded(cx: &Context<'_>, reason: String) -> TaskResult {
    if cx.op.outcome().is_some() {
        return Ok(());
    }
    emit(Event::Stopped(Stop::new(OutcomeKind::Unneeded, reason, &[])))
}

pub fn requeue(_: &Context<'_>) -> TaskResult {
    emit(Event::Prepared)
}

/// Passes over a hook that is not set, and over `onFailure` on a host whose agent may never come back.
pub fn skip_unless_set(cx: &Context<'_>) -> TaskResult {
    let Some(hook) = cx.op.step_of(cx.task, cx.spec) else { return emit(Event::TaskDone) };
    let is_on_host = hook.programs().any(|(_, place)| place == Place::Host);
    if cx.task == Task::OnFailure && is_on_host && !cx.observed.is_connected(&cx.op.host) {
        return emit(Event::TaskDone);
    }
    Ok(())
}

pub fn before_change(cx: &Context<'_>) -> TaskResult {
    node::require_drained(cx)?;
    cx.require_agent()?;
    node::sight_pods(cx)?;
    // With any other action, the host is outside the control plane by now.
    if let Action::InPlace(_) = cx.op.action { control_plane::guard(cx) } else { Ok(()) }
}

/// One of the rollout's `steps`, or of its `undo`.
pub fn change(cx: &Context<'_>) -> TaskResult {
    if matches!(cx.op.action, Action::InPlace(_)) && !cx.spec.allow_control_plane_downtime {
        control_plane::guard_again(cx)?;
    }
    step(cx)
}

pub fn step(cx: &Context<'_>) -> TaskResult {
    let Some(step) = cx.op.step_of(cx.task, cx.spec) else {
        return fail("the stored rollout lacks this step");
    };
    let timeout = step.timeout().unwrap_or(BUILT_IN);
    match step.kind.clone() {
        StepKind::Run {
            program: Program::Hook(hook),
            place: Place::Coordinator,
            rerunnable,
            ..
        } => {
            cx.run_logged(Work::LocalHook { hook, env: environment(cx), timeout, rerunnable }, step)
        }
        StepKind::Run { program, rerunnable, revert, .. } => {
            on_host(cx, AgentWork::Run { program, rerunnable, revert }, timeout, step)
        }
        StepKind::BuiltIn(it) => {
            let work = built_in::work(&it, Some(cx.meta), cx.op, cx.spec, cx.observed);
            on_host(cx, AgentWork::BuiltIn(BuiltInCall::Apply(work)), timeout, step)
        }
        StepKind::Reboot(when) => power::reboot_step(cx, when, timeout),
        StepKind::PowerCycle => power::cycle_step(cx),
        StepKind::Manual(text) => Err(Wait::Manual(text).into()),
        StepKind::Reinstall(program) => reinstall(cx, program, timeout),
    }
}

fn reinstall(cx: &Context<'_>, program: Option<Program>, timeout: HumanDuration) -> TaskResult {
    // The fresh OS may have enrolled while the operation stood failed, waiting for `retry`.
    if cx.connected_host().is_ok_and(|host| host.enrollment > cx.op.saved.enrollment) {
        return Ok(());
    }
    let wait = Wait::Reinstall { started: program.is_some() };
    // A program that wipes its own host does not live to report, so only an exit status counts as a failure.
    let may_have_worked = matches!(
        cx.report(),
        Some(Report::Succeeded | Report::Unknown(_) | Report::Failed { exit_code: None, .. })
    );
    let (Some(program), false) = (program, may_have_worked) else { return Err(wait.into()) };
    let what = program.to_string();
    match on_host(cx, AgentWork::Run { program, rerunnable: false, revert: None }, timeout, what) {
        Err(NotDone::Waiting(Wait::AgentDisconnected, jobs)) => Err(NotDone::Waiting(wait, jobs)),
        other => other,
    }
}

pub fn disarm_reverts(cx: &Context<'_>) -> TaskResult {
    on_host(cx, AgentWork::DisarmReverts, BUILT_IN, "the cancellation of its automatic reverts")
}

pub fn current_gate<'a>(cx: &Context<'a>) -> Option<&'a Gate> {
    match cx.task {
        Task::GateBefore(at) | Task::GateCordoned(at) | Task::GateAfter(at) => {
            cx.spec.gates.get(at)
        }
        _ => None,
    }
}

pub fn gate(cx: &Context<'_>) -> TaskResult {
    let Some(gate) = current_gate(cx) else { return fail("the stored rollout lacks this gate") };
    let (cluster, node) = cx.op.current_name();
    let (cluster, node, env) = (cluster.clone(), node.clone(), environment(cx));
    let ended = cx.run(Work::Gate { gate: Box::new(gate.clone()), cluster, node, env }, gate);
    reword(ended, |message| format!("{gate} did not pass within {}: {message}", gate.timeout))
}
