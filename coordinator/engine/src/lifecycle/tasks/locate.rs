//! Where a host is, and how it is set up, at the moment that it gets its lease.

use crate::kube::NodeRef;
use crate::lifecycle::{Event, NodeOperation, NodeState, Saved};
use crate::spec::Method;
use crate::{Observed, node_patch};

/// `predecessor` is the operation whose lease this one takes over.
pub(crate) fn locate(
    op: &NodeOperation,
    predecessor: Option<&NodeOperation>,
    observed: &Observed<'_>,
) -> Event {
    let mut saved = op.saved.clone();
    match predecessor {
        // A detached host shows nothing of what it was, so only the operation that took it out can tell.
        Some(other) if other.is_detached() => {
            let metadata = other.saved.metadata.clone().or(saved.metadata);
            saved = Saved { metadata, ..other.saved.clone() };
        }
        _ if op.is_detached() => {}
        _ => look_up(op, &mut saved, observed),
    }
    let node = observed.node_of(&op.host).map(|(_, node)| node);
    let is_quarantined = node.is_some_and(|it| node_patch::is_quarantined(it) && it.unschedulable);
    let inherited = predecessor.map(|other| other.node_state.max(NodeState::Disrupted));
    Event::Located {
        saved: Box::new(saved),
        node_state: inherited.unwrap_or_default(),
        is_unfit: predecessor.is_some() || is_quarantined,
    }
}

fn look_up(op: &NodeOperation, saved: &mut Saved, observed: &Observed<'_>) {
    let host = observed.hosts.get(&op.host);
    saved.enrollment = host.map_or(0, |host| host.enrollment);
    saved.node = find_node(op, observed).or(saved.node.take());
    saved.set_up_for = match &saved.node {
        Some(node) => Some(node.cluster.clone()),
        None if op.nodeless && op.method() != Method::Add => Some(op.from.cluster.clone()),
        None => None,
    };
    let distribution = saved.set_up_for.as_ref().map(|it| observed.distribution(it, host));
    saved.distribution = distribution.unwrap_or_default();
}

/// The host's Node as things stand. A host that is off has no agent to vouch for it, and goes by its name.
pub(crate) fn find_node(op: &NodeOperation, observed: &Observed<'_>) -> Option<NodeRef> {
    if let Some((cluster, node)) = observed.node_of(&op.host) {
        return Some(NodeRef::of(cluster, node));
    }
    let cluster = &op.from.cluster;
    let node = observed.node(cluster, &op.from.name)?;
    (op.action.is_confirmed_off() && observed.host_of(cluster, node) == op.host)
        .then(|| NodeRef::of(cluster, node))
}
