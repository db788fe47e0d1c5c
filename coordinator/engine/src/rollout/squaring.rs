//! After a restore, a run goes on only once each host's journal has said how far it really got.

use super::{Control, Failure, Rollout, Stage, Task, Turn, Verdict};
use crate::{HostId, World};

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

    /// `recalled` is the turn as it stood when the host began its last step of this run, if it began any.
    pub fn square(&mut self, host: &HostId, recalled: Option<&Turn>, world: &World<'_>) {
        let revisions = self.header.earlier.len();
        for turn in self.turns.iter_mut().filter(|turn| turn.host == *host && turn.unsquared) {
            turn.unsquared = false;
            let is_ahead = |recalled: &&Turn| {
                recalled.part == turn.part
                    && (recalled.attempt, recalled.position) >= (turn.attempt, turn.position)
            };
            if let Some(recalled) = recalled.filter(is_ahead) {
                turn.clone_from(recalled);
                catch_up(turn, turn.revision <= revisions, world);
            }
        }
    }
}

/// Its step's outcome is in the journal, and what follows that is safe to repeat, unless the node is back in service.
fn catch_up(turn: &mut Turn, knows_its_file: bool, world: &World<'_>) {
    let serves = world.node_of(&turn.host).is_some_and(|(_, node)| node.is_serving());
    let is_back = serves && turn.memory.disrupted;
    let was_last_change = !turn.todo.iter().skip(1).any(|task| task.changes_the_host());
    if is_back && was_last_change && turn.ending.is_none() && turn.task() != Some(Task::BeforeDrain)
    {
        turn.todo.clear();
        turn.memory.out = false;
        turn.end(false, world.now);
    } else if is_back || !knows_its_file {
        let reason = "the backup is too old to say what is left to do; check the host, then retry or skip it";
        turn.stop_short(Verdict::Failed(Failure::Task), reason, &[], world.now);
        turn.memory.out &= !is_back;
        turn.end(!is_back, world.now);
    }
}
