//! One host's part in a rollout: where it stands, what is left to do, and what must be remembered.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Task, Timeline};
use crate::cluster::Node;
use crate::host::Distribution;
use crate::imprint::Carried;
use crate::pools::Machine;
use crate::recovery::Baseline;
use crate::servers::{EtcdId, MemberId, Roles};
use crate::spec::{Method, NewAddress, RolloutSpec, Step};
use crate::{ClusterName, HostId, NodeName, Uid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Turn {
    pub host: HostId,
    /// Never `Replace`, which makes two turns.
    pub method: Method,
    pub part: Part,
    pub roles: Roles,
    /// Set if a template provides it, or a pool has it.
    pub machine: Option<Machine>,
    /// It stays, drained, until a blue-green change has soaked.
    pub stands_by: bool,
    /// It runs etcd as a service, and is no Node.
    pub nodeless: bool,
    pub hosts_coordinator: bool,
    /// The host asked for it, and makes the change itself.
    pub requested: bool,
    /// It comes from a backup, and its host may be further along.
    pub unsquared: bool,
    /// The other half of its replacement, which must be done first.
    pub after: Option<HostId>,
    /// Who the host was when the rollout was applied.
    pub origin: Identity,
    /// Who it is to be. The address is set only if it is to change.
    pub goal: Identity,
    pub env: BTreeMap<String, String>,
    /// Its value of the `oneAtATimeBy` label.
    pub domain: Option<String>,
    pub confirmed_off: bool,
    /// Which of the rollout's revisions it follows.
    pub revision: usize,
    /// Set when it is first admitted. The canary is wave 0.
    pub wave: Option<u32>,
    pub stage: Stage,
    /// Set as soon as it is known, even while tasks remain that put things in order.
    pub ending: Option<Ending>,
    pub todo: VecDeque<Task>,
    /// What was left to do when it stopped short.
    pub unfinished: VecDeque<Task>,
    /// How often a person has said `retry`.
    pub attempt: u32,
    /// A person asked for this attempt by the node's name, so another node's failure does not hold it back.
    pub named: bool,
    /// How many tasks it has left behind. With the attempt, this names the current one.
    pub position: u32,
    pub reached_at: Timestamp,
    /// The recorded intent: the current task may be under way.
    pub begun: Option<Begun>,
    pub lease: Option<Lease>,
    pub memory: Memory,
    pub timeline: Timeline,
    pub ended_at: Option<Timestamp>,
}

/// Why a host is in the run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// The rollout's `nodes` picked it.
    #[default]
    Selected,
    /// A template provides it.
    Supply,
    /// A surge node that has served its purpose.
    Unsurge,
    /// Its pool has no more use for it.
    Retire,
    /// The same, and it is down.
    Scrap,
    /// It was revoked, and has come back.
    Banish,
}

impl Part {
    /// Whether the canary, the window and the batches are about it.
    pub fn is_paced(self) -> bool {
        matches!(self, Self::Selected | Self::Retire | Self::Scrap)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: ClusterName,
    pub name: NodeName,
    pub address: Option<NewAddress>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Queued,
    Active,
    Ended,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub verdict: Verdict,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Done,
    Unneeded,
    Failed(Failure),
    Quarantined,
    Skipped,
    WrittenOff,
    /// The rollout was aborted before the host was changed.
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    Task,
    Gate,
    Drain,
    /// The host was cut off, and undid its steps.
    Reverted,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Done => "Done",
            Self::Unneeded => "Unneeded",
            Self::Failed(_) => "Failed",
            Self::Quarantined => "Quarantined",
            Self::Skipped => "Skipped",
            Self::WrittenOff => "WrittenOff",
            Self::Cancelled => "Cancelled",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Begun {
    pub at: Timestamp,
    /// The host's enrolment then. Under a later one, the journal that knew of the task is gone.
    pub enrolment: u32,
}

/// The node lease. The host counts against the cluster's budget for as long as it is held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub cluster: ClusterName,
    /// The host joins as extra capacity, and does not count.
    pub extra: bool,
}

/// The Node that the host has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub uid: Uid,
}

impl Seat {
    pub(crate) fn of(cluster: &ClusterName, node: &Node) -> Self {
        Self { cluster: cluster.clone(), node: node.name.clone(), uid: node.uid.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Memory {
    pub seat: Option<Seat>,
    /// How the host leaves the cluster of its seat.
    pub distribution: Distribution,
    /// The host's enrolment when it got its lease.
    pub enrolment: u32,
    /// The cordon has begun, so a failure leaves the host out of service and counted.
    pub disrupted: bool,
    pub changed: bool,
    /// The host had failed or was quarantined when the turn took it, so only a change puts it back in service.
    pub found_unfit: bool,
    /// From the stop of its kubelet until it has joined again.
    pub out: bool,
    /// The cluster that the settings on the host are for.
    pub set_up_for: Option<ClusterName>,
    pub settings_saved: bool,
    /// How often pods turned up after the drain.
    pub redrains: u32,
    pub carried: Option<Carried>,
    pub baseline: Option<Baseline>,
    /// The paths of its node-local volumes.
    pub keep: Vec<String>,
    pub discard: Vec<String>,
    pub kubelet_minor: Option<u32>,
    /// What a server must belong to afterwards: this etcd, and the cluster with this `kube-system`.
    pub etcd: Option<EtcdId>,
    pub cluster_identity: Option<Uid>,
    pub member: Option<MemberId>,
    /// It is one of two voters, so its member must be removed while it still runs.
    pub resigns: bool,
    /// The guard passed its step, which may not have reached the host yet, and time has gone by since.
    pub guard_is_stale: bool,
    /// Its machine may exist, and has not been struck off.
    pub provided: bool,
    /// It has been uncordoned, so pods may be on it.
    pub served: bool,
    pub standing_by_since: Option<Timestamp>,
    /// It failed again while it put things in order, so nothing can be vouched for.
    pub in_disorder: bool,
    /// The `onFailure` hook has had its turn in this attempt.
    pub failure_told: bool,
}

impl Turn {
    pub fn verdict(&self) -> Option<Verdict> {
        self.ending.as_ref().map(|ending| ending.verdict)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.verdict(), Some(Verdict::Failed(_)))
    }

    /// It has passed every step and check, and has only its lease to give back.
    pub(crate) fn has_succeeded(&self) -> bool {
        self.ending.is_none() && self.task() == Some(Task::Release)
    }

    /// Nothing has run for it, so an edit of the rollout reaches it.
    pub fn is_untouched(&self) -> bool {
        self.part == Part::Selected
            && self.stage == Stage::Queued
            && self.position == 0
            && self.ending.is_none()
    }

    /// Admitted, and not yet ended. It may be back in the queue for its lease.
    pub fn is_under_way(&self) -> bool {
        self.stage != Stage::Ended && self.wave.is_some() && self.memory.standing_by_since.is_none()
    }

    /// Whether a driver makes and deletes its machine.
    pub fn is_made(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.is_made)
    }

    /// Whether it can be taken with no agent connected.
    pub fn needs_no_agent(&self) -> bool {
        let only_the_machine = self
            .todo
            .iter()
            .all(|task| matches!(task, Task::Lease | Task::Destroy | Task::Forget | Task::Release));
        self.confirmed_off
            || self.is_made() && (self.todo.contains(&Task::Provide) || only_the_machine)
    }

    /// What undoes the providing of its machine, if that can be done without asking. Half a server may be in etcd.
    pub(crate) fn scrapping(&self) -> Option<&'static [Task]> {
        match (self.memory.provided && !self.memory.served, self.is_made()) {
            (true, true) if !(self.roles.is_server() && self.memory.changed) => {
                Some(&[Task::Destroy, Task::Deregister, Task::Forget])
            }
            (true, false) if !self.memory.changed => Some(&[Task::Forget]),
            _ => None,
        }
    }

    /// A replacement's steps set up the new host, and not the old.
    pub fn has_steps(&self, spec: &RolloutSpec) -> bool {
        match self.part {
            Part::Selected => {
                !self.confirmed_off
                    && (spec.method, self.method) != (Method::Replace, Method::Remove)
            }
            Part::Supply => !self.is_surge(),
            Part::Unsurge | Part::Retire | Part::Scrap | Part::Banish => false,
        }
    }

    fn is_surge(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.pool.is_none())
    }

    pub fn task(&self) -> Option<Task> {
        self.todo.front().copied()
    }

    /// The step of the rollout or the template that the current task runs, if it runs one.
    pub fn step<'a>(&'a self, spec: &'a RolloutSpec) -> Option<&'a Step> {
        match self.task()? {
            Task::Prepare(index) => spec.prepare.get(index),
            Task::SetUp(index) => self.machine.as_ref()?.made_as.steps.get(index),
            Task::Step(index) => spec.steps.get(index),
            Task::Undo(index) => spec.undo.get(index),
            other => spec.hooks.of(other),
        }
    }

    pub fn started_at(&self) -> Option<Timestamp> {
        self.timeline.stints.first().map(|stint| stint.since)
    }

    /// Whether a person who says `name` means this turn.
    pub fn answers_to(&self, name: &str) -> bool {
        [self.host.as_str(), self.origin.name.as_str(), self.goal.name.as_str()].contains(&name)
    }

    /// Who the host joins as: after a revert, who it was.
    pub fn heading(&self) -> Identity {
        match self.verdict() {
            Some(Verdict::Failed(Failure::Reverted)) => {
                Identity { address: None, ..self.origin.clone() }
            }
            _ => self.goal.clone(),
        }
    }

    pub(crate) fn finish_task(&mut self, now: Timestamp) {
        self.todo.pop_front();
        self.move_on(now);
    }

    /// Puts `task` before the current one.
    pub(crate) fn detour(&mut self, task: Task, now: Timestamp) {
        self.todo.push_front(task);
        self.move_on(now);
    }

    /// Gives up what is left to do, and does `instead` before it ends.
    pub(crate) fn stop_short(
        &mut self,
        verdict: Verdict,
        reason: impl Into<String>,
        instead: &[Task],
        now: Timestamp,
    ) {
        self.give_up(verdict, reason.into(), instead);
        self.move_on(now);
    }

    fn give_up(&mut self, verdict: Verdict, reason: String, instead: &[Task]) {
        let left = std::mem::replace(&mut self.todo, instead.iter().copied().collect());
        if self.ending.is_none() {
            self.unfinished = left;
        }
        self.ending = Some(Ending { verdict, reason });
        (self.stage, self.unsquared) = (Stage::Active, false);
    }

    /// As [`Self::stop_short`], for a command, which may come in the middle of a task.
    ///
    /// Nothing can stop a hook, so it is waited for: the next step of its host must not run beside it.
    /// A drain does stop, and what it scaled up is put back.
    pub(crate) fn interrupt(
        &mut self,
        verdict: Verdict,
        reason: impl Into<String>,
        instead: &[Task],
        now: Timestamp,
    ) {
        let mut next = instead.to_vec();
        if self.may_have_scaled_up() && !next.contains(&Task::PutBack) {
            next.insert(0, Task::PutBack);
        }
        match self.task().filter(|task| self.begun.is_some() && task.is_a_hook()) {
            Some(hook) => {
                next.retain(|task| *task != hook);
                next.insert(0, hook);
                self.give_up(verdict, reason.into(), &next);
            }
            None => self.stop_short(verdict, reason, &next, now),
        }
    }

    pub(crate) fn may_have_scaled_up(&self) -> bool {
        self.task() == Some(Task::Drain) || self.todo.contains(&Task::PutBack)
    }

    /// Stops a turn that has not changed its host, and leaves the node as it was found.
    pub(crate) fn back_out(&mut self, verdict: Verdict, reason: impl Into<String>, now: Timestamp) {
        let instead = if self.memory.disrupted { self.way_back() } else { &[] };
        self.interrupt(verdict, reason, self.scrapping().unwrap_or(instead), now);
        if self.todo.is_empty() {
            self.end(false, now);
        }
    }

    /// The tasks that let go of a node that was cordoned, and not changed.
    pub(crate) fn way_back(&self) -> &'static [Task] {
        if self.memory.found_unfit {
            &[Task::PutBack, Task::Quarantine, Task::Release]
        } else {
            &[Task::PutBack, Task::AfterJoin, Task::Uncordon, Task::Release]
        }
    }

    pub(crate) fn end(&mut self, keep_lease: bool, now: Timestamp) {
        self.ending.get_or_insert(Ending { verdict: Verdict::Done, reason: String::new() });
        self.stage = Stage::Ended;
        self.ended_at = Some(now);
        self.lease = self.lease.take().filter(|_| keep_lease);
        if self.verdict() == Some(Verdict::Unneeded) {
            // It proves nothing about the change, so another host takes its place in the wave.
            self.wave = None;
        }
    }

    fn move_on(&mut self, now: Timestamp) {
        self.position += 1;
        self.reached_at = now;
        self.begun = None;
        self.memory.guard_is_stale = false;
    }
}
