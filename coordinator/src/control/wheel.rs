//! Observe, decide, record the intent, act.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use noderoll_engine::admit::Slot;
use noderoll_engine::host::Mark;
use noderoll_engine::job::{Job, Report};
use noderoll_engine::rollout::{Part, Rollout, Stage, Turn};
use noderoll_engine::tick::tick;
use noderoll_engine::{HostId, RunId, StepId};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Control, State, views};
use crate::jobs;
use crate::store::{Happening, Write};

const STORE_RETRY: Duration = Duration::from_secs(2);
/// Deadlines are by the wall clock, which may jump while we sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Wheel {
    running: HashMap<StepId, AbortOnDropHandle<()>>,
    /// What the last event said of each turn that has begun. A surge node has a second turn, in which it goes.
    told: BTreeMap<(RunId, HostId, bool), String>,
    /// The store refused a write, so memory is ahead of it and no new job may start.
    unsaved: bool,
    sleep: Duration,
}

impl Wheel {
    pub(super) fn at(rollouts: &[Rollout]) -> Self {
        let mut wheel = Self::default();
        rollouts.iter().for_each(|rollout| {
            rollout.turns.iter().for_each(|turn| drop(wheel.news(rollout, turn)))
        });
        wheel
    }

    fn news(&mut self, rollout: &Rollout, turn: &Turn) -> Option<Happening> {
        let reason = turn
            .ending
            .as_ref()
            .filter(|ending| turn.stage == Stage::Ended && !ending.reason.is_empty());
        let message = views::phase(turn)
            + &reason.map(|ending| format!(": {}", ending.reason)).unwrap_or_default();
        let is_news = turn.stage != Stage::Queued
            && self
                .told
                .insert(
                    (rollout.header.id(), turn.host.clone(), turn.part == Part::Unsurge),
                    message.clone(),
                )
                .as_ref()
                != Some(&message);
        is_news.then(|| Happening {
            rollout: rollout.header.name.to_string(),
            node: turn.origin.name.to_string(),
            message,
            ..Default::default()
        })
    }
}

impl Control {
    /// Events wake it; the timer serves only deadlines.
    pub async fn run(self: &Arc<Self>) -> Infallible {
        loop {
            let mut state = self.state.lock().await;
            self.turn_wheel(&mut state).await;
            let sleep = state.wheel.sleep;
            drop(state);
            let _ = timeout(sleep, self.wake.notified()).await;
        }
    }

    /// For a command: when it returns, every view shows what follows from it.
    pub(super) async fn catch_up(self: &Arc<Self>, state: &mut State) {
        self.turn_wheel(state).await;
        self.wake.notify_one();
    }

    async fn turn_wheel(self: &Arc<Self>, state: &mut State) {
        let State { fleet, rollouts, waits, wheel } = state;
        let mut tick = fleet.look(|world| tick(rollouts, world, &self.reports.lock()));
        fleet.calm_since = tick.calm_since;
        if wheel.unsaved {
            tick.rewritten.extend(0..rollouts.len());
        }
        let mut writes = records(rollouts, &tick.rewritten, &tick.changed, wheel);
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
        self.hub.grant(tick.leases);
        self.run_only(tick.jobs, rollouts, wheel);
        if all_are_back {
            self.vault.empty().unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
        }
        let until =
            |at| Duration::try_from(Timestamp::now().duration_until(at)).unwrap_or_default();
        wheel.sleep = tick.wake_at.map_or(LONGEST_SLEEP, until).min(LONGEST_SLEEP);
        self.ticked.send_replace(());
    }

    /// Starts each job once, and cancels those that the engine no longer names.
    fn run_only(self: &Arc<Self>, wanted: Vec<Job>, rollouts: &[Rollout], wheel: &mut Wheel) {
        let named: BTreeSet<_> = wanted.iter().map(|job| job.id.clone()).collect();
        let active =
            |rollout| Rollout::active_turns(rollout).map(|turn| rollout.header.step_id(turn));
        let current: BTreeSet<_> = rollouts.iter().flat_map(active).collect();
        wheel.running.retain(|id, _| named.contains(id));
        let mut reports = self.reports.lock();
        // A task may wait on the cluster after its job has ended, and will look at that end again.
        reports.retain(|id, report| {
            named.contains(id) || current.contains(id) && !matches!(report, Report::Pending(_))
        });
        for job in wanted {
            wheel.running.entry(job.id.clone()).or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(jobs::run(Arc::clone(self), job)))
            });
        }
    }
}

fn records(
    rollouts: &[Rollout],
    rewritten: &BTreeSet<usize>,
    changed: &BTreeSet<Slot>,
    wheel: &mut Wheel,
) -> Vec<Write> {
    let whole = rewritten.iter().filter_map(|index| rollouts.get(*index));
    let mut writes: Vec<_> =
        whole.map(|rollout| Write::Rollout(Box::new(rollout.clone()))).collect();
    for &(index, place) in changed {
        let Some((rollout, turn)) =
            rollouts.get(index).and_then(|rollout| Some((rollout, rollout.turns.get(place)?)))
        else {
            continue;
        };
        writes.push(Write::Turn(rollout.header.id(), place, Box::new(turn.clone())));
        if let Some(news) = wheel.news(rollout, turn) {
            tracing::info!(
                rollout = news.rollout,
                node = news.node,
                "{}",
                noderoll_proto::printable(&news.message)
            );
            writes.push(Write::Event(news));
        }
    }
    writes
}
