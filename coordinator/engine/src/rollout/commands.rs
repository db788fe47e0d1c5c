//! What a person can tell a rollout.

use jiff::Timestamp;

use super::{Control, Failure, Part, Rollout, Stage, State, Task, Turn, Verdict};
use crate::admit::pace::{self, Pace};
use crate::host::Mark;
use crate::spec::{Method, RolloutSpec, Step, StepKind};
use crate::{HostId, NodeName, RolloutName, Wait, World, suggest};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("rollout {rollout} has no node {node}{hint}")]
    NoSuchNode { rollout: RolloutName, node: String, hint: String },
    #[error("rollout {0} is {1}; start another run with `noderoll apply --again`")]
    Over(RolloutName, State),
    #[error(
        "rollout {rollout} halted because {node} failed; first `noderoll retry {rollout} {node}`, or skip it or write it off"
    )]
    StillFailed { rollout: RolloutName, node: NodeName },
    #[error("nothing in rollout {0} waits for approval; see `noderoll status {0}`")]
    NothingToApprove(RolloutName),
    #[error("{0} has not stopped short, so there is nothing to retry; see `noderoll why {0}`")]
    NothingToRetry(NodeName),
    #[error(
        "rollout {0} is Aborted, and only a node that failed in it may be finished; to change {1}, start another run with `noderoll apply --again`"
    )]
    AbortedBeforeIt(RolloutName, NodeName),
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
    #[error("{0} cannot be rolled back; write a rollout that does the opposite")]
    Irreversible(Method),
    #[error(
        "the rollout has no `undo` steps, so nothing says how to reverse its `steps`; add them, or write a rollout that does"
    )]
    NoUndo,
    #[error("a reinstalled OS cannot be rolled back; write a rollout that installs the old one")]
    Reinstalled,
    #[error("rollout {0} has changed no node, so there is nothing to roll back")]
    NothingChanged(RolloutName),
    #[error("rollout {0} is a rollback already; `retry` its nodes, or apply the file with --again")]
    AlreadyBack(RolloutName),
    #[error("{0} is a host's own change, which only that host can reverse")]
    Requested(RolloutName),
    #[error(
        "rollout {0} was restored from a backup, and not all of its hosts have said how far they got; until then it can only be paused"
    )]
    Unsquared(RolloutName),
}

impl Rollout {
    /// No more nodes start; those under way finish.
    pub fn pause(&mut self) -> Result<(), Refusal> {
        self.require_unfinished()?;
        self.header.control = Control::Paused;
        Ok(())
    }

    /// Lifts a pause, and tries again the nodes that stopped the rollout without being changed.
    pub fn resume(&mut self, now: Timestamp) -> Result<(), Refusal> {
        let name = self.header.name.clone();
        if self.header.control == Control::Aborted {
            return Err(Refusal::Over(name, State::Aborted));
        }
        let mut resumed = self.clone();
        resumed.header.control = Control::Go;
        for index in 0..resumed.turns.len() {
            if resumed.turns.get(index).is_some_and(|turn| {
                turn.has_failed()
                    && turn.stage == Stage::Ended
                    && turn.lease.is_none()
                    && !turn.memory.changed
            }) {
                resumed.requeue(index, now);
            }
        }
        match resumed.turns.iter().find(|turn| turn.has_failed()) {
            Some(turn) if resumed.state() == State::Halted => {
                Err(Refusal::StillFailed { rollout: name, node: turn.origin.name.clone() })
            }
            _ => {
                *self = resumed;
                Ok(())
            }
        }
    }

    /// Ends the manual steps that wait, on one node or on all; failing that, lets the next wave start. Says what passed.
    pub fn approve(&mut self, node: Option<&str>, now: Timestamp) -> Result<String, Refusal> {
        let only = node.map(|node| self.index_of(node)).transpose()?;
        let mut approved = Vec::new();
        for (index, turn) in self.turns.iter_mut().enumerate() {
            if only.is_none_or(|only| only == index)
                && let Some(step) = manual_step(turn, self.header.spec_of(turn))
            {
                approved.push(format!("{step} on {}", turn.origin.name));
                turn.finish_task(now);
            }
        }
        match pace::of(self, now) {
            _ if !approved.is_empty() => Ok(approved.join(", ")),
            Pace::Closed(Wait::Approval { wave } | Wait::Soak { wave, approve: true, .. })
                if only.is_none() =>
            {
                self.header.approved = Some(wave);
                Ok(crate::wait::wave_name(wave))
            }
            _ => Err(Refusal::NothingToApprove(self.header.name.clone())),
        }
    }

    /// Nodes not yet changed go back to work. One that is half changed finishes, since that is the way back.
    pub fn abort(&mut self, now: Timestamp) -> Result<(), Refusal> {
        if self.header.control != Control::Aborted {
            self.require_unfinished()?;
        }
        self.wind_down(now);
        Ok(())
    }

    pub(super) fn wind_down(&mut self, now: Timestamp) {
        self.header.control = Control::Aborted;
        // Surge nodes still go at the end.
        let is_open = |turn: &&mut Turn| {
            turn.stage != Stage::Ended && turn.ending.is_none() && turn.part != Part::Unsurge
        };
        for turn in self.turns.iter_mut().filter(is_open) {
            if !turn.memory.changed {
                turn.back_out(Verdict::Cancelled, "the rollout was aborted", now);
            } else if turn.stage == Stage::Queued
                || manual_step(turn, self.header.spec_of(turn)).is_some()
            {
                turn.stop_short(
                    Verdict::Failed(Failure::Task),
                    "the rollout was aborted while it was half changed",
                    &[],
                    now,
                );
                turn.end(true, now);
            }
        }
    }

    pub fn retry(&mut self, node: &str, now: Timestamp) -> Result<(), Refusal> {
        let index = self.index_of(node)?;
        self.may_retry(&self.turns[index])?;
        self.requeue(index, now);
        self.turns[index].named = true;
        Ok(())
    }

    /// An aborted run starts nothing new. It still finishes what failed, and removes its surge nodes.
    pub fn may_retry(&self, turn: &Turn) -> Result<(), Refusal> {
        let node = turn.origin.name.clone();
        let has_succeeded = matches!(turn.verdict(), Some(Verdict::Done | Verdict::Unneeded));
        if turn.stage != Stage::Ended || has_succeeded {
            return Err(Refusal::NothingToRetry(node));
        }
        let is_unfinished = turn.has_failed() || turn.lease.is_some() || turn.part == Part::Unsurge;
        if self.header.control == Control::Aborted && !is_unfinished {
            return Err(Refusal::AbortedBeforeIt(self.header.name.clone(), node));
        }
        Ok(())
    }

    /// Goes on without a node. One that was changed is not vouched for: it stays cordoned, in quarantine.
    pub fn skip(&mut self, node: &str, world: &World<'_>) -> Result<(), Refusal> {
        let index = self.index_of(node)?;
        let Some(turn) = self.turns.get_mut(index) else { return Ok(()) };
        let held = world.is_marked(&turn.host, Mark::Held);
        let at_rest = turn.stage != Stage::Active
            || held && turn.begun.is_none()
            || manual_step(turn, self.header.spec_of(turn)).is_some();
        let reason = match &turn.ending {
            Some(ending) if turn.has_failed() => {
                format!("skipped after it failed: {}", ending.reason)
            }
            Some(_) => return Err(Refusal::NothingToSkip(node.into())),
            None => "skipped by a person".to_owned(),
        };
        if turn.memory.changed && !at_rest {
            return Err(Refusal::BeingChanged(node.into()));
        }
        if held {
            turn.interrupt(Verdict::Skipped, reason, &[], world.now);
            if turn.todo.is_empty() {
                turn.end(turn.memory.out, world.now);
            }
        } else if turn.memory.changed {
            turn.interrupt(Verdict::Skipped, reason, &[Task::Quarantine, Task::Release], world.now);
        } else {
            turn.back_out(Verdict::Skipped, reason, world.now);
        }
        Ok(())
    }

    /// Takes an edited file. `turns` is what that file would start with; it replaces only those not yet begun.
    /// One that has stopped short follows the edit once it is retried.
    pub fn edit(&mut self, spec: RolloutSpec, turns: Vec<Turn>) -> Result<(), Refusal> {
        if spec.cluster != self.header.spec.cluster {
            return Err(Refusal::OtherCluster(self.header.name.clone()));
        }
        if (spec.max_surge, &spec.surge_template)
            != (self.header.spec.max_surge, &self.header.spec.surge_template)
        {
            return Err(Refusal::OtherSurge(self.header.name.clone()));
        }
        let earlier = std::mem::replace(&mut self.header.spec, spec);
        self.header.earlier.push(earlier);
        self.turns = self.turns.iter().filter(|turn| !self.edit_reaches(turn)).cloned().collect();
        let revision = self.header.earlier.len();
        self.turns.extend(turns.into_iter().map(|turn| Turn { revision, ..turn }));
        Ok(())
    }

    /// The two halves of a replacement are edited together or not at all.
    pub fn edit_reaches(&self, turn: &Turn) -> bool {
        let is_its_partner = |other: &&Turn| turn.after.as_ref() == Some(&other.host);
        turn.is_untouched()
            && (turn.after.is_none()
                || self.turns.iter().filter(is_its_partner).all(Turn::is_untouched))
    }

    fn require_unfinished(&self) -> Result<(), Refusal> {
        if self.is_unfinished() {
            Ok(())
        } else {
            Err(Refusal::Over(self.header.name.clone(), self.state()))
        }
    }

    /// A name at the start wins over a new name, since an override may hand one node's name to another.
    fn index_of(&self, node: &str) -> Result<usize, Refusal> {
        let named = self.turns.iter().enumerate().filter(|(_, turn)| turn.answers_to(node));
        let best = named.min_by_key(|(_, turn)| {
            (turn.origin.name.as_str() != node, turn.verdict() == Some(Verdict::Done))
        });
        best.map(|(index, _)| index).ok_or_else(|| {
            let hint = suggest::hint(node, self.turns.iter().map(|turn| turn.origin.name.as_str()));
            Refusal::NoSuchNode { rollout: self.header.name.clone(), node: node.to_owned(), hint }
        })
    }
}

/// The step at which the turn waits for a person, or for the host that asked.
fn manual_step(turn: &Turn, spec: &RolloutSpec) -> Option<String> {
    turn.begun?;
    if turn.task() == Some(Task::HandOver) {
        return Some("the end of the change".into());
    }
    let step = turn.step(spec);
    step.filter(|step| matches!(step.kind, StepKind::Manual(_))).map(Step::to_string)
}

/// Ends every turn of a host that is not expected back, and frees its slot. Says whether there was one.
pub fn write_off(rollout: &mut Rollout, host: &HostId, now: Timestamp) -> bool {
    let is_open = |turn: &&mut Turn| {
        turn.host == *host
            && (turn.stage != Stage::Ended || turn.lease.is_some() || turn.has_failed())
    };
    let mut had_one = false;
    for turn in rollout.turns.iter_mut().filter(is_open) {
        // The host is not expected to answer, so nothing that runs on it is waited for.
        let instead: &[Task] = if turn.may_have_scaled_up() { &[Task::PutBack] } else { &[] };
        turn.stop_short(Verdict::WrittenOff, "written off by a person", instead, now);
        turn.lease = None;
        if instead.is_empty() {
            turn.end(false, now);
        }
        had_one = true;
    }
    had_one
}
