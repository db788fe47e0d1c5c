//! Hooks, scripts and reboots, which take time and go on whether or not the coordinator still asks for them.

use std::collections::{BTreeMap, BTreeSet};

use noderoll_engine::job::{Job, Report};
use noderoll_engine::spec::{Place, Remedy};
use noderoll_engine::{HostId, HumanDuration, StepId, Wait};

use super::Scenario;
use super::commands::seconds;

const INSTALLED: [&str; 9] = [
    "change",
    "fetch",
    "first",
    "join-balancer",
    "leave-balancer",
    "needed",
    "page",
    "patch",
    "undo",
];
pub(super) const REBOOT: &str = "reboot";

#[derive(Default)]
pub(super) struct Hosts {
    /// By the step's name, for one host or for all.
    behaviors: BTreeMap<(String, Option<HostId>), Behavior>,
    running: BTreeMap<StepId, Running>,
    /// The hosts that run, and whose agents do not reach the coordinator.
    pub agentless: BTreeSet<HostId>,
    /// How the coordinator's hooks ended, as its data directory has it.
    local_outcomes: BTreeMap<StepId, Report>,
}

#[derive(Clone, Copy, Default)]
struct Behavior {
    /// Without it, the step ends within a second, and only its start is told of.
    seconds: Option<u64>,
    exit_code: i32,
    leaves_gate_broken: Option<bool>,
}

struct Running {
    host: HostId,
    name: String,
    place: Place,
    behavior: Behavior,
    ends_at: u64,
    outcome: Report,
}

impl Hosts {
    /// The coordinator's machine is gone, with the hooks that ran on it and how they ended.
    pub fn lose_the_coordinator(&mut self) {
        self.local_outcomes.clear();
        self.running.retain(|_, step| step.place == Place::Host);
    }

    /// Unless this data directory knows the hook, its outcome is unknown.
    pub fn lose_track_of(&mut self, hook: StepId) {
        if !self.running.contains_key(&hook) {
            let unknown = Report::Unknown("another coordinator began it".into());
            self.local_outcomes.entry(hook).or_insert(unknown);
        }
    }

    /// The second at which the next step ends.
    pub fn next_end(&self) -> Option<u64> {
        self.running.values().map(|step| step.ends_at).min()
    }

    pub fn is_busy(&self, host: &HostId) -> bool {
        self.running.values().any(|step| step.host == *host)
    }

    pub fn script(&mut self, name: &str, host: Option<&str>, how: &[&str]) {
        let usual = Behavior::default();
        let behavior = match how {
            ["succeeds"] => usual,
            ["exits", code] => Behavior { exit_code: code.parse().unwrap(), ..usual },
            ["takes", span] => Behavior { seconds: Some(seconds(span)), ..usual },
            ["takes", span, "and", "exits", code] => {
                Behavior { seconds: Some(seconds(span)), exit_code: code.parse().unwrap(), ..usual }
            }
            ["breaks", "the", "gate"] => Behavior { leaves_gate_broken: Some(true), ..usual },
            ["mends", "the", "gate"] => Behavior { leaves_gate_broken: Some(false), ..usual },
            _ => panic!("a step cannot be told {how:?}"),
        };
        self.behaviors.insert((name.into(), host.map(Into::into)), behavior);
    }
}

impl Scenario {
    /// Starts the step unless it has begun before, and says how it stands.
    pub(super) fn run_step(
        &mut self,
        job: &Job,
        name: &str,
        place: Place,
        timeout: HumanDuration,
    ) -> Option<Report> {
        let outcomes = match place {
            Place::Host if !self.model.hosts[&job.host].connected => {
                return Some(Report::Pending(Wait::AgentDisconnected));
            }
            Place::Host => &self.model.journals,
            Place::Coordinator => &self.hosts.local_outcomes,
        };
        let outcome = outcomes.get(&job.id).cloned();
        if outcome.is_none() && !self.hosts.running.contains_key(&job.id) {
            self.start_step(job, name, place, timeout);
        }
        outcome
    }

    fn start_step(&mut self, job: &Job, name: &str, place: Place, timeout: HumanDuration) {
        let scripted = |host| self.hosts.behaviors.get(&(name.to_owned(), host)).copied();
        let behavior = scripted(Some(job.host.clone())).or(scripted(None)).unwrap_or_default();
        let (mut takes, allowed) = (behavior.seconds.unwrap_or(1), timeout.duration().as_secs());
        let mut outcome = match behavior.exit_code {
            0 => Report::Succeeded,
            code => Report::Failed {
                message: format!("it exited with status {code}"),
                exit_code: Some(code),
            },
        };
        // A host that is down has no agent to end its step.
        if takes > allowed && name != REBOOT {
            takes = allowed;
            outcome = Report::failed(format!("it timed out after {timeout}"));
        }
        let verb = if behavior.seconds.is_some() { "starts" } else { "runs" };
        let mut line = match place {
            Place::Host => format!("{} {verb} {name}", job.host),
            Place::Coordinator => format!("the coordinator {verb} {name} for {}", job.host),
        };
        for other in self.hosts.running.values().filter(|other| other.host == job.host) {
            line += &format!(", WHILE {} IS STILL RUNNING", other.name);
        }
        self.say(line);
        if self.model.hosts[&job.host].connected {
            self.keep_note(job);
        }
        let (host, ends_at) = (job.host.clone(), self.model.seconds + takes);
        let running = Running { host, name: name.into(), place, behavior, ends_at, outcome };
        self.hosts.running.insert(job.id.clone(), running);
    }

    /// A host's journal keeps how far its operation had come.
    pub(super) fn keep_note(&mut self, job: &Job) {
        for run in &self.coordinator.runs {
            for op in run.active_operations().filter(|op| run.meta.step_id(op) == job.id) {
                let notes = self.model.checkpoints.entry(job.host.clone()).or_default();
                notes.insert(run.meta.id(), op.clone());
            }
        }
    }

    /// A kubelet that starts registers its Node, with the labels that it was set up with.
    pub(super) fn register_again(&mut self, host: &str) {
        let labels = self.model.registry.machines[host].template_spec.labels.clone();
        self.model.register(host, Vec::new());
        self.model.edit(host, |node| node.labels = labels);
    }

    /// Ends the steps that are due, and has each agent and kubelet report.
    pub(super) fn run_hosts(&mut self) {
        let second = self.model.seconds;
        let has_no_power = |_: &_, step: &mut Running| {
            step.place == Place::Host && self.model.off.contains(step.host.as_str())
        };
        for (id, _) in self.hosts.running.extract_if(.., has_no_power) {
            self.model.journals.insert(id, Report::Unknown("it was interrupted".into()));
        }
        let due: Vec<_> = self.hosts.running.extract_if(.., |_, it| it.ends_at <= second).collect();
        for (id, step) in due {
            self.end_step(id, step);
        }
        for id in self.model.hosts.keys().cloned().collect::<Vec<_>>() {
            let reboots = |step: &Running| step.host == id && step.name == REBOOT;
            let is_up =
                !self.model.off.contains(id.as_str()) && !self.hosts.running.values().any(reboots);
            let ready = is_up && self.model.installation(id.as_str()).running;
            let (now, host) = (self.model.now, self.model.host(id.as_str()));
            host.connected = is_up && !self.hosts.agentless.contains(&id);
            host.facts.allow_scripts = true;
            if host.facts.hooks.len() < INSTALLED.len() {
                host.facts.hooks = INSTALLED.map(String::from).into();
            }
            let boot_id = host.facts.boot_id.clone();
            self.model.edit(id.as_str(), |node| {
                node.ready = ready;
                node.boot_id = boot_id;
                node.unreachable = !is_up;
                node.unreachable_since = (!is_up).then(|| node.unreachable_since.unwrap_or(now));
            });
        }
    }

    fn end_step(
        &mut self,
        id: StepId,
        Running { host, name, place, behavior, outcome, .. }: Running,
    ) {
        match &outcome {
            Report::Failed { message, .. } => {
                self.say(format!("{name} ends for {host}: {message}"))
            }
            _ if behavior.seconds.is_some() => self.say(format!("{name} ends for {host}")),
            _ => {}
        }
        if name == REBOOT {
            self.model.host(host.as_str()).facts.boot_id = id.to_string();
            self.model.treat(host.as_str(), Remedy::Reboot);
        }
        self.gate_is_broken = behavior.leaves_gate_broken.unwrap_or(self.gate_is_broken);
        match place {
            Place::Host => self.model.journals.insert(id, outcome),
            Place::Coordinator => self.hosts.local_outcomes.insert(id, outcome),
        };
    }
}
