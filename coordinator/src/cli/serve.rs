//! `serve`: stand by, take the lead, and serve until told to stop or deposed.

use std::fs::DirBuilder;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf, absolute};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use noderoll_engine::HumanDuration;
use noderoll_proto::terminal::remark;
use noderoll_proto::{Address, Exit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tonic::transport::server::TcpIncoming;

use super::positive;
use crate::kubernetes::KubeconfigArgs;
use crate::paths::Paths;
use crate::process::DATABASE_VARIABLE;
use crate::service::{Coordinator, Settings};
use crate::store::{IfLeaderExists, Store, Url};
use crate::{admin_file, api, metrics};

const RESIGN_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    storage: Storage,
    /// The address on which agents and the CLI connect
    #[arg(long, value_name = "ADDR:PORT", default_value = "0.0.0.0:7443")]
    listen: SocketAddr,
    /// A name or address by which other machines reach this one
    #[arg(long, value_name = "HOST")]
    advertise: Vec<Address>,
    /// Other coordinators on the same database, to list in admin.yaml and give to new machines
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    peer: Vec<Address>,
    /// Register this kubeconfig's cluster under the name "default"
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use. The default is the one that was current at the first start
    #[arg(long, value_name = "NAME", requires = "kubeconfig")]
    context: Option<String>,
    /// The directory of the hooks that have `runOn: Coordinator`
    #[arg(long, value_name = "DIR", default_value = "/etc/noderoll/hooks")]
    hooks_dir: PathBuf,
    /// How long the certificates of agents and users last. They are renewed at half that time
    #[arg(long, value_name = "TIME", default_value = "8760h", value_parser = positive)]
    certificate_lifetime: HumanDuration,
    /// Serve /metrics at this address, over plain HTTP
    #[arg(long, value_name = "ADDR:PORT")]
    metrics_listen: Option<SocketAddr>,
    /// A file with a webhook URL, such as Slack's, to notify when a rollout's state changes
    #[arg(long, value_name = "FILE")]
    webhook_file: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Storage {
    /// The directory for admin.yaml, drivers' files and, without --database, the SQLite database
    #[arg(long, value_name = "DIR", default_value = "/var/lib/noderoll")]
    data_dir: PathBuf,
    /// A PostgreSQL URL. If it has a password, use the variable, since other users can see
    /// arguments
    #[arg(long, value_name = "URL", env = DATABASE_VARIABLE, hide_env_values = true)]
    database: Option<String>,
}

impl Storage {
    pub fn prepare(&self) -> Result<(PathBuf, Option<Url>)> {
        let database =
            self.database.as_deref().filter(|url| !url.is_empty()).map(Url::parse).transpose();
        let database = database
            .map_err(|cause| Exit::BadInput.because(cause.context("the database's URL is bad")))?;
        let data = absolute(&self.data_dir)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&data)
            .with_context(|| format!("cannot make {}", data.display()))?;
        // A volume that belongs to another user cannot be changed, and is still fit to use.
        make_private(&data).unwrap_or_else(|cause| {
            remark(format!("warning: cannot close {} to other users: {cause}", data.display()))
        });
        Ok((data, database))
    }
}

/// Closes a directory that someone else made, unless it is meant to be shared, as /tmp is.
fn make_private(directory: &Path) -> std::io::Result<()> {
    const STICKY: u32 = 0o1000;
    let mode = std::fs::metadata(directory)?.permissions().mode();
    if mode & 0o077 != 0 && mode & STICKY == 0 {
        std::fs::set_permissions(directory, PermissionsExt::from_mode(mode & !0o077))?;
    }
    Ok(())
}

impl Serve {
    pub async fn run(self) -> Result<Exit> {
        let kubeconfig = self.kubeconfig.as_ref().map(absolute).transpose()?;
        let access = KubeconfigArgs { kubeconfig, context: self.context.clone() };
        // The current context is not checked here, since the store may have pinned another.
        match (&access.kubeconfig, &access.context) {
            (None, _) => Ok(()),
            (Some(_), None) => access.read().map(drop),
            (Some(_), Some(_)) => access.select().map(drop),
        }
        .map_err(|cause| Exit::BadInput.because(cause))?;
        let webhook = self.webhook_file.as_deref().map(webhook).transpose();
        let webhook = webhook.map_err(|cause| Exit::BadInput.because(cause))?;
        let (data, database) = self.storage.prepare()?;
        // Each host takes a file descriptor, and a shell's usual limit is 1,024.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let listening = Some(self.listen)
            .filter(|listen| !listen.ip().is_unspecified())
            .map(|listen| listen.to_string());
        let own = self.advertised(self.listen.port()).next().or(listening);
        let settings = Settings {
            paths: Paths::new(data.clone(), absolute(&self.hooks_dir)?)?,
            unadvertised: own.is_none().then_some(self.listen),
            addresses: own.into_iter().chain(self.peer.iter().map(ToString::to_string)).collect(),
            access,
            certificate_lifetime: self.certificate_lifetime,
            webhook,
        };
        let leader = metrics::Leader::default();
        if let Some(address) = self.metrics_listen {
            let listener = TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address}"))?;
            tokio::spawn(axum::serve(listener, metrics::router(Arc::clone(&leader))).into_future());
        }

        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut stopped = pin!(async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        });
        if let Some(url) = &database {
            tokio::select! {
                checked = Store::require_usable(url) => checked?,
                () = &mut stopped => return Ok(Exit::Done),
            }
            // This process may stay a standby for ever, so systemd must not wait for it to lead.
            sd_notify::notify(&[NotifyState::Ready])?;
        }
        let store = tokio::select! {
            store = Store::open(&data, database.as_ref(), IfLeaderExists::StandBy) => store?,
            () = &mut stopped => return Ok(Exit::Done),
        };
        // Nothing needs winding down: every intent is in the store before it is acted on.
        let served = tokio::select! {
            served = store.while_leading(self.lead(store.clone(), settings, &leader)) => served,
            () = store.keep_leading() => return Err(restart()),
            () = &mut stopped => Ok(()),
        };
        // If this fails, a standby takes over once the lease has expired.
        let _ = timeout(RESIGN_DEADLINE, store.resign(0)).await;
        served.map(|()| Exit::Done)
    }

    async fn lead(&self, store: Store, settings: Settings, leader: &metrics::Leader) -> Result<()> {
        let coordinator = Arc::new(Coordinator::open(store, settings).await?);
        leader.get_or_init(|| Arc::clone(&coordinator));
        let incoming = TcpIncoming::bind(self.listen)
            .with_context(|| format!("cannot listen on {}", self.listen))?
            .with_nodelay(Some(true));
        let mut local = incoming.local_addr()?;
        if local.ip().is_unspecified() {
            local.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let others = self.advertised(local.port()).chain(self.peer.iter().map(ToString::to_string));
        let mut addresses: Vec<_> = [local.to_string()].into_iter().chain(others).collect();
        addresses.dedup();
        let admin = coordinator.paths.data.join(admin_file::NAME);
        coordinator.write_admin_file(&admin, addresses).await?;

        tracing::info!(
            "listening on {}; export NODEROLL_CONFIG={}",
            incoming.local_addr()?,
            admin.display()
        );
        sd_notify::notify(&[NotifyState::Ready])?;
        let names: Vec<_> =
            self.advertise.iter().map(|address| address.host().to_owned()).collect();
        tokio::select! {
            served = api::serve(Arc::clone(&coordinator), incoming, &names) => served,
            never = coordinator.reconciler.run() => match never {},
            never = coordinator.survey_power() => match never {},
        }
    }

    fn advertised(&self, port: u16) -> impl Iterator<Item = String> {
        self.advertise.iter().map(move |address| address.clone().with_port(port).to_string())
    }
}

fn webhook(file: &Path) -> Result<reqwest::Url> {
    let read = || {
        let url: reqwest::Url =
            std::fs::read_to_string(file)?.trim_start_matches('\u{feff}').trim().parse()?;
        ensure!(matches!(url.scheme(), "http" | "https"), "it does not begin with https://");
        Ok(url)
    };
    read().with_context(|| format!("cannot read a URL in {}", file.display()))
}

/// Replaces this process, which is the surest way to drop all that the old leader knew and was
/// doing.
fn restart() -> anyhow::Error {
    tracing::warn!("the leader lease is lost; starting again as a standby");
    let mut words = std::env::args_os();
    let failure = std::process::Command::new(words.next().unwrap_or_default()).args(words).exec();
    anyhow::Error::from(failure).context("cannot start again")
}
