//! The one loop that moves every run: it observes, lets the engine decide, stores the intent, and
//! acts.

mod events;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use noderoll_engine::StepId;
use noderoll_engine::host::Mark;
use noderoll_engine::job::{Job, Report};
use noderoll_engine::rollout::{Rollout, superseded};
use noderoll_engine::tick::{Tick, tick};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::events::EventTracker;
use crate::jobs::Executor;
use crate::notify::Notifier;
use crate::state::Cache;
use crate::store::Write;

const STORE_RETRY: Duration = Duration::from_secs(2);
/// Windows go by the wall clock, which may be set while we sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// A large cluster always has an event, so passes with no rest between them would take a whole
/// core.
const LONGEST_REST: Duration = Duration::from_millis(20);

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
    running: HashMap<StepId, AbortOnDropHandle<()>>,
    events: EventTracker,
    /// How many runs there were when the old ones were last pruned.
    runs_seen: usize,
}

/// The time until the next pass.
struct Delay {
    /// For this long, events only gather.
    at_least: Duration,
    at_most: Duration,
}

impl Reconciler {
    pub fn new(executor: Arc<Executor>, notifier: Notifier, rollouts: &[Rollout]) -> Self {
        let events = EventTracker::new(rollouts);
        let loop_state = Mutex::new(LoopState { running: HashMap::new(), events, runs_seen: 0 });
        Self { executor, notifier, reconciled: watch::Sender::new(()), loop_state }
    }

    /// Events wake the loop, and its timer serves only deadlines.
    pub async fn run(&self) -> Infallible {
        let state = &self.executor.state;
        loop {
            let Delay { at_least, at_most } = self.reconcile(&mut *state.lock().await).await;
            sleep(at_least).await;
            let _ = timeout(at_most.saturating_sub(at_least), state.wake.notified()).await;
        }
    }

    /// Runs a pass at once, so that when a command returns every view shows its effect.
    pub async fn reconcile_now(&self, cache: &mut Cache) {
        self.reconcile(cache).await;
        self.executor.state.wake.notify_one();
    }

    async fn reconcile(&self, cache: &mut Cache) -> Delay {
        let Executor { store, agents, artifacts, reports, .. } = &*self.executor;
        let loop_state = &mut *self.loop_state.lock().await;
        prune_runs(cache, loop_state).await;

        let Cache { infra, rollouts, unsaved, .. } = cache;
        let shifted = infra.read_clock().map(|jump| jump.shift_runs(rollouts)).unwrap_or_default();
        let began = Instant::now();
        let mut tick = infra.observe(|world| tick(rollouts, world, &reports.lock()));
        let at_least = LONGEST_REST.min(began.elapsed() * 2);
        infra.calm_since = std::mem::take(&mut tick.calm_since);
        tick.rewritten.extend(shifted);
        if *unsaved {
            tick.rewritten.extend(0..rollouts.len());
        }

        let mut writes = self.record(cache, &tick, &mut loop_state.events);
        for host in tick.returned {
            if cache.infra.marks.remove(&(host.clone(), Mark::WrittenOff)) {
                writes.push(Write::Unmark(host, Mark::WrittenOff));
            }
        }
        let all_are_back = !writes.is_empty()
            && cache.rollouts.iter().flat_map(|run| &run.turns).all(|turn| turn.lease.is_none());
        if all_are_back {
            writes.push(Write::ForgetSavedSettings);
        }
        let stored = store.commit(&writes).await;
        cache.waits = tick.waits;
        cache.unsaved = stored.is_err();
        if let Err(cause) = stored {
            tracing::error!("{cause:#}; nothing new starts until that is mended");
            return Delay { at_least, at_most: STORE_RETRY };
        }

        for message in loop_state.events.of_runs(cache) {
            self.notifier.post_to_webhook(message);
        }
        agents.set_leases(tick.leases);
        self.sync_jobs(tick.jobs, &cache.rollouts, loop_state);
        if all_are_back && let Err(cause) = artifacts.clear() {
            tracing::warn!("{cause:#}");
        }
        self.reconciled.send_replace(());
        let until =
            |at| Duration::try_from(cache.infra.now().duration_until(at)).unwrap_or_default();
        Delay { at_least, at_most: tick.wake_at.map_or(LONGEST_SLEEP, until).min(LONGEST_SLEEP) }
    }

    /// Returns the writes for what the engine has changed, and publishes the events among them at
    /// once.
    fn record(&self, cache: &Cache, tick: &Tick, events: &mut EventTracker) -> Vec<Write> {
        let whole = tick.rewritten.iter().filter_map(|index| cache.rollouts.get(*index));
        let mut writes: Vec<_> = whole.cloned().map(Write::run).collect();
        for &(index, place) in &tick.changed {
            let Some(run) = cache.rollouts.get(index) else { continue };
            let Some(turn) = run.turns.get(place) else { continue };
            writes.push(Write::Turn(run.header.id(), place, Box::new(turn.clone())));
            let Some(event) = events.of_turn(run, turn) else { continue };
            event.log();
            let (cluster, node) = match &turn.memory.seat {
                Some(seat) => (&seat.cluster, &seat.node),
                None => (&turn.origin.cluster, &turn.origin.name),
            };
            if let Some(Ok(client)) =
                cache.infra.clusters.get(cluster).map(|it| it.cluster().client())
            {
                let phase = crate::status::phase(turn);
                self.notifier.record_on_node(client, node, &phase, &event, turn.has_failed());
            }
            writes.push(Write::Event(event));
        }
        writes
    }

    /// Starts each job once, and cancels those that the engine no longer names.
    fn sync_jobs(&self, wanted: Vec<Job>, rollouts: &[Rollout], loop_state: &mut LoopState) {
        let named: HashSet<_> = wanted.iter().map(|job| job.id.clone()).collect();
        let active =
            rollouts.iter().flat_map(|run| run.active_turns().map(|turn| (&run.header, turn)));
        let current: HashMap<_, _> =
            active.map(|(header, turn)| (header.step_id(turn), (header, turn))).collect();
        loop_state.running.retain(|id, _| named.contains(id));
        let mut reports = self.executor.reports.lock();
        // A task may wait on the cluster after its job has ended, and will read the job's result
        // again.
        reports.retain(|id, report| {
            named.contains(id) || current.contains_key(id) && !matches!(report, Report::Pending(_))
        });
        for job in wanted {
            loop_state.running.entry(job.id.clone()).or_insert_with(|| {
                let turn = current.get(&job.id).map(|&(header, turn)| (header.id(), turn.clone()));
                AbortOnDropHandle::new(tokio::spawn(Arc::clone(&self.executor).run(job, turn)))
            });
        }
    }
}

/// Deletes the runs that newer ones have superseded.
async fn prune_runs(cache: &mut Cache, loop_state: &mut LoopState) {
    if loop_state.runs_seen != cache.rollouts.len() {
        let old: Vec<_> =
            superseded(&cache.rollouts).into_iter().map(Write::DeleteRollout).collect();
        // If the store refuses this, it will also refuse the pass's own write, which logs the
        // cause.
        if old.is_empty() || cache.commit(old).await.is_ok() {
            loop_state.runs_seen = cache.rollouts.len();
        }
    }
}
