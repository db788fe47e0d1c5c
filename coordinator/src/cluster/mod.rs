//! A Kubernetes cluster: what it shows, whether that can be trusted, and the calls that change it.

mod convert;
pub mod drain;
mod lease;
mod listeners;
mod mirror;
pub mod node;
pub mod servers;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use noderoll_engine::cluster::Snapshot;
use noderoll_engine::world::Trouble;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub use self::lease::Claim;
use self::listeners::{Changed, Listeners};

const CALL_DEADLINE: Duration = Duration::from_secs(30);
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// For the first lists of the largest cluster.
const LISTING_DEADLINE: Duration = Duration::from_secs(120);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// Each takes a connection, and five hundred drains would open fifteen thousand.
const EVICTIONS_AT_ONCE: usize = 32;

/// Where a cluster's address and credentials are, as kubectl's flags would say.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Access {
    /// By default the files in KUBECONFIG, or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// By default the kubeconfig's current context
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

pub struct Cluster {
    view: RwLock<View>,
    client: Mutex<Option<Client>>,
    /// As the kubeconfig has it, whichever server `client` goes to.
    config: Mutex<Option<Config>>,
    claim: Option<Claim>,
    changed: watch::Sender<()>,
    listeners: Listeners,
    also_wakes: Arc<Notify>,
    evictions: Semaphore,
}

#[derive(Default)]
pub struct View {
    pub snapshot: Snapshot,
    listed: mirror::Listed,
    /// `None` until the cluster's Lease has been read.
    ownership: Option<lease::Ownership>,
    /// Why the last attempt to watch it failed.
    failure: Option<String>,
}

/// A cluster that is watched for as long as this is kept.
pub struct Watched {
    pub cluster: Arc<Cluster>,
    _task: AbortOnDropHandle<()>,
}

impl View {
    pub fn trouble(&self) -> Option<Trouble> {
        match &self.ownership {
            Some(lease::Ownership::Theirs(holder)) => Some(Trouble::Foreign(holder.clone())),
            Some(_) if self.listed.is_complete() => None,
            _ => Some(Trouble::Away(
                self.failure.clone().unwrap_or_else(|| "it has not answered yet".into()),
            )),
        }
    }
}

impl Watched {
    /// Without a `claim`, the cluster's Lease is not even read.
    pub fn start(access: Access, claim: Option<Claim>, also_wakes: Arc<Notify>) -> Self {
        let changed = watch::Sender::new(());
        let cluster = Arc::new(Cluster {
            view: RwLock::default(),
            client: Mutex::new(None),
            config: Mutex::new(None),
            claim,
            changed,
            listeners: Listeners::default(),
            also_wakes,
            evictions: Semaphore::new(EVICTIONS_AT_ONCE),
        });
        let watcher = Arc::clone(&cluster);
        let task = tokio::spawn(async move {
            loop {
                let Err(cause) = watcher.follow(&access).await;
                let failure = Some(format!("{cause:#}"));
                watcher.update(|view| {
                    (view.listed, view.ownership, view.failure) =
                        (Default::default(), None, failure)
                });
                sleep(RECONNECT_PAUSE).await;
            }
        });
        Self { cluster, _task: AbortOnDropHandle::new(task) }
    }
}

impl Cluster {
    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.view.read()
    }

    /// For writing. It is handed out only while the cluster is ours and in sight.
    pub fn client(&self) -> Result<Client> {
        self.view()
            .trouble()
            .map_or(Ok(()), |trouble| Err(anyhow!("the cluster cannot be used: {trouble}")))?;
        self.client.lock().clone().context("the cluster has not answered yet")
    }

    /// Waits until the first attempt to watch it has succeeded or failed.
    pub async fn first_answer(&self) -> Option<Trouble> {
        let mut changes = self.changed.subscribe();
        let answered = |view: &View| {
            view.failure.is_some() || view.ownership.is_some() && view.listed.is_complete()
        };
        let _ = timeout(LISTING_DEADLINE, async {
            while !answered(&self.view()) && changes.changed().await.is_ok() {}
        })
        .await;
        self.view().trouble()
    }

    /// The kubeconfig is read anew each time, so that a renewed one is picked up.
    async fn follow(&self, access: &Access) -> Result<Infallible> {
        let mut config = access.load().await?;
        // kube would retry a refused eviction silently, many times over.
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_DEADLINE);
        *self.config.lock() = Some(config.clone());
        let known = self.claim.as_ref().map(|claim| claim.servers.as_path());
        let mut config = servers::choose(&config, known).await;
        let for_watches = Client::try_from(config.clone())?;
        config.read_timeout = Some(CALL_DEADLINE);
        let url = config.cluster_url.to_string();
        let client = Client::try_from(config)?;
        *self.client.lock() = Some(client.clone());
        let ended = tokio::select! {
            ended = mirror::follow(self, &for_watches) => ended,
            ended = lease::keep(self, &client) => ended,
            never = servers::remember(&client, known) => match never {},
        };
        ended.context(url)
    }

    fn update(&self, change: impl FnOnce(&mut View)) {
        self.update_part(|view| {
            change(view);
            Changed::Anything
        });
    }

    fn update_part(&self, change: impl FnOnce(&mut View) -> Changed) {
        // A decision that is reading it holds up no other task on this thread.
        let mut view =
            self.view.try_write().unwrap_or_else(|| block_in_place(|| self.view.write()));
        let changed = change(&mut view);
        if view.trouble().is_none() {
            view.failure = None;
        }
        drop(view);
        if !matches!(&changed, Changed::Topics(topics) if topics.is_empty()) {
            self.listeners.tell(&changed);
            self.changed.send_replace(());
            self.also_wakes.notify_one();
        }
    }
}

impl Access {
    pub async fn load(&self) -> Result<Config> {
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let name = self
            .kubeconfig
            .as_ref()
            .map_or("the kubeconfig".into(), |path| path.display().to_string());
        let file = file.map_err(|cause| match cause {
            // The parser's own message would quote the file, which holds a key.
            kube::config::KubeconfigError::Parse(_) => {
                anyhow!("{name} is not a kubeconfig; check it with `kubectl config view`")
            }
            other => anyhow!("{other}"),
        })?;
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        Config::from_custom_kubeconfig(file, &options)
            .await
            .map_err(|cause| anyhow!("cannot use {name}: {cause}"))
    }
}

/// The server's own words, or else the root cause. kube's errors repeat their causes at every level.
pub fn plainly(error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
    let chain = || std::iter::successors(Some(error), |error| error.source());
    let status = chain().find_map(|error| match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.message.clone()),
        _ => None,
    });
    anyhow!(status.or_else(|| chain().last().map(ToString::to_string)).unwrap_or_default())
}

/// Whether the object is gone, or is no longer the one that a precondition named.
pub fn is_superseded(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409))
}
