//! How far an operation has come, and what it must remember.

use std::collections::VecDeque;
use std::fmt;

use jiff::Timestamp;

use super::SavedPower;
use crate::host::Distribution;
use crate::job::Volumes;
use crate::kube::NodeRef;
use crate::lifecycle::{Phase, Task, Timeline};
use crate::node_patch::SavedNodeMetadata;
use crate::probe::{EtcdId, MemberId};
use crate::readiness::{Baseline, Sighting};
use crate::{ClusterName, Uid};

pub type Tasks = VecDeque<Task>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub state: State,
    /// An operation that fails may keep its lease after it has finished, until a person deals with the host.
    pub lease: Option<NodeLease>,
    pub node_state: NodeState,
    pub has_changed_host: bool,
    /// The host had failed or was quarantined when it was leased, so only a change puts it back in service.
    pub was_unfit: bool,
    pub provisioning: Provisioning,
    /// Set when its turn has come. The canary is wave 0.
    pub wave: Option<u32>,
    /// How often it has been retried.
    pub attempt: u32,
    /// A person asked for this attempt by the node's name, so another node's failure does not hold it back.
    pub is_retried_by_name: bool,
    /// How often pods have turned up after the drain, in this attempt.
    pub redrains: u32,
    /// This rises with each task that it leaves behind. With `attempt`, this makes the id of the current one.
    pub position: u32,
    /// When the current task became the current one.
    pub reached_at: Timestamp,
    pub soaking_since: Option<Timestamp>,
    /// It was restored from a backup, and its host may be further along.
    pub needs_resync: bool,
    pub saved: Saved,
    pub timeline: Timeline,
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    /// It waits to be admitted: at its start, for its lease once it has prepared, and after a retry.
    Queued(Tasks),
    Running(Cursor),
    /// It will not succeed. The tasks that are left put things in order.
    CleaningUp(Outcome, Cursor),
    Finished(Outcome, Timestamp),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cursor {
    /// The first is the current task.
    pub tasks: Tasks,
    /// This is stored before the task's job starts, so after a crash the task may be under way.
    pub started: Option<Started>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Started {
    pub at: Timestamp,
    /// The host's enrollment at that time. A later one is a fresh OS, whose journal knows nothing of the task.
    pub enrollment: u32,
    /// The guard allowed the step, but the step may not have reached the host, and time has passed since.
    pub guard_is_stale: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub kind: OutcomeKind,
    pub reason: String,
    /// The tasks that were left when it stopped. A retry resumes from these.
    pub unfinished: Tasks,
    /// A task failed during the cleanup too, so nothing is known of the node.
    pub cleanup_failed: bool,
    /// The `onFailure` hook has been started or passed over.
    pub is_reported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutcomeKind {
    Done,
    Unneeded,
    Failed(Failure),
    Quarantined,
    Skipped,
    WrittenOff,
    /// The rollout was aborted before the host was changed.
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Task,
    Gate,
    Drain,
    /// The host lost contact with the coordinator, or its `network` step failed, and it undid its steps.
    Reverted,
    /// The host's entry under `power.hosts` leads to another machine.
    WrongPowerEntry,
}

/// The right to disrupt a host. The host counts against the cluster's budget for as long as this is held.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeLease {
    pub cluster: ClusterName,
    /// The host gives the cluster no capacity now, so it does not count.
    pub is_extra: bool,
}

/// How far the host has been taken out of service. Each state includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeState {
    #[default]
    Untouched,
    /// Its cordon or its change has begun, so a failure leaves it out of service and counted.
    Disrupted,
    /// It is outside its cluster, from the stop of its kubelet until it has joined.
    Detached,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Provisioning {
    #[default]
    NotBegun,
    /// The machine may exist, and is on record.
    Begun,
    /// Its node has been uncordoned, so pods may run on it.
    InService,
}

/// What tasks have seen of the host and its Node, for later tasks that can no longer see it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saved {
    pub node: Option<NodeRef>,
    /// The cluster that the settings on the host are for.
    pub set_up_for: Option<ClusterName>,
    /// How the host leaves that cluster.
    pub distribution: Distribution,
    /// The host's enrollment when it got its lease, or joined.
    pub enrollment: u32,
    /// The coordinator has a copy of the host's settings.
    pub has_settings: bool,
    pub metadata: Option<Box<SavedNodeMetadata>>,
    pub baseline: Option<Baseline>,
    /// The pods that ran on the node when its steps began.
    pub sightings: Vec<Sighting>,
    /// When nothing was left to settle but pods that operators had yet to make.
    pub recovered_at: Option<Timestamp>,
    pub volumes: Volumes,
    pub kubelet_minor: Option<u32>,
    pub etcd: EtcdBaseline,
    pub power: SavedPower,
    /// Why each remedy of a repair has not helped.
    pub failed_remedies: Vec<String>,
}

/// What the control plane was before a server was taken, and must still be afterwards.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EtcdBaseline {
    pub id: Option<EtcdId>,
    /// The UID of `kube-system`.
    pub cluster_uid: Option<Uid>,
    pub member: Option<MemberId>,
    /// The member is one of two voters, so it must be removed while it still runs.
    pub is_one_of_two: bool,
}

impl Default for State {
    fn default() -> Self {
        Self::Queued(Tasks::new())
    }
}

impl Outcome {
    pub(super) fn new(kind: OutcomeKind, unfinished: Tasks) -> Self {
        Self { kind, reason: String::new(), unfinished, cleanup_failed: false, is_reported: false }
    }
}

impl fmt::Display for OutcomeKind {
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

impl Status {
    pub fn is_queued(&self) -> bool {
        matches!(self.state, State::Queued(_))
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Running(_) | State::CleaningUp(..))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Finished(..))
    }

    /// It has work left, or still holds its host.
    pub fn is_open(&self) -> bool {
        !self.is_finished() || self.lease.is_some()
    }

    /// It has been admitted, and has neither finished nor come to a blue-green soak. It may be queued for its lease.
    pub fn is_under_way(&self) -> bool {
        !self.is_finished() && self.wave.is_some() && self.soaking_since.is_none()
    }

    pub fn is_preparing_ahead(&self) -> bool {
        matches!(self.state, State::Running(_)) && self.wave.is_none()
    }

    pub fn is_disrupted(&self) -> bool {
        self.node_state >= NodeState::Disrupted
    }

    pub fn is_detached(&self) -> bool {
        self.node_state == NodeState::Detached
    }

    pub fn tasks(&self) -> &Tasks {
        static NONE: Tasks = Tasks::new();
        match &self.state {
            State::Queued(tasks) => tasks,
            State::Running(cursor) | State::CleaningUp(_, cursor) => &cursor.tasks,
            State::Finished(..) => &NONE,
        }
    }

    pub fn task(&self) -> Option<Task> {
        self.tasks().front().copied()
    }

    pub fn started(&self) -> Option<Started> {
        match &self.state {
            State::Running(cursor) | State::CleaningUp(_, cursor) => cursor.started,
            State::Queued(_) | State::Finished(..) => None,
        }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.state {
            State::CleaningUp(outcome, _) | State::Finished(outcome, _) => Some(outcome),
            State::Queued(_) | State::Running(_) => None,
        }
    }

    pub fn outcome_kind(&self) -> Option<OutcomeKind> {
        self.outcome().map(|outcome| outcome.kind)
    }

    pub fn is_done(&self) -> bool {
        self.outcome_kind() == Some(OutcomeKind::Done)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome_kind(), Some(OutcomeKind::Failed(_)))
    }

    /// `noderoll uncordon` is verifying its node. Its outcome stands until that has passed.
    pub fn is_being_readmitted(&self) -> bool {
        self.tasks().contains(&Task::Readmit)
    }

    /// It has passed every step and check, and has only its lease to give back.
    pub(crate) fn has_passed(&self) -> bool {
        self.outcome().is_none() && self.task() == Some(Task::Release)
    }

    /// When its first phase began. A preparation may be long before the rest, so it counts only if it is all there is.
    pub fn started_at(&self) -> Option<Timestamp> {
        let spans = &self.timeline.spans;
        let taken = spans.iter().find(|it| !matches!(it.phase, Phase::Prepare | Phase::Queued));
        taken.or(spans.first().filter(|_| !self.is_queued())).map(|span| span.since)
    }

    pub fn finished_at(&self) -> Option<Timestamp> {
        if let State::Finished(_, at) = self.state { Some(at) } else { None }
    }
}
