//! The running coordinator: its state, and the one loop that moves every rollout.

mod apply;
mod callers;
mod commands;
mod deletion;
mod enrolment;
mod estate;
mod estate_views;
mod inquiry;
mod machines;
mod names;
mod report;
mod requests;
mod revocation;
mod squaring;
mod streams;
mod survey;
mod tidings;
mod users;
mod views;
mod wheel;
mod why;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use jiff::Timestamp;
use noderoll_engine::admit::Slot;
use noderoll_engine::clock::{Clock, Jump};
use noderoll_engine::host::{Host, Marks};
use noderoll_engine::job::Reports;
use noderoll_engine::pools::Estate;
use noderoll_engine::pools::auto_replace::CalmSince;
use noderoll_engine::rollout::Rollout;
use noderoll_engine::servers::Survey;
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::world::ClusterView;
use noderoll_engine::{ClusterName, HostId, Span, StepId, Wait, World};
use noderoll_proto::{Exit, random, sha256};
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::block_in_place;

pub use self::commands::by;
use crate::cluster::{Access, Claim, Cluster, Watched};
use crate::herald::Herald;
use crate::hub::Hub;
use crate::pki::{Authority, KeyFingerprint};
use crate::store::{Setting, Store, Write};
use crate::users::Users;
use crate::vault::Vault;
use crate::{admin_file, record};

pub struct Control {
    pub authority: Authority,
    pub store: Store,
    pub hub: Hub,
    pub vault: Vault,
    pub paths: Paths,
    pub users: Users,
    herald: Herald,
    /// By which a new machine reaches us, if that is known.
    addresses: Vec<String>,
    /// What running jobs have said so far.
    pub reports: parking_lot::Mutex<Reports>,
    /// Asks for a tick.
    pub wake: Arc<Notify>,
    /// Fires after each tick.
    pub ticked: watch::Sender<()>,
    state: Mutex<State>,
}

pub struct Paths {
    pub data: PathBuf,
    pub hooks: PathBuf,
    /// Tells this data directory from those of other coordinators.
    pub id: String,
}

impl Paths {
    pub fn new(data: PathBuf, hooks: PathBuf) -> Result<Self> {
        let file = data.join("id.json");
        let id = record::read(&file)?.map_or_else(|| random::<8>().map(hex::encode), Ok)?;
        if !file.exists() {
            record::write(&file, &id)?;
        }
        Ok(Self { data, hooks, id })
    }

    /// Where a step that runs on the coordinator leaves its output and status.
    pub fn of_step(&self, step: &StepId) -> PathBuf {
        self.data.join("steps").join(sha256(step.as_str().as_bytes()))
    }

    pub fn of_cluster(&self, name: &ClusterName) -> PathBuf {
        self.data.join("clusters").join(name.as_str())
    }
}

pub struct Settings {
    pub paths: Paths,
    pub addresses: Vec<String>,
    /// Registers the cluster `default`, and keeps its other settings.
    pub kubeconfig: Option<PathBuf>,
    pub certificate_lifetime: Span,
    pub webhook: Option<reqwest::Url>,
}

struct State {
    fleet: Fleet,
    rollouts: Vec<Rollout>,
    /// As of the last tick.
    waits: BTreeMap<Slot, Wait>,
    wheel: wheel::Wheel,
}

/// All that a [`World`] is made from.
struct Fleet {
    started: Instant,
    clock: Clock,
    awake_since: Timestamp,
    hosts: BTreeMap<HostId, Host>,
    keys: BTreeMap<HostId, KeyFingerprint>,
    marks: Marks,
    clusters: Clusters,
    redirect: Vec<String>,
    attendance: callers::Attendance,
    survey: Survey,
    estate: Estate,
    calm_since: CalmSince,
}

pub type Clusters = BTreeMap<ClusterName, Registered>;

#[derive(Clone)]
pub struct Registered {
    pub spec: Arc<ClusterSpec>,
    watched: Arc<Watched>,
}

impl Registered {
    pub fn cluster(&self) -> &Cluster {
        &self.watched.cluster
    }
}

impl Control {
    pub async fn open(store: Store, settings: Settings) -> Result<Arc<Self>> {
        let Settings { paths, addresses, kubeconfig, certificate_lifetime, webhook } = settings;
        let first_start = || {
            let admin = paths.data.join(admin_file::NAME);
            match admin.try_exists()? {
                true => Err(Exit::Refused.because(format!("the database is empty, though {} is of an earlier start; check --database, or `noderoll restore` a backup, or remove that file to start afresh", admin.display()))),
                false => Authority::generate(),
            }
        };
        let authority = Authority::read(
            &store.setting_or(Setting::Authority, first_start).await?,
            certificate_lifetime,
        )?;
        let vault = Vault::open(
            &paths.data,
            &store.setting_or(Setting::VaultKey, Vault::generate_key).await?,
        )?;
        let mut stored = store.load().await?;
        if let Some(kubeconfig) = kubeconfig {
            let spec = stored.clusters.entry("default".into()).or_default();
            spec.kubeconfig = Some(kubeconfig);
            store.commit(vec![Write::Cluster("default".into(), Box::new(spec.clone()))]).await?;
        }
        let users = Users::default();
        stored.users.into_iter().for_each(|(key, user)| users.add(key, user));
        let now = Timestamp::now();
        let fleet = Fleet {
            started: Instant::now(),
            clock: Clock::starting_at(now),
            awake_since: now,
            keys: stored.hosts.iter().map(|(host, key)| (host.id.clone(), key.clone())).collect(),
            hosts: stored.hosts.into_iter().map(|(host, _)| (host.id.clone(), host)).collect(),
            marks: stored.marks,
            clusters: Clusters::new(),
            redirect: stored.redirect,
            survey: Survey::default(),
            attendance: Default::default(),
            estate: Estate { installation: authority.fingerprint.clone(), ..stored.estate },
            calm_since: CalmSince::new(),
        };
        let control = Self {
            authority,
            addresses,
            vault,
            users,
            herald: Herald::start(&store, webhook)?,
            store,
            paths,
            hub: Hub::default(),
            reports: Default::default(),
            wake: Arc::default(),
            ticked: watch::Sender::new(()),
            state: Mutex::new(State {
                fleet,
                wheel: wheel::Wheel::at(&stored.rollouts),
                rollouts: stored.rollouts,
                waits: BTreeMap::new(),
            }),
        };
        for (name, spec) in stored.clusters {
            let registered = control.watch(&name, spec);
            registered.cluster().press_claim();
            control.state.lock().await.fleet.clusters.insert(name, registered);
        }
        let control = Arc::new(control);
        // Before any agent is heard, or it would be told that it holds no lease.
        control.catch_up(&mut *control.state.lock().await).await;
        Ok(control)
    }

    fn watch(&self, name: &ClusterName, spec: ClusterSpec) -> Registered {
        let access = Access { kubeconfig: spec.kubeconfig.clone(), context: None };
        let claim =
            Claim::new(self.holder(name), self.paths.of_cluster(name).join("api-servers.json"));
        let watched = Watched::start(access, Some(claim), Arc::clone(&self.wake));
        Registered { spec: Arc::new(spec), watched: Arc::new(watched) }
    }

    /// With the cluster's name in it, one cluster cannot be registered twice and so get two budgets.
    fn holder(&self, cluster: &ClusterName) -> String {
        format!("{cluster}@{:.12}", self.authority.fingerprint)
    }

    /// Just after a start, a cluster may not have been listed yet.
    pub async fn await_clusters(&self) -> Clusters {
        let clusters = self.state.lock().await.fleet.clusters.clone();
        futures::future::join_all(
            clusters.values().map(|registered| registered.cluster().first_answer()),
        )
        .await;
        clusters
    }

    pub async fn registered(&self, name: &ClusterName) -> Result<Registered> {
        self.state
            .lock()
            .await
            .fleet
            .clusters
            .get(name)
            .cloned()
            .with_context(|| format!("cluster {name} is not registered"))
    }
}

impl Fleet {
    /// The engine's time. It follows a change of the wall clock only at a tick, together with every deadline.
    fn now(&self) -> Timestamp {
        self.clock.at(self.started.elapsed())
    }

    /// Follows the wall clock. If that was set, the caller must move the runs' times too.
    fn read_clock(&mut self) -> Option<Jump> {
        let jump = self.clock.read(Timestamp::now(), self.started.elapsed())?;
        tracing::warn!(
            "the clock was set by {:#}; timeouts keep the time that they had left",
            jump.0
        );
        jump.shift(&mut self.awake_since);
        jump.shift(&mut self.survey.began_at);
        // These count from times that were not read from our clock, so they start afresh.
        self.calm_since.clear();
        self.attendance.restart_absences(self.now());
        Some(jump)
    }

    fn look<T>(&self, decide: impl FnOnce(&World<'_>) -> T) -> T {
        self.look_with(&self.clusters, decide)
    }

    /// No cluster's view changes while `decide` runs.
    fn look_with<T>(&self, clusters: &Clusters, decide: impl FnOnce(&World<'_>) -> T) -> T {
        let views: Vec<_> = clusters
            .iter()
            .map(|(name, registered)| (name, &*registered.spec, registered.cluster().view()))
            .collect();
        let views = views.iter().map(|(name, spec, view)| {
            (
                (*name).clone(),
                ClusterView { spec, snapshot: &view.snapshot, trouble: view.trouble() },
            )
        });
        let world = World::new(
            self.now(),
            self.awake_since,
            &self.hosts,
            &self.marks,
            views.collect(),
            &self.survey,
            &self.estate,
        );
        let world = World {
            calm_since: self.calm_since.clone(),
            callers: self.attendance.callers(),
            ..world
        };
        // In a large cluster it takes long enough to hold up the streams that share this thread.
        block_in_place(|| decide(&world))
    }
}
