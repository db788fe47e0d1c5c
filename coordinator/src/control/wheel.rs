//! Observe, decide, record the intent, act.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use noderoll_engine::StepId;
use noderoll_engine::host::Mark;
use noderoll_engine::job::{Job, Report};
use noderoll_engine::rollout::{Rollout, superseded};
use noderoll_engine::tick::{Tick, tick};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::tidings::Tidings;
use super::{Control, Fleet, State};
use crate::jobs;
use crate::store::Write;

const STORE_RETRY: Duration = Duration::from_secs(2);
/// Windows go by the wall clock, which may be set while we sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// A large cluster is never without an event, and ticks with no rest between them would take a core.
const LONGEST_REST: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Wheel {
    running: HashMap<StepId, AbortOnDropHandle<()>>,
    tidings: Tidings,
    /// How many runs there were when the old ones were last forgotten.
    runs_seen: usize,
    /// The store refused a write, so memory is ahead of it and no new job may start.
    pub unsaved: bool,
    sleep: Duration,
    /// For so long, events only gather.
    rest: Duration,
}

impl Wheel {
    pub(super) fn at(rollouts: &[Rollout]) -> Self {
        Self { tidings: Tidings::at(rollouts), ..Self::default() }
    }
}

impl Control {
    /// Events wake it; the timer serves only deadlines.
    pub async fn run(self: &Arc<Self>) -> Infallible {
        loop {
            let mut state = self.state.lock().await;
            self.turn_wheel(&mut state).await;
            let Wheel { sleep: longest, rest, .. } = state.wheel;
            drop(state);
            sleep(rest).await;
            let _ = timeout(longest.saturating_sub(rest), self.wake.notified()).await;
        }
    }

    /// For a command: when it returns, every view shows what follows from it.
    pub(super) async fn catch_up(self: &Arc<Self>, state: &mut State) {
        self.turn_wheel(state).await;
        self.wake.notify_one();
    }

    async fn turn_wheel(self: &Arc<Self>, state: &mut State) {
        let State { fleet, rollouts, waits, wheel } = state;
        self.forget_old_runs(rollouts, wheel).await;
        let shifted = fleet.read_clock().map(|jump| jump.shift_runs(rollouts)).unwrap_or_default();
        let began = Instant::now();
        let mut tick = fleet.look(|world| tick(rollouts, world, &self.reports.lock()));
        wheel.rest = LONGEST_REST.min(began.elapsed() * 2);
        fleet.calm_since = std::mem::take(&mut tick.calm_since);
        tick.rewritten.extend(shifted);
        if wheel.unsaved {
            tick.rewritten.extend(0..rollouts.len());
        }
        let mut writes = self.records(rollouts, &tick, fleet, wheel);
        for host in tick
            .returned
            .into_iter()
            .filter(|host| fleet.marks.remove(&(host.clone(), Mark::WrittenOff)))
        {
            writes.push(Write::Unmark(host, Mark::WrittenOff));
        }
        let all_are_back = !writes.is_empty()
            && rollouts.iter().flat_map(|rollout| &rollout.turns).all(|turn| turn.lease.is_none());
        writes.extend(all_are_back.then_some(Write::ForgetSavedSettings));
        let stored = self.store.commit(writes).await;
        *waits = tick.waits;
        wheel.unsaved = stored.is_err();
        if let Err(cause) = stored {
            tracing::error!("{cause:#}; nothing new starts until that is mended");
            wheel.sleep = STORE_RETRY;
            return;
        }
        wheel
            .tidings
            .of_runs(rollouts, waits)
            .into_iter()
            .for_each(|news| self.herald.announce(news));
        self.hub.grant(tick.leases);
        self.run_only(tick.jobs, rollouts, wheel);
        if all_are_back {
            self.vault.empty().unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
        }
        let until = |at| Duration::try_from(fleet.now().duration_until(at)).unwrap_or_default();
        wheel.sleep = tick.wake_at.map_or(LONGEST_SLEEP, until).min(LONGEST_SLEEP);
        self.ticked.send_replace(());
    }

    async fn forget_old_runs(&self, rollouts: &mut Vec<Rollout>, wheel: &mut Wheel) {
        if wheel.runs_seen != rollouts.len() {
            let old = superseded(rollouts);
            // If the store refuses, so it will at the tick, which says why.
            if self
                .store
                .commit(old.iter().cloned().map(Write::DeleteRollout).collect())
                .await
                .is_ok()
            {
                rollouts.retain(|run| old.is_empty() || !old.contains(&run.header.id()));
                wheel.runs_seen = rollouts.len();
            }
        }
    }

    /// What the tick has changed. The events among it are made known at once.
    fn records(
        &self,
        rollouts: &[Rollout],
        tick: &Tick,
        fleet: &Fleet,
        wheel: &mut Wheel,
    ) -> Vec<Write> {
        let whole = tick.rewritten.iter().filter_map(|index| rollouts.get(*index));
        let mut writes: Vec<_> =
            whole.map(|rollout| Write::Rollout(Box::new(rollout.clone()))).collect();
        for &(index, place) in &tick.changed {
            let Some((rollout, turn)) =
                rollouts.get(index).and_then(|rollout| Some((rollout, rollout.turns.get(place)?)))
            else {
                continue;
            };
            writes.push(Write::Turn(rollout.header.id(), place, Box::new(turn.clone())));
            if let Some(news) = wheel.tidings.of_turn(rollout, turn) {
                news.log();
                let (cluster, node) = turn
                    .memory
                    .seat
                    .as_ref()
                    .map_or((&turn.origin.cluster, &turn.origin.name), |seat| {
                        (&seat.cluster, &seat.node)
                    });
                if let Some(client) =
                    fleet.clusters.get(cluster).and_then(|it| it.cluster().client().ok())
                {
                    self.herald.note_on_node(client, node, &news, turn.has_failed());
                }
                writes.push(Write::Event(news));
            }
        }
        writes
    }

    /// Starts each job once, and cancels those that the engine no longer names.
    fn run_only(self: &Arc<Self>, wanted: Vec<Job>, rollouts: &[Rollout], wheel: &mut Wheel) {
        let named: HashSet<_> = wanted.iter().map(|job| job.id.clone()).collect();
        let active =
            rollouts.iter().flat_map(|run| run.active_turns().map(|turn| (&run.header, turn)));
        let current: HashMap<_, _> =
            active.map(|(header, turn)| (header.step_id(turn), (header, turn))).collect();
        wheel.running.retain(|id, _| named.contains(id));
        let mut reports = self.reports.lock();
        // A task may wait on the cluster after its job has ended, and will look at that end again.
        reports.retain(|id, report| {
            named.contains(id) || current.contains_key(id) && !matches!(report, Report::Pending(_))
        });
        for job in wanted {
            wheel.running.entry(job.id.clone()).or_insert_with(|| {
                let turn = current.get(&job.id).map(|&(header, turn)| (header.id(), turn.clone()));
                AbortOnDropHandle::new(tokio::spawn(jobs::run(Arc::clone(self), job, turn)))
            });
        }
    }
}
