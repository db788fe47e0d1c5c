//! Which old runs may be deleted.

use std::collections::{BTreeMap, BTreeSet};

use super::Run;
use crate::RunId;

/// Of each name. A host that asks every night would otherwise fill the store.
pub const RUNS_KEPT: usize = 10;
/// Of each host, whatever it has called its changes.
const REQUESTS_KEPT: usize = 200;

/// A run is kept while it holds a lease, and while it is the last of its name to have changed a host.
pub fn superseded(runs: &[Run]) -> BTreeSet<RunId> {
    let (mut newer, mut of_host, mut old) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    for run in runs.iter().rev() {
        let (count, one_changed) = newer.entry(&run.meta.name).or_insert((0, false));
        let is_stale = *count >= RUNS_KEPT && (*one_changed || !run.has_changed_a_host());
        let is_one_too_many = run.meta.request().is_some_and(|request| {
            *of_host.entry(&request.host).and_modify(|count| *count += 1).or_insert(1)
                > REQUESTS_KEPT
        });
        if (is_stale || is_one_too_many) && !run.has_work() && !run.has_lease() {
            old.insert(run.meta.id());
        }
        *count += 1;
        *one_changed |= run.has_changed_a_host();
    }
    old
}
