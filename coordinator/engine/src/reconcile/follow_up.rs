//! Between two passes: the next task of each operation that an event has touched, with no look at the others.

use std::collections::BTreeSet;

use super::Standing;
use super::context::for_each_active;
use crate::job::Reports;
use crate::lifecycle::{NodeOperation, advance};
use crate::run::{OperationIndex, Run};
use crate::{HostId, NodeName, Observed, repair};

/// The hosts whose jobs have ended, and the Nodes that have changed, in any cluster.
#[derive(Debug, Default)]
pub struct Touched {
    pub hosts: BTreeSet<HostId>,
    pub nodes: BTreeSet<NodeName>,
}

impl Touched {
    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.nodes.is_empty()
    }

    fn includes(&self, op: &NodeOperation) -> bool {
        self.hosts.contains(&op.host) || self.nodes.contains(op.current_name().1)
    }
}

/// Does early what the next pass would do for these operations, and returns those that must be stored before a job starts.
///
/// `standing` is that of the last pass, and nothing else may have changed `runs` since. No operation starts, fails or ends here,
/// since that bears on the others, so a pass must still follow.
pub fn follow_up(
    runs: &mut [Run],
    observed: &Observed<'_>,
    reports: &Reports,
    touched: &Touched,
    standing: &mut Standing,
) -> BTreeSet<OperationIndex> {
    let (wrong_entry, mut changed) =
        (repair::wrong_entry(runs, observed).cloned(), BTreeSet::new());
    // A pass asks first whether a repair or a host's request is still wanted.
    let may_go_on =
        |run: &Run| !run.meta.is_repair() && run.meta.request().is_none() && !run.needs_resync();
    for (index, run) in runs.iter_mut().enumerate().filter(|(_, run)| may_go_on(run)) {
        for_each_active(run, observed, reports, wrong_entry.as_ref(), |place, op, context| {
            let Some(mut next) = touched.includes(op).then(|| op.clone()) else { return };
            // The pass meets the same error, and reports it.
            if let Ok(advanced) = advance(&mut next, context)
                && next.is_active()
                && next.outcome_kind() == op.outcome_kind()
            {
                changed.extend(advanced.has_changed.then_some((index, place)));
                standing.note((index, place), advanced);
                *op = next;
            }
        });
    }
    changed
}
