//! Making a machine and deleting one, so that no crash leaks it or makes it twice.

use anyhow::{Context, Result, ensure};
use noderoll_engine::registry::{Actor, CredentialSource, Machine, MachineStatus, PoolRegistry};
use noderoll_engine::{CredentialName, HostId, HumanDuration, Wait};
use tokio::time::timeout;

use super::{Executor, JobContext};
use crate::drivers::bootstrap::Bootstrap;
use crate::drivers::secrets::Secrets;
use crate::drivers::{self, Driver};
use crate::state::{Cache, Change, Clusters};
use crate::store::{StoredToken, Write, audit};

impl JobContext {
    pub(super) async fn provision(&self, machine: &Machine) -> Result<()> {
        let record = |registry: &mut PoolRegistry| {
            drop(registry.machines.insert(self.host.clone(), machine.clone()))
        };
        if !machine.has_driver {
            return self.edit_registry(record).await;
        }
        ensure!(
            self.begins_here(&self.id).await,
            "another coordinator began to make it, and has its driver's files; check for the machine by hand"
        );
        let driver = self.driver(machine).await?;
        let log = self.log_writer("driver", "its driver");
        if driver.was_tried_before(&self.id) {
            driver
                .delete(&log)
                .await
                .context("what an earlier attempt left could not be deleted")?;
            self.delete_machine_record().await?;
        }
        self.edit_registry(record).await?;
        let limit = driver.timeout();
        let bootstrap = self.bootstrap(machine, limit.plus(limit)).await?;
        driver.create(&self.id, &bootstrap, &log).await?;
        self.waiting(Wait::For("its agent to enrol".into()));
        let enrolled =
            timeout(limit.duration(), self.executor.agents.next_session(&self.host)).await;
        enrolled.map(drop).ok().with_context(|| {
            format!(
                "it runs, but no agent enrolled from it within {limit}; \
                 check that it runs the enrolment script, and can reach the coordinator"
            )
        })
    }

    pub(super) async fn destroy(&self, or_revoke: bool) -> Result<()> {
        let Executor { state, paths, .. } = &*self.executor;
        let log = self.log_writer("driver", "its driver");
        let machine = state.lock().await.infra.registry.machines.get(&self.host).cloned();
        let Some(machine) = machine else { return Ok(()) };
        // A host that its driver cannot stop may come back, and must then be cleaned.
        if !machine.has_driver || or_revoke && machine.generic_address().is_some() {
            return self.set_status(MachineStatus::Revoked).await;
        }
        // Without its files, a driver would find nothing to delete, and the machine would be
        // leaked.
        let files = drivers::directory(&paths.data, &machine);
        let lacks_its_files = machine.status == MachineStatus::Member
            && state.lock().await.infra.hosts.contains_key(&self.host)
            && !files.exists();
        ensure!(
            or_revoke || !lacks_its_files,
            "{} is missing; copy it from the coordinator that made the machine",
            files.display()
        );
        if lacks_its_files {
            return self.set_status(MachineStatus::Revoked).await;
        }
        self.set_status(MachineStatus::Retiring).await?;
        match async { self.driver(&machine).await?.delete(&log).await }.await {
            Err(cause) if or_revoke => {
                log(&format!(
                    "The machine could not be deleted ({cause:#}), and is revoked instead.\n"
                ));
                self.set_status(MachineStatus::Revoked).await
            }
            deleted => deleted,
        }
    }

    /// A host that no driver made keeps its identity, and is a spare again.
    pub(super) async fn delete_machine_record(&self) -> Result<()> {
        let mut cache = self.executor.state.lock().await;
        let mut registry = cache.infra.registry.clone();
        match registry.machines.remove(&self.host) {
            Some(machine) if machine.has_driver || machine.status == MachineStatus::Revoked => {
                self.executor.revoke_host(&mut cache, &self.host, &Actor::default()).await
            }
            _ => cache.commit(Change::of_registry(registry, Vec::new())).await,
        }
    }

    async fn set_status(&self, status: MachineStatus) -> Result<()> {
        self.edit_registry(|registry| registry.set_status(&self.host, status)).await
    }

    async fn edit_registry(&self, edit: impl FnOnce(&mut PoolRegistry)) -> Result<()> {
        let mut cache = self.executor.state.lock().await;
        let mut registry = cache.infra.registry.clone();
        edit(&mut registry);
        cache.commit(Change::of_registry(registry, Vec::new())).await
    }

    async fn driver(&self, machine: &Machine) -> Result<Driver> {
        let state = &self.executor.state;
        // After a restart, the cluster that holds the credential may not have been listed yet.
        let clusters = state.synced_clusters().await;
        let registry = state.lock().await.infra.registry.clone();
        self.executor.driver(machine, &registry, &clusters).await
    }

    /// Returns what lets a new machine enroll as this job's host, once and within `ttl`.
    async fn bootstrap(&self, machine: &Machine, ttl: HumanDuration) -> Result<Bootstrap> {
        let Executor { store, authority, .. } = &*self.executor;
        let (token, stored) =
            StoredToken::generate(&authority.fingerprint(), ttl, None, Some(self.host.clone()))?;
        let bootstrap =
            Bootstrap::new(machine, self.executor.address_for_machines().await?, &token)?;
        store.commit(&[Write::Token(stored)]).await.map(|()| bootstrap)
    }
}

impl Executor {
    /// Returns the machine's driver, with the values that its credential has now.
    pub async fn driver(
        &self,
        machine: &Machine,
        registry: &PoolRegistry,
        clusters: &Clusters,
    ) -> Result<Driver> {
        let credential = machine.template_spec.credential.as_ref();
        let secrets = self.secrets(credential, registry, clusters).await?;
        let spec = &registry.driver(&machine.template_spec.driver)?.spec;
        Driver::new(spec, machine, secrets, &self.paths.data)
    }

    pub(super) async fn secrets(
        &self,
        credential: Option<&CredentialName>,
        registry: &PoolRegistry,
        clusters: &Clusters,
    ) -> Result<Secrets> {
        let Some(name) = credential else { return Ok(Secrets::default()) };
        let read = async {
            let known = registry.credentials.get(name);
            match &known.context("it is not set, or has been deleted")?.source {
                CredentialSource::File(path) => Secrets::from_file(path),
                CredentialSource::Secret(cluster) => {
                    let cluster = clusters.get(cluster).context("its cluster is not registered")?;
                    Secrets::from_secret(cluster.cluster().client()?, name).await
                }
            }
        };
        read.await.with_context(|| format!("cannot read credential {name}"))
    }

    pub async fn address_for_machines(&self) -> Result<String> {
        let redirect = self.state.lock().await.infra.redirect.clone();
        let addresses = if redirect.is_empty() { &self.addresses } else { &redirect };
        ensure!(!addresses.is_empty(), "a new machine would not know the coordinator's address");
        Ok(addresses.join(","))
    }

    /// Deletes the host's identity and its machine's record, and closes its session.
    pub async fn revoke_host(&self, cache: &mut Cache, host: &HostId, actor: &Actor) -> Result<()> {
        let mut writes = vec![Write::DeleteHost(host.clone())];
        if let Some(known) = cache.infra.hosts.get(host) {
            let message = format!("revoked the identity of host {host}");
            writes.push(audit(actor, "", &known.facts.hostname, message));
        }
        let mut registry = cache.infra.registry.clone();
        registry.machines.remove(host);
        cache.commit(Change::of_registry(registry, writes)).await?;
        self.agents.close(host, None);
        Ok(())
    }
}
