//! Which workloads a run has left short of pods.

use std::collections::BTreeMap;

use super::Run;
use crate::kube::{Kind, Snapshot};

impl Run {
    /// Describes each workload that had pods on a node which the run has taken, and now has fewer ready pods than it
    /// had then and than it wants. Those with no ready pod come first.
    pub fn workloads_down(&self, snapshot: &Snapshot) -> Vec<String> {
        let taken = self.operations.iter().filter(|op| op.is_disrupted());
        let mut most = BTreeMap::new();
        for (owner, ready) in
            taken.filter_map(|op| op.saved.baseline.as_ref()).flat_map(|it| &it.ready)
        {
            let before = most.entry(owner).or_insert(0);
            *before = (*ready).max(*before);
        }
        let mut down = Vec::new();
        for (owner, before) in most {
            let wanted = match owner.kind {
                // These have no count of replicas that can be read.
                Kind::Other(_) | Kind::DaemonSet => snapshot.live_pods(owner).count(),
                _ => snapshot.active_workload(owner).map_or(0, |workload| workload.replicas),
            };
            let (ready, expected) = (snapshot.ready_pods(owner), wanted.min(before));
            if ready < expected {
                down.push((ready > 0, format!("{owner} has {ready} of {expected} pods ready")));
            }
        }
        down.sort();
        down.into_iter().map(|(_, words)| words).collect()
    }
}
