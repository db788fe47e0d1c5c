//! The hosts, clusters and pools, and how they are shown to the engine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::clock::{Clock, Jump};
use noderoll_engine::host::binding::Bindings;
use noderoll_engine::host::{Host, Marks};
use noderoll_engine::observed::{ClusterView, CoordinatorHooks, HealthySince};
use noderoll_engine::probe::ControlPlaneProbe;
use noderoll_engine::registry::PoolRegistry;
use noderoll_engine::{HostId, Observed};
use noderoll_proto::Exit;
use parking_lot::Mutex;
use tokio::task::block_in_place;

use super::open_calls::OpenCalls;
use super::{Clusters, MarkNotes, Registered};
use crate::pki::KeyFingerprint;
use crate::stamp::{Stamp, Stamped};

/// All that the engine's [`Observed`] is made from.
pub struct Infrastructure {
    started: Instant,
    clock: Clock,
    /// These are kept for as long as the stamps of the hosts and of the Nodes stay the same.
    bindings: Mutex<(Vec<Stamp>, Arc<Bindings>)>,
    pub leader_since: Timestamp,
    pub hosts: Stamped<BTreeMap<HostId, Host>>,
    /// Each host's current key. A certificate for any other key has been revoked.
    pub keys: BTreeMap<HostId, KeyFingerprint>,
    pub marks: Marks,
    pub mark_notes: MarkNotes,
    pub clusters: Clusters,
    /// The addresses that `redirect-agents` gave, if it was used.
    pub redirect: Vec<String>,
    pub registry: PoolRegistry,
    pub open_calls: OpenCalls,
    pub probe: ControlPlaneProbe,
    pub healthy_since: HealthySince,
    pub coordinator_hooks: CoordinatorHooks,
}

impl Infrastructure {
    pub fn new(
        hosts: Vec<(Host, KeyFingerprint)>,
        marks: Marks,
        clusters: Clusters,
        redirect: Vec<String>,
        registry: PoolRegistry,
    ) -> Self {
        let now = Timestamp::now();
        Self {
            started: Instant::now(),
            clock: Clock::starting_at(now),
            bindings: Mutex::default(),
            leader_since: now,
            keys: hosts.iter().map(|(host, key)| (host.id.clone(), key.clone())).collect(),
            hosts: Stamped::new(
                hosts.into_iter().map(|(host, _)| (host.id.clone(), host)).collect(),
            ),
            marks,
            mark_notes: MarkNotes::default(),
            clusters,
            redirect,
            registry,
            open_calls: OpenCalls::default(),
            probe: ControlPlaneProbe::default(),
            healthy_since: HealthySince::new(),
            coordinator_hooks: CoordinatorHooks::new(),
        }
    }

    /// Returns the engine's time. A change of the wall clock reaches it only through
    /// [`Self::read_clock`].
    pub fn now(&self) -> Timestamp {
        self.clock.at(self.started.elapsed())
    }

    /// Catches up with the wall clock. If that has jumped, the caller must shift the runs' times
    /// too.
    pub fn read_clock(&mut self) -> Option<Jump> {
        let jump = self.clock.read(Timestamp::now(), self.started.elapsed())?;
        tracing::warn!(
            "the clock was set by {:#}; timeouts keep the time that they had left",
            jump.0
        );
        jump.shift(&mut self.leader_since);
        jump.shift(&mut self.probe.began_at);
        // These count from times that were not read from our clock, so they start afresh.
        self.healthy_since.clear();
        self.open_calls.restart_absences(self.now());
        Some(jump)
    }

    pub fn observe<T>(&self, decide: impl FnOnce(&Observed<'_>) -> T) -> T {
        self.observe_with(&self.clusters, decide)
    }

    /// No cluster's view changes while `decide` runs.
    pub fn observe_with<T>(
        &self,
        clusters: &Clusters,
        decide: impl FnOnce(&Observed<'_>) -> T,
    ) -> T {
        let views: Vec<_> = clusters.values().map(|it| it.cluster().view()).collect();
        let stamps =
            views.iter().map(|view| view.node_evidence).chain([self.hosts.stamp()]).collect();
        let views = clusters.iter().zip(&views).map(|((name, registered), view)| {
            let spec = &*registered.spec;
            (name.clone(), ClusterView { spec, snapshot: &view.snapshot, error: view.error() })
        });
        let clusters = views.collect();
        let Self { leader_since, hosts, marks, probe, registry, .. } = self;
        let observed = Observed {
            healthy_since: self.healthy_since.clone(),
            callers: self.open_calls.callers(),
            coordinator_hooks: self.coordinator_hooks.clone(),
            bindings: self.bindings(stamps, || Observed::bind(hosts, &clusters)),
            now: self.now(),
            leader_since: *leader_since,
            hosts,
            marks,
            clusters,
            probe,
            registry,
        };
        // In a large cluster, a decision takes long enough to hold up the streams on this thread.
        block_in_place(|| decide(&observed))
    }

    fn bindings(&self, stamps: Vec<Stamp>, bind: impl FnOnce() -> Arc<Bindings>) -> Arc<Bindings> {
        let mut kept = self.bindings.lock();
        if kept.0 != stamps {
            *kept = (stamps, bind());
        }
        Arc::clone(&kept.1)
    }

    /// Returns the host, unless `key` is no longer its key.
    pub fn authenticate(&self, host: &HostId, key: &KeyFingerprint) -> Result<&Host> {
        match self.hosts.get(host) {
            Some(known) if self.keys.get(host) == Some(key) => Ok(known),
            _ => Err(Exit::Refused
                .because(format!("this key of host {host} was revoked; enrol the host again"))),
        }
    }

    pub fn host_with_key(&self, key: &KeyFingerprint) -> Option<&Host> {
        let (host, _) = self.keys.iter().find(|(_, known)| *known == key)?;
        self.hosts.get(host)
    }

    /// Looks up a cluster that a person has named.
    pub fn cluster(&self, name: &str) -> Result<Registered> {
        self.clusters.get(name).cloned().ok_or_else(|| {
            Exit::BadInput
                .because(format!("there is no cluster {name} (see `noderoll get clusters`)"))
        })
    }
}
