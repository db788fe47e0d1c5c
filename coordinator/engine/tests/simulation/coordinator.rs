//! The coordinator's loop around the real engine, with a store that keeps only what it is told to.

use std::collections::BTreeMap;

use noderoll_engine::admit::Slot;
use noderoll_engine::draft::{Draft, Intent, Order};
use noderoll_engine::host::Mark;
use noderoll_engine::job::{AgentWork, Job, Reports, Work};
use noderoll_engine::pools::Actor;
use noderoll_engine::requests;
use noderoll_engine::rollout::{Rollout, Stage, Verdict, square};
use noderoll_engine::spec::{Document, read};
use noderoll_engine::tick::tick;
use noderoll_engine::{HostId, LeaseId, Span, StepId, Wait};

use crate::guarantees;
use crate::model::Model;

const MOST_SECONDS: u32 = 3000;

#[derive(Default)]
pub struct Coordinator {
    pub rollouts: Vec<Rollout>,
    /// Has only what a tick said had changed.
    store: Vec<Rollout>,
    pub reports: Reports,
    pub running: BTreeMap<StepId, Job>,
    pub leases: BTreeMap<HostId, LeaseId>,
    pub waits: BTreeMap<Slot, Wait>,
    /// The patches that an earlier leader had in hand when it was paused, and sends when it wakes.
    stale: Vec<Job>,
}

/// What a file of one document asks for.
pub fn intent(kind: &str, name: &str, spec: &str) -> Intent {
    let file = format!(
        "{{apiVersion: noderoll/v1, kind: {kind}, metadata: {{name: {name}}}, spec: {{{spec}}}}}"
    );
    match read(&file).unwrap().remove(0) {
        Document::Driver(name, spec) => Intent::Driver(name, spec),
        Document::Template(name, spec) => Intent::Template(name, spec),
        Document::Pool(name, spec) => Intent::Pool(name, Order::Declare(spec)),
        Document::Rollout(name, spec) => Intent::Rollout(name, spec),
        Document::Cluster(..) => panic!("the model has one cluster"),
    }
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
        draft.changed.iter().for_each(|place| self.adopt(*place, draft.rollouts[*place].clone()));
        model.estate = draft.estate;
        Ok(())
    }

    pub fn apply(
        &mut self,
        kind: &str,
        name: &str,
        spec: &str,
        model: &mut Model,
    ) -> Result<(), String> {
        self.propose(&[intent(kind, name, spec)], model)
    }

    pub fn steer(&mut self, run: usize, command: impl FnOnce(&mut Rollout)) {
        command(&mut self.rollouts[run]);
        self.store[run].clone_from(&self.rollouts[run]);
    }

    /// A place past the end is a new one.
    pub fn adopt(&mut self, place: usize, run: Rollout) {
        for runs in [&mut self.store, &mut self.rollouts] {
            runs.splice(place..runs.len().min(place + 1), [run.clone()]);
        }
    }

    pub fn restore(&mut self, backup: Vec<Rollout>, model: &mut Model) {
        self.store = backup;
        self.store.iter_mut().for_each(Rollout::doubt);
        self.crash(model);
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
        self.hear_callers(model);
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
        let waits = tick(&mut self.rollouts, &model.world(), &self.reports).waits;
        for (index, run) in self.rollouts.iter().enumerate() {
            for (place, turn) in run
                .turns
                .iter()
                .enumerate()
                .filter(|(_, turn)| turn.verdict() != Some(Verdict::Done))
            {
                println!(
                    "{} ({}), {}: {:?} {:?} {:?} {:?}",
                    run.header.name,
                    run.state(),
                    turn.origin.name,
                    turn.lease,
                    turn.task(),
                    turn.ending,
                    waits.get(&(index, place))
                );
            }
        }
        let begin = |asking| requests::begin(asking, &self.rollouts, &model.world()).map(drop);
        panic!(
            "it does not end; callers are told {:?}",
            model.askers.iter().map(begin).collect::<Vec<_>>()
        );
    }

    pub fn tick(&mut self, model: &mut Model) {
        self.tick_and_check(model, guarantees::after_a_tick);
    }

    /// `check` is given the runs as they were before the tick, and as they are after it.
    pub fn tick_and_check(&mut self, model: &mut Model, check: fn(&[Rollout], &[Rollout], &Model)) {
        let tick = tick(&mut self.rollouts, &model.world(), &self.reports);
        check(&self.store, &self.rollouts, model);
        for host in tick.returned {
            model.marks.remove(&(host, Mark::WrittenOff));
        }
        model.calm_since = tick.calm_since;
        for place in tick.rewritten {
            self.store.resize(self.store.len().max(place + 1), self.rollouts[place].clone());
            self.store[place] = self.rollouts[place].clone();
        }
        for (rollout, turn) in tick.changed {
            let record = serde_json::to_string(&self.rollouts[rollout].turns[turn]).unwrap();
            self.store[rollout].turns[turn] = serde_json::from_str(&record).unwrap();
        }
        assert!(self.store == self.rollouts, "a change was not stored");
        for (index, rollout) in self.rollouts.iter().enumerate() {
            let silent = rollout.turns.iter().enumerate().find(|(place, turn)| {
                turn.stage != Stage::Ended && !tick.waits.contains_key(&(index, *place))
            });
            assert!(silent.is_none(), "a node does not say what it waits for: {silent:?}");
        }
        self.leases = tick.leases;
        self.waits = tick.waits;
        let mut earlier = std::mem::take(&mut self.running);
        for job in tick.jobs {
            let may_stop_a_member = matches!(
                job.work,
                Work::Agent(_, AgentWork::Run { .. } | AgentWork::Reboot(_) | AgentWork::Stop(_))
            );
            if may_stop_a_member
                && !earlier.contains_key(&job.id)
                && !model.journals.contains_key(&job.id)
            {
                model.require_quorum_without(job.host.as_str());
            }
            self.running.insert(job.id.clone(), earlier.remove(&job.id).unwrap_or(job));
        }
    }

    fn work(&mut self, model: &mut Model) {
        if model.random.u32(..20) == 0 {
            std::mem::take(&mut self.stale)
                .iter()
                .for_each(|job| drop(model.perform(job, &self.leases)));
        }
        for job in self.running.values() {
            match job.work {
                Work::Survey => model.take_survey(),
                _ if self.reports.contains_key(&job.id) || model.random.bool() => {}
                Work::Recall => {
                    // These runs have no hook on the coordinator.
                    let _ = square(
                        &mut self.rollouts,
                        &job.host,
                        &model.memos.get(&job.host).cloned().unwrap_or_default(),
                        &model.world(),
                    );
                    self.store.clone_from(&self.rollouts);
                }
                _ => {
                    let steps_before = model.journals.len();
                    self.reports.extend(
                        model.perform(job, &self.leases).map(|report| (job.id.clone(), report)),
                    );
                    let turns = self
                        .rollouts
                        .iter()
                        .filter(|_| model.journals.len() > steps_before)
                        .flat_map(|run| run.active_turns().map(move |turn| (run, turn)));
                    let memo: Vec<_> = turns
                        .filter(|(_, turn)| turn.host == job.host)
                        .map(|(run, turn)| (run.header.id(), turn.clone()))
                        .collect();
                    model.memos.entry(job.host.clone()).or_default().extend(memo);
                }
            }
        }
    }

    pub fn crash(&mut self, model: &mut Model) {
        let stale = self
            .running
            .values()
            .filter(|job| model.faulty && matches!(job.work, Work::Patch(..)))
            .cloned()
            .collect();
        (model.callers, model.survey) = Default::default();
        *self = Self {
            stale,
            rollouts: self.store.clone(),
            store: self.store.clone(),
            ..Self::default()
        };
        (model.awake_since, model.calm_since) = (model.now, Default::default());
    }

    fn retry_failures(&mut self, model: &Model) {
        let is_open = |(run, _): &(&mut Rollout, _)| run.is_unfinished() && !run.is_unsquared();
        for (rollout, stored) in self.rollouts.iter_mut().zip(&mut self.store).filter(is_open) {
            let failed =
                rollout.turns.iter().filter(|turn| turn.stage == Stage::Ended && turn.has_failed());
            let failed: Vec<_> = failed.map(|turn| turn.origin.name.clone()).collect();
            failed.iter().for_each(|node| rollout.retry(node.as_str(), model.now).unwrap());
            if !failed.is_empty() {
                stored.clone_from(rollout);
            }
        }
    }
}
