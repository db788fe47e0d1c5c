//! What becomes of each start of a schedule: it is made, skipped, tried again or missed.

use jiff::Timestamp;

use super::Hindrance;
use super::start::{blockers, start};
use crate::job::{Job, Report, Reports, Work};
use crate::lifecycle::{AGENTS_RETURN_WITHIN, IllegalTransition};
use crate::registry::{MissedStart, Schedule};
use crate::run::Run;
use crate::{HostId, HumanDuration, Observed, RolloutName};

/// An agent that is restarting, or a replica that is, must not cost a month's patching.
const RETRY_EVERY: HumanDuration = HumanDuration::minutes(1);
/// Whoever fixes the cause on the next working day must not set off a rollout by that.
const RETRY_FOR: HumanDuration = HumanDuration::minutes(60);
/// A run that is stuck must not hold up every start in silence. One in weekly windows moves sooner than this.
const STALLED_AFTER: HumanDuration = HumanDuration::minutes(8 * 24 * 60);
/// A clock that is set back by less repeats no start. One that is set back by more was wrong before.
const LONGEST_SETBACK: HumanDuration = HumanDuration::minutes(24 * 60);

/// What a schedule has done, for the event log.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub rollout: RolloutName,
    pub message: String,
    pub needs_a_person: bool,
}

pub(crate) enum Need {
    Nothing,
    At(Timestamp),
    Job(Box<Job>),
    /// The schedule and the run must be stored together, so that a crash neither loses a start nor repeats it.
    Store(Box<Decision>),
}

pub(crate) struct Decision {
    pub schedule: Schedule,
    pub run: Option<Run>,
    pub notice: Option<Notice>,
}

pub(crate) fn need(
    name: &RolloutName,
    schedule: &Schedule,
    runs: &[Run],
    observed: &Observed<'_>,
    reports: &Reports,
) -> Result<Need, IllegalTransition> {
    let now = observed.now;
    let Some(times) = schedule.spec.schedule.as_ref().filter(|_| !schedule.paused) else {
        return Ok(Need::Nothing);
    };
    if schedule.handled_until > LONGEST_SETBACK.after(now) {
        return Ok(store(Schedule { handled_until: now, ..schedule.clone() }, None, None));
    }
    let Some(time) = times.last_between(schedule.handled_until, now) else {
        return Ok(times
            .first_after(now.max(schedule.handled_until))
            .map_or(Need::Nothing, Need::At));
    };
    let due = Due { name, schedule, time, shown: times.show(time), now };

    if schedule.excepted_until(time, observed).is_some() {
        return Ok(due.skip("its date is under `except`", None));
    }
    if let Some(hindrance) = schedule.hindrance(name, runs) {
        if let Hindrance::Running(number) = hindrance
            && let Some(since) =
                last_progress(name, runs).filter(|at| now > STALLED_AFTER.after(*at))
        {
            let since = times.show(since);
            return Ok(due.miss(format!("run {number} has finished no node since {since}")));
        }
        return Ok(due.skip(&hindrance.to_string(), hindrance.remedy(name)));
    }
    let is_late = schedule.windows(observed).iter().any(|it| it.has_closed_between(time, now));
    match due.earlier_attempt() {
        Some(tried) if is_late || now >= RETRY_FOR.after(tried.first_tried_at) => {
            return Ok(due.miss(tried.reason.clone()));
        }
        None if is_late => {
            return Ok(due.miss("its window closed before the coordinator could start it".into()));
        }
        Some(MissedStart { retry_at: Some(at), .. }) if now < *at => return Ok(Need::At(*at)),
        _ => {}
    }

    // A plan goes by the agents that are connected, and by fresh facts.
    let agents_are_back = AGENTS_RETURN_WITHIN.after(observed.leader_since);
    if now < agents_are_back && observed.hosts.values().any(|host| !host.connected) {
        return Ok(Need::At(agents_are_back));
    }
    let id = format!("schedule.{name}.{}", time.as_second()).into();
    Ok(match reports.get(&id) {
        None | Some(Report::Pending(_)) => {
            Need::Job(Box::new(Job { id, host: HostId::default(), work: Work::RefreshFacts }))
        }
        Some(Report::Failed { message, .. }) => due.refuse(message.clone()),
        Some(_) => {
            let (run, findings) = start(name, schedule, runs, observed)?;
            match blockers(&findings) {
                Some(reason) => due.refuse(reason),
                None => due.make(run),
            }
        }
    })
}

fn last_progress(name: &RolloutName, runs: &[Run]) -> Option<Timestamp> {
    let (_, run) = Run::latest(runs, name)?;
    run.operations.iter().filter_map(|op| op.finished_at()).chain([run.meta.applied_at]).max()
}

fn store(schedule: Schedule, run: Option<Run>, notice: Option<Notice>) -> Need {
    Need::Store(Box::new(Decision { schedule, run, notice }))
}

/// The last start whose time has come. It stands for any before it that were not made.
struct Due<'a> {
    name: &'a RolloutName,
    schedule: &'a Schedule,
    time: Timestamp,
    shown: String,
    now: Timestamp,
}

impl Due<'_> {
    fn earlier_attempt(&self) -> Option<&MissedStart> {
        self.schedule.missed.as_ref().filter(|missed| missed.due == self.time)
    }

    fn notice(&self, what: String, needs_a_person: bool) -> Notice {
        let message = format!("the scheduled start of {} {what}", self.shown);
        Notice { rollout: self.name.clone(), message, needs_a_person }
    }

    fn handled(&self) -> Schedule {
        let mut schedule = self.schedule.clone();
        schedule.forgo_starts_until(self.time);
        schedule
    }

    fn make(&self, run: Run) -> Need {
        let notice = self.notice(format!("began run {}", run.meta.run), false);
        store(Schedule { missed: None, ..self.handled() }, Some(run), Some(notice))
    }

    fn skip(&self, cause: &str, remedy: Option<String>) -> Need {
        let advice = remedy.as_ref().map(|it| format!(". Next: {it}")).unwrap_or_default();
        let notice = self.notice(format!("was skipped, because {cause}{advice}"), remedy.is_some());
        store(self.handled(), None, Some(notice))
    }

    fn miss(&self, reason: String) -> Need {
        let notice = self.notice(format!("was missed: {reason}"), true);
        let missed = MissedStart { retry_at: None, ..self.attempt(reason) };
        store(Schedule { missed: Some(missed), ..self.handled() }, None, Some(notice))
    }

    /// Only the first refusal of a start is announced.
    fn refuse(&self, reason: String) -> Need {
        let what = format!("was refused, and is retried for up to {RETRY_FOR}: {reason}");
        let notice = self.earlier_attempt().is_none().then(|| self.notice(what, true));
        let missed = Some(self.attempt(reason));
        store(Schedule { missed, ..self.schedule.clone() }, None, notice)
    }

    fn attempt(&self, reason: String) -> MissedStart {
        MissedStart {
            due: self.time,
            reason,
            first_tried_at: self.earlier_attempt().map_or(self.now, |it| it.first_tried_at),
            retry_at: Some(RETRY_EVERY.after(self.now)),
        }
    }
}
