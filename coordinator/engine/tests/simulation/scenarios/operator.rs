//! An operator's commands, and what they print.

use std::fmt::Display;

use noderoll_engine::commands::uncordon;
use noderoll_engine::draft::{Draft, Intent, PoolCommand};
use noderoll_engine::finding::Severity;
use noderoll_engine::host::Mark;
use noderoll_engine::observed::Caller;
use noderoll_engine::registry::Actor;
use noderoll_engine::requests::{self, BeginRequest, Decision};
use noderoll_engine::spec::Method;
use noderoll_engine::{HumanDuration, NodeName, repair};

use super::Scenario;
use crate::coordinator::intent;

const ADMIN: &str = "admin";

impl Scenario {
    pub(super) fn plan(
        &mut self,
        kind: &str,
        name: &str,
        flags: &[&str],
        spec: &str,
    ) -> Option<Draft> {
        self.draft(&intent(kind, name, spec), has_flag(flags, "--again"))
    }

    pub(super) fn apply(&mut self, kind: &str, name: &str, flags: &[&str], spec: &str) {
        let draft = self.plan(kind, name, flags, spec);
        self.store(draft);
    }

    /// Shows the plan. `None` if it is refused.
    fn draft(&mut self, intent: &Intent, again: bool) -> Option<Draft> {
        let actor = Actor { name: ADMIN.into(), is_admin: true };
        let mut draft = Draft::new(&self.model.registry, &self.coordinator.runs, &actor, again);
        let proposal = draft.propose(intent, &self.model.observed());
        let proposal = self.unless_refused(proposal)?;
        if !proposal.summary.is_empty() {
            self.say(proposal.summary);
        }
        if let Some(schedule) = draft.registry.schedules.get(proposal.name.as_str()) {
            self.say_starts(schedule, &proposal.starts);
        }
        let names =
            |wave: &Vec<NodeName>| wave.iter().map(NodeName::as_str).collect::<Vec<_>>().join(" ");
        let waves: Vec<_> = proposal.plan.waves.iter().map(names).collect();
        if !waves.is_empty() {
            self.say(format!("waves: {}", waves.join(", ")));
            proposal
                .plan
                .wave_limits
                .iter()
                .filter(|it| !it.is_empty())
                .for_each(|it| self.say(format!("limit: {it}")));
        }
        for finding in &proposal.plan.findings {
            let severity =
                if finding.severity == Severity::Blocker { "Blocker" } else { "Warning" };
            self.say(format!("{severity} {}: {}", finding.check, finding.message));
        }
        self.unless_refused(if proposal.plan.is_refused() {
            Err("it has a blocker")
        } else {
            Ok(draft)
        })
    }

    fn store(&mut self, draft: Option<Draft>) {
        let Some(draft) = draft else { return };
        for place in draft.changed {
            self.coordinator.adopt(place, draft.runs[place].clone());
        }
        self.model.registry = draft.registry;
    }

    pub(super) fn unless_refused<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|refusal| self.say(format!("refused: {refusal}"))).ok()
    }

    fn newest_run(&self, name: &str) -> usize {
        self.coordinator.runs.iter().rposition(|run| run.meta.name.as_str() == name).unwrap()
    }

    pub(super) fn steer(&mut self, verb: &str, name: &str, node: &str) {
        if self.steer_schedule(verb, name) {
            return;
        }
        let place = self.newest_run(name);
        let (mut run, now) = (self.coordinator.runs[place].clone(), self.model.now);
        let done = match verb {
            "pause" => run.pause(),
            "resume" => run.resume(now),
            "approve" => run.approve(None, now).map(drop),
            "abort" => run.abort(now),
            "retry" => run.retry(node, now),
            "skip" => run.skip(node, &self.model.observed()),
            _ => panic!("there is no command {verb}"),
        };
        if self.unless_refused(done).is_some() {
            self.coordinator.adopt(place, run);
        }
    }

    pub(super) fn roll_back(&mut self, name: &str) {
        if self.model.registry.pools.contains_key(name) {
            let draft = self.draft(&Intent::Pool(name.into(), PoolCommand::RollBack), false);
            return self.store(draft);
        }
        let place = self.newest_run(name);
        let mut run = self.coordinator.runs[place].clone();
        if let Some(rollback) = self.unless_refused(run.roll_back(false, ADMIN, self.model.now)) {
            self.coordinator.adopt(place, run);
            self.coordinator.adopt(self.coordinator.runs.len(), rollback);
        }
    }

    pub(super) fn uncordon(&mut self, node: &str) {
        let observed = self.model.observed();
        let begun = uncordon(&node.into(), node, ADMIN, &self.coordinator.runs, &observed);
        if let Some(((place, _), run)) = self.unless_refused(begun) {
            self.coordinator.adopt(place, run);
        }
    }

    pub(super) fn write_off(&mut self, node: &str) {
        let now = self.model.now;
        for place in 0..self.coordinator.runs.len() {
            self.coordinator.steer(place, |run| _ = run.write_off(&node.into(), now).unwrap());
        }
        self.model.marks.insert((node.into(), Mark::WrittenOff));
    }

    pub(super) fn restore(&mut self, flags: &[&str]) {
        self.coordinator.restore(self.backup.clone(), &mut self.model);
        self.progress.clear();
        if has_flag(flags, "--into-a-new-directory") {
            self.hosts.lose_the_coordinator();
        }
    }

    /// `noderoll-agent begin`, `finish` or `fail`.
    pub(super) fn request(&mut self, host: &str, verb: &str, change: &str) {
        let (host, change, now) = (host.into(), change.into(), self.model.now);
        if verb == "begin" {
            let (method, hold) = (Method::InPlace, HumanDuration::minutes(120));
            let begin = BeginRequest { host, change, revision: None, method, hold };
            let decision = requests::begin(&begin, &self.coordinator.runs, &self.model.observed());
            self.model.callers.insert((begin.host, begin.change), Caller::Present);
            if let Some(Decision::Store(runs)) = self.unless_refused(decision) {
                runs.into_iter().for_each(|(place, run)| self.coordinator.adopt(place, run));
            }
            return;
        }
        let (place, run) =
            requests::runs_of(&self.coordinator.runs, &host, &change).next().unwrap();
        let mut run = run.clone();
        let done = match verb {
            "finish" => requests::finish(&mut run, false, now),
            "fail" => requests::fail(&mut run, "its caller gave up", now),
            _ => panic!("the agent has no command {verb}"),
        };
        if self.unless_refused(done).is_some() {
            self.coordinator.adopt(place, run);
        }
    }

    pub(super) fn status(&mut self, name: &str) {
        let index = self.newest_run(name);
        let run = self.coordinator.runs[index].clone();
        self.say(format!("run {} is {}", run.meta.run, run.state()));
        for (place, op) in run.operations.iter().enumerate() {
            let node = &op.from.name;
            let line = match (self.coordinator.standing.waits.get(&(index, place)), op.outcome()) {
                (Some(wait), _) if op.is_queued() => {
                    format!("{node} is queued, and waits for {wait}")
                }
                (Some(wait), _) => format!("{node} waits for {wait}"),
                (None, Some(outcome)) if outcome.reason.is_empty() => {
                    format!("{node} is {}", outcome.kind)
                }
                (None, Some(outcome)) => format!("{node} is {}: {}", outcome.kind, outcome.reason),
                (None, None) => panic!("{node} neither waits nor has ended"),
            };
            self.say(line);
        }
        if run.is_halted() {
            for workload in run.workloads_down(&self.model.snapshot) {
                self.say(format!("down: {workload}"));
            }
        }
    }

    pub(super) fn get_nodes(&mut self) {
        let states = self.node_states().into_iter().map(|(name, state)| format!("{name} {state}"));
        self.say(states.collect::<Vec<_>>().join(", "));
    }

    pub(super) fn get_machines(&mut self) {
        let (observed, mut lines) = (self.model.observed(), Vec::new());
        for (name, pool) in &observed.registry.pools {
            for (host, machine) in observed.registry.machines_of(name) {
                let runs = &self.coordinator.runs;
                let countdown = match repair::replacement(host, &pool.spec, runs, &observed) {
                    Some(Ok(at)) => {
                        format!(", to be replaced in {}", HumanDuration::between(observed.now, at))
                    }
                    Some(Err(skipped)) => format!(", spared: {skipped}"),
                    None => String::new(),
                };
                lines.push(format!(
                    "{} in {name}, from {}{countdown}",
                    machine.name, machine.template
                ));
            }
        }
        self.output.extend(lines);
    }
}

fn has_flag(flags: &[&str], only: &str) -> bool {
    assert!(flags.iter().all(|flag| *flag == only), "of {flags:?}, only {only} is known");
    !flags.is_empty()
}
