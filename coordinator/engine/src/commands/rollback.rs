//! A rollback is one more run of the same rollout, through the same life cycle, with `undo` for its steps.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::RunRefusal;
use crate::lifecycle::{Control, Direction, NodeIdentity, NodeOperation, RunMeta, Task, workflow};
use crate::run::Run;
use crate::spec::NewAddress;

impl Run {
    /// Aborts this run, and returns the one that reverses it: failed nodes first, then the last changed.
    pub fn roll_back(
        &mut self,
        automatic: bool,
        by: &str,
        now: Timestamp,
    ) -> Result<Self, RunRefusal> {
        let name = self.meta.name.clone();
        if self.meta.direction != Direction::Forward {
            return Err(RunRefusal::AlreadyBack(name));
        } else if self.meta.request().is_some() {
            return Err(RunRefusal::Requested(name));
        }
        let changed =
            self.operations.iter().filter(|op| op.has_changed_host && op.action.is_selected());
        let mut changed: Vec<_> = changed.collect();
        changed.sort_by_key(|op| (!op.has_failed(), Reverse(op.started_at())));
        let last = changed.len().checked_sub(1).ok_or(RunRefusal::NothingChanged(name))?;
        let meta = RunMeta {
            run: self.meta.run + 1,
            applied_at: now,
            applied_by: by.to_owned(),
            direction: Direction::Back { automatic },
            control: Control::Go,
            approved: None,
            aborted_by: None,
            ..self.meta.clone()
        };
        let reversed =
            changed.iter().enumerate().map(|(place, op)| reverse(op, &meta, place == last));
        let operations = reversed.collect::<Result<_, _>>()?;
        self.wind_down(now)?;
        Ok(Self { meta, operations })
    }
}

fn reverse(op: &NodeOperation, meta: &RunMeta, is_last: bool) -> Result<NodeOperation, RunRefusal> {
    let (mut back, followed) = (op.clone(), meta.spec_of(op));
    // An `undo` that was added to the file after the failure serves the nodes that had begun, too.
    let is_same_change =
        (followed.method, &followed.move_to) == (meta.spec.method, &meta.spec.move_to);
    if followed.undo_steps().is_empty() && is_same_change {
        back.revision = meta.earlier.len();
    }
    meta.spec_of(&back).require_reversible()?;
    let address = match op.to.address {
        Some(NewAddress::Fixed(_)) => op.from.address.or(Some(NewAddress::Auto)),
        other => other,
    };
    back.from = op.to.clone();
    back.to = NodeIdentity { address, ..op.from.clone() };
    let mut tasks = workflow(&back, meta.spec_of(&back), meta.direction);
    // A gate over the whole cluster can be expected to pass only once every node is back.
    tasks.retain(|task| is_last || !matches!(task, Task::GateAfter(_)));
    Ok(back.with_tasks(tasks))
}
