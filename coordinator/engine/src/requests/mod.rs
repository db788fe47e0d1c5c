//! A host's own request: a rollout of one node, whose step is done by whoever asked.

mod begin;

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::begin::{Asking, Decision, begin};
use crate::rollout::{Control, Failure, Header, Rollout, Stage, Task, Turn, Verdict};
use crate::spec::{Method, Step};
use crate::{ChangeName, HostId, RolloutName, Span, Wait, World};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub host: HostId,
    pub change: ChangeName,
    pub revision: Option<String>,
    /// How long its caller may stay away: from the queue, and with the node in hand.
    pub hold: Span,
    /// Its caller has said `finish`.
    pub finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    Present,
    LeftAt(Timestamp),
}

pub type Callers = BTreeMap<(HostId, ChangeName), Caller>;

/// Where a request stands, for its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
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

impl fmt::Display for Standing {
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
pub enum Refusal {
    #[error("this host is bound to no Node; see `noderoll get hosts`")]
    Unbound,
    #[error("{0} is quarantined; `kubectl uncordon {0}` once it is fit")]
    Quarantined(crate::NodeName),
    #[error("this host failed in {0}, and is still out of service; see `noderoll status {0}`")]
    FailedElsewhere(RolloutName),
    #[error(
        "a server cannot ask to rejoin, which would give it the cluster's keys; apply a rollout for it"
    )]
    Server,
    #[error("{0} was begun with the method {1}; `finish` or `fail` it first")]
    OtherMethod(ChangeName, Method),
    #[error("this host is not held for {0}; run `noderoll-agent begin --change {0}` first")]
    NotHeld(ChangeName),
    #[error("{0} is being finished, and it is too late to fail it")]
    TooLate(ChangeName),
    #[error("{0} failed after it was handed back; finish it without --reboot, or begin it again")]
    TooLateToReboot(ChangeName),
    #[error("this host has {0} requests open; `noderoll-agent status` lists them")]
    TooMany(usize),
    #[error("{0}")]
    Blocked(String),
}

/// The runs of one change on one host, the newest first, each with its place.
pub fn runs<'a>(
    rollouts: &'a [Rollout],
    host: &HostId,
    change: &ChangeName,
) -> impl Iterator<Item = (usize, &'a Rollout)> {
    let is_it = move |request: &Request| (&request.host, &request.change) == (host, change);
    rollouts
        .iter()
        .enumerate()
        .rev()
        .filter(move |(_, run)| run.header.request.as_ref().is_some_and(is_it))
}

/// The run that made the host what it is, if that one finished. A fresh OS has had no change.
pub fn last_finished<'a>(
    rollouts: &'a [Rollout],
    host: &HostId,
    change: &ChangeName,
    world: &World<'_>,
) -> Option<&'a Rollout> {
    let (_, run) = runs(rollouts, host, change).find(|(_, run)| run.has_changed_a_host())?;
    let same_os = run.turns.first()?.memory.enrolment == world.hosts.get(host)?.enrolment;
    (same_os && standing(run, None) == Standing::Finished).then_some(run)
}

pub fn standing(run: &Rollout, wait: Option<&Wait>) -> Standing {
    let Some(turn) = run.turns.first() else { return Standing::Withdrawn };
    let finished = run.header.request.as_ref().is_some_and(|request| request.finished);
    match (turn.stage, turn.verdict()) {
        (Stage::Ended, Some(Verdict::Done)) => Standing::Finished,
        (Stage::Ended, Some(Verdict::Failed(_))) => Standing::Failed,
        (Stage::Ended, Some(Verdict::Cancelled)) => Standing::Withdrawn,
        (Stage::Ended, _) => Standing::LeftOut,
        _ if finished || !turn.todo.contains(&Task::HandOver) => Standing::Finishing,
        _ if turn.task() == Some(Task::HandOver) && turn.begun.is_some() => Standing::Held,
        (Stage::Queued, _) if wait != Some(&Wait::Survey) => Standing::Queued,
        _ => Standing::Draining,
    }
}

/// After a failure it tries again, from where that was. With `reboot`, the host is rebooted first.
/// A refusal may leave `run` changed, so give it a copy.
pub fn finish(run: &mut Rollout, reboot: bool, now: Timestamp) -> Result<(), Refusal> {
    let was = standing(run, None);
    let is_out = run.has_changed_a_host() && run.turns.iter().any(|turn| turn.lease.is_some());
    let Some(request) = &mut run.header.request else { return Ok(()) };
    match was {
        Standing::Finishing | Standing::Finished => return Ok(()),
        Standing::Held => request.finished = true,
        Standing::Failed if is_out => {
            // That gets the node back, and is no proof that the revision was ever applied.
            request.revision.take_if(|_| !request.finished);
            request.finished = true;
        }
        _ => return Err(Refusal::NotHeld(request.change.clone())),
    }
    let change = request.change.clone();
    if was == Standing::Failed {
        run.requeue(0, now);
    }
    if let Some(turn) =
        run.turns.first_mut().filter(|turn| reboot && !turn.todo.contains(&Task::Step(0)))
    {
        let place = turn
            .todo
            .iter()
            .position(|task| *task == Task::HandOver)
            .ok_or(Refusal::TooLateToReboot(change))?;
        run.header.spec.steps = vec![Step::reboot()];
        turn.todo.insert(place + 1, Task::Step(0));
    }
    Ok(())
}

/// A host that was handed over stays cordoned and counted. One that was not goes back to work.
pub fn fail(run: &mut Rollout, reason: &str, now: Timestamp) -> Result<(), Refusal> {
    let was = standing(run, None);
    let (Some(request), Some(turn)) = (&run.header.request, run.turns.first_mut()) else {
        return Ok(());
    };
    match was {
        Standing::Queued | Standing::Draining if !turn.memory.changed => {
            turn.back_out(Verdict::Cancelled, "its caller withdrew it", now);
            run.header.control = Control::Aborted;
        }
        Standing::Queued | Standing::Draining | Standing::Held => {
            turn.interrupt(Verdict::Failed(Failure::Task), reason, &[Task::Fence], now)
        }
        Standing::Finishing if turn.ending.is_none() => {
            return Err(Refusal::TooLate(request.change.clone()));
        }
        Standing::Finished => return Err(Refusal::NotHeld(request.change.clone())),
        Standing::Finishing | Standing::Failed | Standing::LeftOut | Standing::Withdrawn => {}
    }
    Ok(())
}

/// When a request is given up, if its host is untouched and its caller is not there to take it.
pub(crate) fn abandoned_at(header: &Header, turn: &Turn, world: &World<'_>) -> Option<Timestamp> {
    let request = header.request.as_ref().filter(|_| !turn.memory.changed)?;
    let left_at = match world.callers.get(&(request.host.clone(), request.change.clone())) {
        Some(Caller::Present) => return None,
        Some(Caller::LeftAt(at)) => *at,
        None => world.awake_since,
    };
    Some(request.hold.after(left_at.max(turn.reached_at)))
}

/// Ends a request whose caller has stayed away from the queue, or whose failure a person has mended. Says whether it did.
pub(crate) fn expire(run: &mut Rollout, world: &World<'_>) -> bool {
    let (Some(request), Some(turn)) = (&run.header.request, run.turns.first_mut()) else {
        return false;
    };
    let is_mended = turn.stage == Stage::Ended
        && turn.has_failed()
        && turn.memory.changed
        && turn.lease.is_none();
    if is_mended {
        return std::mem::replace(&mut run.header.control, Control::Aborted) != Control::Aborted;
    }
    let is_due = turn.stage == Stage::Queued
        && abandoned_at(&run.header, turn, world).is_some_and(|at| at <= world.now);
    if is_due {
        let reason = format!("its caller did not return within {}", request.hold);
        turn.back_out(Verdict::Cancelled, reason, world.now);
        run.header.control = Control::Aborted;
    }
    is_due
}
