//! A Kubernetes cluster: what it shows, whether that can be trusted, and the calls that change it.

mod connection;
mod convert;
pub mod drain;
mod gateway;
mod identity;
mod lease;
mod listeners;
pub mod node;
mod placement;
pub mod servers;
mod watch_cache;

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Chain, Context, Result, anyhow, bail};
use kube::Client;
use noderoll_engine::kube::{Snapshot, Topic};
use noderoll_engine::observed::ClusterError;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::{Semaphore, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::connection::{CONNECT_DEADLINE, Connection};
pub use self::connection::{KubeconfigArgs, Terminal};
pub use self::identity::cluster_uid;
pub use self::lease::LeaseClaim;
use self::listeners::{Changed, Listeners};
use crate::stamp::Stamp;
use crate::wake::Wake;

const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// This allows for the first listing of the largest cluster.
const LISTING_DEADLINE: Duration = Duration::from_secs(120);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// Each eviction takes a connection, and five hundred drains would open fifteen thousand.
const EVICTIONS_AT_ONCE: usize = 32;

/// A cache of one cluster that watches keep current, and a client for it.
///
/// The client is handed out only while the cache is complete and no other installation holds the
/// cluster's Lease, so nothing is changed in a cluster that is unseen or foreign. It keeps to the
/// context and the cluster that it first saw, whatever becomes of the kubeconfig.
pub struct Cluster {
    view: RwLock<View>,
    client: Mutex<Option<Client>>,
    /// This is as the kubeconfig has it, even if `client` has failed over to another server.
    connection: Mutex<Option<Connection>>,
    bypass: gateway::Bypass,
    context: OnceLock<String>,
    claim: Option<LeaseClaim>,
    changed: watch::Sender<()>,
    listeners: Listeners,
    wake: Arc<Wake>,
    evictions: Semaphore,
}

#[derive(Default)]
pub struct View {
    pub snapshot: Snapshot,
    /// This changes with anything about the Nodes that binds them to hosts.
    pub node_evidence: Stamp,
    listed: watch_cache::Listed,
    /// This is `None` until the cluster's Lease has been read.
    ownership: Option<lease::Ownership>,
    /// This says why the last attempt to watch the cluster failed.
    failure: Option<ClusterError>,
}

/// A cluster that is watched until this is dropped.
pub struct WatchedCluster {
    pub cluster: Arc<Cluster>,
    _task: AbortOnDropHandle<()>,
}

impl View {
    pub fn error(&self) -> Option<ClusterError> {
        match &self.ownership {
            Some(lease::Ownership::Theirs(holder)) => Some(ClusterError::Foreign(holder.clone())),
            Some(_) if self.listed.is_complete() => None,
            _ => Some(
                self.failure
                    .clone()
                    .unwrap_or_else(|| ClusterError::Unreachable("it has not answered yet".into())),
            ),
        }
    }
}

impl WatchedCluster {
    /// Without a `claim`, the cluster's Lease is not even read.
    pub fn start(access: KubeconfigArgs, claim: Option<LeaseClaim>, wake: Arc<Wake>) -> Self {
        let changed = watch::Sender::new(());
        let cluster = Arc::new(Cluster {
            view: RwLock::default(),
            client: Mutex::new(None),
            connection: Mutex::new(None),
            bypass: gateway::Bypass::default(),
            context: access.context.clone().map(OnceLock::from).unwrap_or_default(),
            claim,
            changed,
            listeners: Listeners::default(),
            wake,
            evictions: Semaphore::new(EVICTIONS_AT_ONCE),
        });
        let watcher = Arc::clone(&cluster);
        let task = tokio::spawn(async move {
            loop {
                let Err(cause) = watcher.follow(&access).await;
                let unreachable = || ClusterError::Unreachable(format!("{cause:#}"));
                let failure = cause.downcast_ref().cloned().unwrap_or_else(unreachable);
                watcher.update(|view| {
                    view.listed = Default::default();
                    view.ownership = None;
                    view.failure = Some(failure);
                });
                sleep(RECONNECT_PAUSE).await;
            }
        });
        Self { cluster, _task: AbortOnDropHandle::new(task) }
    }
}

impl Cluster {
    /// It does not queue behind a watch that is waiting for a pass to end, which would stall the thread.
    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.view.read_recursive()
    }

    pub fn client(&self) -> Result<Client> {
        if let Some(trouble) = self.view().error() {
            bail!("the cluster cannot be used: {trouble}");
        }
        self.client.lock().clone().context("the cluster has not answered yet")
    }

    /// Returns a client for a stream into a pod, which may be silent for long. The caller sets the
    /// deadline.
    pub fn streaming_client(&self) -> Result<Client> {
        self.client()?;
        self.connection.lock().as_ref().context("the cluster has not answered yet")?.client(None)
    }

    /// Waits until the first attempt to watch it has succeeded or failed.
    pub async fn await_sync(&self) -> Option<ClusterError> {
        let mut changes = self.changed.subscribe();
        let answered = |view: &View| {
            view.failure.is_some() || view.ownership.is_some() && view.listed.is_complete()
        };
        let _ = timeout(LISTING_DEADLINE, async {
            while !answered(&self.view()) && changes.changed().await.is_ok() {}
        })
        .await;
        self.view().error()
    }

    /// The kubeconfig is read anew each time, so that a renewed one is picked up. Its current
    /// context counts only the first time.
    fn connect(&self, access: &KubeconfigArgs) -> Result<Connection> {
        let selection = access.read()?.select(self.context().map(String::as_str))?;
        self.context.get_or_init(|| selection.context.clone());
        let terminal = if self.claim.is_some() { Terminal::Never } else { Terminal::IfThereIsOne };
        let mut connection = selection.connection(terminal)?;
        let mut kept = self.connection.lock();
        if let Some(earlier) = &*kept {
            connection.keep_login_of(earlier);
        }
        Ok(kept.insert(connection).clone())
    }

    async fn follow(&self, access: &KubeconfigArgs) -> Result<Infallible> {
        let connection = self.connect(access)?;
        connection.log_in().await?;
        let known = self.claim.as_ref().map(|claim| claim.servers.as_path());
        let connection = servers::choose(&connection, known).await;
        let for_watches = connection.client(None)?;
        let client = connection.client(Some(CALL_DEADLINE))?;
        let ended = async {
            self.require_same(&client).await?;
            *self.client.lock() = Some(client.clone());
            tokio::select! {
                ended = watch_cache::follow(self, &for_watches) => ended,
                ended = lease::keep(self, &client) => ended,
                never = servers::remember(&client, known) => match never {},
            }
        };
        ended.await.with_context(|| connection.url.to_string())
    }

    fn update(&self, change: impl FnOnce(&mut View)) {
        self.update_part(|view| {
            change(view);
            Changed::Anything
        });
    }

    fn update_part(&self, change: impl FnOnce(&mut View) -> Changed) {
        // Waiting for a decision to release the view must not hold up other tasks on this thread.
        let mut view =
            self.view.try_write().unwrap_or_else(|| block_in_place(|| self.view.write()));
        let changed = change(&mut view);
        if view.error().is_none() {
            view.failure = None;
        }
        drop(view);
        if !matches!(&changed, Changed::Topics(topics) if topics.is_empty()) {
            self.listeners.notify(&changed);
            self.changed.send_replace(());
            self.wake.for_a_pass();
        }
        let Changed::Topics(topics) = changed else { return };
        for topic in &topics {
            if let Topic::Node(node) = topic {
                self.wake.for_node(node);
            }
        }
    }
}

/// Returns the server's own message, or else the root cause. kube's errors repeat their causes at
/// every level.
pub fn root_message(error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
    let status = Chain::new(error).find_map(|error| match error.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 401 => Some(format!(
            "{}; the kubeconfig's credentials have expired, or are for another cluster",
            status.message
        )),
        Some(kube::Error::Api(status)) => Some(status.message.clone()),
        _ => None,
    });
    anyhow!(
        status.or_else(|| Chain::new(error).last().map(ToString::to_string)).unwrap_or_default()
    )
}

/// Cuts a call's error down to its [`root_message`].
pub trait Concise<T> {
    fn concise(self) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> Concise<T> for Result<T, E> {
    fn concise(self) -> Result<T> {
        self.map_err(|cause| root_message(&cause))
    }
}

/// Counts a call as done if its object [`is_superseded`].
pub fn ignore_superseded<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(cause) if !is_superseded(&cause) => Err(cause),
        _ => Ok(()),
    }
}

/// Returns whether the object is gone, or is no longer the one that a precondition named.
pub fn is_superseded(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409))
}
