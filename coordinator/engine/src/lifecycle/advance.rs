//! Driving an active operation as far as it can go at this moment.

use jiff::Timestamp;

use super::tasks::{Context, NotDone, RunContext, power, requests, timeouts};
use super::{Event, Failure, IllegalTransition, NodeOperation, OutcomeKind, Task};
use crate::host::Mark;
use crate::job::Job;
use crate::observed::ClusterError;
use crate::{HumanDuration, Wait};

#[derive(Default)]
pub(crate) struct Advance {
    /// If so, the operation must be stored before any of `jobs` starts.
    pub has_changed: bool,
    /// `None` if the operation is no longer active.
    pub wait: Option<Wait>,
    pub jobs: Vec<Job>,
    /// When the task fails, if it still waits then.
    pub timeout: Option<Timestamp>,
    /// When the wait ends by itself.
    pub wake_at: Option<Timestamp>,
}

pub(crate) fn advance(
    op: &mut NodeOperation,
    run: &RunContext<'_>,
) -> Result<Advance, IllegalTransition> {
    let (now, mut has_changed) = (run.observed.now, false);
    while op.is_active() {
        let Some(task) = op.task() else {
            op.apply(conclusion(op, run), now)?;
            has_changed = true;
            continue;
        };
        let cx = Context::new(op, task, run);
        let attempted = attempt(&cx);
        let is_passed_over =
            matches!(attempted, Err(NotDone::Event(Event::TaskDone | Event::Prepared)));
        if let (Some(wait), false) = (hold(&cx), is_passed_over) {
            // Only the time changes otherwise, and a new leader starts every timeout afresh anyway.
            has_changed |= op.started().is_some() && !task.changes_host();
            op.apply(Event::Held, now)?;
            return Ok(Advance { has_changed, wait: Some(wait), ..Advance::default() });
        }
        let event = match attempted {
            Ok(event) | Err(NotDone::Event(event)) => event,
            Err(NotDone::Failed(reason)) => Event::TaskFailed(reason),
            Err(NotDone::Waiting(wait @ (Wait::Guard(_) | Wait::Repointing(_)), jobs)) => {
                op.apply(Event::Blocked, now)?;
                return Ok(Advance { has_changed, wait: Some(wait), jobs, ..Advance::default() });
            }
            Err(NotDone::WaitingUntil(wait, at)) => {
                return Ok(Advance {
                    has_changed,
                    wait: Some(wait),
                    wake_at: Some(at),
                    ..Advance::default()
                });
            }
            Err(NotDone::Waiting(wait, jobs)) => match timeout(&cx) {
                Some((_, deadline)) if deadline <= now && power::can_rescue(&cx) => {
                    Event::PowerCycleDue
                }
                Some((allowed, deadline)) if deadline <= now => {
                    Event::TaskFailed(format!("timed out after {allowed}, waiting for {wait}"))
                }
                timeout => {
                    let timeout = timeout.map(|(_, deadline)| deadline);
                    return Ok(Advance {
                        has_changed,
                        wait: Some(wait),
                        jobs,
                        timeout,
                        wake_at: None,
                    });
                }
            },
        };
        op.apply(event, now)?;
        has_changed = true;
    }
    Ok(Advance { has_changed, ..Advance::default() })
}

/// Checks a task that has not started, and runs one that has.
fn attempt(cx: &Context<'_>) -> Result<Event, NotDone> {
    let row = cx.task.row();
    if cx.op.started().is_some() {
        return (row.run)(cx).map(|()| Event::TaskDone);
    }
    (row.check)(cx)?;
    if cx.task.changes_host() {
        requests::require_caller(cx)?;
    }
    let host = cx.observed.hosts.get(&cx.op.host);
    Ok(Event::TaskStarted { enrollment: host.map_or(0, |host| host.enrollment) })
}

/// How long the current task may take, and when that time is up.
fn timeout(cx: &Context<'_>) -> Option<(HumanDuration, Timestamp)> {
    let (allowed, since) = match cx.op.started() {
        None => (timeouts::PATIENCE, cx.op.reached_at),
        Some(started) => ((cx.task.row().timeout)(cx)?, started.at),
    };
    let leader_since = cx.observed.leader_since;
    // A short timeout must not run out before the agents have found a new leader.
    let earliest = timeouts::AGENTS_RETURN_WITHIN.after(leader_since);
    Some((allowed, allowed.after(since.max(leader_since)).max(earliest)))
}

/// Why nothing may be done to this host for now. A step that is running on it is left to finish.
fn hold(cx: &Context<'_>) -> Option<Wait> {
    let (op, task) = (cx.op, cx.task);
    for cluster in [&op.from.cluster, &op.to.cluster] {
        if let Err(error @ (ClusterError::Foreign(_) | ClusterError::Other { .. })) =
            cx.observed.cluster(cluster)
        {
            return Some(Wait::Cluster(cluster.clone(), error));
        }
    }
    let can_be_held = match task {
        // These act on workloads, and not on the host.
        Task::RestoreReplicas | Task::MovePods => false,
        Task::Drain | Task::Uncordon => true,
        _ => op.started().is_none(),
    };
    (can_be_held && cx.observed.is_marked(&op.host, Mark::Held)).then_some(Wait::Held)
}

/// What follows an operation's last task.
fn conclusion(op: &NodeOperation, run: &RunContext<'_>) -> Event {
    let has_hook = run.meta.spec_of(op).hooks.on_failure.is_some();
    // A host that is outside its cluster, or has failed, stays counted until a person deals with it.
    let keeps_lease = match op.outcome() {
        None => false,
        Some(outcome) if op.has_failed() && has_hook && !outcome.is_reported => {
            return Event::ReportingFailure;
        }
        Some(outcome) if outcome.cleanup_failed => {
            op.is_disrupted() && op.deprovisioning().is_none()
        }
        Some(outcome) => {
            let is_stranded = op.is_detached() && !op.action.cleans_revoked();
            let is_back_in_service = outcome.kind == OutcomeKind::Failed(Failure::Drain);
            is_stranded || op.has_failed() && op.is_disrupted() && !is_back_in_service
        }
    };
    Event::Finished { keeps_lease, after: run.observed.host_snapshot(&op.host) }
}
