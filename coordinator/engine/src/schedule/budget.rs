//! Which of a cluster's nodes count as unavailable, whoever took them, and how many may.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::host::Mark;
use crate::kube::Node;
use crate::lifecycle::{Action, NodeOperation, Removal};
use crate::run::{Capacity, Run, RunState};
use crate::{Cause, ClusterName, HostId, NodeName, Observed, Outage, Wait, node_patch};

#[derive(Clone, Debug)]
pub struct NodeBudget {
    outages: BTreeMap<HostId, Outage>,
    /// The same outages, as a list that all who wait can share.
    listed: OnceCell<Arc<[Outage]>>,
    /// The cluster's `maxUnavailable`, with a slot more for each surge node.
    cluster_limit: Option<usize>,
    /// The lowest limit among the runs that are at work in the cluster.
    run_limit: usize,
}

impl NodeBudget {
    pub fn of(cluster: &ClusterName, runs: &[Run], observed: &Observed<'_>) -> Self {
        Self::limited_by(cluster, runs, |_| true, observed)
    }

    /// Every run's leases count, and the limits of only those runs that pass `is_binding`.
    pub(crate) fn limited_by(
        cluster: &ClusterName,
        runs: &[Run],
        is_binding: impl Fn(&Run) -> bool,
        observed: &Observed<'_>,
    ) -> Self {
        // A Node on its way out or in may be bound to no host, and must not count a second time.
        let (mut outages, mut covered, mut absent) = (BTreeMap::new(), BTreeSet::new(), 0);
        for run in runs {
            for (op, lease) in run.operations.iter().filter_map(|op| Some((op, op.lease.as_ref()?)))
            {
                covered.extend(names_in(cluster, op));
                if lease.cluster == *cluster && !lease.is_extra {
                    let by = run.meta.name.clone();
                    let cause = if op.is_finished() { Cause::Failed(by) } else { Cause::Taken(by) };
                    outages.insert(op.host.clone(), Outage { node: op.from.name.clone(), cause });
                    let mut nodes =
                        names_in(cluster, op).filter_map(|it| observed.node(cluster, it));
                    absent += usize::from(nodes.next().is_none());
                }
            }
        }
        let view = observed.clusters.get(cluster);
        for node in observed.nodes(cluster).filter(|node| !node.ready || node.unschedulable) {
            let host = observed.host_of(cluster, node);
            if let (Some(cause), false) =
                (unleased_cause(&host, node, observed), covered.contains(&node.name))
            {
                outages.entry(host).or_insert(Outage { node: node.name.clone(), cause });
            }
        }
        let cluster_limit =
            view.and_then(|it| Some(it.spec.max_unavailable?.of(it.snapshot.nodes.len() + absent)));
        let mut budget =
            Self { outages, listed: OnceCell::new(), cluster_limit, run_limit: usize::MAX };
        for run in runs {
            if run.meta.cluster() == cluster && is_binding(run) && imposes_its_limit(run) {
                budget.impose(&Capacity::of(run));
            }
        }
        budget
    }

    /// Holds everyone to a run's limit, and adds its surge nodes to the cluster's.
    pub(crate) fn impose(&mut self, capacity: &Capacity<'_>) {
        self.run_limit = self.run_limit.min(capacity.limit());
        if let Some(limit) = &mut self.cluster_limit {
            *limit += usize::try_from(capacity.excess()).unwrap_or(0);
        }
    }

    pub(crate) fn has_cluster_limit(&self) -> bool {
        self.cluster_limit.is_some()
    }

    pub fn counts(&self, host: &HostId) -> bool {
        self.outages.contains_key(host)
    }

    /// The limit that a requester with a limit of its own must keep to.
    pub fn limit(&self, requester: usize) -> usize {
        self.cluster_limit.unwrap_or(usize::MAX).min(self.run_limit).min(requester)
    }

    /// A host that is counted already may always be taken.
    pub fn allows(&self, host: &HostId, requester: usize) -> Result<(), Wait> {
        let limit = self.limit(requester);
        if self.counts(host) || self.outages.len() < limit {
            return Ok(());
        }
        let listed = self.listed.get_or_init(|| self.outages.values().cloned().collect());
        Err(Wait::Budget { limit, outages: Arc::clone(listed) })
    }

    pub fn outages(&self) -> impl Iterator<Item = (&HostId, &Outage)> {
        self.outages.iter()
    }

    pub(super) fn take(&mut self, host: &HostId, outage: Outage) {
        self.outages.insert(host.clone(), outage);
        self.listed.take();
    }

    pub(crate) fn retain_outages(&mut self, is_kept: impl Fn(&HostId, &Outage) -> bool) {
        self.outages.retain(|host, outage| is_kept(host, outage));
        self.listed.take();
    }
}

/// The names that the operation's Node may have in `cluster` right now.
fn names_in<'a>(
    cluster: &ClusterName,
    op: &'a NodeOperation,
) -> impl Iterator<Item = &'a NodeName> {
    let after_join =
        if op.saved.node.is_none() { Some((&op.to.cluster, &op.to.name)) } else { None };
    let names = [op.current_name()].into_iter().chain(after_join);
    names.filter(move |(its, _)| *its == cluster).map(|(_, name)| name)
}

fn unleased_cause(host: &HostId, node: &Node, observed: &Observed<'_>) -> Option<Cause> {
    if observed.is_marked(host, Mark::WrittenOff) {
        None
    } else if !node.ready {
        Some(Cause::NotReady)
    } else {
        let is_set_aside = observed.is_marked(host, Mark::Held) || node_patch::is_quarantined(node);
        (!is_set_aside).then_some(Cause::Cordoned)
    }
}

/// A host's request must fit its own limit, and holds no one else to it.
fn imposes_its_limit(run: &Run) -> bool {
    // The others take no node, or only one that is counted already.
    let takes_a_node = |op: &NodeOperation| {
        !matches!(
            op.action,
            Action::Add(_)
                | Action::Repair
                | Action::Remove(Removal::Unreachable | Removal::Revoked)
        )
    };
    run.meta.request().is_none()
        && run.operations.iter().any(takes_a_node)
        && (run.active_operations().next().is_some() || run.state() == RunState::Running)
}
