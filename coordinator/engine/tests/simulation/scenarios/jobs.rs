//! The coordinator's edges: doing the work that the engine names.

use noderoll_engine::drain::{Drain, Policy};
use noderoll_engine::job::{AgentWork, BuiltInCall, Job, Report, Work};
use noderoll_engine::restore::resync;
use noderoll_engine::spec::{Gate, Place, Program};
use noderoll_engine::{HumanDuration, NodeName, Wait, some_of};

use super::Scenario;
use super::hosts::REBOOT;

pub(super) struct Progress {
    began: u64,
    drain: Option<Drain>,
}

impl Scenario {
    /// Works on every job that has not ended, and says whether the engine has anything new to look at.
    pub(super) fn work(&mut self) -> bool {
        let mut has_news = false;
        for job in self.coordinator.running.values().cloned().collect::<Vec<_>>() {
            let last = self.coordinator.reports.get(&job.id).cloned();
            if !matches!(last, None | Some(Report::Pending(_))) {
                continue;
            }
            let report = self.perform(&job);
            has_news |= report != last;
            self.coordinator.reports.remove(&job.id);
            self.coordinator.reports.extend(report.map(|report| (job.id, report)));
            self.say_what_became_of_nodes();
        }
        has_news
    }

    /// A job that the engine no longer names is stopped. Its end is kept only while its task lasts.
    pub(super) fn forget_cancelled_jobs(&mut self) {
        let coordinator = &mut self.coordinator;
        let runs = coordinator.runs.iter();
        let current: Vec<_> =
            runs.flat_map(|run| run.active_operations().map(|op| run.meta.step_id(op))).collect();
        self.progress.retain(|id, _| coordinator.running.contains_key(id));
        coordinator.reports.retain(|id, report| {
            coordinator.running.contains_key(id)
                || current.contains(id) && !matches!(report, Report::Pending(_))
        });
    }

    fn perform(&mut self, job: &Job) -> Option<Report> {
        match &job.work {
            Work::Agent(order, AgentWork::Run { program, .. }) => {
                let name = match program {
                    Program::Hook(name) => name.as_str(),
                    Program::Script(text) => text,
                };
                self.run_step(job, name, Place::Host, order.timeout)
            }
            Work::Agent(order, AgentWork::BuiltIn(call)) => {
                let name = match call {
                    BuiltInCall::Test(_) => "test",
                    BuiltInCall::Prepare { .. } => "download",
                    BuiltInCall::Apply(work) => work.name(),
                };
                match self.run_step(job, name, Place::Host, order.timeout)? {
                    Report::Failed { exit_code: Some(10), .. } => Some(Report::Unneeded),
                    other => Some(other),
                }
            }
            Work::Agent(order, AgentWork::Reboot(_)) => {
                self.run_step(job, REBOOT, Place::Host, order.timeout)
            }
            Work::LocalHook { hook, timeout, .. } => {
                self.run_step(job, hook.as_str(), Place::Coordinator, *timeout)
            }
            Work::Drain(node_ref, policy) => self.drain(job, &node_ref.node, policy),
            Work::RestoreReplicas(node_ref) => {
                self.put_back(&node_ref.node);
                Some(Report::Succeeded)
            }
            Work::Gate { gate, .. } => self.gate(job, gate),
            Work::DeletePod(_, pod, _) => {
                self.say(format!("pod {pod} is deleted without its kubelet"));
                self.delete_pod(pod);
                Some(Report::Succeeded)
            }
            Work::ReadJournal => self.recall(job),
            _ => self.leave_to_the_model(job),
        }
    }

    fn leave_to_the_model(&mut self, job: &Job) -> Option<Report> {
        let is_new = !self.model.journals.contains_key(&job.id);
        let report = self.model.perform(job, &self.coordinator.leases)?;
        if is_new && self.model.journals.contains_key(&job.id) {
            self.keep_note(job);
        }
        let what = match &job.work {
            Work::Agent(_, AgentWork::Stop(_)) => "stops its kubelet",
            Work::Agent(_, AgentWork::Clean(_)) => "is cleaned",
            Work::Join(..) => "joins",
            Work::Provision(_) => "is taken from the spares",
            Work::DeleteMachine { .. } => "is given up",
            _ => return Some(report),
        };
        if is_new {
            self.say(format!("{} {what}", job.host));
        }
        Some(report)
    }

    fn progress_of(&mut self, job: &Job) -> &mut Progress {
        let began = self.model.seconds;
        self.progress.entry(job.id.clone()).or_insert(Progress { began, drain: None })
    }

    fn time_spent_on(&mut self, job: &Job) -> HumanDuration {
        let began = self.progress_of(job).began;
        HumanDuration::seconds(self.model.seconds - began)
    }

    fn gate(&mut self, job: &Job, gate: &Gate) -> Option<Report> {
        if !self.gate_is_broken {
            self.say(format!("the gate passes for {}", job.host));
            return Some(Report::Succeeded);
        }
        if self.time_spent_on(job) < gate.timeout {
            return None;
        }
        self.say(format!("the gate fails for {}", job.host));
        Some(Report::failed("it answered 503"))
    }

    /// One round of the real drain.
    fn drain(&mut self, job: &Job, node: &NodeName, policy: &Policy) -> Option<Report> {
        let begun = self.progress_of(job).drain.take();
        let mut drain = begun.unwrap_or_else(|| Drain::new(node.clone(), policy.clone()));
        let round = drain.round(&self.model.snapshot, self.model.now);
        if round.blockers.is_empty() {
            return self.leave_to_the_model(job);
        }
        if round.refused || self.time_spent_on(job) >= policy.timeout {
            let blockers = some_of(&round.blockers);
            return Some(Report::failed(format!("{node} was not drained, because of {blockers}")));
        }
        for request in &round.requests {
            if let Err(refusal) = self.ask_the_api(node, request) {
                drain.refused(request, refusal, self.model.now);
            }
        }
        self.progress_of(job).drain = Some(drain);
        Some(Report::Pending(Wait::Drain(round.blockers.into())))
    }

    fn recall(&mut self, job: &Job) -> Option<Report> {
        if !self.model.hosts[&job.host].connected {
            return None;
        }
        let mut runs = self.coordinator.runs.clone();
        let notes = self.model.checkpoints.get(&job.host).cloned().unwrap_or_default();
        for hook in resync(&mut runs, &job.host, &notes, &self.model.observed()).unwrap() {
            self.hosts.lose_track_of(hook);
        }
        runs.into_iter().enumerate().for_each(|(place, run)| self.coordinator.adopt(place, run));
        Some(Report::Succeeded)
    }
}
