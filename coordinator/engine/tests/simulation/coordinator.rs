//! The coordinator's loop around the real engine, with a store that keeps only what it is told to.

use std::collections::BTreeMap;

use noderoll_engine::draft::{Draft, Intent, Order};
use noderoll_engine::job::{Job, Reports};
use noderoll_engine::pools::Actor;
use noderoll_engine::rollout::{Rollout, Stage};
use noderoll_engine::spec::{Document, read};
use noderoll_engine::tick::tick;
use noderoll_engine::{HostId, LeaseId, Span, StepId};

use crate::guarantees;
use crate::model::Model;

const MOST_SECONDS: u32 = 3000;

#[derive(Default)]
pub struct Coordinator {
    pub rollouts: Vec<Rollout>,
    /// Has only what a tick said had changed.
    store: Vec<Rollout>,
    reports: Reports,
    running: BTreeMap<StepId, Job>,
    leases: BTreeMap<HostId, LeaseId>,
}

impl Coordinator {
    /// Stores the draft unless it is refused, and gives the cause if it is.
    pub fn propose(&mut self, intents: &[Intent], model: &mut Model) -> Result<(), String> {
        let mut draft = Draft::new(
            &model.estate,
            &self.rollouts,
            &Actor { name: "admin".into(), is_admin: true },
            false,
        );
        for intent in intents {
            let plan =
                draft.propose(intent, &model.world()).map_err(|refusal| refusal.to_string())?.plan;
            if plan.is_refused() {
                return Err(format!("{:?}", plan.findings));
            }
        }
        for place in draft.changed {
            self.store.resize(self.store.len().max(place + 1), draft.rollouts[place].clone());
            self.store[place] = draft.rollouts[place].clone();
        }
        (model.estate, self.rollouts) = (draft.estate, draft.rollouts);
        Ok(())
    }

    pub fn apply(
        &mut self,
        kind: &str,
        name: &str,
        spec: &str,
        model: &mut Model,
    ) -> Result<(), String> {
        let file = format!(
            "{{apiVersion: noderoll/v1, kind: {kind}, metadata: {{name: {name}}}, spec: {{{spec}}}}}"
        );
        let intent = match read(&file).unwrap().remove(0) {
            Document::Driver(name, spec) => Intent::Driver(name, spec),
            Document::Template(name, spec) => Intent::Template(name, spec),
            Document::Pool(name, spec) => Intent::Pool(name, Order::Declare(spec)),
            Document::Rollout(name, spec) => Intent::Rollout(name, spec),
            Document::Cluster(..) => panic!("the model has one cluster"),
        };
        self.propose(&[intent], model)
    }

    pub fn steer(&mut self, run: usize, command: impl FnOnce(&mut Rollout)) {
        command(&mut self.rollouts[run]);
        self.store.clone_from(&self.rollouts);
    }

    /// One second of the model, with whatever befalls the coordinator in it.
    pub fn live_a_second(&mut self, model: &mut Model) {
        match model.random.u32(..100) {
            0..4 if model.faulty => self.crash(model),
            // Long past any lease, and any deadline.
            4 if model.faulty => model.now = Span::minutes(90).after(model.now),
            5..15 => self.retry_failures(model),
            _ => {}
        }
        model.pass_a_second();
        self.tick(model);
        self.work(model);
    }

    /// With no more faults, until `is_done` and nothing runs.
    pub fn run_until(&mut self, model: &mut Model, is_done: impl Fn(&Self, &Model) -> bool) {
        model.faulty = false;
        for _ in 0..MOST_SECONDS {
            self.live_a_second(model);
            if self.running.is_empty() && is_done(self, model) {
                return;
            }
        }
        let turns: Vec<_> = self
            .rollouts
            .iter()
            .flat_map(|run| &run.turns)
            .map(|turn| (turn.origin.name.clone(), turn.part, turn.ending.clone()))
            .collect();
        panic!(
            "it does not end: {:#?}\n{turns:#?}",
            tick(&mut self.rollouts, &model.world(), &self.reports).waits
        );
    }

    fn tick(&mut self, model: &mut Model) {
        let before = self.rollouts.clone();
        let tick = tick(&mut self.rollouts, &model.world(), &self.reports);
        guarantees::after_a_tick(&before, &self.rollouts, model);
        model.calm_since = tick.calm_since;
        for place in tick.rewritten {
            self.store.resize(self.store.len().max(place + 1), self.rollouts[place].clone());
            self.store[place] = self.rollouts[place].clone();
        }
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
        (model.awake_since, model.calm_since) = (model.now, Default::default());
    }

    fn retry_failures(&mut self, model: &Model) {
        for rollout in self.rollouts.iter_mut().filter(|rollout| rollout.is_unfinished()) {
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
