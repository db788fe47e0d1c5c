//! The code of the tasks. Each function reads a [`Context`], and gives `Ok` once it has nothing left to do.
//!
//! A function is called again after every event and every crash, so it must be safe to repeat.

pub(super) mod control_plane;
mod locate;
pub(super) mod machines;
pub(super) mod membership;
pub(super) mod node;
pub(super) mod power;
pub(super) mod repair;
pub(super) mod requests;
pub(super) mod settle;
pub(super) mod steps;
pub(super) mod timeouts;

use std::fmt::Display;

use jiff::Timestamp;

pub(crate) use locate::{find_node, locate};
pub(crate) use membership::preflight;

use super::{Event, NodeOperation, RunMeta, Saved, Task};
use crate::drain::Policy;
use crate::host::Host;
use crate::job::{Job, Report, Reports, Work};
use crate::kube::{Node, NodeRef, Snapshot};
use crate::spec::RolloutSpec;
use crate::{ClusterName, HostId, NodeName, Observed, StepId, Wait};

/// What a task may know beyond its own operation.
pub(crate) struct RunContext<'a> {
    pub meta: &'a RunMeta,
    pub observed: &'a Observed<'a>,
    pub reports: &'a Reports,
    /// How many of the run's other nodes are quarantined.
    pub quarantined: usize,
    /// The servers that the run has yet to take.
    pub servers_to_come: &'a [HostId],
    /// What the drained nodes of a blue-green change wait for.
    pub soak: Option<&'a Wait>,
    /// The node whose power entry has proved wrong. No power is cut meanwhile.
    pub wrong_entry: Option<&'a NodeName>,
}

pub(super) struct Context<'a> {
    pub op: &'a NodeOperation,
    pub task: Task,
    pub spec: &'a RolloutSpec,
    pub meta: &'a RunMeta,
    pub observed: &'a Observed<'a>,
    pub run: &'a RunContext<'a>,
}

pub(super) type TaskResult<T = ()> = Result<T, NotDone>;

pub(super) enum NotDone {
    /// The jobs run for as long as they are asked for.
    Waiting(Wait, Vec<Job>),
    /// The wait ends at that time, so the task's timeout is not needed.
    WaitingUntil(Wait, Timestamp),
    Failed(String),
    Event(Event),
}

impl From<Wait> for NotDone {
    fn from(wait: Wait) -> Self {
        Self::Waiting(wait, Vec::new())
    }
}

fn wait_for<T>(what: impl Into<String>) -> TaskResult<T> {
    Err(Wait::For(what.into()).into())
}

fn fail<T>(reason: impl Into<String>) -> TaskResult<T> {
    Err(NotDone::Failed(reason.into()))
}

fn emit<T>(event: Event) -> TaskResult<T> {
    Err(NotDone::Event(event))
}

impl<'a> Context<'a> {
    pub fn new(op: &'a NodeOperation, task: Task, run: &'a RunContext<'a>) -> Self {
        Self { op, task, spec: run.meta.spec_of(op), meta: run.meta, observed: run.observed, run }
    }

    pub fn require_agent(&self) -> TaskResult {
        self.connected_host().map(drop)
    }

    /// Just after a change of leader, an agent that is not connected may only be on its way.
    fn await_returning_agent(&self) -> TaskResult {
        let until = timeouts::AGENTS_RETURN_WITHIN.after(self.observed.leader_since);
        if self.observed.now < until && !self.observed.is_connected(&self.op.host) {
            return Err(NotDone::WaitingUntil(Wait::AgentReturning { until }, until));
        }
        Ok(())
    }

    fn drain_policy(&self) -> Policy {
        self.observed.drain_policy(&self.op.from.cluster, self.spec)
    }

    fn connected_host(&self) -> TaskResult<&'a Host> {
        let host = self.observed.hosts.get(&self.op.host).filter(|host| host.connected);
        host.ok_or(Wait::AgentDisconnected.into())
    }

    /// The cluster's objects, but only while they can be trusted.
    fn snapshot(&self, cluster: &ClusterName) -> TaskResult<&'a Snapshot> {
        match self.observed.cluster(cluster) {
            Ok(view) => Ok(view.snapshot),
            Err(error) => Err(Wait::Cluster(cluster.clone(), error).into()),
        }
    }

    /// `None` if that Node has been deleted, even if another has its name.
    fn node(&self, of: &NodeRef) -> TaskResult<Option<&'a Node>> {
        Ok(self.snapshot(&of.cluster)?.nodes.get(&of.node).filter(|node| node.uid == of.uid))
    }

    /// Has the change stored before the task goes on. The task is then called again, and finds nothing to change.
    fn save(&self, change: impl FnOnce(&mut Saved)) -> TaskResult {
        let mut saved = self.op.saved.clone();
        change(&mut saved);
        if saved == self.op.saved { Ok(()) } else { emit(Event::Saved(Box::new(saved))) }
    }

    fn report(&self) -> Option<&'a Report> {
        self.run.reports.get(&self.meta.step_id(self.op))
    }

    /// Asks for the task's job until it reports an end.
    fn run(&self, work: Work, what: impl Display) -> TaskResult {
        self.run_job(self.meta.step_id(self.op), work, what)
    }

    /// The same for a task with several jobs, which `part` tells apart.
    fn run_part(&self, part: impl Display, work: Work, what: impl Display) -> TaskResult {
        match self.run_job(self.part_id(part), work, &what) {
            Err(NotDone::Waiting(_, jobs)) => {
                Err(NotDone::Waiting(Wait::For(what.to_string()), jobs))
            }
            ended => ended,
        }
    }

    fn part_id(&self, part: impl Display) -> StepId {
        format!("{}.{part}", self.meta.step_id(self.op)).into()
    }

    fn run_job(&self, id: StepId, work: Work, what: impl Display) -> TaskResult {
        let wait = match self.run.reports.get(&id) {
            Some(Report::Succeeded | Report::Unneeded) => return Ok(()),
            Some(
                Report::Failed { message, .. }
                | Report::Unknown(message)
                | Report::Reverted(message),
            ) => {
                return fail(message);
            }
            Some(Report::Pending(wait)) => wait.clone(),
            Some(Report::Power(_)) | None => Wait::For(what.to_string()),
        };
        Err(NotDone::Waiting(wait, vec![Job { id, host: self.op.host.clone(), work }]))
    }

    /// As [`Self::run`], for a job whose output is in the host's log.
    fn run_logged(&self, work: Work, what: impl Display) -> TaskResult {
        let node = &self.op.from.name;
        match self.report() {
            Some(Report::Failed { message, .. }) => {
                fail(format!("{what} failed: {message}; see `noderoll logs {node}`"))
            }
            Some(Report::Unknown(message)) => fail(format!(
                "the outcome of {what} is unknown: {message}; check the host before you retry"
            )),
            _ => self.run(work, what),
        }
    }
}

/// Rewords a failure, and passes anything else on.
fn reword(result: TaskResult, words: impl FnOnce(String) -> String) -> TaskResult {
    match result {
        Err(NotDone::Failed(message)) => fail(words(message)),
        other => other,
    }
}
