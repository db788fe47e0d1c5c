//! A host's own request: a rollout of one node, whose step is done by whoever asked.

mod begin;
mod refused;

use std::fmt;

use jiff::Timestamp;

pub use self::begin::{BeginRequest, Decision, begin};
pub use self::refused::{Repetition, refused};
use crate::lifecycle::{
    Control, Event, Failure, IllegalTransition, Origin, OutcomeKind, Request, Stop, Task,
};
use crate::run::Run;
use crate::spec::{Method, Step};
use crate::{ChangeName, HostId, Observed, RolloutName, Wait};

/// Of one host.
const MOST_OPEN: usize = 32;

/// Where a request stands, for its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestState {
    Queued,
    Draining,
    Held,
    Finishing,
    Finished,
    Failed,
    /// Skipped, quarantined or written off.
    LeftOut,
    Withdrawn,
}

impl fmt::Display for RequestState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queued => "Queued",
            Self::Draining => "Draining",
            Self::Held => "Held",
            Self::Finishing => "Finishing",
            Self::Finished => "Finished",
            Self::Failed => "Failed",
            Self::LeftOut => "LeftOut",
            Self::Withdrawn => "Withdrawn",
        })
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RequestRefusal {
    #[error("no Node is known to belong to this host; see `noderoll get hosts`")]
    Unbound,
    #[error("{0} is quarantined; fix it, and run `noderoll uncordon {0}`")]
    Quarantined(crate::NodeName),
    #[error("this host failed in {0}, and is still out of service; see `noderoll status {0}`")]
    FailedElsewhere(RolloutName),
    #[error(
        "a control-plane or etcd host cannot ask to rejoin, which would give it the cluster's keys; apply a rollout for it"
    )]
    Server,
    #[error("{0} was begun with the method {1}; `finish` or `fail` it first")]
    OtherMethod(ChangeName, Method),
    #[error(
        "this host has not been drained for {0}; run `noderoll-agent begin --change {0}` first"
    )]
    NotHeld(ChangeName),
    #[error("{0} is being finished, and it is too late to fail it")]
    TooLate(ChangeName),
    #[error("{0} failed after it was handed back; finish it without --reboot, or begin it again")]
    TooLateToReboot(ChangeName),
    #[error("this host has {0} requests open; `noderoll-agent status` lists them")]
    TooMany(usize),
    #[error("{0}")]
    Blocked(String),
    #[error(transparent)]
    Illegal(#[from] IllegalTransition),
}

/// The runs of one change on one host, the newest first, each with its place.
pub fn runs_of<'a>(
    runs: &'a [Run],
    host: &HostId,
    change: &ChangeName,
) -> impl Iterator<Item = (usize, &'a Run)> {
    let is_it = move |request: &Request| (&request.host, &request.change) == (host, change);
    runs.iter().enumerate().rev().filter(move |(_, run)| run.meta.request().is_some_and(is_it))
}

/// The last run of this change that touched the host, if it finished and the OS has not been reinstalled since.
pub fn last_finished<'a>(
    runs: &'a [Run],
    host: &HostId,
    change: &ChangeName,
    observed: &Observed<'_>,
) -> Option<&'a Run> {
    let (_, run) = runs_of(runs, host, change).find(|(_, run)| run.has_changed_a_host())?;
    let same_os = run.operations.first()?.saved.enrollment == observed.hosts.get(host)?.enrollment;
    (same_os && state(run, None) == RequestState::Finished).then_some(run)
}

pub fn state(run: &Run, wait: Option<&Wait>) -> RequestState {
    let Some(op) = run.operations.first() else { return RequestState::Withdrawn };
    let is_handed_back = run.meta.request().is_some_and(|request| request.finished)
        || !op.tasks().contains(&Task::AwaitCaller);
    match (op.is_finished(), op.outcome_kind()) {
        (true, Some(OutcomeKind::Done)) => RequestState::Finished,
        (true, Some(OutcomeKind::Failed(_))) => RequestState::Failed,
        (true, Some(OutcomeKind::Cancelled)) => RequestState::Withdrawn,
        (true, _) => RequestState::LeftOut,
        _ if is_handed_back => RequestState::Finishing,
        _ if op.task() == Some(Task::AwaitCaller) && op.started().is_some() => RequestState::Held,
        _ if op.is_queued() && wait != Some(&Wait::Probe) => RequestState::Queued,
        _ => RequestState::Draining,
    }
}

/// After a failure it tries again, from where that was. With `reboot`, the host is rebooted first.
/// A refusal may leave `run` changed, so give it a copy.
pub fn finish(run: &mut Run, reboot: bool, now: Timestamp) -> Result<(), RequestRefusal> {
    let (was, is_out) = (state(run, None), run.has_changed_a_host() && run.has_lease());
    let Origin::Request(request) = &mut run.meta.origin else { return Ok(()) };
    let change = request.change.clone();
    match was {
        RequestState::Finishing | RequestState::Finished => return Ok(()),
        RequestState::Held => request.finished = true,
        RequestState::Failed if is_out => {
            // This gets the node back, and is no proof that the revision was ever applied.
            request.revision.take_if(|_| !request.finished);
            request.finished = true;
            run.requeue(0, false, now)?;
        }
        _ => return Err(RequestRefusal::NotHeld(change)),
    }
    match run.operations.first_mut() {
        Some(op) if reboot && !op.tasks().contains(&Task::Step(0)) => {
            if !op.tasks().contains(&Task::AwaitCaller) {
                return Err(RequestRefusal::TooLateToReboot(change));
            }
            run.meta.spec.steps = vec![Step::reboot()];
            Ok(op.apply(Event::RebootRequested, now)?)
        }
        _ => Ok(()),
    }
}

/// A host that was handed over stays cordoned and counted. One that was not goes back to work.
pub fn fail(run: &mut Run, reason: &str, now: Timestamp) -> Result<(), RequestRefusal> {
    use RequestState::{Draining, Failed, Finished, Finishing, Held, LeftOut, Queued, Withdrawn};
    let was = state(run, None);
    let (Some(request), Some(op)) = (run.meta.request(), run.operations.first_mut()) else {
        return Ok(());
    };
    match was {
        Queued | Draining if !op.has_changed_host => {
            op.apply(op.withdrawal("the host withdrew its request"), now)?;
            run.meta.control = Control::Aborted;
        }
        Queued | Draining | Held => {
            let stop = Stop::new(OutcomeKind::Failed(Failure::Task), reason, &[Task::Recordon]);
            op.apply(Event::Interrupted(stop), now)?;
        }
        Finishing if op.outcome().is_none() => {
            return Err(RequestRefusal::TooLate(request.change.clone()));
        }
        Finished => return Err(RequestRefusal::NotHeld(request.change.clone())),
        Finishing | Failed | LeftOut | Withdrawn => {}
    }
    Ok(())
}

/// Ends a request whose caller has stayed away from the queue, or whose host a person has put back in service.
/// Says whether it did.
pub(crate) fn expire(run: &mut Run, observed: &Observed<'_>) -> Result<bool, IllegalTransition> {
    let (Some(request), Some(op)) = (run.meta.request(), run.operations.first_mut()) else {
        return Ok(false);
    };
    if op.is_queued() && run.meta.abandoned_at(op, observed).is_some_and(|at| at <= observed.now) {
        let reason = format!("the host did not continue its request within {}", request.hold);
        op.apply(op.withdrawal(reason), observed.now)?;
    } else if op.is_open() || !op.has_failed() || !op.has_changed_host || run.is_aborted() {
        return Ok(false);
    }
    run.meta.control = Control::Aborted;
    Ok(true)
}
