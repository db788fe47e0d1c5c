//! An operator's commands, and what they print.

use std::fmt::Display;

use noderoll_engine::checks::Severity;
use noderoll_engine::draft::{Draft, Intent, Order};
use noderoll_engine::host::Mark;
use noderoll_engine::pools::{Actor, auto_replace};
use noderoll_engine::requests::{self, Asking, Caller, Decision};
use noderoll_engine::rollout::{self, Stage};
use noderoll_engine::spec::Method;
use noderoll_engine::{NodeName, Span};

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
        let mut draft = Draft::new(&self.model.estate, &self.coordinator.rollouts, &actor, again);
        let proposal = draft.propose(intent, &self.model.world());
        let proposal = self.unless_refused(proposal)?;
        if !proposal.summary.is_empty() {
            self.say(proposal.summary);
        }
        let names =
            |wave: &Vec<NodeName>| wave.iter().map(NodeName::as_str).collect::<Vec<_>>().join(" ");
        let waves: Vec<_> = proposal.plan.waves.iter().map(names).collect();
        if !waves.is_empty() {
            self.say(format!("waves: {}", waves.join(", ")));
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
            self.coordinator.adopt(place, draft.rollouts[place].clone());
        }
        self.model.estate = draft.estate;
    }

    fn unless_refused<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|refusal| self.say(format!("refused: {refusal}"))).ok()
    }

    fn newest_run(&self, name: &str) -> usize {
        self.coordinator.rollouts.iter().rposition(|run| run.header.name.as_str() == name).unwrap()
    }

    pub(super) fn steer(&mut self, verb: &str, name: &str, node: &str) {
        let place = self.newest_run(name);
        let (mut run, now) = (self.coordinator.rollouts[place].clone(), self.model.now);
        let done = match verb {
            "pause" => run.pause(),
            "resume" => run.resume(now),
            "approve" => run.approve(None, now).map(drop),
            "abort" => run.abort(now),
            "retry" => run.retry(node, now),
            "skip" => run.skip(node, &self.model.world()),
            _ => panic!("there is no command {verb}"),
        };
        if self.unless_refused(done).is_some() {
            self.coordinator.adopt(place, run);
        }
    }

    pub(super) fn roll_back(&mut self, name: &str) {
        if self.model.estate.pools.contains_key(name) {
            let draft = self.draft(&Intent::Pool(name.into(), Order::RollBack), false);
            return self.store(draft);
        }
        let place = self.newest_run(name);
        let mut run = self.coordinator.rollouts[place].clone();
        if let Some(rollback) = self.unless_refused(run.roll_back(false, ADMIN, self.model.now)) {
            self.coordinator.adopt(place, run);
            self.coordinator.adopt(self.coordinator.rollouts.len(), rollback);
        }
    }

    pub(super) fn write_off(&mut self, node: &str) {
        let now = self.model.now;
        for place in 0..self.coordinator.rollouts.len() {
            self.coordinator.steer(place, |run| _ = rollout::write_off(run, &node.into(), now));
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
            let (method, hold) = (Method::InPlace, Span::minutes(120));
            let asking = Asking { host, change, revision: None, method, hold };
            let decision =
                requests::begin(&asking, &self.coordinator.rollouts, &self.model.world());
            self.model.callers.insert((asking.host, asking.change), Caller::Present);
            if let Some(Decision::Store(runs)) = self.unless_refused(decision) {
                runs.into_iter().for_each(|(place, run)| self.coordinator.adopt(place, run));
            }
            return;
        }
        let (place, run) =
            requests::runs(&self.coordinator.rollouts, &host, &change).next().unwrap();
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
        let run = self.coordinator.rollouts[index].clone();
        self.say(format!("run {} is {}", run.header.run, run.state()));
        for (place, turn) in run.turns.iter().enumerate() {
            let node = &turn.origin.name;
            let line = match (self.coordinator.waits.get(&(index, place)), &turn.ending) {
                (Some(wait), _) if turn.stage == Stage::Queued => {
                    format!("{node} is queued, and waits for {wait}")
                }
                (Some(wait), _) => format!("{node} waits for {wait}"),
                (None, Some(ending)) if ending.reason.is_empty() => {
                    format!("{node} is {}", ending.verdict)
                }
                (None, Some(ending)) => format!("{node} is {}: {}", ending.verdict, ending.reason),
                (None, None) => panic!("{node} neither waits nor has ended"),
            };
            self.say(line);
        }
    }

    pub(super) fn get_nodes(&mut self) {
        let states = self.node_states().into_iter().map(|(name, state)| format!("{name} {state}"));
        self.say(states.collect::<Vec<_>>().join(", "));
    }

    pub(super) fn get_machines(&mut self) {
        let (world, mut lines) = (self.model.world(), Vec::new());
        for (name, pool) in &world.estate.pools {
            for (host, machine) in world.estate.machines_of(name) {
                let runs = &self.coordinator.rollouts;
                let countdown = match auto_replace::countdown(host, &pool.spec, runs, &world) {
                    Some(Ok(at)) => format!(", to be replaced in {}", Span::between(world.now, at)),
                    Some(Err(spared)) => format!(", spared: {spared}"),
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
