//! Whether a pool's node that has gone silent, or whose Node was deleted, is to be given up.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Machine, Pool, Standing};
use crate::checks::local_volumes_of;
use crate::cluster::{Node, Snapshot};
use crate::host::Mark;
use crate::rollout::Rollout;
use crate::servers::Roles;
use crate::spec::PoolSpec;
use crate::{HostId, PoolName, Span, World, binding, imprint};

/// Since when each of these has held without a break, as far as this coordinator has seen.
pub type CalmSince = BTreeMap<Condition, Timestamp>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// The pool's cluster is in sight, with no more nodes down than the pool puts up with.
    Calm(PoolName),
    /// In that calm, the member has no Node. Nothing in the cluster says since when.
    NodeDeleted(HostId),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Spared {
    #[error("{down} of the cluster's nodes are down, and `maxDown` is {most}")]
    Storm { down: usize, most: usize },
    #[error("it is held")]
    Held,
    #[error("a rollout has it, or it failed in one")]
    Taken,
    #[error("it is a server, and `allowServers` is off")]
    Server,
    #[error("it has persistent volumes, and `allowVolumes` is off")]
    Volumes,
}

/// Many nodes that fail together have a cause in common, which new machines would share.
fn storm(pool: &PoolSpec, snapshot: &Snapshot, world: &World<'_>) -> Result<(), Spared> {
    let is_silent = |node: &&Node| node.unreachable || node.unreachable_since.is_some();
    let is_deleted = |(host, machine): &(&HostId, &Machine)| {
        machine.cluster == pool.cluster && has_lost_its_node(host, machine, world)
    };
    let deleted = world.estate.machines.iter().filter(is_deleted).count();
    let down = snapshot.nodes.values().filter(is_silent).count() + deleted;
    let most = pool.auto_replace.max_down.of(snapshot.nodes.len() + deleted);
    if down > most { Err(Spared::Storm { down, most }) } else { Ok(()) }
}

/// A Node that is only in doubt, or that its agent cannot vouch for, may still run pods.
fn has_lost_its_node(host: &HostId, machine: &Machine, world: &World<'_>) -> bool {
    if machine.standing == Standing::Revoked || world.node_of(host).is_some() {
        return false;
    }
    let may_be_its = |node: &Node| {
        node.name == machine.name
            || world.hosts.get(host).is_some_and(|host| binding::same_machine(host, node))
    };
    world.cluster(&machine.cluster).is_ok_and(|view| !view.snapshot.nodes.values().any(may_be_its))
}

pub(crate) fn calm_since(world: &World<'_>) -> CalmSince {
    let mut holding = Vec::new();
    for (name, Pool { spec, .. }) in &world.estate.pools {
        let is_calm = spec.auto_replace.after > Span::ZERO
            && world.cluster(&spec.cluster).is_ok_and(|it| storm(spec, it.snapshot, world).is_ok());
        if !is_calm {
            continue;
        }
        holding.push(Condition::Calm(name.clone()));
        for (host, machine) in world.estate.machines_of(name) {
            if has_lost_its_node(host, machine, world) {
                holding.push(Condition::NodeDeleted(host.clone()));
            }
        }
    }
    holding.into_iter().map(|condition| (condition.clone(), since(&condition, world))).collect()
}

fn since(condition: &Condition, world: &World<'_>) -> Timestamp {
    world.calm_since.get(condition).copied().unwrap_or(world.now)
}

/// When its time runs out. `None` for a node that is reachable, and while auto-replace is off.
pub fn countdown(
    host: &HostId,
    pool: &PoolSpec,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Option<Result<Timestamp, Spared>> {
    let settings = &pool.auto_replace;
    if settings.after == Span::ZERO {
        return None;
    }
    let machine = world.estate.machines.get(host)?;
    let snapshot = world.cluster(&machine.cluster).ok()?.snapshot;
    let node = world.node_of(host).map(|(_, node)| node);
    let down_since = match node {
        Some(node) if !node.ready => node.unreachable_since?,
        None if has_lost_its_node(host, machine, world) => {
            since(&Condition::NodeDeleted(host.clone()), world)
        }
        _ => return None,
    };
    // What happened while we could not see, or many were down, is held against no node.
    let counts_from = down_since.max(since(&Condition::Calm(machine.pool.clone()?), world));
    let turns = || {
        rollouts.iter().flat_map(|rollout| rollout.turns.iter().map(move |turn| (rollout, turn)))
    };
    let is_taken = turns().any(|(rollout, turn)| {
        turn.host == *host && (turn.lease.is_some() || turn.has_failed() && rollout.is_unfinished())
    });
    // A machine that is being made or rejoined has no Node either, and is not down for that.
    if is_taken && node.is_none() {
        return None;
    }
    let is_server = world.is_server(host, node) || Roles::from(&pool.roles[..]).is_server();
    Some(storm(pool, snapshot, world).and(match () {
        () if world.is_marked(host, Mark::Held) => Err(Spared::Held),
        () if is_taken || node.is_some_and(imprint::is_quarantined) => Err(Spared::Taken),
        () if !settings.allow_servers && is_server => Err(Spared::Server),
        () if !settings.allow_volumes && has_volumes(snapshot, machine, node) => {
            Err(Spared::Volumes)
        }
        () => Ok(settings.after.after(counts_from)),
    }))
}

fn has_volumes(snapshot: &Snapshot, machine: &Machine, node: Option<&Node>) -> bool {
    // Its volumes outlast a deleted Node, and name it by these labels.
    let mut labels = machine.made_as.labels.clone();
    labels.insert("kubernetes.io/hostname".into(), machine.name.to_string());
    let deleted = Node { name: machine.name.clone(), labels, ..Node::default() };
    let node = node.unwrap_or(&deleted);
    snapshot.pods.on(&node.name).any(|pod| !pod.claims.is_empty())
        || !node.volumes_attached.is_empty()
        || snapshot.attachments.values().any(|(on, _)| *on == node.name)
        || !local_volumes_of(snapshot, node).is_empty()
}
