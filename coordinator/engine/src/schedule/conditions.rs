//! What admission needs to know of hosts and clusters, and the answers that the present moment gives.

use super::NodeBudget;
use crate::control_plane::ControlPlane;
use crate::host::Mark;
use crate::lifecycle::{
    AGENTS_RETURN_WITHIN, Action, NodeLease, NodeOperation, Removal, RunMeta, Task, find_node,
};
use crate::run::Run;
use crate::spec::{Method, Windows};
use crate::{ClusterName, HumanDuration, Observed, Wait, node_patch};

/// An older probe admits no server.
const PROBE_HOLDS_FOR: HumanDuration = HumanDuration::seconds(10);

/// A finished operation that still holds its host's lease, with its run.
pub(crate) type Holder<'a> = Option<(&'a RunMeta, &'a NodeOperation)>;

pub(crate) trait Conditions {
    fn closed_window(&self, run: &RunMeta) -> Option<Wait>;

    fn lacks_retiring_taint(&self, op: &NodeOperation) -> bool;

    /// The lease that the operation would get, if its host and its clusters are ready for it.
    fn lease_for(
        &self,
        run: &RunMeta,
        op: &NodeOperation,
        holder: Holder<'_>,
    ) -> Result<NodeLease, Wait>;

    /// Whether the control plane can do without this server, or take it in.
    fn guard(&self, run: &Run, op: &NodeOperation) -> Result<(), Wait>;

    fn budget(&self, cluster: &ClusterName, runs: &[Run]) -> NodeBudget;
}

impl Conditions for Observed<'_> {
    /// A node starts only inside both its cluster's maintenance windows and its rollout's.
    fn closed_window(&self, run: &RunMeta) -> Option<Wait> {
        let windows = Windows::of(self.clusters.get(run.cluster()).map(|it| it.spec), &run.spec);
        let opens = windows.iter().filter_map(|windows| windows.next_opening(self.now)).max()?;
        Some(Wait::Window { opens })
    }

    fn lacks_retiring_taint(&self, op: &NodeOperation) -> bool {
        self.node_of(&op.host).is_some_and(|(_, node)| !node_patch::is_retiring(node))
    }

    fn lease_for(
        &self,
        run: &RunMeta,
        op: &NodeOperation,
        holder: Holder<'_>,
    ) -> Result<NodeLease, Wait> {
        check_takeover(run, op, holder, self)?;
        if let Some(until) = run.abandoned_at(op, self) {
            return Err(Wait::Caller { until });
        }
        let takes_revoked =
            matches!(op.action, Action::Remove(Removal::Revoked | Removal::Unreachable));
        if self.registry.is_revoked(&op.host) && !takes_revoked {
            return Err(Wait::Unbound);
        }
        if self.is_marked(&op.host, Mark::Held) {
            return Err(Wait::Held);
        }
        if !op.needs_no_agent() && !self.is_connected(&op.host) {
            let until = AGENTS_RETURN_WITHIN.after(self.leader_since);
            let is_early = self.now < until;
            return Err(if is_early {
                Wait::AgentReturning { until }
            } else {
                Wait::AgentDisconnected
            });
        }
        let lease = lease_where_host_is(op, holder.map(|(_, op)| op), self)?;
        for cluster in [&lease.cluster, &op.to.cluster] {
            self.cluster(cluster).map_err(|error| Wait::Cluster(cluster.clone(), error))?;
        }
        Ok(lease)
    }

    fn guard(&self, run: &Run, op: &NodeOperation) -> Result<(), Wait> {
        if PROBE_HOLDS_FOR.after(self.probe.began_at) < self.now {
            return Err(Wait::Probe);
        }
        let change = op.server_change(run.meta.spec_of(op));
        ControlPlane::of(&op.from.cluster, self).permits(&change).map_err(Wait::Guard)
    }

    fn budget(&self, cluster: &ClusterName, runs: &[Run]) -> NodeBudget {
        NodeBudget::of(cluster, runs, self)
    }
}

/// No other rollout puts a failed or quarantined host back in service. The rollout that left it so may try
/// again or roll back, and any rollout may remove it.
pub(crate) fn check_takeover(
    run: &RunMeta,
    op: &NodeOperation,
    holder: Holder<'_>,
    observed: &Observed<'_>,
) -> Result<(), Wait> {
    if op.method() == Method::Remove {
        return Ok(());
    }
    if let Some((other, failed)) = holder {
        let is_same_change = match run.request() {
            Some(request) => other.is_request_for(&request.change),
            None => other.name == run.name,
        };
        let would_stay_outside = failed.is_detached() && !op.tasks().contains(&Task::Join);
        if !is_same_change || would_stay_outside {
            return Err(Wait::FailedIn(other.name.clone()));
        }
    }
    let Some((_, node)) = observed.node_of(&op.host) else { return Ok(()) };
    // Our cordon names its rollout. A person's cordon does not, so then the person must name the node.
    let cordoned_by = node.annotations.get(node_patch::OWN_CORDON);
    let is_ours = cordoned_by.map_or(op.is_retried_by_name, |by| by == run.name.as_str());
    if node_patch::is_quarantined(node) && node.unschedulable && !is_ours {
        return Err(Wait::Quarantined);
    }
    Ok(())
}

/// A lease is given only if it is known which cluster the host is in, and that is one of the operation's.
fn lease_where_host_is(
    op: &NodeOperation,
    predecessor: Option<&NodeOperation>,
    observed: &Observed<'_>,
) -> Result<NodeLease, Wait> {
    let (method, found) = (op.method(), find_node(op, observed));
    let node = found.as_ref().and_then(|it| observed.node(&it.cluster, &it.node));
    if !op.roles.is_server() && observed.is_server(&op.host, node) {
        return Err(Wait::Server);
    }
    // A host that is halfway out of its cluster, or into one, keeps the lease that it was taken with.
    let half_done = [Some(op), predecessor.filter(|it| it.is_detached())];
    let earlier = half_done.into_iter().flatten().filter(|it| it.has_changed_host);
    match (earlier.into_iter().find_map(|it| it.lease.clone()), found) {
        (Some(lease), _) if method != Method::InPlace => Ok(lease),
        _ if op.is_detached() || op.nodeless => Ok(op.lease_in(&op.from.cluster)),
        (_, None) if method == Method::Add => Ok(op.lease_in(&op.from.cluster)),
        (_, Some(node)) if method != Method::Add || op.has_changed_host => {
            let is_expected = [&op.from.cluster, &op.to.cluster].contains(&&node.cluster);
            if is_expected { Ok(op.lease_in(&node.cluster)) } else { Err(Wait::Unbound) }
        }
        _ => Err(match observed.cluster(&op.from.cluster) {
            Ok(_) => Wait::Unbound,
            Err(error) => Wait::Cluster(op.from.cluster.clone(), error),
        }),
    }
}
