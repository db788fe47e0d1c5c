//! What each active operation may know of the rest of its run.

use crate::job::Reports;
use crate::lifecycle::{NodeOperation, OutcomeKind, RunContext};
use crate::run::Run;
use crate::{NodeName, Observed};

/// Calls `visit` with the place of each active operation, the operation, and its context.
pub(super) fn for_each_active(
    run: &mut Run,
    observed: &Observed<'_>,
    reports: &Reports,
    wrong_entry: Option<&NodeName>,
    mut visit: impl FnMut(usize, &mut NodeOperation, &RunContext<'_>),
) {
    let soak = run.blue_green_wait();
    let (soak, Run { meta, operations }) = (soak.as_ref(), run);
    let is_quarantined = |op: &NodeOperation| op.outcome_kind() == Some(OutcomeKind::Quarantined);
    let to_come = operations.iter().filter(|op| op.roles.is_server() && op.is_queued());
    let servers_to_come = &to_come.map(|op| op.host.clone()).collect::<Vec<_>>();
    let mut quarantined = operations.iter().filter(|op| is_quarantined(op)).count();
    for (place, op) in operations.iter_mut().enumerate().filter(|(_, op)| op.is_active()) {
        quarantined -= usize::from(is_quarantined(op));
        let context =
            RunContext { meta, observed, reports, quarantined, servers_to_come, soak, wrong_entry };
        visit(place, op, &context);
        quarantined += usize::from(is_quarantined(op));
    }
}
