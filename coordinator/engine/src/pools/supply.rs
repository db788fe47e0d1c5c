//! The turns that bring a template's machines into a cluster, and take them away again.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Endowment, Machine, POOL_LABEL};
use crate::checks::Finding;
use crate::host::{Host, Mark};
use crate::imprint::Carried;
use crate::plan::refusal;
use crate::rollout::{Identity, Part, Rollout, Stage, Turn};
use crate::servers::Roles;
use crate::spec::{Method, PoolSpec, RolloutSpec, TemplateSpec};
use crate::{ClusterName, HostId, NodeName, PoolName, RolloutName, TemplateName, World};

pub(crate) struct Demand<'a> {
    pub rollout: &'a RolloutName,
    pub cluster: &'a ClusterName,
    pub template: &'a TemplateName,
    /// The pool whose taints and roles the nodes get.
    pub like: Option<&'a PoolSpec>,
    /// The pool that they become members of.
    pub pool: Option<&'a PoolName>,
}

impl Demand<'_> {
    /// As many turns as can be had, up to `wanted`, and why those are too few.
    pub fn turns(
        &self,
        wanted: usize,
        rollouts: &[Rollout],
        world: &World<'_>,
    ) -> (Vec<Turn>, Option<Finding>) {
        let refuse = |check, message: String, remedy: &str| {
            Some(refusal(check, self.template, message, remedy)).filter(|_| wanted > 0)
        };
        let Some(template) =
            world.estate.templates.get(self.template).map(|template| &template.spec)
        else {
            return (
                Vec::new(),
                refuse(
                    "template",
                    format!("there is no template {}", self.template),
                    "see `noderoll get templates`",
                ),
            );
        };
        if world.estate.drivers.get(&template.driver).is_some_and(|driver| !driver.active) {
            return (
                Vec::new(),
                refuse(
                    "driver",
                    format!("driver {} is deactivated", template.driver),
                    &format!("noderoll driver activate {}", template.driver),
                ),
            );
        }
        let is_free = |host: &HostId| {
            let claims_it = |turn: &Turn| {
                turn.host == *host && (turn.stage != Stage::Ended || turn.lease.is_some())
            };
            !world.estate.machines.contains_key(host)
                && !rollouts.iter().flat_map(|rollout| &rollout.turns).any(claims_it)
        };
        let candidates: Box<dyn Iterator<Item = (HostId, NodeName)>> = if template.makes_machines()
        {
            let run = Rollout::next_number(rollouts, self.rollout);
            Box::new(
                (0..)
                    .map(move |number| self.invent(run, number, world))
                    .filter(|(host, _)| !world.hosts.contains_key(host)),
            )
        } else {
            Box::new(spares(template, world))
        };
        let free = candidates
            .filter(|(host, name)| is_free(host) && world.node(self.cluster, name).is_none());
        let turns: Vec<_> =
            free.take(wanted).map(|(host, name)| self.turn(host, name, template, world)).collect();
        let message = format!(
            "{wanted} spare hosts are needed, and template {} finds {}",
            self.template,
            turns.len()
        );
        let shortage =
            refuse("no-spare-host", message, "enrol more, with the labels of its `hostSelector`")
                .filter(|_| turns.len() < wanted);
        (turns, shortage)
    }

    /// The same for `plan` as for the `apply` that follows it.
    fn invent(&self, run: u32, number: usize, world: &World<'_>) -> (HostId, NodeName) {
        let mut hasher = DefaultHasher::new();
        (&world.estate.installation, self.rollout, run, number).hash(&mut hasher);
        let digits = format!("{:016x}", hasher.finish());
        let stem = format!("{:.50}", self.rollout.as_str().replace('.', "-"));
        (format!("h-{digits:.12}").into(), format!("{stem}-{digits:.8}").into())
    }

    fn turn(
        &self,
        host: HostId,
        name: NodeName,
        template: &TemplateSpec,
        world: &World<'_>,
    ) -> Turn {
        let identity =
            Identity { cluster: self.cluster.clone(), name: name.clone(), address: None };
        let machine = Machine {
            name,
            cluster: self.cluster.clone(),
            pool: self.pool.cloned(),
            template: self.template.clone(),
            made_as: template.clone(),
            is_made: template.makes_machines(),
            since: world.now,
            ..Machine::default()
        };
        let mut turn = Turn {
            host,
            method: Method::Add,
            part: Part::Supply,
            roles: self
                .like
                .filter(|_| self.pool.is_some())
                .map_or_else(Roles::default, |pool| Roles::from(&pool.roles[..])),
            machine: Some(machine),
            origin: identity.clone(),
            goal: identity,
            ..Turn::default()
        };
        let mut given = Endowment::of(template, self.like);
        given.labels.extend(self.pool.map(|pool| (POOL_LABEL.to_owned(), pool.to_string())));
        turn.memory.carried = Some(Carried::given(self.cluster, given));
        turn
    }
}

fn spares<'a>(
    template: &TemplateSpec,
    world: &'a World<'_>,
) -> impl Iterator<Item = (HostId, NodeName)> + use<'a> {
    let selector = template.host_selector();
    let is_spare = |host: &&Host| {
        host.connected
            && host.is_spare()
            && !host.hosts_coordinator
            && world.node_of(&host.id).is_none()
            && !world.is_marked(&host.id, Mark::Held)
    };
    let suited = world
        .hosts
        .values()
        .filter(is_spare)
        .filter(|host| selector.as_ref().is_none_or(|it| it.matches(&host.labels)));
    let mut spares: Vec<(HostId, NodeName)> =
        suited.map(|host| (host.id.clone(), host.facts.hostname.to_lowercase().into())).collect();
    spares.sort_by(|one, other| one.1.cmp(&other.1));
    spares.dedup_by(|one, other| one.1 == other.1);
    spares.into_iter()
}

/// Those that add a rollout's surge nodes, and those that take them away at its end.
pub(crate) fn surge(
    name: &RolloutName,
    spec: &RolloutSpec,
    selected: usize,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Result<(Vec<Turn>, Vec<Turn>), Box<Finding>> {
    let like = spec
        .nodes
        .pool
        .as_ref()
        .and_then(|pool| world.estate.pools.get(pool))
        .map(|pool| &pool.spec);
    let Some(template) = spec.surge_template.as_ref().or(like.map(|pool| &pool.template)) else {
        return Ok(Default::default());
    };
    let demand = Demand { rollout: name, cluster: &spec.cluster, template, like, pool: None };
    let (added, shortage) = demand.turns(spec.margins(selected).1.min(selected), rollouts, world);
    let removal = |added: &Turn| Turn {
        method: Method::Remove,
        part: Part::Unsurge,
        memory: Default::default(),
        ..added.clone()
    };
    let removed = added.iter().map(removal).collect();
    shortage.map_or(Ok((added, removed)), |finding| Err(Box::new(finding)))
}

/// The turn that removes a pool's machine. One that is down is not drained, and is stopped by its driver or revoked.
pub(crate) fn retirement(
    host: &HostId,
    machine: &Machine,
    pool: &PoolSpec,
    world: &World<'_>,
) -> Turn {
    let node = world.node_of(host).map(|(_, node)| node);
    let identity = Identity {
        cluster: machine.cluster.clone(),
        name: node.map_or(&machine.name, |node| &node.name).clone(),
        address: None,
    };
    let is_down = !world.is_connected(host) && node.is_none_or(|node| !node.ready);
    Turn {
        host: host.clone(),
        method: Method::Remove,
        part: if is_down { Part::Scrap } else { Part::Retire },
        roles: if node.is_some() { world.roles(host, node) } else { Roles::from(&pool.roles[..]) },
        nodeless: node.is_none(),
        confirmed_off: is_down,
        hosts_coordinator: world.hosts.get(host).is_some_and(|host| host.hosts_coordinator),
        machine: Some(machine.clone()),
        origin: identity.clone(),
        goal: identity,
        ..Turn::default()
    }
}
