//! When a node that is down is due for a remedy, or why it is spared. What runs say of it, `repair` adds.

use jiff::Timestamp;

use crate::checks::local_volumes_of;
use crate::host::{Mark, binding};
use crate::kube::{Node, Snapshot};
use crate::observed::{Condition, HealthySince};
use crate::power::Switch;
use crate::registry::{Machine, MachineStatus, Pool};
use crate::spec::{Amount, PoolSpec, Remedy, Roles};
use crate::{ClusterName, HostId, HumanDuration, NodeName, Observed, node_patch};

/// When the remedy is due, or why it never will be as things stand.
pub type Countdown = Result<Timestamp, SkipReason>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SkipReason {
    #[error("{down} of the cluster's nodes are down, and `maxDown` is {most}")]
    TooManyUnhealthy { down: usize, most: usize },
    #[error(
        "{disconnected} of the {ready} agents on Ready nodes are disconnected, so the coordinator may be the one that is cut off"
    )]
    CutOff { disconnected: usize, ready: usize },
    #[error("all repair has stopped, because the power entry of {0} is wrong")]
    WrongEntry(NodeName),
    #[error("it is held")]
    Held,
    #[error("it is written off")]
    WrittenOff,
    #[error("a person has cordoned it")]
    Cordoned,
    #[error("the coordinator runs on it")]
    HostsCoordinator,
    #[error("a rollout is changing it, or it failed in one")]
    Taken,
    #[error(
        "none of `remedies` applies: it has no connected agent, or no entry under `power.hosts`"
    )]
    NoRemedy,
    #[error("milder remedies come first")]
    MilderRemedies,
    #[error("it is a control-plane or etcd node, and `allowServers` is off")]
    Server,
    #[error("it has persistent volumes, and `allowVolumes` is off")]
    Volumes,
}

/// Whether the cluster's `repair` may act at all. It never may while the cluster is out of sight.
pub(crate) fn check_cluster(
    cluster: &ClusterName,
    observed: &Observed<'_>,
) -> Option<Result<(), SkipReason>> {
    let repair = &observed.cluster(cluster).ok()?.spec.repair;
    let is_down = |node: &Node| {
        !node.ready && !observed.is_marked(&observed.host_of(cluster, node), Mark::WrittenOff)
    };
    repair.is_on().then(|| check_common_cause(cluster, repair.max_down, is_down, observed))
}

/// How long a pool's member may be silent, and whether one may be replaced at all. `autoReplace` wins over `repair`.
fn check_pool(
    pool: &PoolSpec,
    observed: &Observed<'_>,
) -> Option<(HumanDuration, Result<(), SkipReason>)> {
    let (cluster, own) = (&pool.cluster, &pool.auto_replace);
    let repair = &observed.cluster(cluster).ok()?.spec.repair;
    if own.after > HumanDuration::ZERO {
        let is_silent = |node: &Node| node.unreachable || node.unreachable_since.is_some();
        Some((own.after, check_common_cause(cluster, own.max_down, is_silent, observed)))
    } else if repair.allows(Remedy::Replace) {
        Some((repair.after, check_cluster(cluster, observed)?))
    } else {
        None
    }
}

/// Many nodes or agents that fail together have a common cause, which no remedy for one of them would fix.
fn check_common_cause(
    cluster: &ClusterName,
    max_down: Amount,
    is_down: impl Fn(&Node) -> bool,
    observed: &Observed<'_>,
) -> Result<(), SkipReason> {
    let is_deleted = |(host, machine): &(&HostId, &Machine)| {
        machine.cluster == *cluster && has_lost_its_node(host, machine, observed)
    };
    let deleted = observed.registry.machines.iter().filter(is_deleted).count();
    let down = observed.nodes(cluster).filter(|node| is_down(node)).count() + deleted;
    let most = max_down.of(observed.nodes(cluster).count() + deleted);
    if down > most {
        return Err(SkipReason::TooManyUnhealthy { down, most });
    }
    let (mut ready, mut disconnected) = (0, 0);
    for (host, _) in observed.members(cluster).filter(|(_, node)| node.ready) {
        ready += 1;
        disconnected += usize::from(!host.connected);
    }
    if disconnected * 2 > ready { Err(SkipReason::CutOff { disconnected, ready }) } else { Ok(()) }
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

/// The enrolled hosts that are NotReady, in the clusters where repair may act.
pub(crate) fn unhealthy_hosts(observed: &Observed<'_>) -> Vec<HostId> {
    let calm = observed.clusters.keys().filter(|it| check_cluster(it, observed) == Some(Ok(())));
    let members = calm.flat_map(|cluster| observed.members(cluster));
    members.filter(|(_, node)| !node.ready).map(|(host, _)| host.id.clone()).collect()
}

pub(crate) fn healthy_since(observed: &Observed<'_>) -> HealthySince {
    let mut holding =
        Vec::from_iter(unhealthy_hosts(observed).into_iter().map(Condition::NotReady));
    for (name, Pool { spec, .. }) in &observed.registry.pools {
        if !matches!(check_pool(spec, observed), Some((_, Ok(())))) {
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

/// What no remedy is ever tried on.
fn check_host(
    host: &HostId,
    node: Option<&Node>,
    observed: &Observed<'_>,
) -> Result<(), SkipReason> {
    if observed.is_marked(host, Mark::Held) {
        Err(SkipReason::Held)
    } else if observed.hosts.get(host).is_some_and(|host| host.hosts_coordinator) {
        Err(SkipReason::HostsCoordinator)
    } else if node.is_some_and(node_patch::is_quarantined) {
        Err(SkipReason::Taken)
    } else if node.is_some_and(|node| node.unschedulable && !node_patch::has_own_cordon(node)) {
        Err(SkipReason::Cordoned)
    } else {
        Ok(())
    }
}

/// Whether the cluster lists this remedy, and there is a way to carry it out on the host.
pub(crate) fn applies(remedy: Remedy, host: &HostId, observed: &Observed<'_>) -> bool {
    let Some((cluster, node)) = observed.node_of(host) else { return false };
    let Some(spec) = observed.clusters.get(cluster).map(|view| view.spec) else { return false };
    spec.repair.allows(remedy)
        && match remedy {
            Remedy::RestartKubelet | Remedy::Reboot => observed.is_connected(host),
            Remedy::PowerCycle => Switch::of(spec, host, &node.name).is_some(),
            Remedy::Replace => false,
        }
}

/// For the remedies that keep the host. `None` for a node that is Ready, and while repair is off.
pub(crate) fn to_repair(host: &HostId, observed: &Observed<'_>) -> Option<Countdown> {
    let (cluster, node) = observed.node_of(host).filter(|(_, node)| !node.ready)?;
    let after = observed.clusters.get(cluster)?.spec.repair.after;
    // Time in which the API was unreachable, or too many nodes were down, does not count.
    let due = if observed.is_marked(host, Mark::WrittenOff) {
        Err(SkipReason::WrittenOff)
    } else {
        Ok(after.after(since(&Condition::NotReady(host.clone()), observed)))
    };
    Some(check_cluster(cluster, observed)?.and(check_host(host, Some(node), observed)).and(due))
}

/// For `Replace`. `None` for a node that is reachable, and while neither its pool nor its cluster asks for that.
/// `check_runs` says whether a run stands in the way.
pub(crate) fn to_replace(
    host: &HostId,
    pool: &PoolSpec,
    check_runs: impl FnOnce() -> Result<(), SkipReason>,
    observed: &Observed<'_>,
) -> Option<Countdown> {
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
    let (after, calm) = check_pool(pool, observed)?;
    let counts_from = down_since.max(since(&Condition::Healthy(machine.pool.clone()?), observed));
    let of_runs = check_runs();
    // A machine that is being made or rejoined has no Node either, and is not down for that.
    if of_runs == Err(SkipReason::Taken) && node.is_none() {
        return None;
    }
    let is_server = observed.is_server(host, node) || Roles::from(&pool.roles[..]).is_server();
    let due = if !pool.auto_replace.allow_servers && is_server {
        Err(SkipReason::Server)
    } else if !pool.auto_replace.allow_volumes && has_volumes(snapshot, machine, node) {
        Err(SkipReason::Volumes)
    } else {
        Ok(after.after(counts_from))
    };
    Some(calm.and(check_host(host, node, observed)).and(of_runs).and(due))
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
