//! The only code that changes an operation's state or its lease.

use std::collections::BTreeMap;
use std::mem::take;

use jiff::{SignedDuration, Timestamp};

use super::{
    Cursor, Failure, NodeLease, NodeOperation, NodeState, Outcome, OutcomeKind, Provisioning,
    Saved, Started, State, Tasks,
};
use crate::HostId;
use crate::lifecycle::task::{Impact, When};
use crate::lifecycle::workflow::POWER_CYCLE;
use crate::lifecycle::{Action, Phase, Task};
use crate::observed::HostSnapshot;
use crate::spec::Remedy;

const LEFT_OFF: &str = "its power was cut and not restored, so the machine may be off";

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The host was looked up, just before it gets its lease. The state may come from the lease's last holder.
    Located {
        saved: Box<Saved>,
        node_state: NodeState,
        is_unfit: bool,
    },
    /// The operation leaves the queue. Without a lease, it may only prepare. Without a wave, it does so ahead of its turn.
    Admitted {
        wave: Option<u32>,
        lease: Option<NodeLease>,
        before: HostSnapshot,
    },
    /// It has prepared, and goes back to the queue for its lease.
    Prepared,
    TaskStarted {
        enrollment: u32,
    },
    TaskDone,
    TaskFailed(String),
    /// A task has seen something that a later task needs.
    Saved(Box<Saved>),
    /// Pods arrived after the drain, so the node is drained again first.
    PodsArrived,
    /// The caller of `begin` wants a reboot after its change.
    RebootRequested,
    /// The current step needs a power cycle, and is reached again after it.
    PowerCycleDue,
    /// The power was last read by another leader, so it is read again first.
    PowerUnknown,
    /// The current remedy of a repair does not apply, or is not needed.
    RemedySkipped,
    /// The host may not be touched for now. A task that changes nothing on it will start afresh.
    Held,
    /// The task waits for a person to mend the control plane, and that time does not count against it.
    Blocked,
    GuardExpired,
    GuardPassed {
        at: Timestamp,
    },
    /// A task gives up what is left to do.
    Stopped(Stop),
    /// A command does the same, perhaps in the middle of a task.
    Interrupted(Stop),
    /// It stops before its host is changed, and leaves the node as it was found.
    Cancelled(OutcomeKind, String),
    /// It finishes at once, with no cleanup, and keeps its lease.
    Abandoned(OutcomeKind, String),
    WrittenOff,
    /// A person has said why they ended it.
    Explained(String),
    /// The `onFailure` hook is due.
    ReportingFailure,
    Finished {
        keeps_lease: bool,
        after: HostSnapshot,
    },
    /// Another operation takes the lease, and with it the duty to bring a detached host back.
    LeaseTakenOver,
    /// The host turns out to be back in service, as after a person's `kubectl uncordon`.
    Recovered,
    Retried {
        tasks: Tasks,
        revision: usize,
        env: BTreeMap<String, String>,
        by_name: bool,
    },
    /// It comes from a backup.
    Restored,
    /// Its host has said how far it got. The journal's copy replaces it, if that is newer.
    Resynced(Option<Box<NodeOperation>>),
    /// It has waited for this, which is noted in its timeline.
    Waited(String),
    ClockSet(SignedDuration),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stop {
    pub kind: OutcomeKind,
    pub reason: String,
    pub cleanup: Vec<Task>,
}

impl Stop {
    pub(crate) fn new(kind: OutcomeKind, reason: impl Into<String>, cleanup: &[Task]) -> Self {
        Self { kind, reason: reason.into(), cleanup: cleanup.to_vec() }
    }
}

/// The operation is left as it was.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "the operation on host {host} is {state}, and cannot take that step; this is a bug in noderoll"
)]
pub struct IllegalTransition {
    host: HostId,
    state: &'static str,
}

impl NodeOperation {
    pub fn apply(&mut self, event: Event, now: Timestamp) -> Result<(), IllegalTransition> {
        use State::{CleaningUp, Finished, Queued, Running};
        let (current, is_done) = (self.task(), self.is_done());
        let status = &mut self.status;
        match (event, &mut status.state, current) {
            (Event::Located { saved, node_state, is_unfit }, Queued(_), _) => {
                status.saved = *saved;
                status.node_state = status.node_state.max(node_state);
                status.was_unfit |= is_unfit;
            }
            (Event::Admitted { wave, lease, before }, Queued(tasks), _)
                if lease.is_some() == (current == Some(Task::AcquireLease)) =>
            {
                status.state = Running(Cursor { tasks: take(tasks), started: None });
                status.wave = wave;
                status.reached_at = now;
                if status.timeline.before.is_empty() {
                    status.timeline.before = before;
                }
                if lease.is_some() {
                    status.lease = lease;
                    self.change_tasks(now, |tasks| _ = tasks.pop_front());
                }
            }
            (Event::Prepared, Running(cursor), Some(Task::AcquireLease)) => {
                status.state = Queued(take(&mut cursor.tasks));
                status.timeline.enter(Phase::Queued, now);
            }
            (Event::TaskStarted { enrollment }, Running(at) | CleaningUp(_, at), Some(task)) => {
                at.started = Some(Started { at: now, enrollment, guard_is_stale: false });
                self.start_task(task, now);
            }
            (Event::TaskDone, Running(_) | CleaningUp(..), Some(task)) => self.end_task(task, now),
            (Event::TaskFailed(reason), Running(_), Some(task)) => self.fail(task, reason, now),
            (Event::TaskFailed(reason), CleaningUp(..), Some(task)) => {
                self.fail_in_cleanup(task, reason, now);
            }
            (Event::Saved(saved), Running(_) | CleaningUp(..), _) => status.saved = *saved,
            (Event::PodsArrived, Running(_), _) => {
                status.redrains += 1;
                self.change_tasks(now, |tasks| tasks.push_front(Task::Drain));
            }
            (Event::RebootRequested, Queued(tasks) | Running(Cursor { tasks, .. }), _) => {
                if let Some(place) = tasks.iter().position(|task| *task == Task::AwaitCaller) {
                    tasks.insert(place + 1, Task::Step(0));
                }
            }
            (Event::PowerCycleDue, Running(_), _) => {
                status.saved.power.has_cycled = true;
                self.change_tasks(now, |tasks| {
                    POWER_CYCLE.into_iter().rev().for_each(|task| tasks.push_front(task));
                });
            }
            (Event::PowerUnknown, Running(cursor), Some(task)) => {
                let is_cutting = task == Task::PowerOff && cursor.started.is_some();
                status.saved.power.has_stray_cut |= is_cutting;
                self.change_tasks(now, |tasks| tasks.push_front(Task::CheckPower));
            }
            (Event::RemedySkipped, Running(_), _) => self.next_remedy(now),
            (Event::Held, Running(cursor) | CleaningUp(_, cursor), Some(task)) => {
                cursor.started.take_if(|_| !task.changes_host());
                status.reached_at = now;
            }
            (Event::Blocked, Running(cursor) | CleaningUp(_, cursor), _) => {
                if let Some(started) = cursor.started.as_mut().filter(|it| !it.guard_is_stale) {
                    started.at = now;
                }
            }
            (Event::GuardExpired, Running(Cursor { started: Some(started), .. }), _) => {
                started.guard_is_stale = true;
                status.reached_at = now;
            }
            (Event::GuardPassed { at }, Running(Cursor { started: Some(started), .. }), _) => {
                *started = Started { at, guard_is_stale: false, ..*started };
            }
            (Event::Stopped(stop), Running(_) | CleaningUp(..), _) => self.stop(stop, now),
            (Event::Interrupted(stop), ..) if !is_done => self.interrupt(stop, now),
            (Event::Cancelled(kind, reason), ..) if !status.has_changed_host => {
                let way_back = if self.is_disrupted() { self.way_back() } else { &[] };
                let cleanup = self.deprovisioning().unwrap_or(way_back);
                self.interrupt(Stop::new(kind, reason, cleanup), now);
                self.finish_if_idle(now);
            }
            (Event::Abandoned(kind, reason), ..) if !is_done => {
                self.stop(Stop::new(kind, reason, &[]), now);
                self.finish(now);
            }
            (Event::WrittenOff, ..) => {
                // The host is not expected to answer, so nothing that runs on it is waited for.
                let cleanup: &[_] =
                    if self.may_have_surged() { &[Task::RestoreReplicas] } else { &[] };
                self.stop(
                    Stop::new(OutcomeKind::WrittenOff, "written off by a person", cleanup),
                    now,
                );
                self.status.lease = None;
                self.finish_if_idle(now);
            }
            (Event::Explained(note), CleaningUp(outcome, _) | Finished(outcome, _), _) => {
                outcome.reason += &format!(" ({note})");
            }
            (Event::ReportingFailure, CleaningUp(outcome, _), None) => {
                outcome.is_reported = true;
                self.change_tasks(now, |tasks| tasks.push_front(Task::OnFailure));
            }
            (Event::Finished { keeps_lease, after }, Running(_) | CleaningUp(..), _) => {
                status.lease.take_if(|_| !keeps_lease);
                status.timeline.after = after;
                self.finish(now);
            }
            (Event::LeaseTakenOver, Finished(outcome, _), _) => {
                status.lease = None;
                if status.node_state == NodeState::Detached {
                    outcome.unfinished.clear();
                    self.forget_host();
                    self.status.has_changed_host = true;
                }
            }
            (Event::Recovered, Finished(outcome, _), _) => {
                outcome.unfinished.clear();
                status.lease = None;
                self.note_join();
            }
            (Event::Retried { tasks, revision, env, by_name }, Finished(outcome, at), _) => {
                // Pods that found no place may still be Pending, and then the node no longer shows them.
                let is_awaited = outcome.unfinished.front() == Some(&Task::AwaitReplacements);
                let displaced = status.saved.baseline.clone().filter(|_| is_awaited);
                status.timeline.enter(Phase::Queued, *at);
                status.timeline.note(format!("a retry, since {}", outcome.reason));
                status.state = Queued(tasks);
                status.attempt += 1;
                status.is_retried_by_name = by_name;
                status.redrains = 0;
                status.saved.power.forget_readings();
                status.saved.failed_remedies.clear();
                status.reached_at = now;
                self.revision = revision;
                self.env = env;
                let starts_afresh = self.lease.is_none() || self.deprovisioning().is_some();
                if starts_afresh && !self.has_changed_host {
                    self.forget_host();
                    self.status.saved.baseline = displaced;
                }
            }
            (Event::Restored, ..) => status.needs_resync = true,
            (Event::Resynced(newer), ..) => {
                if let Some(newer) = newer {
                    *self = *newer;
                }
                self.status.needs_resync = false;
            }
            (Event::Waited(what), ..) => status.timeline.note(what),
            (Event::ClockSet(by), ..) => self.shift_times(by),
            (_, state, _) => {
                let state = match state {
                    Queued(_) => "queued",
                    Running(_) => "running",
                    CleaningUp(..) => "cleaning up",
                    Finished(..) => "finished",
                };
                return Err(IllegalTransition { host: self.host.clone(), state });
            }
        }
        Ok(())
    }

    /// Whatever task is first afterwards gets a new id, and has not started.
    fn change_tasks(&mut self, now: Timestamp, change: impl FnOnce(&mut Tasks)) {
        if let State::Running(cursor) | State::CleaningUp(_, cursor) = &mut self.status.state {
            change(&mut cursor.tasks);
            cursor.started = None;
            self.status.position += 1;
            self.status.reached_at = now;
        }
    }

    fn start_task(&mut self, task: Task, now: Timestamp) {
        let status = &mut self.status;
        status.has_changed_host |= task.changes_host();
        status.saved.power.note_start(task);
        status.node_state = status.node_state.max(match task.row().impact {
            Impact::None | Impact::Hook => NodeState::Untouched,
            Impact::Cordon | Impact::Change => NodeState::Disrupted,
            Impact::Detach => NodeState::Detached,
        });
        match (task, status.provisioning) {
            (Task::Provision, Provisioning::NotBegun) => status.provisioning = Provisioning::Begun,
            (Task::Uncordon, Provisioning::Begun) => status.provisioning = Provisioning::InService,
            (Task::BlueGreenSoak, _) => _ = status.soaking_since.get_or_insert(now),
            _ => {}
        }
        if let Some(phase) = task.phase() {
            status.timeline.enter(phase, now);
        }
    }

    fn end_task(&mut self, task: Task, now: Timestamp) {
        self.status.saved.power.note_end(task);
        match task {
            Task::Join => self.note_join(),
            // Nothing is left of the attempt, so a retry starts afresh.
            Task::DeleteMachineRecord if self.action.provisions() => self.forget_host(),
            _ => {}
        }
        self.change_tasks(now, |tasks| _ = tasks.pop_front());
    }

    fn next_remedy(&mut self, now: Timestamp) {
        self.change_tasks(now, |tasks| {
            let begins_one = |task: &Task| matches!(task, Task::Remedy(_) | Task::Repaired);
            *tasks = tasks.iter().copied().skip(1).skip_while(|it| !begins_one(it)).collect();
        });
    }

    /// The remedy that `task` is part of, if a repair may go on after its failure.
    fn remedy_of(&self, task: Task) -> Option<Remedy> {
        match task {
            _ if self.action != Action::Repair || self.saved.power.is_cut => None,
            Task::Remedy(remedy) | Task::AwaitRecovery(remedy) => Some(remedy),
            Task::CheckPower | Task::PowerOff => Some(Remedy::PowerCycle),
            _ => None,
        }
    }

    fn fail(&mut self, task: Task, reason: String, now: Timestamp) {
        if let Some(remedy) = self.remedy_of(task) {
            self.status.saved.failed_remedies.push(format!("{remedy}: {reason}"));
            return self.next_remedy(now);
        }
        let failure = if task.phase() == Some(Phase::Gate) { Failure::Gate } else { Failure::Task };
        let (failure, cleanup): (_, &[_]) = match task {
            _ if self.saved.power.is_owed(task, self.tasks().iter().copied()) => {
                (failure, &[Task::PowerOn])
            }
            Task::Drain => (failure, &[Task::RestoreReplicas]),
            // Its pods have nowhere else to go, so the node takes them back.
            Task::AwaitReplacements if !self.has_changed_host && !self.was_unfit => {
                (Failure::Drain, self.way_back())
            }
            _ if task.row().when == When::AfterChange => (failure, &[Task::Recordon]),
            _ => (failure, &[]),
        };
        let cleanup = self.deprovisioning().unwrap_or(cleanup);
        self.stop(Stop::new(OutcomeKind::Failed(failure), reason, cleanup), now);
    }

    fn fail_in_cleanup(&mut self, task: Task, reason: String, now: Timestamp) {
        let has_failed = self.has_failed();
        // A command came while this hook ran. The cleanup only waited for its end, whatever that was.
        let was_interrupted = match task {
            Task::OnFailure => !has_failed,
            _ => task.row().impact == Impact::Hook && task.row().when == When::Early,
        };
        if was_interrupted {
            return self.end_task(task, now);
        }
        // A node that does not pass for `uncordon` is no worse off than before.
        let is_as_before = self.is_being_readmitted();
        if let State::CleaningUp(outcome, _) = &mut self.status.state {
            outcome.reason += &format!("; then {reason}");
            outcome.cleanup_failed |= task != Task::OnFailure && !is_as_before;
            if !has_failed && !is_as_before {
                outcome.kind = OutcomeKind::Failed(Failure::Task);
            }
        }
        self.change_tasks(now, Tasks::clear);
    }

    fn stop(&mut self, stop: Stop, now: Timestamp) {
        self.begin_cleanup(stop, None);
        self.change_tasks(now, |_| {});
    }

    /// Nothing can stop a hook, and no other step of its host may run beside it, so a running hook is waited for.
    /// A drain does stop, and what it scaled up is put back.
    fn interrupt(&mut self, mut stop: Stop, now: Timestamp) {
        if self.may_have_surged() && !stop.cleanup.contains(&Task::RestoreReplicas) {
            stop.cleanup.insert(0, Task::RestoreReplicas);
        }
        match (self.task(), self.started()) {
            (Some(hook), started @ Some(_)) if hook.row().impact == Impact::Hook => {
                stop.cleanup.retain(|task| *task != hook);
                stop.cleanup.insert(0, hook);
                self.begin_cleanup(stop, started);
            }
            _ => self.stop(stop, now),
        }
    }

    fn begin_cleanup(&mut self, Stop { kind, reason, cleanup }: Stop, started: Option<Started>) {
        let earlier = match take(&mut self.status.state) {
            State::Queued(tasks) | State::Running(Cursor { tasks, .. }) => {
                Outcome::new(kind, tasks)
            }
            State::CleaningUp(outcome, _) | State::Finished(outcome, _) => outcome,
        };
        let cursor = Cursor { tasks: cleanup.into(), started };
        self.status.state = State::CleaningUp(Outcome { kind, reason, ..earlier }, cursor);
        self.status.needs_resync = false;
    }

    fn finish_if_idle(&mut self, now: Timestamp) {
        if self.task().is_none() {
            self.status.lease = None;
            self.finish(now);
        }
    }

    fn finish(&mut self, now: Timestamp) {
        let done = || Outcome::new(OutcomeKind::Done, Tasks::new());
        let mut outcome = self.outcome().cloned().unwrap_or_else(done);
        if self.saved.power.is_cut && !outcome.reason.contains(LEFT_OFF) {
            let separator = if outcome.reason.is_empty() { "" } else { "; " };
            outcome.reason += &format!("{separator}{LEFT_OFF}");
        }
        if outcome.kind == OutcomeKind::Unneeded {
            // It proves nothing about the change, so another host takes its place in the wave.
            self.status.wave = None;
        }
        self.status.state = State::Finished(outcome, now);
    }

    fn may_have_surged(&self) -> bool {
        self.task() == Some(Task::Drain) || self.tasks().contains(&Task::RestoreReplicas)
    }

    fn note_join(&mut self) {
        self.status.node_state = self.node_state.min(NodeState::Disrupted);
    }

    /// Drops all that is known of the host, but for the labels and taints that its Node is to get.
    fn forget_host(&mut self) {
        let status = &mut self.status;
        status.saved = Saved { metadata: status.saved.metadata.take(), ..Saved::default() };
        status.node_state = NodeState::Untouched;
        status.has_changed_host = false;
        status.was_unfit = false;
        status.provisioning = Provisioning::NotBegun;
        status.soaking_since = None;
    }

    fn shift_times(&mut self, by: SignedDuration) {
        let status = &mut self.status;
        let of_state = match &mut status.state {
            State::Running(at) | State::CleaningUp(_, at) => {
                at.started.as_mut().map(|it| &mut it.at)
            }
            State::Finished(_, at) => Some(at),
            State::Queued(_) => None,
        };
        let of_phases = status.timeline.spans.iter_mut().map(|span| &mut span.since);
        let others = [
            of_state,
            Some(&mut status.reached_at),
            status.soaking_since.as_mut(),
            status.saved.recovered_at.as_mut(),
            status.saved.power.read_by.as_mut(),
        ];
        for time in of_phases.chain(others.into_iter().flatten()) {
            *time = time.checked_add(by).unwrap_or(*time);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::Change;

    #[test]
    fn an_event_that_does_not_fit_the_state_changes_nothing() {
        let action = Action::InPlace(Change::Steps);
        let queued = NodeOperation::new("h".into(), action, &"c".into(), &"n".into())
            .with_tasks([Task::AcquireLease, Task::Cordon].into());
        let unleased = Event::Admitted { wave: Some(0), lease: None, before: HostSnapshot::new() };
        for event in [Event::TaskDone, Event::Recovered, Event::LeaseTakenOver, unleased] {
            let mut op = queued.clone();
            assert!(op.apply(event, Timestamp::UNIX_EPOCH).is_err());
            assert_eq!(op, queued);
        }
    }
}
