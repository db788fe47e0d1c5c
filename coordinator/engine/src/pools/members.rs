//! Finding the nodes that a pool adopts, and the machine that a person names.

use crate::kube::Node;
use crate::registry::{Machine, MachineStatus, PoolRefusal};
use crate::spec::Roles;
use crate::{HostId, Observed, PoolName, text};

/// The nodes that the pool's `adopt` takes in, as they are. They go back to being spare hosts, and no driver deletes them.
pub fn adopt(
    name: &PoolName,
    observed: &Observed<'_>,
) -> Result<Vec<(HostId, Machine)>, PoolRefusal> {
    let (registry, spec) = (observed.registry, &observed.registry.pool(name)?.spec);
    let (Some(adopt), Some(view)) = (&spec.adopt, observed.clusters.get(&spec.cluster)) else {
        return Ok(Vec::new());
    };
    let is_picked = |node: &&Node| {
        adopt.names.iter().flatten().any(|name| *name == node.name)
            || adopt.selector.as_ref().is_some_and(|it| it.matches(&node.labels))
    };
    let mut adopted = Vec::new();
    for node in view.snapshot.nodes.values().filter(is_picked) {
        let (host, impossible) = (observed.host_of(&spec.cluster, node), |why: String| {
            Err(PoolRefusal::Impossible(format!("pool {name} cannot adopt {}: {why}", node.name)))
        });
        let roles = observed.roles(&host, Some(node));
        match registry.machines.get(&host) {
            Some(Machine { pool: Some(other), .. }) if other != name => {
                return impossible(format!("it is in pool {other}"));
            }
            Some(_) => continue,
            None if !observed.hosts.contains_key(&host) => {
                return impossible("it has no agent; enrol it".into());
            }
            None if !roles.is_like(Roles::from(&spec.roles[..])) => {
                return impossible(format!("its roles are {roles}; narrow `adopt`"));
            }
            None => {}
        }
        let template_spec = registry
            .templates
            .get(&spec.template)
            .map(|template| template.spec.clone())
            .unwrap_or_default();
        let machine = Machine {
            name: node.name.clone(),
            cluster: spec.cluster.clone(),
            pool: Some(name.clone()),
            template: spec.template.clone(),
            template_spec,
            since: observed.now,
            ..Machine::default()
        };
        adopted.push((host, machine));
    }
    let members = adopted.len()
        + registry.machines_of(name).filter(|(_, it)| it.status == MachineStatus::Member).count();
    if members > spec.count && !adopted.is_empty() {
        return Err(PoolRefusal::Impossible(format!(
            "with those that it adopts, pool {name} would have {members} nodes, and its count is {}; raise that, or narrow `adopt`",
            spec.count
        )));
    }
    Ok(adopted)
}

/// By its own name, its host's id or its Node's name. A revoked machine counts if a driver can still delete it.
pub fn machine_named(
    pool: &PoolName,
    name: &str,
    observed: &Observed<'_>,
) -> Result<HostId, PoolRefusal> {
    observed.registry.pool(pool)?;
    let machines =
        || observed.registry.machines.iter().filter(|(_, machine)| machine.is_owed_to(pool));
    let is_named = |(host, machine): &(&HostId, &Machine)| {
        let node = observed.node_of(host).map_or(&machine.name, |(_, node)| &node.name);
        [host.as_str(), machine.name.as_str(), node.as_str()].contains(&name)
    };
    machines().find(is_named).map(|(host, _)| host.clone()).ok_or_else(|| {
        let hint = text::hint(name, machines().map(|(_, machine)| machine.name.as_str()));
        PoolRefusal::Unknown { kind: "machine", name: format!("{name} in pool {pool}"), hint }
    })
}
