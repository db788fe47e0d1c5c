//! The one loop that moves every run: it observes, lets the engine decide, stores the intent, and
//! acts.

mod events;
mod jobs;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use noderoll_engine::RolloutName;
use noderoll_engine::host::Mark;
use noderoll_engine::reconcile::{follow_up, reconcile};
use noderoll_engine::registry::Schedule;
use noderoll_engine::run::{OperationIndex, Run, superseded};
use noderoll_engine::scheduled::Notice;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout_at};

use self::events::EventTracker;
use self::jobs::RunningJobs;
use crate::jobs::Executor;
use crate::notify::Notifier;
use crate::state::{Cache, Change, Clusters};
use crate::store::{Event, Write};

const STORE_RETRY: Duration = Duration::from_secs(2);
/// Windows go by the wall clock, which may be set while we sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// A large cluster always has an event, so each pass is followed by a rest this many times as long.
const REST_PER_PASS: u32 = 10;
const LONGEST_REST: Duration = Duration::from_millis(250);

/// Starts a job only once the decision that asks for it is in the store.
pub struct Reconciler {
    executor: Arc<Executor>,
    pub notifier: Notifier,
    /// This fires after each pass that was stored.
    pub reconciled: watch::Sender<()>,
    /// Only the holder of the cache's lock takes this one.
    loop_state: Mutex<LoopState>,
}

/// What one pass leaves for the next.
struct LoopState {
    running: RunningJobs,
    events: EventTracker,
    /// How many runs there were when the old ones were last pruned.
    runs_seen: usize,
}

/// The time until the next pass.
struct Delay {
    /// For this long, events are only followed up.
    at_least: Duration,
    at_most: Duration,
}

impl Reconciler {
    pub fn new(executor: Arc<Executor>, notifier: Notifier, runs: &[Run]) -> Self {
        let events = EventTracker::new(runs);
        let loop_state =
            Mutex::new(LoopState { running: RunningJobs::default(), events, runs_seen: 0 });
        Self { executor, notifier, reconciled: watch::Sender::new(()), loop_state }
    }

    /// Events wake the loop, and its timer serves only deadlines.
    pub async fn run(&self) -> Infallible {
        let (state, wake) = (&self.executor.state, &self.executor.state.wake);
        loop {
            let Delay { at_least, at_most } = self.reconcile(&mut *state.lock().await).await;
            let ended = Instant::now();
            while ended.elapsed() < at_least
                && timeout_at(ended + at_least, wake.follow_up_is_due()).await.is_ok()
            {
                self.follow_up().await;
            }
            let _ = timeout_at(ended + at_most, wake.pass_is_due()).await;
            self.follow_up().await;
        }
    }

    /// Starts the next jobs of the hosts that events have touched.
    async fn follow_up(&self) {
        let Executor { state, store, reports, .. } = &*self.executor;
        let (cache, touched) = (&mut *state.lock().await, state.wake.take_touched());
        if touched.is_empty() || cache.is_outdated || cache.unsaved {
            return;
        }
        let loop_state = &mut *self.loop_state.lock().await;
        let Cache { infra, runs, standing, .. } = cache;
        let changed = infra.observe(|observed| {
            let reports = reports.lock().clone();
            follow_up(runs, observed, &reports, &touched, standing)
        });
        let writes = self.record(cache, &changed, &mut loop_state.events);
        // The pass that follows then stores everything, or logs the cause.
        cache.unsaved = store.commit(&writes).await.is_err();
        if !cache.unsaved {
            loop_state.running.sync(cache, &self.executor);
        }
    }

    /// Runs a pass at once, so that when a command returns every view shows its effect.
    pub async fn reconcile_now(&self, cache: &mut Cache) {
        self.reconcile(cache).await;
        self.executor.state.wake.for_a_pass();
    }

    async fn reconcile(&self, cache: &mut Cache) -> Delay {
        let Executor { store, agents, artifacts, reports, .. } = &*self.executor;
        let loop_state = &mut *self.loop_state.lock().await;
        prune_runs(cache, loop_state).await;
        store_pins(cache).await;

        let Cache { infra, runs, unsaved, .. } = cache;
        let shifted = infra.read_clock().map(|jump| jump.shift_runs(runs, infra.now()));
        let began = Instant::now();
        let mut effects = infra.observe(|observed| {
            // A job that had to wait for the pass to report would hold up every stream on its thread.
            let reports = reports.lock().clone();
            reconcile(runs, observed, &reports)
        });
        let at_least = LONGEST_REST.min(began.elapsed() * REST_PER_PASS);
        infra.healthy_since = std::mem::take(&mut effects.healthy_since);
        match shifted {
            Some(Ok(shifted)) => effects.rewritten.extend(shifted),
            Some(Err(error)) => effects.errors.push(error),
            None => {}
        }
        effects.errors.iter().for_each(|error| tracing::error!("{error}"));
        if *unsaved {
            effects.rewritten.extend(0..runs.len());
        }

        let whole = effects.rewritten.iter().filter_map(|index| runs.get(*index));
        let mut writes: Vec<_> = whole.cloned().map(Write::run).collect();
        writes.extend(self.record(cache, &effects.changed, &mut loop_state.events));
        for host in effects.returned {
            if cache.infra.marks.remove(&(host.clone(), Mark::WrittenOff)) {
                writes.push(Write::Unmark(host, Mark::WrittenOff));
            }
        }
        let all_are_back = !writes.is_empty()
            && cache.runs.iter().flat_map(|run| &run.operations).all(|op| op.lease.is_none());
        if all_are_back {
            writes.push(Write::ForgetSavedSettings);
        }
        let stored = match self.record_schedules(cache, effects.schedules, effects.notices) {
            Ok(more) => store.commit(&writes.into_iter().chain(more).collect::<Vec<_>>()).await,
            Err(cause) => Err(cause),
        };
        (cache.standing, cache.is_outdated) = (effects.standing, false);
        cache.unsaved = stored.is_err();
        if let Err(cause) = stored {
            tracing::error!("{cause:#}; nothing new starts until that is fixed");
            return Delay { at_least, at_most: STORE_RETRY };
        }

        for message in loop_state.events.of_runs(cache) {
            self.notifier.post_to_webhook(message);
        }
        agents.set_leases(effects.leases);
        loop_state.running.sync(cache, &self.executor);
        loop_state.running.forget_old_reports(cache, &self.executor);
        if all_are_back && let Err(cause) = artifacts.clear() {
            tracing::warn!("{cause:#}");
        }
        if all_are_back
            && cache.runs.iter().flat_map(|run| &run.operations).all(|op| op.is_finished())
            && let Err(cause) = self.executor.releases.clear()
        {
            tracing::warn!("{cause:#}");
        }
        self.reconciled.send_replace(());
        let until =
            |at| Duration::try_from(cache.infra.now().duration_until(at)).unwrap_or_default();
        Delay { at_least, at_most: effects.wake_at.map_or(LONGEST_SLEEP, until).min(LONGEST_SLEEP) }
    }

    /// Returns the writes for these operations, and publishes the events among them at once.
    fn record(
        &self,
        cache: &Cache,
        changed: &BTreeSet<OperationIndex>,
        events: &mut EventTracker,
    ) -> Vec<Write> {
        let mut writes = Vec::new();
        for &(index, place) in changed {
            let Some(run) = cache.runs.get(index) else { continue };
            let Some(op) = run.operations.get(place) else { continue };
            writes.push(Write::Operation(run.meta.id(), place, Box::new(op.clone())));
            let Some(event) = events.of_operation(run, op) else { continue };
            event.log();
            let (cluster, node) = match &op.saved.node {
                Some(node_ref) => (&node_ref.cluster, &node_ref.node),
                None => (&op.from.cluster, &op.from.name),
            };
            if let Some(Ok(client)) =
                cache.infra.clusters.get(cluster).map(|it| it.cluster().client())
            {
                let phase = crate::status::phase(op);
                self.notifier.record_on_node(client, node, &phase, &event, op.has_failed());
            }
            writes.push(Write::Event(event));
        }
        writes
    }

    /// Puts the changed schedules in the cache, announces what they did, and returns the writes.
    fn record_schedules(
        &self,
        cache: &mut Cache,
        changed: BTreeMap<RolloutName, Schedule>,
        notices: Vec<Notice>,
    ) -> Result<Vec<Write>> {
        let mut writes = Vec::new();
        for Notice { rollout, message, needs_a_person } in notices {
            if needs_a_person {
                self.notifier.post_to_webhook(format!("Rollout {rollout}: {message}"));
            }
            let event = Event { rollout: rollout.to_string(), message, ..Event::default() };
            event.log();
            writes.push(Write::Event(event));
        }
        let schedules = &mut cache.infra.registry.schedules;
        schedules.extend(changed.clone());
        for (name, schedule) in if cache.unsaved { &*schedules } else { &changed } {
            writes.push(Write::schedule(name, schedule)?);
        }
        Ok(writes)
    }
}

/// Stores the context and the UID of each cluster that has just been seen for the first time.
async fn store_pins(cache: &mut Cache) {
    let new = cache.infra.clusters.iter().filter(|(_, it)| it.has_new_pin());
    let clusters: Clusters = new.map(|(name, it)| (name.clone(), it.pinned())).collect();
    // The watcher keeps to its pins meanwhile, and the next pass tries again.
    if !clusters.is_empty()
        && let Err(cause) = cache.commit(Change { clusters, ..Change::default() }).await
    {
        tracing::warn!("cannot store which cluster the kubeconfig leads to: {cause:#}");
    }
}

/// Deletes the runs that newer ones have superseded.
async fn prune_runs(cache: &mut Cache, loop_state: &mut LoopState) {
    if loop_state.runs_seen != cache.runs.len() {
        let old: Vec<_> = superseded(&cache.runs).into_iter().map(Write::DeleteRollout).collect();
        // If the store refuses this, it will also refuse the pass's own write, which logs the
        // cause.
        if old.is_empty() || cache.commit(old).await.is_ok() {
            loop_state.runs_seen = cache.runs.len();
        }
    }
}
