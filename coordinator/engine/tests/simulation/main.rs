//! Seeded runs of the real engine against a model of a cluster, with faults, checking the guarantees after every tick.
//!
//! A failure names its seed, and `NODEROLL_SEED=N` replays it.

#![cfg(test)]

mod guarantees;
mod model;

use std::collections::BTreeMap;

use noderoll_engine::job::{Job, Reports};
use noderoll_engine::plan::plan;
use noderoll_engine::rollout::{Rollout, Stage, State};
use noderoll_engine::spec::{Document, read};
use noderoll_engine::tick::tick;
use noderoll_engine::{HostId, LeaseId, Span, StepId};

use self::model::Model;

const SEEDS: u64 = 200;
/// Of the model's seconds.
const FAULTS_LAST: u32 = 150;
const MOST_TICKS: u32 = 3000;

#[derive(Default)]
struct Coordinator {
    rollouts: Vec<Rollout>,
    /// Has only what a tick said had changed.
    store: Vec<Rollout>,
    reports: Reports,
    running: BTreeMap<StepId, Job>,
    leases: BTreeMap<HostId, LeaseId>,
}

impl Coordinator {
    fn apply(&mut self, name: &str, model: &mut Model) {
        let random = &mut model.random;
        let method = ["InPlace", "Rejoin"][random.usize(..2)];
        let limit = ["1", "2", "3", "50%"][random.usize(..4)];
        let pace =
            ["canary: {count: 0}", "canary: {soak: 5s}", "batches: {soak: 3s}"][random.usize(..3)];
        let spec = format!(
            "method: {method}, maxUnavailable: {limit}, {pace}, steps: [{{hook: change}}, {{reboot: Always}}]"
        );
        let file = format!(
            "{{apiVersion: noderoll/v1, kind: Rollout, metadata: {{name: {name}}}, spec: {{{spec}}}}}"
        );
        let Ok([Document::Rollout(name, spec)]) =
            read(&file).as_deref().map(<[_]>::to_vec).unwrap().try_into() as Result<[_; 1], _>
        else {
            panic!("{file}")
        };
        let plan = plan(&name, &spec, None, &self.rollouts, &model.world());
        assert!(!plan.is_refused(), "{:?}", plan.findings);
        self.rollouts.push(Rollout::new(name, 1, *spec, plan.turns, "the simulation", model.now));
        self.store.clone_from(&self.rollouts);
    }

    fn tick(&mut self, model: &mut Model) {
        let before = self.rollouts.clone();
        let tick = tick(&mut self.rollouts, &model.world(), &self.reports);
        guarantees::after_a_tick(&before, &self.rollouts, model);
        for (rollout, turn) in tick.changed {
            let record = serde_json::to_string(&self.rollouts[rollout].turns[turn]).unwrap();
            self.store[rollout].turns[turn] = serde_json::from_str(&record).unwrap();
        }
        assert_eq!(self.store, self.rollouts, "a change was not stored");
        for (index, rollout) in self.rollouts.iter().enumerate() {
            let silent = rollout.turns.iter().enumerate().find(|(place, turn)| {
                turn.stage != Stage::Ended && !tick.waits.contains_key(&(index, *place))
            });
            assert!(silent.is_none(), "a node does not say what it waits for: {silent:?}");
        }
        self.leases = tick.leases;
        let mut earlier = std::mem::take(&mut self.running);
        for job in tick.jobs {
            self.running.insert(job.id.clone(), earlier.remove(&job.id).unwrap_or(job));
        }
    }

    fn work(&mut self, model: &mut Model) {
        for job in self.running.values() {
            if !self.reports.contains_key(&job.id) && model.random.bool() {
                self.reports.extend(
                    model.perform(job, &self.leases).map(|report| (job.id.clone(), report)),
                );
            }
        }
    }

    fn crash(&mut self, model: &mut Model) {
        *self = Self { rollouts: self.store.clone(), store: self.store.clone(), ..Self::default() };
        model.awake_since = model.now;
    }

    fn retry_failures(&mut self, model: &Model) {
        for rollout in &mut self.rollouts {
            let failed: Vec<_> = rollout
                .turns
                .iter()
                .filter(|turn| turn.stage == Stage::Ended && turn.has_failed())
                .map(|turn| turn.origin.name.clone())
                .collect();
            failed.iter().for_each(|node| rollout.retry(node.as_str(), model.now).unwrap());
        }
        self.store.clone_from(&self.rollouts);
    }
}

fn simulate(seed: u64) {
    let (mut model, mut coordinator) = (Model::new(seed), Coordinator::default());
    coordinator.apply("first", &mut model);
    if model.random.bool() {
        coordinator.apply("second", &mut model);
    }
    for second in 0..MOST_TICKS {
        model.faulty = second < FAULTS_LAST;
        match model.random.u32(..100) {
            0..4 if model.faulty => coordinator.crash(&mut model),
            // Long past any lease, and any deadline.
            4 if model.faulty => model.now = Span::minutes(90).after(model.now),
            5..15 => coordinator.retry_failures(&model),
            _ => {}
        }
        model.pass_a_second();
        coordinator.tick(&mut model);
        coordinator.work(&mut model);
        if !model.faulty
            && coordinator.running.is_empty()
            && coordinator.rollouts.iter().all(|rollout| rollout.state() == State::Succeeded)
        {
            return guarantees::at_the_end(&coordinator.rollouts, &model);
        }
    }
    panic!(
        "it does not end: {:#?}",
        tick(&mut coordinator.rollouts, &model.world(), &coordinator.reports).waits
    );
}

#[test]
fn the_guarantees_hold_through_crashes_failures_and_meddling() {
    let only = std::env::var("NODEROLL_SEED").ok().map(|seed| seed.parse().unwrap());
    for seed in only.map_or(0..SEEDS, |seed| seed..seed + 1) {
        assert!(std::panic::catch_unwind(|| simulate(seed)).is_ok(), "seed {seed} fails");
    }
}
