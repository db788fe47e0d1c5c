//! Whether a pool's node that has gone silent, or whose Node was deleted, is to be given up.

use jiff::Timestamp;

use crate::checks::local_volumes_of;
use crate::host::{Mark, binding};
use crate::kube::{Node, Snapshot};
use crate::observed::{Condition, HealthySince};
use crate::registry::{Machine, MachineStatus, Pool};
use crate::spec::{PoolSpec, Roles};
use crate::{HostId, HumanDuration, Observed, node_patch};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SkipReason {
    #[error("{down} of the cluster's nodes are down, and `maxDown` is {most}")]
    TooManyUnhealthy { down: usize, most: usize },
    #[error("it is held")]
    Held,
    #[error("a rollout has it, or it failed in one")]
    Taken,
    #[error("it is a server, and `allowServers` is off")]
    Server,
    #[error("it has persistent volumes, and `allowVolumes` is off")]
    Volumes,
}

/// Many nodes that fail together have a common cause, which replacing them would not fix.
fn check_too_many_unhealthy(
    pool: &PoolSpec,
    snapshot: &Snapshot,
    observed: &Observed<'_>,
) -> Result<(), SkipReason> {
    let is_silent = |node: &&Node| node.unreachable || node.unreachable_since.is_some();
    let is_deleted = |(host, machine): &(&HostId, &Machine)| {
        machine.cluster == pool.cluster && has_lost_its_node(host, machine, observed)
    };
    let deleted = observed.registry.machines.iter().filter(is_deleted).count();
    let down = snapshot.nodes.values().filter(is_silent).count() + deleted;
    let most = pool.auto_replace.max_down.of(snapshot.nodes.len() + deleted);
    if down > most { Err(SkipReason::TooManyUnhealthy { down, most }) } else { Ok(()) }
}

/// A Node that might be this machine's counts as its own, since it may still run pods.
fn has_lost_its_node(host: &HostId, machine: &Machine, observed: &Observed<'_>) -> bool {
    if machine.status == MachineStatus::Revoked || observed.node_of(host).is_some() {
        return false;
    }
    let may_be_its = |node: &Node| {
        node.name == machine.name
            || observed.hosts.get(host).is_some_and(|host| binding::same_machine(host, node))
    };
    observed
        .cluster(&machine.cluster)
        .is_ok_and(|view| !view.snapshot.nodes.values().any(may_be_its))
}

pub(crate) fn healthy_since(observed: &Observed<'_>) -> HealthySince {
    let mut holding = Vec::new();
    for (name, Pool { spec, .. }) in &observed.registry.pools {
        let is_calm = spec.auto_replace.after > HumanDuration::ZERO
            && observed
                .cluster(&spec.cluster)
                .is_ok_and(|it| check_too_many_unhealthy(spec, it.snapshot, observed).is_ok());
        if !is_calm {
            continue;
        }
        holding.push(Condition::Healthy(name.clone()));
        for (host, machine) in observed.registry.machines_of(name) {
            if has_lost_its_node(host, machine, observed) {
                holding.push(Condition::NodeDeleted(host.clone()));
            }
        }
    }
    holding.into_iter().map(|condition| (condition.clone(), since(&condition, observed))).collect()
}

fn since(condition: &Condition, observed: &Observed<'_>) -> Timestamp {
    observed.healthy_since.get(condition).copied().unwrap_or(observed.now)
}

/// When the node will be given up. `None` for a node that is reachable, and while auto-replace is off.
/// `is_taken` says whether a run holds the host.
pub(crate) fn countdown(
    host: &HostId,
    pool: &PoolSpec,
    is_taken: impl FnOnce() -> bool,
    observed: &Observed<'_>,
) -> Option<Result<Timestamp, SkipReason>> {
    let settings = &pool.auto_replace;
    if settings.after == HumanDuration::ZERO {
        return None;
    }
    let machine = observed.registry.machines.get(host)?;
    let snapshot = observed.cluster(&machine.cluster).ok()?.snapshot;
    let node = observed.node_of(host).map(|(_, node)| node);
    let down_since = match node {
        Some(node) if !node.ready => node.unreachable_since?,
        None if has_lost_its_node(host, machine, observed) => {
            since(&Condition::NodeDeleted(host.clone()), observed)
        }
        _ => return None,
    };
    // Time in which the API was unreachable, or too many nodes were down, does not count.
    let counts_from = down_since.max(since(&Condition::Healthy(machine.pool.clone()?), observed));
    let is_taken = is_taken();
    // A machine that is being made or rejoined has no Node either, and is not down for that.
    if is_taken && node.is_none() {
        return None;
    }
    let is_server = observed.is_server(host, node) || Roles::from(&pool.roles[..]).is_server();
    let verdict = if observed.is_marked(host, Mark::Held) {
        Err(SkipReason::Held)
    } else if is_taken || node.is_some_and(node_patch::is_quarantined) {
        Err(SkipReason::Taken)
    } else if !settings.allow_servers && is_server {
        Err(SkipReason::Server)
    } else if !settings.allow_volumes && has_volumes(snapshot, machine, node) {
        Err(SkipReason::Volumes)
    } else {
        Ok(settings.after.after(counts_from))
    };
    Some(check_too_many_unhealthy(pool, snapshot, observed).and(verdict))
}

fn has_volumes(snapshot: &Snapshot, machine: &Machine, node: Option<&Node>) -> bool {
    // Its volumes outlast a deleted Node, and name it by these labels.
    let mut labels = machine.template_spec.labels.clone();
    labels.insert("kubernetes.io/hostname".into(), machine.name.to_string());
    let deleted = Node { name: machine.name.clone(), labels, ..Node::default() };
    let node = node.unwrap_or(&deleted);
    snapshot.pods.on(&node.name).any(|pod| !pod.claims.is_empty())
        || !node.volumes_attached.is_empty()
        || snapshot.attachments.values().any(|(on, _)| *on == node.name)
        || !local_volumes_of(snapshot, node).is_empty()
}
