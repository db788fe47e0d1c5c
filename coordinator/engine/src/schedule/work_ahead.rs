//! How many nodes may prepare before their turn, so that no slot and no maintenance window is spent on downloads.

use crate::lifecycle::{Control, Direction, NodeOperation, RunMeta, Task};
use crate::run::Run;
use crate::spec::Windows;
use crate::{HumanDuration, Observed};

/// In each run. More would crowd a mirror, or the link to it.
const AT_ONCE: usize = 8;
/// What was prepared any earlier before a maintenance window might be stale by then.
const LONGEST_LEAD: HumanDuration = HumanDuration::minutes(24 * 60);

/// How many more of the run's nodes may begin to prepare.
pub(super) fn room(run: &Run, observed: &Observed<'_>) -> usize {
    let meta = &run.meta;
    if meta.control != Control::Go
        || meta.direction != Direction::Forward
        || !is_near_a_window(meta, observed)
        || run.is_halted()
    {
        return 0;
    }
    let (canary, operations) = (&meta.spec.canary, || run.operations.iter());
    let is_past_canary = canary.count == 0 || operations().any(|op| op.wave > Some(0));
    // Whoever wants to watch the canary wants no other host touched meanwhile.
    let is_watched = canary.approve || canary.soak != HumanDuration::ZERO;
    if is_past_canary || !is_watched && operations().any(has_prepared) {
        AT_ONCE.saturating_sub(operations().filter(|op| op.is_preparing_ahead()).count())
    } else {
        // One host proves the preparation, so that a bad one fails only there.
        usize::from(!operations().any(|op| op.is_active() || has_prepared(op)))
    }
}

pub(super) fn can_prepare(op: &NodeOperation) -> bool {
    is_eligible(op) && op.wave.is_none() && op.task() != Some(Task::AcquireLease)
}

/// The halves of a replacement have an order of their own.
fn is_eligible(op: &NodeOperation) -> bool {
    op.action.is_selected() && op.after.is_none()
}

fn has_prepared(op: &NodeOperation) -> bool {
    is_eligible(op) && (op.task() == Some(Task::AcquireLease) || op.lease.is_some() || op.is_done())
}

fn is_near_a_window(meta: &RunMeta, observed: &Observed<'_>) -> bool {
    let (cluster, now) = (observed.clusters.get(meta.cluster()).map(|it| it.spec), observed.now);
    Windows::of(cluster, &meta.spec).iter().all(|windows| {
        windows.next_opening(now).is_none_or(|opens| opens <= LONGEST_LEAD.after(now))
            && windows.excepted_until(now).is_none()
    })
}
