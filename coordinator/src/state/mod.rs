//! What the leader keeps in memory: a cache of the store, and what it has observed since it
//! started.

mod cache;
mod infrastructure;
mod mark_notes;
mod open_calls;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::join_all;
use noderoll_engine::ClusterName;
use noderoll_engine::spec::ClusterSpec;
use tokio::sync::{Mutex, MutexGuard};

pub use self::cache::{Cache, Change};
pub use self::infrastructure::Infrastructure;
pub use self::mark_notes::MarkNotes;
use crate::kubernetes::{Cluster, WatchedCluster};
use crate::wake::Wake;

pub type Clusters = BTreeMap<ClusterName, Registered>;

/// A registered cluster. It is watched until the last clone of this is dropped.
#[derive(Clone)]
pub struct Registered {
    pub spec: Arc<ClusterSpec>,
    pub watched: Arc<WatchedCluster>,
}

impl Registered {
    pub fn cluster(&self) -> &Cluster {
        &self.watched.cluster
    }

    /// Whether the watcher has settled on a context or a UID that the spec lacks.
    pub fn has_new_pin(&self) -> bool {
        let (spec, cluster) = (&self.spec, self.cluster());
        (spec.context.as_ref(), spec.uid.as_ref()) != (cluster.context(), cluster.uid())
    }

    /// Returns it with the watcher's context and UID in its spec.
    pub fn pinned(&self) -> Self {
        let (context, uid) = (self.cluster().context().cloned(), self.cluster().uid().cloned());
        let spec = ClusterSpec { context, uid, ..(*self.spec).clone() };
        Self { spec: Arc::new(spec), watched: Arc::clone(&self.watched) }
    }
}

/// A shared handle to the [`Cache`]. One lock covers all of it, so commands and reconciliations
/// never overlap.
#[derive(Clone)]
pub struct State {
    cache: Arc<Mutex<Cache>>,
    pub wake: Arc<Wake>,
    clusters: Arc<parking_lot::Mutex<Clusters>>,
}

impl State {
    pub fn new(cache: Cache) -> Self {
        let (wake, clusters) = (Arc::clone(&cache.wake), Arc::clone(&cache.clusters));
        Self { wake, clusters, cache: Arc::new(Mutex::new(cache)) }
    }

    pub async fn lock(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().await
    }

    pub fn clusters(&self) -> Clusters {
        self.clusters.lock().clone()
    }

    /// Waits for each cluster's first listing, which may still be under way just after a start.
    pub async fn synced_clusters(&self) -> Clusters {
        let clusters = self.clusters();
        join_all(clusters.values().map(|registered| registered.cluster().await_sync())).await;
        clusters
    }

    pub fn registered(&self, name: &ClusterName) -> Result<Registered> {
        let found = self.clusters.lock().get(name).cloned();
        found.with_context(|| format!("cluster {name} is not registered"))
    }
}
