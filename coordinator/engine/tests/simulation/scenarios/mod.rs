//! Scripted runs of the real engine, with nothing left to chance.
//!
//! Each file in `tests/transcripts/` is a script and its expected output in one. Lines that start with `$` are
//! commands, and those that start with `#` are comments. The indented lines are what an operator, the hosts and
//! the cluster saw. `NODEROLL_RECORD=1` writes those lines afresh, so that a change shows as a diff.

mod advice;
mod apps;
mod calendar;
mod commands;
mod hosts;
mod jobs;
mod lived_in;
mod operator;
mod pace;
mod power;
mod scheduler;
mod workloads;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use noderoll_engine::clock::Clock;
use noderoll_engine::kube::Taint;
use noderoll_engine::run::Run;
use noderoll_engine::{HumanDuration, NodeName, StepId, node_patch};

use self::hosts::Hosts;
use self::jobs::Progress;
use self::workloads::Workloads;
use crate::coordinator::Coordinator;
use crate::guarantees;
use crate::model::Model;

/// No task takes this many passes without time passing, unless the engine goes round in circles.
const MOST_PASSES_IN_A_SECOND: usize = 200;

#[derive(Default)]
struct Scenario {
    model: Model,
    coordinator: Coordinator,
    clock: Clock,
    hosts: Hosts,
    workloads: Workloads,
    /// The jobs that take time.
    progress: BTreeMap<StepId, Progress>,
    gate_is_broken: bool,
    backup: Vec<Run>,
    /// What was last said of each Node.
    nodes: BTreeMap<NodeName, &'static str>,
    output: Vec<String>,
}

impl Scenario {
    fn of(model: Model) -> Self {
        let mut scenario = Self { model, ..Self::default() };
        scenario.nodes = scenario.node_states();
        scenario.run_hosts();
        scenario
    }

    fn say(&mut self, line: impl Into<String>) {
        self.output.push(line.into());
    }

    /// Hooks and pods take time. Whatever else the coordinator wants is done within the second.
    fn pass_a_second(&mut self) {
        self.model.now = HumanDuration::seconds(1).after(self.model.now);
        self.model.seconds += 1;
        self.model.run_power();
        self.run_hosts();
        self.evict_from_tainted_nodes();
        self.run_controllers();
        for _ in 0..MOST_PASSES_IN_A_SECOND {
            self.reconcile();
            if !self.work() {
                return;
            }
        }
        panic!("the engine does not come to rest: {:#?}", self.coordinator.running);
    }

    fn reconcile(&mut self) {
        if let Some(jump) = self.clock.read(self.model.now, Duration::from_secs(self.model.seconds))
        {
            jump.shift(&mut self.model.leader_since);
            self.model.healthy_since.clear();
            for place in jump.shift_runs(&mut self.coordinator.runs, self.model.now).unwrap() {
                self.coordinator.adopt(place, self.coordinator.runs[place].clone());
            }
        }
        self.coordinator.reconcile_and_check(&mut self.model, |_, after, _| {
            guarantees::leases_are_exclusive(after)
        });
        self.forget_cancelled_jobs();
        self.say_notices();
    }

    fn node_states(&self) -> BTreeMap<NodeName, &'static str> {
        let mut states = BTreeMap::new();
        for node in self.model.snapshot.nodes.values() {
            let state = match () {
                () if node_patch::is_joining(node) => "registered",
                () if node.taints.contains(&Taint::of_out_of_service()) => "out of service",
                () if node_patch::is_quarantined(node) && node.unschedulable => "quarantined",
                () if node.unschedulable => "cordoned",
                () if node_patch::is_retiring(node) => "tainted as retiring",
                () => "schedulable",
            };
            states.insert(node.name.clone(), state);
        }
        states
    }

    fn say_what_became_of_nodes(&mut self) {
        self.output.append(&mut self.model.power.log);
        let now = self.node_states();
        let before = std::mem::replace(&mut self.nodes, now.clone());
        for name in before.keys().filter(|name| !now.contains_key(*name)) {
            self.say(format!("Node {name} is deleted"));
        }
        for (name, state) in now.iter().filter(|(name, state)| before.get(*name) != Some(state)) {
            self.say(format!("Node {name} is {state}"));
        }
    }
}

/// The script, with the output that it gives today.
fn play(transcript: &str) -> String {
    let (mut scenario, mut played) = (Scenario::default(), String::new());
    for line in transcript.lines().filter(|line| !line.starts_with(' ')) {
        played += &format!("{line}\n");
        if let Some(command) = line.strip_prefix("$ ") {
            scenario.obey(command);
            played.extend(scenario.output.drain(..).map(|line| format!("    {line}\n")));
        }
    }
    played
}

fn first_difference(recorded: &str, played: &str) -> String {
    let same = recorded.lines().zip(played.lines()).take_while(|(then, now)| then == now).count();
    let [then, now] = [recorded, played].map(|text| text.lines().nth(same).unwrap_or("(the end)"));
    format!("{}\n-{then}\n+{now}", same + 1)
}

#[test]
fn every_scenario_goes_as_its_transcript_says() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/transcripts");
    let files: Vec<_> = fs::read_dir(directory).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!files.is_empty());
    let mut failures = Vec::new();
    for file in files {
        let recorded = fs::read_to_string(&file).unwrap();
        match std::panic::catch_unwind(|| play(&recorded)) {
            Ok(played) if played == recorded => {}
            Ok(played) if std::env::var_os("NODEROLL_RECORD").is_some() => {
                fs::write(&file, played).unwrap();
            }
            Ok(played) => {
                failures.push(format!(
                    "{}:{}",
                    file.display(),
                    first_difference(&recorded, &played)
                ));
            }
            Err(_) => failures.push(format!("{} panicked", file.display())),
        }
    }
    assert!(
        failures.is_empty(),
        "{}\nIf that is meant, run this with NODEROLL_RECORD=1 and read the diff.",
        failures.join("\n")
    );
}
