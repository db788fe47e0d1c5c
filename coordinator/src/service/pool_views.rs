//! What `get` shows of pools, machines, templates, drivers and credentials.

use noderoll_engine::pools;
use noderoll_engine::registry::{
    Actor, CredentialSource, Driver, Machine, MachineStatus, Pool, PoolRegistry,
};
use noderoll_engine::run::Run;
use noderoll_engine::spec::{DriverSpec, INVENTORY};
use noderoll_engine::{HostId, Observed, PoolName, node_patch, repair};
use noderoll_proto::v1;

use super::Coordinator;
use crate::drivers::secrets::secret_name;
use crate::status::time;
use crate::wire;

impl Coordinator {
    pub async fn registry(&self, actor: &Actor) -> v1::PoolRegistry {
        let cache = self.state.lock().await;
        let registry = &cache.infra.registry;
        let runs = &cache.runs;
        cache.infra.observe(|observed| {
            let pools = registry.pools.iter().map(|(name, it)| pool(name, it, runs, observed));
            let machines = registry.machines.iter().map(|(id, it)| machine(id, it, runs, observed));
            let mut machines: Vec<_> = machines.collect();
            machines.sort_by(|one, other| (&one.pool, &one.name).cmp(&(&other.pool, &other.name)));
            v1::PoolRegistry {
                pools: pools.collect(),
                machines,
                templates: templates(actor, registry),
                drivers: drivers(registry),
                credentials: credentials(actor, registry),
            }
        })
    }
}

fn pool(name: &PoolName, pool: &Pool, runs: &[Run], observed: &Observed<'_>) -> v1::PoolStatus {
    let machines = || observed.registry.machines_of(name);
    let nodes = machines().filter_map(|(host, _)| observed.node_of(host));
    let (health, detail) = pools::health(name, pool, runs, observed);
    v1::PoolStatus {
        name: name.to_string(),
        cluster: pool.spec.cluster.to_string(),
        template: pool.spec.template.to_string(),
        roles: pool.spec.roles.iter().map(|role| wire::role(*role).to_owned()).collect(),
        count: wire::count(pool.spec.count),
        machines: wire::count(machines().count()),
        ready: wire::count(nodes.filter(|(_, node)| node.is_serving()).count()),
        outdated: wire::count(
            machines().filter(|(_, it)| observed.registry.is_outdated(it)).count(),
        ),
        state: health.to_string(),
        detail,
    }
}

fn machine(
    host: &HostId,
    machine: &Machine,
    runs: &[Run],
    observed: &Observed<'_>,
) -> v1::MachineStatus {
    let node = observed.node_of(host).map(|(_, node)| node);
    let flags = [
        (true, node.map_or("NoNode", |node| if node.ready { "Ready" } else { "NotReady" })),
        (node.is_some_and(node_patch::is_quarantined), "Quarantined"),
        (observed.registry.is_outdated(machine), "Outdated"),
        (machine.status == MachineStatus::Retiring, "Retiring"),
        (machine.status == MachineStatus::Revoked, "Revoked"),
    ];
    let pool = machine.pool.as_ref().and_then(|pool| observed.registry.pools.get(pool));
    let trouble = if node.is_some() { "unreachable" } else { "without a Node" };
    let detail = match pool.and_then(|pool| repair::replacement(host, &pool.spec, runs, observed)) {
        Some(Ok(at)) => format!("{trouble}, and to be replaced at {}", time(at)),
        Some(Err(spared)) => format!("{trouble}, and not replaced: {spared}"),
        None => String::new(),
    };
    v1::MachineStatus {
        name: node.map_or(&machine.name, |node| &node.name).to_string(),
        host: host.to_string(),
        pool: machine.pool.as_ref().map(ToString::to_string),
        template: machine.template.to_string(),
        driver: if machine.has_driver { machine.template_spec.driver.as_str() } else { INVENTORY }
            .to_owned(),
        status: wire::flags(flags),
        detail,
        since: time(machine.since),
    }
}

fn templates(actor: &Actor, registry: &PoolRegistry) -> Vec<v1::TemplateStatus> {
    let own = registry.templates.iter().filter(|(_, template)| actor.owns(&template.owner));
    let shown = own.map(|(name, template)| v1::TemplateStatus {
        name: name.to_string(),
        owner: template.owner.to_string(),
        driver: template.spec.driver.to_string(),
        credential: template.spec.credential.as_ref().map(ToString::to_string),
        parameters: template.spec.parameters.clone(),
        pools: registry
            .pools
            .iter()
            .filter(|(_, pool)| pool.spec.template == *name)
            .map(|(name, _)| name.to_string())
            .collect(),
    });
    let mut templates: Vec<_> = shown.collect();
    templates.sort_by(|one, other| one.owner.cmp(&other.owner));
    templates
}

fn drivers(registry: &PoolRegistry) -> Vec<v1::DriverStatus> {
    let mut drivers = registry.drivers.clone();
    drivers.entry(INVENTORY.into()).or_insert(Driver { spec: DriverSpec::default(), active: true });
    let shown = drivers.into_iter().map(|(name, Driver { spec, active })| v1::DriverStatus {
        kind: if name.as_str() == INVENTORY {
            INVENTORY
        } else {
            spec.machine_driver.map_or("exec", |_| "machine")
        }
        .into(),
        name: name.to_string(),
        program: spec.program.display().to_string(),
        active,
    });
    shown.collect()
}

fn credentials(actor: &Actor, registry: &PoolRegistry) -> Vec<v1::CredentialStatus> {
    let own = registry.credentials.iter().filter(|(_, credential)| actor.owns(&credential.owner));
    let shown = own.map(|(name, credential)| {
        let users = registry
            .templates
            .iter()
            .filter(|(_, template)| template.spec.credential.as_ref() == Some(name));
        v1::CredentialStatus {
            name: name.to_string(),
            owner: credential.owner.to_string(),
            source: match &credential.source {
                CredentialSource::Secret(cluster) => {
                    format!("Secret {} in cluster {cluster}", secret_name(name))
                }
                CredentialSource::File(path) => path.display().to_string(),
            },
            templates: users.map(|(name, _)| name.to_string()).collect(),
        }
    });
    shown.collect()
}
