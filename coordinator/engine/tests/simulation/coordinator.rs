//! The coordinator's loop around the real engine, with a store that keeps only what it is told to.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use noderoll_engine::draft::{Draft, Intent, PoolCommand};
use noderoll_engine::host::Mark;
use noderoll_engine::job::{AgentWork, Job, Reports, Work};
use noderoll_engine::lifecycle::{OutcomeKind, Status};
use noderoll_engine::power::PowerAction;
use noderoll_engine::reconcile::{Standing, Touched, follow_up, reconcile};
use noderoll_engine::registry::Actor;
use noderoll_engine::restore::{mark_restored, resync};
use noderoll_engine::run::{OperationIndex, Run};
use noderoll_engine::scheduled::Notice;
use noderoll_engine::spec::{Document, read};
use noderoll_engine::{HostId, HumanDuration, LeaseId, StepId, Wait, requests};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::guarantees;
use crate::model::{Model, is_preparation};

const MOST_SECONDS: u32 = 3000;

#[derive(Default)]
pub struct Coordinator {
    pub runs: Vec<Run>,
    /// Has only what a pass said had changed.
    store: Vec<Run>,
    pub reports: Reports,
    pub running: BTreeMap<StepId, Job>,
    pub leases: BTreeMap<HostId, LeaseId>,
    pub standing: Standing,
    pub wake_at: Option<Timestamp>,
    /// What schedules have announced, until a scenario takes it.
    pub notices: Vec<Notice>,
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
        Document::Pool(name, spec) => Intent::Pool(name, PoolCommand::Declare(spec)),
        Document::Rollout(name, spec) => Intent::Rollout(name, spec),
        Document::Cluster(..) => panic!("the model has one cluster"),
    }
}

/// What comes back from the store.
fn stored<T: Serialize + DeserializeOwned>(value: &T) -> T {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

impl Coordinator {
    /// Stores the draft unless it is refused, and gives the cause if it is.
    pub fn propose(&mut self, intents: &[Intent], model: &mut Model) -> Result<(), String> {
        let mut draft = Draft::new(
            &model.registry,
            &self.runs,
            &Actor { name: "admin".into(), is_admin: true },
            false,
        );
        for intent in intents {
            let plan = draft
                .propose(intent, &model.observed())
                .map_err(|refusal| refusal.to_string())?
                .plan;
            if plan.is_refused() {
                return Err(format!("{:?}", plan.findings));
            }
        }
        draft.changed.iter().for_each(|place| self.adopt(*place, draft.runs[*place].clone()));
        model.registry = draft.registry;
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

    pub fn steer(&mut self, run: usize, command: impl FnOnce(&mut Run)) {
        command(&mut self.runs[run]);
        self.store[run].clone_from(&self.runs[run]);
    }

    /// A place past the end is a new one.
    pub fn adopt(&mut self, place: usize, run: Run) {
        for runs in [&mut self.store, &mut self.runs] {
            runs.splice(place..runs.len().min(place + 1), [run.clone()]);
        }
    }

    pub fn delete(&mut self, name: &str, model: &mut Model) {
        self.store.retain(|run| run.meta.name.as_str() != name);
        self.crash(model);
    }

    pub fn restore(&mut self, backup: Vec<Run>, model: &mut Model) {
        self.store = backup;
        self.store.iter_mut().for_each(|run| mark_restored(run, model.now).unwrap());
        self.crash(model);
    }

    /// One second of the model, with whatever befalls the coordinator in it.
    pub fn live_a_second(&mut self, model: &mut Model) {
        self.begin_a_second(model);
        self.work(model);
        if model.seconds.is_multiple_of(2) {
            self.follow_up(model);
        }
    }

    /// Up to the end of the pass, before any job has had its effect.
    pub fn begin_a_second(&mut self, model: &mut Model) {
        match model.random.u32(..100) {
            0..4 if model.faulty => self.crash(model),
            // Long past any lease, and any deadline.
            4 if model.faulty => model.now = HumanDuration::minutes(90).after(model.now),
            5..15 => self.retry_failures(model),
            _ => {}
        }
        model.pass_a_second();
        self.hear_callers(model);
        self.reconcile(model);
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
        let waits = reconcile(&mut self.runs, &model.observed(), &self.reports).standing.waits;
        for (index, run) in self.runs.iter().enumerate() {
            for (place, op) in run
                .operations
                .iter()
                .enumerate()
                .filter(|(_, op)| op.outcome_kind() != Some(OutcomeKind::Done))
            {
                println!(
                    "{} ({}), {}: {:?} {:?} {:?} {:?}",
                    run.meta.name,
                    run.state(),
                    op.from.name,
                    op.lease,
                    op.task(),
                    op.outcome(),
                    waits.get(&(index, place))
                );
            }
        }
        let begin = |begin| requests::begin(begin, &self.runs, &model.observed()).map(drop);
        panic!(
            "it does not end; callers are told {:?}",
            model.requests.iter().map(begin).collect::<Vec<_>>()
        );
    }

    pub fn reconcile(&mut self, model: &mut Model) {
        self.reconcile_and_check(model, guarantees::after_a_tick);
    }

    /// `check` is given the runs as they were before the pass, and as they are after it.
    pub fn reconcile_and_check(&mut self, model: &mut Model, check: fn(&[Run], &[Run], &Model)) {
        let effects = reconcile(&mut self.runs, &model.observed(), &self.reports);
        assert_eq!(effects.errors, []);
        check(&self.store, &self.runs, model);
        for host in effects.returned {
            model.marks.remove(&(host, Mark::WrittenOff));
        }
        model.healthy_since = effects.healthy_since;
        model.registry.schedules.extend(stored(&effects.schedules));
        self.notices.extend(effects.notices);
        self.wake_at = effects.wake_at;
        for place in effects.rewritten {
            self.store.resize(self.store.len().max(place + 1), self.runs[place].clone());
            let Run { meta, operations } = &self.runs[place];
            self.store[place] = Run { meta: stored(meta), operations: stored(operations) };
        }
        (self.leases, self.standing) = (effects.leases, effects.standing);
        self.store_and_act(effects.changed, model);
    }

    /// For every host that has a job, unless there has been no pass since the runs were changed.
    pub fn follow_up(&mut self, model: &mut Model) {
        let hosts = self.standing.jobs().map(|job| job.host.clone()).collect();
        let touched = Touched { hosts, ..Touched::default() };
        if !touched.is_empty() {
            let Self { runs, reports, standing, .. } = self;
            let changed = follow_up(runs, &model.observed(), reports, &touched, standing);
            self.store_and_act(changed, model);
        }
    }

    fn store_and_act(&mut self, changed: BTreeSet<OperationIndex>, model: &mut Model) {
        let waits = &self.standing.waits;
        for (run, op) in changed {
            self.store[run].operations[op] = stored(&self.runs[run].operations[op]);
        }
        // A hold restarts the task's time at every pass, and by design that alone is not worth a write.
        for (&(run, place), _) in waits.iter().filter(|(_, wait)| **wait == Wait::Held) {
            let op = &mut self.store[run].operations[place];
            let reached_at = self.runs[run].operations[place].reached_at;
            *op = op.clone().with_status(Status { reached_at, ..Status::clone(op) });
        }
        assert!(self.store == self.runs, "a change was not stored");
        for (index, run) in self.runs.iter().enumerate() {
            let silent = run
                .operations
                .iter()
                .enumerate()
                .find(|(place, op)| !op.is_finished() && !waits.contains_key(&(index, *place)));
            assert!(silent.is_none(), "a node does not say what it waits for: {silent:?}");
        }
        let mut earlier = std::mem::take(&mut self.running);
        for job in self.standing.jobs().cloned() {
            let may_stop_a_member = matches!(
                job.work,
                Work::Agent(_, AgentWork::Run { .. } | AgentWork::Reboot(_) | AgentWork::Stop(_))
                    | Work::Agent(_, AgentWork::RestartKubelet)
                    | Work::Power(_, PowerAction::Off)
            );
            if may_stop_a_member
                && !is_preparation(&job)
                && !earlier.contains_key(&job.id)
                && !model.journals.contains_key(&job.id)
            {
                model.require_quorum_without(job.host.as_str());
            }
            self.running.insert(job.id.clone(), earlier.remove(&job.id).unwrap_or(job));
        }
    }

    pub fn work(&mut self, model: &mut Model) {
        if model.random.u32(..20) == 0 {
            std::mem::take(&mut self.stale)
                .iter()
                .for_each(|job| drop(model.perform(job, &self.leases)));
        }
        for job in self.running.values() {
            match job.work {
                Work::Probe => model.take_probe(),
                _ if self.reports.contains_key(&job.id) || model.random.bool() => {}
                Work::ReadJournal => {
                    // These runs have no hook on the coordinator.
                    resync(
                        &mut self.runs,
                        &job.host,
                        &model.checkpoints.get(&job.host).cloned().unwrap_or_default(),
                        &model.observed(),
                    )
                    .unwrap();
                    self.store.clone_from(&self.runs);
                    self.standing = Standing::default();
                }
                _ => {
                    let steps_before = model.journals.len();
                    self.reports.extend(
                        model.perform(job, &self.leases).map(|report| (job.id.clone(), report)),
                    );
                    let operations = self
                        .runs
                        .iter()
                        .filter(|_| model.journals.len() > steps_before)
                        .flat_map(|run| run.active_operations().map(move |op| (run, op)));
                    let checkpoint: Vec<_> = operations
                        .filter(|(_, op)| op.host == job.host)
                        .map(|(run, op)| (run.meta.id(), op.clone()))
                        .collect();
                    model.checkpoints.entry(job.host.clone()).or_default().extend(checkpoint);
                }
            }
        }
    }

    pub fn crash(&mut self, model: &mut Model) {
        if model.faulty {
            let unfinished =
                self.running.values().filter(|job| !self.reports.contains_key(&job.id));
            unfinished.for_each(|job| model.orphan(job));
        }
        let stale = self
            .running
            .values()
            .filter(|job| model.faulty && matches!(job.work, Work::Patch(..)))
            .cloned()
            .collect();
        (model.callers, model.probe) = Default::default();
        *self =
            Self { stale, runs: self.store.clone(), store: self.store.clone(), ..Self::default() };
        (model.leader_since, model.healthy_since) = (model.now, Default::default());
    }

    fn retry_failures(&mut self, model: &Model) {
        let is_open = |(run, _): &(&mut Run, _)| run.is_unfinished() && !run.needs_resync();
        for (run, stored) in self.runs.iter_mut().zip(&mut self.store).filter(is_open) {
            let failed = run.operations.iter().filter(|op| op.is_finished() && op.has_failed());
            let failed: Vec<_> = failed.map(|op| op.from.name.clone()).collect();
            failed.iter().for_each(|node| run.retry(node.as_str(), model.now).unwrap());
            if !failed.is_empty() {
                stored.clone_from(run);
            }
        }
    }
}
