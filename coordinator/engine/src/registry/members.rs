//! Which machines a pool has, and which of them are to go.

use super::{Actor, MachineStatus, Pool, PoolRefusal, PoolRegistry};
use crate::spec::{MOST_NODES, PoolSpec, Roles};
use crate::{HostId, PoolName};

impl PoolRegistry {
    /// With another template, its machines are to be replaced; so are those of the pool that it `replaces`.
    pub fn declare_pool(
        &mut self,
        actor: &Actor,
        name: &PoolName,
        spec: PoolSpec,
    ) -> Result<(), PoolRefusal> {
        let succeeds_it = |(other, pool): &(&PoolName, &Pool)| {
            *other != name && !pool.deleting && pool.spec.replaces.as_ref() == Some(name)
        };
        if let Some((other, _)) = self.pools.iter().find(succeeds_it) {
            return Err(PoolRefusal::Impossible(format!(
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
                return Err(PoolRefusal::Impossible(format!(
                    "pool {old_name} is of another cluster or other roles; declare a pool of its own, and delete that one"
                )));
            }
            for machine in self.machines.values_mut().filter(|it| it.is_owed_to(&old_name)) {
                let stays = old_name == *name && machine.template == spec.template;
                machine.pool = Some(name.clone());
                // Pointed back at its old template, a pool keeps what it still has of that.
                if machine.status != MachineStatus::Revoked
                    && (!stays || old.deleting || old.spec.template != spec.template)
                {
                    machine.status =
                        if stays { MachineStatus::Member } else { MachineStatus::Retiring };
                }
            }
            if (&old_name, &old.spec.template) != (name, &spec.template) {
                before = Some(Box::new((old_name, old.spec)));
            }
        }
        self.pools.insert(name.clone(), Pool { spec, deleting: false, before });
        Ok(())
    }

    pub fn scale(&mut self, name: &PoolName, count: usize) -> Result<(), PoolRefusal> {
        if count > MOST_NODES {
            return Err(PoolRefusal::Impossible(format!("a pool has at most {MOST_NODES} nodes")));
        }
        let mut pool = self.pool(name)?.clone();
        pool.spec.count = count;
        pool.deleting = false;
        self.pools.insert(name.clone(), pool);
        Ok(())
    }

    pub fn delete_pool(&mut self, name: &PoolName) -> Result<(), PoolRefusal> {
        self.scale(name, 0)?;
        self.pools.entry(name.clone()).and_modify(|pool| pool.deleting = true);
        self.machines
            .values_mut()
            .filter(|it| it.is_owed_to(name) && it.has_driver)
            .for_each(|it| it.status = MachineStatus::Retiring);
        Ok(())
    }

    /// Drops the pools that are being deleted, and whose last machine has gone.
    pub fn drop_deleted_pools(&mut self) {
        self.pools.retain(|name, pool| {
            !pool.deleting || self.machines.values().any(|it| it.is_owed_to(name))
        });
    }

    pub fn refresh(&mut self, name: &PoolName) -> Result<(), PoolRefusal> {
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
        self.set_status(host, MachineStatus::Retiring);
    }

    pub fn set_status(&mut self, host: &HostId, status: MachineStatus) {
        self.machines.entry(host.clone()).and_modify(|machine| machine.status = status);
    }
}
