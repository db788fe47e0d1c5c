//! Finding what a person means by a name.

use std::collections::BTreeSet;

use anyhow::Result;
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::run::Run;
use noderoll_engine::spec::is_plain_name;
use noderoll_engine::{HostId, Observed, text};
use noderoll_proto::{Exit, v1};

use crate::state::Cache;

/// Returns the index of the newest run of that name.
pub(super) fn rollout(runs: &[Run], name: &str) -> Result<usize> {
    runs.iter().rposition(|run| run.meta.name.as_str() == name).ok_or_else(|| {
        let hint = text::hint(name, runs.iter().map(|run| run.meta.name.as_str()));
        Exit::BadInput
            .because(format!("there is no rollout {name}{hint} (see `noderoll get rollouts`)"))
    })
}

/// Returns the index of that run, or of the newest. It is `None` for a schedule that has made no run.
pub(super) fn run(cache: &Cache, asked: &v1::RunName) -> Result<Option<usize>> {
    let v1::RunName { name, run: number } = asked;
    let own = || cache.runs.iter().enumerate().filter(|(_, run)| run.meta.name.as_str() == name);
    let is_scheduled = cache.infra.registry.schedules.contains_key(name.as_str());
    let newest = if is_scheduled && own().next().is_none() {
        None
    } else {
        Some(rollout(&cache.runs, name)?)
    };
    let Some(number) = number else { return Ok(newest) };
    let (index, _) = own().rfind(|(_, run)| run.meta.run == *number).ok_or_else(|| {
        let kept: Vec<_> = own().map(|(_, run)| run.meta.run.to_string()).collect();
        let kept = if kept.is_empty() { "none yet".to_owned() } else { kept.join(", ") };
        Exit::BadInput
            .because(format!("rollout {name} has no run {number} (runs on record: {kept})"))
    })?;
    Ok(Some(index))
}

pub(super) fn host_in(cache: &Cache, name: &str) -> Result<HostId> {
    cache.infra.observe(|observed| host(&cache.runs, observed, name))
}

/// Tries the name as a host id, a node that holds a lease, a Node (also as `CLUSTER/NODE`), a
/// hostname, a machine and a node of any run, in that order.
pub(super) fn host(runs: &[Run], observed: &Observed<'_>, name: &str) -> Result<HostId> {
    let nodes = || {
        observed.clusters.iter().flat_map(|(cluster, view)| {
            view.snapshot.nodes.values().map(move |node| (cluster, node))
        })
    };
    let (only, node_name) =
        name.split_once('/').map_or((None, name), |(cluster, node)| (Some(cluster), node));
    let by_node = nodes().filter(|(cluster, node)| {
        node.name.as_str() == node_name && only.is_none_or(|only| only == cluster.as_str())
    });
    let is_meant = |op: &&NodeOperation| {
        let clusters = [op.from.cluster.as_str(), op.to.cluster.as_str()];
        op.answers_to(node_name) && only.is_none_or(|only| clusters.contains(&only))
    };
    let operations = || runs.iter().rev().flat_map(|run| &run.operations).filter(is_meant);
    let by_hostname =
        observed.hosts.values().filter(|it| it.facts.hostname.eq_ignore_ascii_case(name));
    let by_machine = observed.registry.machines.iter().filter(|(_, it)| it.name.as_str() == name);
    let ways: [BTreeSet<HostId>; 6] = [
        observed.hosts.get(name).map(|host| host.id.clone()).into_iter().collect(),
        // A Node on its way out or in may be bound to no host.
        operations().filter(|op| op.lease.is_some()).map(|op| op.host.clone()).collect(),
        by_node.map(|(cluster, node)| observed.host_of(cluster, node)).collect(),
        by_hostname.map(|host| host.id.clone()).collect(),
        by_machine.map(|(host, _)| host.clone()).collect(),
        operations().take(1).map(|op| op.host.clone()).collect(),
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
                .chain(observed.hosts.values().map(|host| host.facts.hostname.as_str()));
            Err(Exit::BadInput.because(format!(
                "there is no node or host {name}{} (see `noderoll get hosts`)",
                text::hint(name, known)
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
