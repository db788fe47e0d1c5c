//! Pods that are put back on the node while it is drained, which must not be evicted without end.

use std::collections::{BTreeMap, BTreeSet};

use crate::Uid;
use crate::kube::{Kind, ObjectName, Pod, Snapshot};

/// How many of a workload's pods are evicted after they came back. The scheduler may choose otherwise next time.
const MOST_EVICTED: usize = 2;

#[derive(Default)]
pub(super) struct Returns {
    workloads: BTreeMap<(Option<Kind>, ObjectName), Seen>,
    /// The pods that came back once too often.
    pub spent: BTreeSet<Uid>,
}

#[derive(Default)]
struct Seen {
    /// The pods that were there before any eviction. The scheduler may have chosen the node for them before its cordon.
    first: BTreeSet<Uid>,
    returned: BTreeSet<Uid>,
}

impl Returns {
    /// Takes note of the pods that are to be evicted from one node.
    pub fn watch<'a>(&mut self, snapshot: &Snapshot, pods: impl Iterator<Item = &'a Pod>) {
        let mut new: BTreeMap<_, Seen> = BTreeMap::new();
        for pod in pods {
            // An operator may make a new owner for each pod, so its kind stands for them all.
            let key = match snapshot.workload_of(pod) {
                Some(owner) if owner.is_custom() => {
                    (Some(owner.kind.clone()), owner.name.sibling(""))
                }
                _ => (None, snapshot.subject(pod).clone()),
            };
            let Some(seen) = self.workloads.get_mut(&key) else {
                let siblings =
                    snapshot.workload_of(pod).into_iter().flat_map(|it| snapshot.live_pods(it));
                let unbound = siblings.filter(|sibling| sibling.node.is_none());
                new.entry(key)
                    .or_default()
                    .first
                    .extend(unbound.chain([pod]).map(|it| it.uid.clone()));
                continue;
            };
            if seen.first.contains(&pod.uid) || seen.returned.contains(&pod.uid) {
                continue;
            }
            let set = if seen.returned.len() < MOST_EVICTED {
                &mut seen.returned
            } else {
                &mut self.spent
            };
            set.insert(pod.uid.clone());
        }
        self.workloads.extend(new);
    }
}
