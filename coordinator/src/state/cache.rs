//! The cache, and the one way to change both it and the store.

use std::sync::Arc;

use anyhow::Result;
use noderoll_engine::reconcile::Standing;
use noderoll_engine::registry::PoolRegistry;
use noderoll_engine::run::Run;
use parking_lot::Mutex;

use super::{Clusters, Infrastructure};
use crate::store::{Setting, Store, Write};
use crate::wake::Wake;

/// Commands and jobs edit a copy of what they change and pass it to [`Cache::commit`], so they
/// never act on anything that is not stored. Only the reconciler edits in place, and stores
/// afterwards.
pub struct Cache {
    pub infra: Infrastructure,
    /// Every run, the oldest first.
    pub runs: Vec<Run>,
    /// What the reconciler has last decided.
    pub standing: Standing,
    /// A command has changed the runs since then.
    pub is_outdated: bool,
    /// The store refused the reconciler's last write, so the cache is ahead of it and no job may
    /// start.
    pub unsaved: bool,
    store: Store,
    pub(super) wake: Arc<Wake>,
    /// A copy of `infra.clusters`, so that a job need not wait for a pass to find its cluster.
    pub(super) clusters: Arc<Mutex<Clusters>>,
}

/// All that one transaction changes.
#[derive(Default)]
pub struct Change {
    pub writes: Vec<Write>,
    /// This replaces the pool registry. Only the rows that differ are written.
    pub registry: Option<PoolRegistry>,
    /// These clusters are registered or replaced.
    pub clusters: Clusters,
}

impl Change {
    pub fn of_registry(mut registry: PoolRegistry, writes: Vec<Write>) -> Self {
        registry.drop_deleted_pools();
        Self { writes, registry: Some(registry), ..Self::default() }
    }
}

impl From<Vec<Write>> for Change {
    fn from(writes: Vec<Write>) -> Self {
        Self { writes, ..Self::default() }
    }
}

impl Cache {
    pub fn new(infra: Infrastructure, runs: Vec<Run>, store: Store, wake: Arc<Wake>) -> Self {
        Self {
            clusters: Arc::new(Mutex::new(infra.clusters.clone())),
            infra,
            runs,
            standing: Standing::default(),
            is_outdated: true,
            unsaved: false,
            store,
            wake,
        }
    }

    /// Stores the change, applies it and wakes the reconciler. If the store refuses, nothing
    /// changes.
    pub async fn commit(&mut self, change: impl Into<Change>) -> Result<()> {
        let Change { mut writes, registry, clusters } = change.into();
        if let Some(registry) = &registry {
            writes.extend(Write::between(&self.infra.registry, registry)?);
        }
        for (name, registered) in &clusters {
            writes.push(Write::Cluster(name.clone(), Box::new((*registered.spec).clone())));
        }
        self.store.commit(&writes).await?;

        writes.into_iter().for_each(|write| self.apply(write));
        if let Some(registry) = registry {
            self.infra.registry = registry;
        }
        for (name, registered) in clusters {
            registered.cluster().enable_lease();
            self.infra.clusters.insert(name, registered);
        }
        self.clusters.lock().clone_from(&self.infra.clusters);
        self.wake.for_a_pass();
        Ok(())
    }

    fn apply(&mut self, write: Write) {
        self.is_outdated |= matches!(write, Write::Rollout(_) | Write::DeleteRollout(_));
        let Self { infra, runs, .. } = self;
        match write {
            Write::Host(host, key) => {
                infra.keys.insert(host.id.clone(), key);
                infra.hosts.insert(host.id.clone(), *host);
            }
            Write::DeleteHost(host) => {
                infra.hosts.remove(&host);
                infra.keys.remove(&host);
                infra.marks.retain(|(marked, _)| *marked != host);
            }
            Write::Mark(host, mark) => drop(infra.marks.insert((host, mark))),
            Write::Unmark(host, mark) => drop(infra.marks.remove(&(host, mark))),
            Write::DeleteCluster(name) => drop(infra.clusters.remove(&name)),
            Write::Rollout(run) => {
                let mut namesakes = runs.iter_mut().filter(|it| it.meta.name == run.meta.name);
                match namesakes.rfind(|it| it.meta.id() == run.meta.id()) {
                    Some(old) => *old = *run,
                    None => runs.push(*run),
                }
            }
            Write::DeleteRollout(id) => runs.retain(|run| run.meta.id() != id),
            Write::Setting(Setting::Redirect, list) => {
                infra.redirect = list.split(',').map(str::to_owned).collect();
            }
            // `commit` applies these from the other fields of the `Change`.
            Write::Cluster(..) | Write::PoolRegistry { .. } => {}
            // Only the reconciler writes one operation, which it has already changed in place.
            Write::Operation(..) => {}
            // The cache does not hold these.
            Write::Token(_)
            | Write::DeleteToken(_)
            | Write::User(..)
            | Write::DeleteUser(_)
            | Write::Event(_)
            | Write::Audit(_)
            | Write::Log { .. }
            | Write::LocalStep(..)
            | Write::SavedSettings(..)
            | Write::ForgetSavedSettings
            | Write::Setting(..) => {}
        }
    }
}
