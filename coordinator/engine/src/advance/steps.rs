//! The tasks that the operator wrote: the `needed` probe, steps and gates.

use std::fmt::Display;

use super::{Context, Progress};
use crate::job::{AgentWork, Env, Order, Report, Work};
use crate::rollout::{Failure, Task, Turn, Verdict};
use crate::spec::{Gate, NewAddress, Place, Program, Step, StepKind};
use crate::{Span, Wait};

/// For what the agent does by itself. Stopping pods and unmounting a slow volume can take minutes.
pub(super) const BUILT_IN: Span = Span::minutes(10);
/// Long enough for a restart of the coordinator, and well within the deadline of the task that leaves the note.
const NOTE_PATIENCE: Span = Span::minutes(1);

pub(super) fn environment(turn: &Turn, cx: &Context<'_>) -> Env {
    let heading = turn.heading();
    let address = match heading.address {
        Some(NewAddress::Fixed(address)) => address.to_string(),
        Some(NewAddress::Auto) | None => String::new(),
    };
    let ours = [
        ("NODEROLL_NODE", turn.origin.name.to_string()),
        ("NODEROLL_ROLLOUT", cx.header.name.to_string()),
        ("NODEROLL_NEW_NAME", heading.name.to_string()),
        ("NODEROLL_NEW_ADDRESS", address),
        (
            "NODEROLL_FAILURE",
            turn.ending
                .as_ref()
                .filter(|_| turn.has_failed())
                .map(|it| it.reason.replace('\0', ""))
                .unwrap_or_default(),
        ),
        ("NODEROLL_ROLES", turn.roles.to_string()),
        ("NODEROLL_CONFIRMED_OFF", if turn.confirmed_off { "true" } else { "" }.into()),
        (
            "NODEROLL_KUBERNETES_VERSION",
            cx.spec(turn).kubernetes_version.clone().map(String::from).unwrap_or_default(),
        ),
    ];
    let mut env = cx.spec(turn).env.clone();
    env.extend(turn.env.clone());
    env.extend(ours.map(|(name, value)| (name.to_owned(), value)));
    env
}

pub(super) fn order(turn: &Turn, timeout: Span, cx: &Context<'_>) -> Order {
    Order {
        lease: turn.lease.as_ref().map(|_| cx.header.lease_id(turn)),
        enrolment: turn.begun.map_or(0, |begun| begun.enrolment),
        timeout,
        env: environment(turn, cx),
    }
}

/// Has the agent do `work`, and words how that ended.
pub(super) fn on_the_host(
    turn: &mut Turn,
    work: AgentWork,
    timeout: Span,
    what: impl Display,
    cx: &Context<'_>,
) -> Progress {
    if let Some(Report::Reverted(message)) = cx.report(turn) {
        // Whoever it was, it comes back as; and it stays cordoned, because the change did not happen.
        let rejoins = turn.memory.out && turn.todo.contains(&Task::Join);
        let way_back = [Task::Join, Task::Serve, Task::Verify];
        let instead: Vec<_> =
            way_back.into_iter().filter(|task| rejoins && turn.todo.contains(task)).collect();
        let reason =
            format!("the host was cut off from the coordinator and reverted its change: {message}");
        turn.stop_short(Verdict::Failed(Failure::Reverted), reason, &instead, cx.world.now);
        return Progress::Moved;
    }
    worded(turn, Work::Agent(order(turn, timeout, cx), work), what, cx)
}

pub(super) fn worded(turn: &Turn, work: Work, what: impl Display, cx: &Context<'_>) -> Progress {
    let see = format!("see `noderoll logs {}`", turn.origin.name);
    match cx.report(turn) {
        Some(Report::Failed { message, .. }) => {
            Progress::Failed(format!("{what} failed: {message}; {see}"))
        }
        Some(Report::Unknown(message)) => Progress::Failed(format!(
            "the outcome of {what} is unknown: {message}; check the host before you retry"
        )),
        _ => cx.run(turn, work, what),
    }
}

pub(super) fn needed(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(program) = cx.spec(turn).needed.clone() else { return Progress::Done };
    if let Some(Report::Failed { exit_code: Some(1), .. }) = cx.report(turn)
        && turn.ending.is_none()
    {
        turn.stop_short(
            Verdict::Unneeded,
            format!("{program} says that it needs nothing"),
            &[],
            cx.world.now,
        );
        return Progress::Moved;
    }
    let what = format!("the `needed` probe, {program}");
    on_the_host(
        turn,
        AgentWork::Run { program, rerunnable: true, revert: None },
        BUILT_IN,
        what,
        cx,
    )
}

pub(super) fn step(turn: &mut Turn, step: Option<&Step>, cx: &Context<'_>) -> Progress {
    let Some(step) = step else {
        return Progress::Failed("the stored rollout lacks this step".into());
    };
    let timeout = step.timeout().unwrap_or(BUILT_IN);
    match step.kind.clone() {
        StepKind::Run {
            program: Program::Hook(hook),
            place: Place::Coordinator,
            rerunnable,
            ..
        } => worded(
            turn,
            Work::LocalHook { hook, env: environment(turn, cx), timeout, rerunnable },
            step,
            cx,
        ),
        StepKind::Run { program, rerunnable, revert, .. } => {
            on_the_host(turn, AgentWork::Run { program, rerunnable, revert }, timeout, step, cx)
        }
        StepKind::Reboot(when) => on_the_host(turn, AgentWork::Reboot(when), timeout, step, cx),
        StepKind::Manual(text) => Progress::Pending(Wait::Manual(text), Vec::new()),
        StepKind::Reinstall(program) => reinstall(turn, program, timeout, cx),
    }
}

/// Whether whoever runs the step also ends it at its timeout. If not, the engine must.
pub(super) fn times_itself(step: &Step, turn: &Turn, cx: &Context<'_>) -> bool {
    match step.kind {
        StepKind::Run { .. } => true,
        // An agent that is still there says that the host did not go down, and why.
        StepKind::Reboot(_) => cx.world.is_connected(&turn.host),
        StepKind::Manual(_) | StepKind::Reinstall(_) => false,
    }
}

fn reinstall(
    turn: &mut Turn,
    program: Option<Program>,
    timeout: Span,
    cx: &Context<'_>,
) -> Progress {
    // The fresh OS may have come while the turn stood failed, waiting for `retry`.
    if cx.host(turn).is_some_and(|host| host.connected && host.enrolment > turn.memory.enrolment) {
        return Progress::Done;
    }
    let wait = Wait::Reinstall { started: program.is_some() };
    let Some(program) = program else { return Progress::Pending(wait, Vec::new()) };
    // A program that wipes its own host does not live to say so. Only a plain failure counts.
    if let Some(Report::Succeeded | Report::Unknown(_) | Report::Failed { exit_code: None, .. }) =
        cx.report(turn)
    {
        return Progress::Pending(wait, Vec::new());
    }
    let what = program.to_string();
    match on_the_host(
        turn,
        AgentWork::Run { program, rerunnable: false, revert: None },
        timeout,
        what,
        cx,
    ) {
        Progress::Pending(Wait::AgentAway, jobs) => Progress::Pending(wait, jobs),
        other => other,
    }
}

/// One that is not set; or that of a failure, on a host whose agent may be away for good.
pub(super) fn is_a_hook_to_pass_over(task: Task, turn: &Turn, cx: &Context<'_>) -> bool {
    let is_on_host = |step: &Step| step.programs().any(|(_, place)| place == Place::Host);
    match (task, cx.spec(turn).hooks.of(task)) {
        (Task::BeforeDrain | Task::AfterJoin | Task::OnFailure, None) => true,
        (Task::OnFailure, Some(step)) => {
            turn.begun.is_none() && is_on_host(step) && !cx.world.is_connected(&turn.host)
        }
        _ => false,
    }
}

/// Without this note, a restored coordinator could not tell a success from a failure that was put back in service.
pub(super) fn note_success(turn: &Turn, cx: &Context<'_>) -> Progress {
    // The node has succeeded with or without it, so it must not fail for the note's sake.
    let is_overdue = turn.begun.is_some_and(|begun| NOTE_PATIENCE.after(begun.at) <= cx.world.now);
    if !turn.has_succeeded() || !cx.world.is_connected(&turn.host) || is_overdue {
        return Progress::Done;
    }
    cx.run(turn, Work::Note, "its agent to record the success")
}

pub(super) fn keep_changes(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    on_the_host(turn, AgentWork::KeepChanges, BUILT_IN, "the disarming of its reverts", cx)
}

pub(super) fn gate(turn: &Turn, gate: Option<&Gate>, cx: &Context<'_>) -> Progress {
    let Some(gate) = gate else {
        return Progress::Failed("the stored rollout lacks this gate".into());
    };
    let (cluster, node) = match &turn.memory.seat {
        Some(seat) => (seat.cluster.clone(), seat.node.clone()),
        None => (turn.origin.cluster.clone(), turn.origin.name.clone()),
    };
    match cx.run(
        turn,
        Work::Gate { gate: Box::new(gate.clone()), cluster, node, env: environment(turn, cx) },
        gate,
    ) {
        Progress::Failed(message) => {
            Progress::Failed(format!("{gate} did not pass within {}: {message}", gate.timeout))
        }
        other => other,
    }
}
