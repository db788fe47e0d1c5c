//! After a restore, a run goes on only once each host's journal has said how far it really got.

use std::collections::BTreeMap;

use super::{Control, Failure, Refusal, Rollout, Stage, Task, Turn, Verdict};
use crate::spec::{Place, Step, StepKind};
use crate::{HostId, RunId, StepId, World, imprint};

/// For each run, the turn as it stood when the host began its last step of it.
pub type Recollection = BTreeMap<RunId, Turn>;

impl Rollout {
    /// Anything may have happened since the backup to a host that the run was not done with.
    pub fn doubt(&mut self) {
        let may_be_retried = self.header.control != Control::Aborted;
        for turn in &mut self.turns {
            turn.unsquared = turn.stage != Stage::Ended
                || turn.lease.is_some()
                || turn.has_failed() && may_be_retried;
        }
    }

    pub fn is_unsquared(&self) -> bool {
        self.turns.iter().any(|turn| turn.unsquared)
    }

    /// A command that went by what the backup says could put a half-changed node back in service.
    pub fn require_squared(&self) -> Result<(), Refusal> {
        if self.is_unsquared() { Err(Refusal::Unsquared(self.header.name.clone())) } else { Ok(()) }
    }

    pub fn is_unsure_of(&self, host: &HostId) -> bool {
        self.turns.iter().any(|turn| turn.unsquared && turn.host == *host)
    }
}

/// Squares all of a host's turns at once, since only the last to have had it can have it still.
///
/// Gives the hooks that may have begun on the lost coordinator. The caller must keep them from beginning again.
#[must_use]
pub fn square(
    rollouts: &mut [Rollout],
    host: &HostId,
    recollection: &Recollection,
    world: &World<'_>,
) -> Vec<StepId> {
    let mut begun_hooks = Vec::new();
    let node = world.node_of(host).map(|(_, node)| node);
    let last_leased =
        recollection.values().filter(|turn| turn.lease.is_some()).map(|turn| turn.reached_at).max();
    for run in rollouts {
        let is_shown_as_ours = node.map(|node| {
            node.annotations.get(imprint::LEASE).is_some_and(|by| by == run.header.name.as_str())
        });
        for turn in run.turns.iter_mut().filter(|turn| turn.host == *host && turn.unsquared) {
            let is_ahead = |recalled: &&Turn| {
                recalled.part == turn.part
                    && (recalled.attempt, recalled.position) >= (turn.attempt, turn.position)
            };
            let recalled = recollection.get(&run.header.id()).filter(is_ahead);
            recalled.into_iter().for_each(|recalled| turn.clone_from(recalled));
            turn.unsquared = false;
            // A Node that has just joined shows no lease yet, and neither does one that is about to be cordoned.
            let is_let_go = is_shown_as_ours == Some(false)
                && node.is_some_and(|node| !imprint::is_joining(node));
            let was_cordoned =
                turn.memory.changed || matches!(turn.task(), Some(Task::BeforeDrain | Task::Drain));
            let is_past = last_leased > Some(turn.reached_at) || is_let_go && was_cordoned;
            let knows_its_file = turn.revision <= run.header.earlier.len();
            if turn.lease.is_some() && (is_past || !knows_its_file) {
                conclude(turn, is_past, world);
            }
            let is_on_the_coordinator =
                |step: &Step| matches!(step.kind, StepKind::Run { place: Place::Coordinator, .. });
            if turn.begun.is_some()
                && turn.step(run.header.spec_of(turn)).is_some_and(is_on_the_coordinator)
            {
                begun_hooks.push(run.header.step_id(turn));
            }
        }
    }
    begun_hooks
}

/// Any other turn goes on: its step's outcome is in the journal, and what follows that is safe to repeat.
///
/// A node is back in service after a rollback or a person's uncordon too, so that proves no success.
fn conclude(turn: &mut Turn, is_past: bool, world: &World<'_>) {
    turn.memory.out &= !is_past;
    if is_past && turn.has_succeeded() {
        turn.todo.clear();
    } else {
        let reason = "neither the backup nor the host's journal shows that it succeeded; check the host, then retry or skip it";
        turn.stop_short(Verdict::Failed(Failure::Task), reason, &[], world.now);
    }
    turn.end(!is_past, world.now);
}
