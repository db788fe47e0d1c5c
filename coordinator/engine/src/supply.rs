//! The operations that bring a template's machines into a cluster, and take them away again.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::finding::{Finding, refusal};
use crate::host::{Host, Mark};
use crate::lifecycle::{Action, NodeOperation, Removal, Source};
use crate::node_patch::SavedNodeMetadata;
use crate::registry::{Machine, POOL_LABEL, PoolMetadata};
use crate::run::{Run, all_operations};
use crate::spec::{PoolSpec, Roles, RolloutSpec, TemplateSpec};
use crate::{ClusterName, HostId, NodeName, Observed, PoolName, RolloutName, TemplateName};

pub struct MachineRequest<'a> {
    pub rollout: &'a RolloutName,
    pub cluster: &'a ClusterName,
    pub template: &'a TemplateName,
    /// The pool whose taints the nodes get.
    pub like: Option<&'a PoolSpec>,
    /// The pool that they become members of. `None` for surge nodes.
    pub pool: Option<&'a PoolName>,
}

impl MachineRequest<'_> {
    /// As many additions as can be had, up to `wanted`, and why those are too few.
    pub fn operations(
        &self,
        wanted: usize,
        runs: &[Run],
        observed: &Observed<'_>,
    ) -> (Vec<NodeOperation>, Option<Finding>) {
        let (registry, name) = (observed.registry, self.template);
        let refuse = |check, message: String, remedy: &str| {
            (Vec::new(), (wanted > 0).then(|| refusal(check, name, message, remedy)))
        };
        let Some(template) = registry.templates.get(name).map(|template| &template.spec) else {
            return refuse(
                "template",
                format!("there is no template {name}"),
                "see `noderoll get templates`",
            );
        };
        let driver = &template.driver;
        if registry.drivers.get(driver).is_some_and(|driver| !driver.active) {
            let remedy = format!("noderoll driver activate {driver}");
            return refuse("driver", format!("driver {driver} is deactivated"), &remedy);
        }
        let candidates: Box<dyn Iterator<Item = (HostId, NodeName)>> = if template.makes_machines()
        {
            let run = Run::next_number(runs, self.rollout);
            let invented = (0..).map(move |number| self.invent(run, number, observed));
            Box::new(invented.filter(|(host, _)| !observed.hosts.contains_key(host)))
        } else {
            Box::new(spares(template, observed).into_iter())
        };
        let free = candidates.filter(|(host, node)| {
            !registry.machines.contains_key(host)
                && !all_operations(runs).any(|(_, op)| op.host == *host && op.is_open())
                && observed.node(self.cluster, node).is_none()
        });
        let added: Vec<_> = free
            .take(wanted)
            .map(|(host, node)| self.addition(host, node, template, observed))
            .collect();
        let shortage = (added.len() < wanted).then(|| {
            let message = format!(
                "{wanted} spare hosts are needed, and template {name} finds {}",
                added.len()
            );
            refusal(
                "no-spare-host",
                name,
                message,
                "enrol more, with the labels of its `hostSelector`",
            )
        });
        (added, shortage)
    }

    /// The names are the same for `plan` as for the `apply` that follows it.
    fn invent(&self, run: u32, number: usize, observed: &Observed<'_>) -> (HostId, NodeName) {
        let mut hasher = DefaultHasher::new();
        (&observed.registry.installation, self.rollout, run, number).hash(&mut hasher);
        let digits = format!("{:016x}", hasher.finish());
        let stem = format!("{:.50}", self.rollout.as_str().replace('.', "-"));
        (format!("h-{digits:.12}").into(), format!("{stem}-{digits:.8}").into())
    }

    fn addition(
        &self,
        host: HostId,
        name: NodeName,
        template: &TemplateSpec,
        observed: &Observed<'_>,
    ) -> NodeOperation {
        let mut op = NodeOperation::new(host, Action::Add(Source::Surge), self.cluster, &name);
        let mut given = PoolMetadata::of(template, self.like);
        if let Some((pool, spec)) = self.pool.zip(self.like) {
            op.action = Action::Add(Source::Pool);
            op.roles = Roles::from(&spec.roles[..]);
            given.labels.insert(POOL_LABEL.to_owned(), pool.to_string());
        }
        op.machine = Some(Box::new(Machine {
            name,
            cluster: self.cluster.clone(),
            pool: self.pool.cloned(),
            template: self.template.clone(),
            template_spec: template.clone(),
            has_driver: template.makes_machines(),
            since: observed.now,
            ..Machine::default()
        }));
        op.with_metadata(Some(SavedNodeMetadata::given(self.cluster, given)))
    }
}

fn spares(template: &TemplateSpec, observed: &Observed<'_>) -> Vec<(HostId, NodeName)> {
    let selector = template.host_selector();
    let is_spare = |host: &&Host| {
        host.connected
            && host.is_spare()
            && !host.hosts_coordinator
            && observed.node_of(&host.id).is_none()
            && !observed.is_marked(&host.id, Mark::Held)
            && selector.as_ref().is_none_or(|it| it.matches(&host.labels))
    };
    let named = |host: &Host| (host.id.clone(), NodeName::from(host.facts.hostname.to_lowercase()));
    let mut spares: Vec<_> = observed.hosts.values().filter(is_spare).map(named).collect();
    spares.sort_by(|one, other| one.1.cmp(&other.1));
    spares.dedup_by(|one, other| one.1 == other.1);
    spares
}

/// The selected operations, after those that add the rollout's surge nodes and before those that remove them.
pub fn with_surge(
    selected: &[NodeOperation],
    name: &RolloutName,
    spec: &RolloutSpec,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Option<Vec<NodeOperation>>, Box<Finding>> {
    let like =
        spec.nodes.pool.as_ref().and_then(|pool| Some(&observed.registry.pools.get(pool)?.spec));
    let Some(template) = spec.surge_template.as_ref().or(like.map(|pool| &pool.template)) else {
        return Ok(None);
    };
    let request =
        MachineRequest { rollout: name, cluster: &spec.cluster, template, like, pool: None };
    let wanted = spec.margins(selected.len()).1.min(selected.len());
    let (added, shortage) = request.operations(wanted, runs, observed);
    let mut removed: Vec<_> = added.iter().map(|op| op.clone().with_metadata(None)).collect();
    removed.iter_mut().for_each(|op| op.action = Action::Remove(Removal::Surge));
    match shortage {
        Some(finding) => Err(Box::new(finding)),
        None => Ok(Some([&added, selected, &removed].concat())),
    }
}

/// Removes a pool's machine. One that is down is not drained, and is stopped by its driver or revoked.
pub fn removal(
    host: &HostId,
    machine: &Machine,
    pool: &PoolSpec,
    observed: &Observed<'_>,
) -> NodeOperation {
    let node = observed.node_of(host).map(|(_, node)| node);
    let is_down = !observed.is_connected(host) && node.is_none_or(|node| !node.ready);
    let action = Action::Remove(if is_down { Removal::Unreachable } else { Removal::ScaleDown });
    let name = node.map_or(&machine.name, |node| &node.name);
    let mut op = NodeOperation::new(host.clone(), action, &machine.cluster, name);
    op.roles =
        if node.is_some() { observed.roles(host, node) } else { Roles::from(&pool.roles[..]) };
    op.nodeless = node.is_none();
    op.domain = node
        .zip(pool.rollout.one_at_a_time_by.as_ref())
        .and_then(|(node, key)| node.labels.get(key))
        .cloned();
    op.hosts_coordinator = observed.hosts.get(host).is_some_and(|host| host.hosts_coordinator);
    op.machine = Some(Box::new(machine.clone()));
    op
}
