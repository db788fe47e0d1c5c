//! Finding what a person means by a name.

use std::collections::BTreeSet;

use anyhow::Result;
use noderoll_engine::rollout::Rollout;
use noderoll_engine::spec::is_plain_name;
use noderoll_engine::{HostId, World, suggest};
use noderoll_proto::Exit;

use crate::state::Cache;

/// Returns the index of the newest run of that name.
pub(super) fn rollout(rollouts: &[Rollout], name: &str) -> Result<usize> {
    rollouts.iter().rposition(|rollout| rollout.header.name.as_str() == name).ok_or_else(|| {
        let hint = suggest::hint(name, rollouts.iter().map(|rollout| rollout.header.name.as_str()));
        Exit::BadInput
            .because(format!("there is no rollout {name}{hint} (see `noderoll get rollouts`)"))
    })
}

pub(super) fn host_in(cache: &Cache, name: &str) -> Result<HostId> {
    cache.infra.observe(|world| host(&cache.rollouts, world, name))
}

/// Tries the name as a host id, a node that holds a lease, a Node (also as `CLUSTER/NODE`), a
/// hostname, a machine and a node of any run, in that order.
pub(super) fn host(rollouts: &[Rollout], world: &World<'_>, name: &str) -> Result<HostId> {
    let nodes = || {
        world.clusters.iter().flat_map(|(cluster, view)| {
            view.snapshot.nodes.values().map(move |node| (cluster, node))
        })
    };
    let (only, node_name) =
        name.split_once('/').map_or((None, name), |(cluster, node)| (Some(cluster), node));
    let by_node = nodes().filter(|(cluster, node)| {
        node.name.as_str() == node_name && only.is_none_or(|only| only == cluster.as_str())
    });
    let turns =
        || rollouts.iter().rev().flat_map(|run| &run.turns).filter(|turn| turn.answers_to(name));
    let by_hostname =
        world.hosts.values().filter(|it| it.facts.hostname.eq_ignore_ascii_case(name));
    let by_machine = world.estate.machines.iter().filter(|(_, it)| it.name.as_str() == name);
    let ways: [BTreeSet<HostId>; 6] = [
        world.hosts.get(name).map(|host| host.id.clone()).into_iter().collect(),
        // A Node on its way out or in may be bound to no host.
        turns().filter(|turn| turn.lease.is_some()).map(|turn| turn.host.clone()).collect(),
        by_node.map(|(cluster, node)| world.host_of(cluster, node)).collect(),
        by_hostname.map(|host| host.id.clone()).collect(),
        by_machine.map(|(host, _)| host.clone()).collect(),
        turns().take(1).map(|turn| turn.host.clone()).collect(),
    ];
    let mut found = ways.into_iter().find(|found| !found.is_empty()).unwrap_or_default();
    match (found.pop_first(), found.first()) {
        (Some(host), None) => Ok(host),
        (Some(one), Some(other)) => {
            Err(Exit::BadInput
                .because(format!("{name} may mean host {one} or {other}; give the id")))
        }
        (None, _) => {
            let known = nodes()
                .map(|(_, node)| node.name.as_str())
                .chain(world.hosts.values().map(|host| host.facts.hostname.as_str()));
            Err(Exit::BadInput.because(format!(
                "there is no node or host {name}{} (see `noderoll get hosts`)",
                suggest::hint(name, known)
            )))
        }
    }
}

pub(super) fn valid_name(name: &str) -> Result<&str> {
    if !is_plain_name(name) {
        return Err(Exit::BadInput.because(format!(
            "{name:?} is not a name; use up to 63 lower-case letters, digits and dashes"
        )));
    }
    Ok(name)
}
