//! Whether a pool's node that has gone silent is to be given up.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::checks::local_volumes;
use crate::cluster::{Node, Snapshot};
use crate::host::Mark;
use crate::rollout::Rollout;
use crate::spec::AutoReplace;
use crate::{HostId, PoolName, Span, World, imprint};

/// Since when each pool's cluster has been in sight, with no more nodes down than the pool puts up with.
pub type CalmSince = BTreeMap<PoolName, Timestamp>;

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
fn storm(settings: &AutoReplace, snapshot: &Snapshot) -> Result<(), Spared> {
    let down = snapshot
        .nodes
        .values()
        .filter(|node| node.unreachable || node.unreachable_since.is_some())
        .count();
    let most = settings.max_down.of(snapshot.nodes.len());
    if down > most { Err(Spared::Storm { down, most }) } else { Ok(()) }
}

pub(crate) fn calm_since(world: &World<'_>) -> CalmSince {
    let calm = world.estate.pools.iter().filter(|(_, pool)| {
        let (settings, view) = (&pool.spec.auto_replace, world.cluster(&pool.spec.cluster));
        settings.after > Span::ZERO && view.is_ok_and(|view| storm(settings, view.snapshot).is_ok())
    });
    calm.map(|(name, _)| (name.clone(), world.calm_since.get(name).copied().unwrap_or(world.now)))
        .collect()
}

/// When its time runs out. `None` for a node that is reachable, and while auto-replace is off.
pub fn countdown(
    host: &HostId,
    settings: &AutoReplace,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Option<Result<Timestamp, Spared>> {
    let (cluster, node) =
        world.node_of(host).filter(|(_, node)| settings.after > Span::ZERO && !node.ready)?;
    // What happened while we could not see, or many were down, is held against no node.
    let calm_since = world
        .calm_since
        .get(world.estate.machines.get(host)?.pool.as_ref()?)
        .copied()
        .unwrap_or(world.now);
    let (since, snapshot) =
        (node.unreachable_since?.max(calm_since), world.cluster(cluster).ok()?.snapshot);
    let turns = || {
        rollouts.iter().flat_map(|rollout| rollout.turns.iter().map(move |turn| (rollout, turn)))
    };
    let is_taken = turns().any(|(rollout, turn)| {
        turn.host == *host && (turn.lease.is_some() || turn.has_failed() && rollout.is_unfinished())
    });
    Some(storm(settings, snapshot).and(match () {
        () if world.is_marked(host, Mark::Held) => Err(Spared::Held),
        () if is_taken || imprint::is_quarantined(node) => Err(Spared::Taken),
        () if !settings.allow_servers && world.is_server(host, Some(node)) => Err(Spared::Server),
        () if !settings.allow_volumes && has_volumes(snapshot, node) => Err(Spared::Volumes),
        () => Ok(settings.after.after(since)),
    }))
}

fn has_volumes(snapshot: &Snapshot, node: &Node) -> bool {
    let is_claimed = snapshot.pods.on(&node.name).any(|pod| !pod.claims.is_empty());
    is_claimed
        || !node.volumes_attached.is_empty()
        || !local_volumes(snapshot, &node.name).is_empty()
}
