//! Which old runs may be forgotten.

use std::collections::{BTreeMap, BTreeSet};

use super::Rollout;
use crate::RunId;

/// Of each name. A host that asks every night would otherwise fill the store.
pub const RUNS_KEPT: usize = 10;
/// Of each host, whatever it has called them.
const REQUESTS_KEPT: usize = 200;

/// None that holds a lease, and none that is the last of its name to have changed a host.
pub fn superseded(rollouts: &[Rollout]) -> BTreeSet<RunId> {
    let (mut newer, mut of_host, mut old) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    for run in rollouts.iter().rev() {
        let (count, one_changed) = newer.entry(&run.header.name).or_insert((0, false));
        let is_at_rest = !run.has_work() && run.turns.iter().all(|turn| turn.lease.is_none());
        let is_stale = *count >= RUNS_KEPT && (*one_changed || !run.has_changed_a_host());
        let is_one_too_many = run.header.request.as_ref().is_some_and(|request| {
            *of_host.entry(&request.host).and_modify(|count| *count += 1).or_insert(1)
                > REQUESTS_KEPT
        });
        old.extend((is_at_rest && (is_stale || is_one_too_many)).then(|| run.header.id()));
        *count += 1;
        *one_changed |= run.has_changed_a_host();
    }
    old
}
