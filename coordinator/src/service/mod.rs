//! What operators and hosts can ask of the leader, apart from how the request arrives.
//!
//! A command locks the cache, lets the engine decide on a copy, and commits the result together
//! with an audit entry. It starts no work itself: the reconciler does that.

mod apply;
mod authority;
mod commands;
mod deletion;
mod diagnosis;
mod documents;
mod enrollment;
mod etcd;
mod labels;
mod names;
mod overview;
mod pool_views;
mod pools;
mod power;
mod preflight;
mod previews;
mod reason;
mod refusals;
mod report;
mod requests;
mod schedules;
mod sessions;
mod survey;
mod tokens;
mod uncordon;
mod users;
mod views;
mod why;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use noderoll_engine::commands::RunRefusal;
use noderoll_engine::draft::DraftRefusal;
use noderoll_engine::registry::{PoolRefusal, PoolRegistry};
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::{ClusterName, HumanDuration};
use noderoll_proto::Exit;

use crate::admin_file;
use crate::agents::{AgentSessions, ArtifactCache, ReleaseCache};
use crate::jobs::Executor;
use crate::kubernetes::{KubeconfigArgs, LeaseClaim, WatchedCluster};
use crate::notify::Notifier;
use crate::paths::Paths;
use crate::pki::Authority;
use crate::reconciler::Reconciler;
use crate::sealing::Sealer;
use crate::state::{Cache, Clusters, Infrastructure, MarkNotes, Registered, State};
use crate::store::{Contents, Setting, Store, Write};
use crate::users::Users;
use crate::wake::Wake;

/// The leader's parts, put together. It exists only in the process that holds the leader lease.
pub struct Coordinator {
    pub authority: Authority,
    pub users: Users,
    pub paths: Paths,
    pub store: Store,
    pub state: State,
    pub agents: Arc<AgentSessions>,
    pub executor: Arc<Executor>,
    pub reconciler: Reconciler,
    unadvertised: Option<SocketAddr>,
}

pub struct Settings {
    pub paths: Paths,
    pub addresses: Vec<String>,
    /// Where it listens, if that is on every address and it was not told which one others use.
    pub unadvertised: Option<SocketAddr>,
    /// If this has a kubeconfig, it registers the cluster `default`, whose other settings are kept.
    pub access: KubeconfigArgs,
    pub certificate_lifetime: HumanDuration,
    pub webhook: Option<reqwest::Url>,
}

impl Coordinator {
    pub async fn open(store: Store, settings: Settings) -> Result<Self> {
        let Settings { paths, addresses, unadvertised, access, certificate_lifetime, webhook } =
            settings;
        let authority = store.setting_or(Setting::Authority, || first_authority(&paths)).await?;
        let authority = Authority::read(&authority, certificate_lifetime)?;
        let sealer =
            Sealer::new(&store.setting_or(Setting::SealingKey, Sealer::generate_key).await?)?;
        let Contents { mut hosts, users, marks, clusters: mut specs, runs, redirect, registry } =
            store.load().await?;
        if access.kubeconfig.is_some() {
            let spec = specs.entry("default".into()).or_default();
            *spec = with_access(spec, access).map_err(|cause| Exit::BadInput.because(cause))?;
            store.commit(&[Write::Cluster("default".into(), Box::new(spec.clone()))]).await?;
        }
        for (host, _) in &mut hosts {
            host.hosts_coordinator = sessions::may_be_this_machine(&host.facts);
        }
        let notifier = Notifier::start(&store, webhook)?;

        let wake = Arc::default();
        let mut clusters = Clusters::new();
        for (name, spec) in specs {
            let registered = watch(&name, spec, &authority, &paths, &wake);
            registered.cluster().enable_lease();
            clusters.insert(name, registered);
        }
        let registry = PoolRegistry { installation: authority.installation.clone(), ..registry };
        let mut infra = Infrastructure::new(hosts, marks, clusters, redirect, registry);
        infra.mark_notes = MarkNotes::load(&store).await?;
        let state = State::new(Cache::new(infra, runs, store.clone(), wake));
        let agents = Arc::<AgentSessions>::default();
        let executor = Arc::new(Executor {
            store: store.clone(),
            state: state.clone(),
            agents: Arc::clone(&agents),
            releases: ReleaseCache::new(&paths.data),
            artifacts: ArtifactCache::new(&paths.data, Arc::clone(&agents)),
            sealer,
            paths: paths.clone(),
            addresses,
            authority: authority.clone(),
            reports: Default::default(),
            readings: Default::default(),
        });

        let mut cache = state.lock().await;
        let reconciler = Reconciler::new(Arc::clone(&executor), notifier, &cache.runs);
        // This comes before any agent connects, or the agent would be told that it holds no lease.
        reconciler.reconcile_now(&mut cache).await;
        drop(cache);
        let users = Users::new(users);
        Ok(Self {
            authority,
            users,
            paths,
            store,
            state,
            agents,
            executor,
            reconciler,
            unadvertised,
        })
    }
}

/// Pins the current context, unless one is given or was pinned for this kubeconfig before.
fn with_access(before: &ClusterSpec, access: KubeconfigArgs) -> Result<ClusterSpec> {
    let KubeconfigArgs { kubeconfig, context } = access.clone();
    let mut spec = ClusterSpec { kubeconfig, context, ..before.clone() };
    spec.keep_access_of(before);
    if spec.context.is_none() {
        spec.context = Some(access.select()?.context);
    }
    Ok(spec)
}

fn first_authority(paths: &Paths) -> Result<String> {
    let admin = paths.data.join(admin_file::NAME);
    if admin.try_exists()? {
        return Err(Exit::Refused.because(format!(
            "the database is empty, though {} is of an earlier start; check --database, \
             or restore a backup, or remove that file to start afresh",
            admin.display()
        )));
    }
    Authority::generate()
}

fn watch(
    name: &ClusterName,
    spec: ClusterSpec,
    authority: &Authority,
    paths: &Paths,
    wake: &Arc<Wake>,
) -> Registered {
    let access =
        KubeconfigArgs { kubeconfig: spec.kubeconfig.clone(), context: spec.context.clone() };
    let servers = paths.of_cluster(name).join("api-servers.json");
    let claim = LeaseClaim::new(lease_holder(name, authority), spec.uid.clone(), servers);
    let watched = WatchedCluster::start(access, Some(claim), Arc::clone(wake));
    Registered { spec: Arc::new(spec), watched: Arc::new(watched) }
}

/// The holder includes the cluster's name, so a cluster cannot be registered twice and get two
/// budgets.
fn lease_holder(cluster: &ClusterName, authority: &Authority) -> String {
    format!("{cluster}@{:.12}", authority.installation)
}

fn refused(refusal: impl Into<DraftRefusal>) -> anyhow::Error {
    match refusal.into() {
        unknown @ (DraftRefusal::Rollout(RunRefusal::NoSuchNode { .. })
        | DraftRefusal::Pool(PoolRefusal::Unknown { .. })) => Exit::BadInput.because(unknown),
        other => Exit::Refused.because(other),
    }
}

/// A newer CLI may send a command that this coordinator does not know.
fn unknown_command() -> anyhow::Error {
    Exit::BadInput.because("this coordinator does not know that command")
}
