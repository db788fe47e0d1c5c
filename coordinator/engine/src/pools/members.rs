//! Which machines a pool has, and which of them are to go.

use super::{Actor, Estate, Machine, Pool, Refusal, Standing};
use crate::cluster::Node;
use crate::servers::Roles;
use crate::spec::{MOST_NODES, PoolSpec};
use crate::{HostId, PoolName, World, suggest};

impl Estate {
    /// With another template, its machines are to be replaced; so are those of the pool that it `replaces`.
    pub fn declare_pool(
        &mut self,
        actor: &Actor,
        name: &PoolName,
        spec: PoolSpec,
    ) -> Result<(), Refusal> {
        let succeeds_it = |(other, pool): &(&PoolName, &Pool)| {
            *other != name && !pool.deleting && pool.spec.replaces.as_ref() == Some(name)
        };
        if let Some((other, _)) = self.pools.iter().find(succeeds_it) {
            return Err(Refusal::Impossible(format!(
                "pool {other} replaces {name}; take either {name} or that `replaces` out of the file"
            )));
        }
        let own = self.pools.get(name).cloned();
        if own.as_ref().is_none_or(|own| own.spec.template != spec.template) {
            self.template(actor, &spec.template)?;
        }
        let replaced = spec
            .replaces
            .as_ref()
            .filter(|old| *old != name)
            .and_then(|old| self.pools.remove_entry(old));
        let earlier = replaced.into_iter().chain(own.clone().map(|own| (name.clone(), own)));
        let mut before = own.and_then(|own| own.before);
        for (old_name, old) in earlier.rev() {
            if old.spec.cluster != spec.cluster
                || !Roles::from(&old.spec.roles[..]).is_like(Roles::from(&spec.roles[..]))
            {
                return Err(Refusal::Impossible(format!(
                    "pool {old_name} is of another cluster or other roles; declare a pool of its own, and delete that one"
                )));
            }
            for machine in self.machines.values_mut().filter(|it| it.is_owed_to(&old_name)) {
                let stays = old_name == *name && machine.template == spec.template;
                machine.pool = Some(name.clone());
                // Pointed back at its old template, a pool keeps what it still has of that.
                if machine.standing != Standing::Revoked
                    && (!stays || old.deleting || old.spec.template != spec.template)
                {
                    machine.standing = if stays { Standing::Member } else { Standing::Retiring };
                }
            }
            if (&old_name, &old.spec.template) != (name, &spec.template) {
                before = Some(Box::new((old_name, old.spec)));
            }
        }
        self.pools.insert(name.clone(), Pool { spec, deleting: false, before });
        Ok(())
    }

    pub fn scale(&mut self, name: &PoolName, count: usize) -> Result<(), Refusal> {
        if count > MOST_NODES {
            return Err(Refusal::Impossible(format!("a pool has at most {MOST_NODES} nodes")));
        }
        let mut pool = self.pool(name)?.clone();
        (pool.spec.count, pool.deleting) = (count, false);
        self.pools.insert(name.clone(), pool);
        Ok(())
    }

    pub fn delete_pool(&mut self, name: &PoolName) -> Result<(), Refusal> {
        self.scale(name, 0)?;
        self.pools.entry(name.clone()).and_modify(|pool| pool.deleting = true);
        self.machines
            .values_mut()
            .filter(|it| it.is_owed_to(name) && it.is_made)
            .for_each(|it| it.standing = Standing::Retiring);
        Ok(())
    }

    /// Those whose last machine has gone.
    pub fn drop_deleted_pools(&mut self) {
        self.pools.retain(|name, pool| {
            !pool.deleting || self.machines.values().any(|it| it.is_owed_to(name))
        });
    }

    pub fn refresh(&mut self, name: &PoolName) -> Result<(), Refusal> {
        self.pool(name)?;
        let outdated: Vec<_> = self
            .machines_of(name)
            .filter(|(_, machine)| self.is_outdated(machine))
            .map(|(host, _)| host.clone())
            .collect();
        outdated.iter().for_each(|host| self.retire(host));
        Ok(())
    }

    pub fn retire(&mut self, host: &HostId) {
        self.set_standing(host, Standing::Retiring);
    }

    pub fn set_standing(&mut self, host: &HostId, standing: Standing) {
        self.machines.entry(host.clone()).and_modify(|machine| machine.standing = standing);
    }
}

/// The nodes that the pool's `adopt` takes in, as they are. They go back to being spare hosts, and no driver deletes them.
pub fn adopt(name: &PoolName, world: &World<'_>) -> Result<Vec<(HostId, Machine)>, Refusal> {
    let (estate, spec) = (world.estate, &world.estate.pool(name)?.spec);
    let (Some(adopt), Some(view)) = (&spec.adopt, world.clusters.get(&spec.cluster)) else {
        return Ok(Vec::new());
    };
    let is_picked = |node: &&Node| {
        adopt.names.iter().flatten().any(|name| *name == node.name)
            || adopt.selector.as_ref().is_some_and(|it| it.matches(&node.labels))
    };
    let mut adopted = Vec::new();
    for node in view.snapshot.nodes.values().filter(is_picked) {
        let (host, impossible) = (world.host_of(&spec.cluster, node), |why: String| {
            Err(Refusal::Impossible(format!("pool {name} cannot adopt {}: {why}", node.name)))
        });
        let roles = world.roles(&host, Some(node));
        match estate.machines.get(&host) {
            Some(Machine { pool: Some(other), .. }) if other != name => {
                return impossible(format!("it is in pool {other}"));
            }
            Some(_) => continue,
            None if !world.hosts.contains_key(&host) => {
                return impossible("it has no agent; enrol it".into());
            }
            None if !roles.is_like(Roles::from(&spec.roles[..])) => {
                return impossible(format!("its roles are {roles}; narrow `adopt`"));
            }
            None => {}
        }
        let made_as = estate
            .templates
            .get(&spec.template)
            .map(|template| template.spec.clone())
            .unwrap_or_default();
        let machine = Machine {
            name: node.name.clone(),
            cluster: spec.cluster.clone(),
            pool: Some(name.clone()),
            template: spec.template.clone(),
            made_as,
            since: world.now,
            ..Machine::default()
        };
        adopted.push((host, machine));
    }
    let members = adopted.len()
        + estate.machines_of(name).filter(|(_, it)| it.standing == Standing::Member).count();
    if members > spec.count && !adopted.is_empty() {
        return Err(Refusal::Impossible(format!(
            "with those that it adopts, pool {name} would have {members} nodes, and its count is {}; raise that, or narrow `adopt`",
            spec.count
        )));
    }
    Ok(adopted)
}

/// By its own name, its host's id or its Node's name. A revoked machine counts if a driver can still delete it.
pub fn machine_named(pool: &PoolName, name: &str, world: &World<'_>) -> Result<HostId, Refusal> {
    world.estate.pool(pool)?;
    let machines = || world.estate.machines.iter().filter(|(_, machine)| machine.is_owed_to(pool));
    let is_named = |(host, machine): &(&HostId, &Machine)| {
        let node = world.node_of(host).map_or(&machine.name, |(_, node)| &node.name);
        [host.as_str(), machine.name.as_str(), node.as_str()].contains(&name)
    };
    machines().find(is_named).map(|(host, _)| host.clone()).ok_or_else(|| {
        let hint = suggest::hint(name, machines().map(|(_, machine)| machine.name.as_str()));
        Refusal::Unknown { kind: "machine", name: format!("{name} in pool {pool}"), hint }
    })
}
