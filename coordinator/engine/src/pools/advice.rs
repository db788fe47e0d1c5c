//! What a production cluster should have, and its pools do not give it.

use crate::finding::{Finding, warning};
use crate::spec::Roles;
use crate::{Observed, PoolName};

pub fn advice(name: &PoolName, observed: &Observed<'_>) -> Vec<Finding> {
    let Some(spec) = observed.registry.pools.get(name).map(|pool| &pool.spec) else {
        return Vec::new();
    };
    let pools = observed.registry.pools.values().filter(|pool| pool.spec.cluster == spec.cluster);
    let pooled = pools
        .flat_map(|pool| std::iter::repeat_n(Roles::from(&pool.spec.roles[..]), pool.spec.count));
    let hosts =
        observed.nodes(&spec.cluster).map(|node| (observed.host_of(&spec.cluster, node), node));
    let others = hosts
        .filter(|(host, _)| !observed.registry.machines.contains_key(host))
        .map(|(host, node)| observed.roles(&host, Some(node)));
    let all: Vec<_> = pooled.chain(others).collect();
    let count = |has: fn(&Roles) -> bool| all.iter().filter(|roles| has(roles)).count();

    let advise =
        |message: String, remedy: &str| warning("production-advice", name, message, remedy);
    let mut findings = Vec::new();
    if spec.roles.len() > 1 {
        findings.push(advise(
            format!("pool {name} has several roles, so one machine's failure affects all of them"),
            "give each role a pool, where the distribution allows it",
        ));
    }
    // No etcd node at all means a datastore outside the cluster.
    let advised = [
        ("etcd", count(|it| it.etcd), 3),
        ("control-plane", count(|it| it.control_plane), 2),
        ("worker", count(|it| it.worker), 2),
    ];
    for (role, has, least) in advised
        .into_iter()
        .filter(|(role, has, least)| has < least && (*has > 0 || *role == "worker"))
    {
        findings.push(advise(
            format!(
                "cluster {} would have {has} of the {least} {role} nodes that let one fail",
                spec.cluster
            ),
            "add more, if it is for production",
        ));
    }
    findings
}
