//! What a person can tell a run.

mod rollback;
mod uncordon;

use jiff::Timestamp;

pub use uncordon::uncordon;

use crate::advice::{Advice, node_name, noderoll};
use crate::host::Mark;
use crate::lifecycle::{
    Control, Event, Failure, IllegalTransition, NodeOperation, OutcomeKind, Stop, Task, Tasks,
    retry,
};
use crate::run::{Capacity, Run, RunState};
use crate::schedule::{Census, Concurrency};
use crate::spec::{Irreversible, RolloutSpec};
use crate::wait::wave_name;
use crate::{HostId, NodeName, Observed, RolloutName, Wait, text};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RunRefusal {
    #[error("rollout {rollout} has no node {node}{hint}")]
    NoSuchNode { rollout: RolloutName, node: String, hint: String },
    #[error("rollout {0} is {1}; to start another run, apply its file with --again")]
    Over(RolloutName, RunState),
    #[error(
        "rollout {rollout} halted because {node} failed; first run `noderoll retry {rollout} {node}`, or `noderoll skip {rollout} {node}`"
    )]
    StillFailed { rollout: RolloutName, node: NodeName },
    #[error("nothing in rollout {0} waits for approval; see `noderoll status {0}`")]
    NothingToApprove(RolloutName),
    #[error(
        "{0} has not failed or been skipped, so there is nothing to retry; see `noderoll why {0}`"
    )]
    NothingToRetry(NodeName),
    #[error(
        "rollout {0} is Aborted, and only a node that failed in it may be finished; to change {1}, apply its file with --again"
    )]
    AbortedBeforeIt(RolloutName, NodeName),
    #[error(
        "the surge nodes of rollout {0} are gone, and it takes no node without one; to change {1}, apply its file with --again"
    )]
    SurgeIsOver(RolloutName, NodeName),
    #[error(
        "{0} is being changed and cannot be left half done; let it finish or fail, or `noderoll hold {0}` first"
    )]
    BeingChanged(NodeName),
    #[error("{0} is finished, so there is nothing to skip")]
    NothingToSkip(NodeName),
    #[error(
        "rollout {0} is unfinished in another cluster; `noderoll abort {0}` first, or use another name"
    )]
    OtherCluster(RolloutName),
    #[error("rollout {0} is unfinished, and its surge cannot change; `noderoll abort {0}` first")]
    OtherSurge(RolloutName),
    #[error(transparent)]
    Irreversible(#[from] Irreversible),
    #[error("rollout {0} has changed no node, so there is nothing to roll back")]
    NothingChanged(RolloutName),
    #[error(
        "rollout {0} is already a rollback; see `noderoll status {0}`, or apply the file with --again"
    )]
    AlreadyBack(RolloutName),
    #[error("{0} is a host's own change, which only that host can reverse")]
    Requested(RolloutName),
    #[error(
        "rollout {0} was restored from a backup, and not all of its agents have reported their progress; until then it can only be paused"
    )]
    NeedsResync(RolloutName),
    #[error("{0} is in progress in rollout {1}; see `noderoll why {0}`")]
    InProgress(String, RolloutName),
    #[error("{0} is on hold; first run `noderoll release {0}`")]
    OnHold(String),
    #[error("{0} is neither failed nor quarantined, so there is nothing to uncordon")]
    NotLeftOut(String),
    #[error(
        "{0} was not cordoned by noderoll; if it should run pods again, run `kubectl uncordon {0}`"
    )]
    CordonedByOthers(NodeName),
    #[error("{0} has left its cluster, so there is no Node to uncordon; see `noderoll why {0}`")]
    NoNodeToVerify(String),
    #[error(transparent)]
    Illegal(#[from] IllegalTransition),
}

impl Run {
    /// A command that went by what a backup says could put a half-changed node back in service.
    pub fn require_resynced(&self) -> Result<(), RunRefusal> {
        if self.needs_resync() {
            Err(RunRefusal::NeedsResync(self.meta.name.clone()))
        } else {
            Ok(())
        }
    }

    /// No more nodes start, and those under way finish.
    pub fn pause(&mut self) -> Result<(), RunRefusal> {
        self.require_unfinished()?;
        self.meta.control = Control::Paused;
        Ok(())
    }

    /// Lifts a pause, and tries again the nodes that halted the run without being changed.
    pub fn resume(&mut self, now: Timestamp) -> Result<(), RunRefusal> {
        let rollout = self.meta.name.clone();
        if self.is_aborted() {
            return Err(RunRefusal::Over(rollout, RunState::Aborted));
        }
        let mut resumed = self.clone();
        resumed.meta.control = Control::Go;
        for (place, op) in self.operations.iter().enumerate() {
            if op.has_failed() && !op.is_open() && !op.has_changed_host {
                resumed.requeue(place, false, now)?;
            }
        }
        if let Some(op) = resumed.operations.iter().find(|op| op.has_failed())
            && resumed.state() == RunState::Halted
        {
            return Err(RunRefusal::StillFailed { rollout, node: op.from.name.clone() });
        }
        *self = resumed;
        Ok(())
    }

    /// Ends the manual steps that wait, on one node or on all; failing that, lets the next wave start. Says what passed.
    pub fn approve(&mut self, node: Option<&str>, now: Timestamp) -> Result<String, RunRefusal> {
        let only = node.map(|node| self.place_of(node)).transpose()?;
        let mut approved = Vec::new();
        for (place, op) in self.operations.iter_mut().enumerate() {
            if only.is_none_or(|only| only == place)
                && let Some(step) = op.manual_step(self.meta.spec_of(op))
            {
                approved.push(format!("{step} on {}", op.from.name));
                op.apply(Event::TaskDone, now)?;
            }
        }
        match Concurrency::of(self, &Census::of(self), now) {
            _ if !approved.is_empty() => Ok(approved.join(", ")),
            Concurrency::Closed(
                Wait::Approval { wave } | Wait::Soak { wave, approve: true, .. },
            ) if only.is_none() => {
                self.meta.approved = Some(wave);
                Ok(wave_name(wave))
            }
            _ => Err(RunRefusal::NothingToApprove(self.meta.name.clone())),
        }
    }

    /// Nodes that are not yet changed go back to work. One that is half changed finishes, since that is its way back.
    pub fn abort(&mut self, now: Timestamp) -> Result<(), RunRefusal> {
        if !self.is_aborted() {
            self.require_unfinished()?;
        }
        Ok(self.wind_down(now)?)
    }

    fn wind_down(&mut self, now: Timestamp) -> Result<(), IllegalTransition> {
        self.meta.control = Control::Aborted;
        // Surge nodes are still removed at the end.
        for op in self
            .operations
            .iter_mut()
            .filter(|op| op.outcome().is_none() && !op.action.removes_surge())
        {
            if !op.has_changed_host {
                op.apply(
                    Event::Cancelled(OutcomeKind::Cancelled, "the rollout was aborted".into()),
                    now,
                )?;
            } else if op.is_queued() || op.manual_step(self.meta.spec_of(op)).is_some() {
                let reason = "the rollout was aborted while it was half changed".into();
                op.apply(Event::Abandoned(OutcomeKind::Failed(Failure::Task), reason), now)?;
            }
        }
        Ok(())
    }

    pub fn retry(&mut self, node: &str, now: Timestamp) -> Result<(), RunRefusal> {
        let place = self.place_of(node)?;
        self.may_retry(&self.operations[place])?;
        Ok(self.requeue(place, true, now)?)
    }

    pub(crate) fn requeue(
        &mut self,
        place: usize,
        by_name: bool,
        now: Timestamp,
    ) -> Result<(), IllegalTransition> {
        let op = &mut self.operations[place];
        let unfinished = op.outcome().map_or_else(Tasks::new, |it| it.unfinished.clone());
        op.apply(retry(op, &unfinished, &self.meta, by_name), now)
    }

    /// An aborted run starts nothing new. It still finishes what failed, and removes its surge nodes.
    pub fn may_retry(&self, op: &NodeOperation) -> Result<(), RunRefusal> {
        let node = op.from.name.clone();
        if !op.is_finished() || op.is_done() || op.outcome_kind() == Some(OutcomeKind::Unneeded) {
            return Err(RunRefusal::NothingToRetry(node));
        }
        let is_half_done = op.has_failed() || op.lease.is_some() || op.action.removes_surge();
        if self.is_aborted() && !is_half_done {
            return Err(RunRefusal::AbortedBeforeIt(self.meta.name.clone(), node));
        }
        // The node would wait for ever, and hold every other rollout to the same limit.
        if op.action.is_selected() && op.lease.is_none() && self.has_lost_its_last_slot() {
            return Err(RunRefusal::SurgeIsOver(self.meta.name.clone(), node));
        }
        Ok(())
    }

    fn has_lost_its_last_slot(&self) -> bool {
        let mut removals = self.operations.iter().filter(|op| op.action.removes_surge());
        !self.meta.spec.max_surge.is_zero()
            && removals.all(|op| op.is_finished())
            && Capacity::of(self).limit() == 0
    }

    /// Goes on without a node. One that was changed is not vouched for: it stays cordoned, in quarantine.
    pub fn skip(&mut self, node: &str, observed: &Observed<'_>) -> Result<(), RunRefusal> {
        let (place, now) = (self.place_of(node)?, observed.now);
        let op = &mut self.operations[place];
        let reason = match op.outcome() {
            Some(outcome) if op.has_failed() => {
                format!("skipped after it failed: {}", outcome.reason)
            }
            Some(_) => return Err(RunRefusal::NothingToSkip(node.into())),
            None => "skipped by a person".to_owned(),
        };
        let is_held = observed.is_marked(&op.host, Mark::Held);
        let is_at_rest = !op.is_active()
            || is_held && op.started().is_none()
            || op.manual_step(self.meta.spec_of(op)).is_some();
        if op.has_changed_host && !is_at_rest {
            return Err(RunRefusal::BeingChanged(node.into()));
        }
        if is_held {
            op.apply(Event::Interrupted(Stop::new(OutcomeKind::Skipped, reason, &[])), now)?;
            if op.task().is_none() {
                let (keeps_lease, after) = (op.is_detached(), observed.host_snapshot(&op.host));
                op.apply(Event::Finished { keeps_lease, after }, now)?;
            }
        } else if op.has_changed_host {
            let stop = Stop::new(OutcomeKind::Skipped, reason, &[Task::Quarantine, Task::Release]);
            op.apply(Event::Interrupted(stop), now)?;
        } else {
            op.apply(Event::Cancelled(OutcomeKind::Skipped, reason), now)?;
        }
        Ok(())
    }

    /// Ends every operation of a host that is not expected back, and frees its slot. Says whether there was one.
    pub fn write_off(&mut self, host: &HostId, now: Timestamp) -> Result<bool, RunRefusal> {
        let mut had_one = false;
        for op in &mut self.operations {
            if op.host == *host && (op.is_open() || op.has_failed()) {
                op.apply(Event::WrittenOff, now)?;
                had_one = true;
            }
        }
        Ok(had_one)
    }

    /// Adds a person's words to the outcome that their command gave the node.
    pub fn explain(&mut self, node: &str, note: &str, now: Timestamp) -> Result<(), RunRefusal> {
        let place = self.place_of(node)?;
        Ok(self.operations[place].apply(Event::Explained(note.to_owned()), now)?)
    }

    /// What a person can do about a node that the run has left out.
    pub fn advice_after(&self, op: &NodeOperation) -> Advice {
        let (rollout, node) = (self.meta.name.as_str(), op.from.name.as_str());
        let is_left_out = op.has_failed()
            || matches!(op.outcome_kind(), Some(OutcomeKind::Quarantined | OutcomeKind::Skipped));
        let mut commands = Vec::new();
        if is_left_out && self.may_retry(op).is_ok() {
            commands.push(noderoll(&["retry", rollout, node]));
        }
        let is_out_of_service = op.has_failed() && op.lease.is_some();
        if is_out_of_service && !op.is_detached() && op.saved.node.is_some() {
            let (cluster, node) = op.current_name();
            commands.push(noderoll(&["uncordon", &node_name(cluster, node)]));
        }
        if op.has_failed() {
            commands.push(noderoll(&["skip", rollout, node]));
        }
        Advice::run(commands)
    }

    /// Takes an edited file. `planned` is what that file would start with, and replaces the operations that have not begun.
    /// One that has failed follows the edit once it is retried.
    pub fn edit(
        &mut self,
        spec: RolloutSpec,
        planned: Vec<NodeOperation>,
        now: Timestamp,
    ) -> Result<(), RunRefusal> {
        let (name, old) = (self.meta.name.clone(), &self.meta.spec);
        if spec.cluster != old.cluster {
            return Err(RunRefusal::OtherCluster(name));
        } else if (spec.max_surge, &spec.surge_template) != (old.max_surge, &old.surge_template) {
            return Err(RunRefusal::OtherSurge(name));
        }
        self.meta.earlier.push(std::mem::replace(&mut self.meta.spec, spec));
        let mut kept = Vec::new();
        for mut op in self.operations.iter().cloned() {
            if self.edit_reaches(&op) {
                let reason = "the rollout was edited while it prepared".into();
                op.apply(Event::Cancelled(OutcomeKind::Cancelled, reason), now)?;
            }
            kept.push(op);
        }
        kept.extend(planned.into_iter().map(|op| op.of_revision(self.meta.earlier.len())));
        self.operations = kept;
        self.drop_replaced();
        Ok(())
    }

    /// Says whether there was any.
    pub(crate) fn drop_replaced(&mut self) -> bool {
        let before = self.operations.len();
        self.operations.retain(|op| !(op.is_finished() && self.meta.has_replaced(op)));
        self.operations.len() < before
    }

    /// The two halves of a replacement are edited together or not at all.
    pub(crate) fn edit_reaches(&self, op: &NodeOperation) -> bool {
        let mut partners = self.operations.iter().filter(|it| op.after.as_ref() == Some(&it.host));
        self.meta.has_replaced(op)
            || op.is_untouched()
                && (op.after.is_none() || partners.all(NodeOperation::is_untouched))
    }

    fn require_unfinished(&self) -> Result<(), RunRefusal> {
        if self.is_unfinished() {
            Ok(())
        } else {
            Err(RunRefusal::Over(self.meta.name.clone(), self.state()))
        }
    }

    /// A name at the start wins over a new name, since an override may hand one node's name to another.
    fn place_of(&self, node: &str) -> Result<usize, RunRefusal> {
        let named = self.operations.iter().enumerate().filter(|(_, op)| op.answers_to(node));
        let best = named.min_by_key(|(_, op)| {
            (op.from.name.as_str() != node, op.is_done() || self.meta.has_replaced(op))
        });
        best.map(|(place, _)| place).ok_or_else(|| {
            let hint = text::hint(node, self.operations.iter().map(|op| op.from.name.as_str()));
            RunRefusal::NoSuchNode { rollout: self.meta.name.clone(), node: node.to_owned(), hint }
        })
    }
}
