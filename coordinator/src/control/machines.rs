//! The record of machines, which is written before a driver acts.

use anyhow::{Context, Result, ensure};
use noderoll_engine::pools::{Actor, Estate, Machine, Source, Standing};
use noderoll_engine::{HostId, Span};

use super::{Clusters, Control};
use crate::drivers::Driver;
use crate::drivers::bootstrap::Bootstrap;
use crate::drivers::secrets::Secrets;
use crate::store::Write;

impl Control {
    pub async fn machine(&self, host: &HostId) -> Option<Machine> {
        self.state.lock().await.fleet.estate.machines.get(host).cloned()
    }

    /// In place of what an earlier attempt left on record.
    pub async fn record_machine(&self, host: &HostId, machine: &Machine) -> Result<()> {
        let mut state = self.state.lock().await;
        let mut estate = state.fleet.estate.clone();
        estate.machines.insert(host.clone(), machine.clone());
        self.settle(&mut state, estate, Vec::new()).await
    }

    pub async fn set_standing(&self, host: &HostId, standing: Standing) -> Result<()> {
        let mut state = self.state.lock().await;
        let mut estate = state.fleet.estate.clone();
        estate.set_standing(host, standing);
        self.settle(&mut state, estate, Vec::new()).await
    }

    /// A host that was only lent keeps its identity, and is a spare again.
    pub async fn strike_off(&self, host: &HostId) -> Result<()> {
        let mut state = self.state.lock().await;
        let mut estate = state.fleet.estate.clone();
        match estate.machines.remove(host) {
            Some(machine) if machine.is_made || machine.standing == Standing::Revoked => {
                self.forget(&mut state, host, &Actor::default()).await
            }
            _ => self.settle(&mut state, estate, Vec::new()).await,
        }
    }

    /// With the machine's credential as it is now.
    pub async fn driver_for(&self, machine: &Machine) -> Result<Driver> {
        let state = self.state.lock().await;
        let (estate, clusters) = (state.fleet.estate.clone(), state.fleet.clusters.clone());
        drop(state);
        self.driver_in(machine, &estate, &clusters).await
    }

    pub(super) async fn driver_in(
        &self,
        machine: &Machine,
        estate: &Estate,
        clusters: &Clusters,
    ) -> Result<Driver> {
        let read =
            async |name| match &estate.credentials.get(name).context("it has been deleted")?.source
            {
                Source::File(path) => Secrets::from_file(path),
                Source::Secret(cluster) => {
                    let registered =
                        clusters.get(cluster).context("its cluster is not registered")?;
                    Secrets::from_secret(registered.cluster().client()?, name).await
                }
            };
        let secrets = match &machine.made_as.credential {
            Some(name) => {
                read(name).await.with_context(|| format!("cannot read credential {name}"))?
            }
            None => Secrets::default(),
        };
        Driver::new(
            &estate.driver(&machine.made_as.driver)?.spec,
            machine,
            secrets,
            &self.paths.data,
        )
    }

    /// How a new machine enrols as `host`, once and within `ttl`.
    pub async fn bootstrap(
        &self,
        host: &HostId,
        machine: &Machine,
        ttl: Span,
    ) -> Result<Bootstrap> {
        let (token, stored) = self.new_token(ttl, None, Some(host.clone()))?;
        let bootstrap = Bootstrap::new(machine, self.address_for_machines().await?, &token)?;
        self.store.commit(vec![Write::Token(stored)]).await.map(|()| bootstrap)
    }

    pub(super) async fn address_for_machines(&self) -> Result<String> {
        let redirect = self.state.lock().await.fleet.redirect.clone();
        let addresses = if redirect.is_empty() { &self.addresses } else { &redirect };
        ensure!(!addresses.is_empty(), "a new machine would not know the coordinator's address");
        Ok(addresses.join(","))
    }
}
