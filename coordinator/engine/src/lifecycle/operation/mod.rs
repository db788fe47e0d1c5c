//! One host's part in a run.

mod power;
mod status;
mod transition;

use std::collections::BTreeMap;
use std::ops::Deref;

pub use power::SavedPower;
pub use status::{
    Cursor, EtcdBaseline, Failure, NodeLease, NodeState, Outcome, OutcomeKind, Provisioning, Saved,
    Started, State, Status, Tasks,
};
pub use transition::{Event, IllegalTransition, Stop};

use super::{Action, Removal, Source, Task};
use crate::control_plane::{Disruption, ServerChange};
use crate::finding::Check;
use crate::node_patch::SavedNodeMetadata;
use crate::registry::Machine;
use crate::spec::{Method, NewAddress, Roles, RolloutSpec, Step, StepKind};
use crate::{ClusterName, HostId, NodeName};

/// No preparation has this many tasks.
const POSITIONS_PER_REVISION: u32 = 10_000;

/// The public fields say what is to be done, and are set when the run is planned. The [`Status`] says how far that
/// has come. Its fields can be read as the operation's own, and only [`Self::apply`] can change them.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeOperation {
    pub host: HostId,
    pub action: Action,
    pub roles: Roles,
    /// Set if a template provides the host, or a pool has it.
    pub machine: Option<Box<Machine>>,
    /// The host has no Node, as when it runs only etcd.
    pub nodeless: bool,
    pub hosts_coordinator: bool,
    /// The other host of a replacement, which must be done first.
    pub after: Option<HostId>,
    /// Who the host was when the rollout was applied.
    pub from: NodeIdentity,
    /// Who it is to be. The address is set only if it is to change.
    pub to: NodeIdentity,
    pub env: BTreeMap<String, String>,
    /// The host's value of the `oneAtATimeBy` label.
    pub domain: Option<String>,
    /// Which of the run's revisions it follows.
    pub revision: usize,
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeIdentity {
    pub cluster: ClusterName,
    pub name: NodeName,
    pub address: Option<NewAddress>,
}

impl Deref for NodeOperation {
    type Target = Status;

    fn deref(&self) -> &Status {
        &self.status
    }
}

impl NodeOperation {
    /// An operation on a worker that keeps its name and its cluster. It has no tasks yet.
    pub fn new(host: HostId, action: Action, cluster: &ClusterName, name: &NodeName) -> Self {
        let identity = NodeIdentity { cluster: cluster.clone(), name: name.clone(), address: None };
        Self {
            host,
            action,
            roles: Roles::default(),
            machine: None,
            nodeless: false,
            hosts_coordinator: false,
            after: None,
            from: identity.clone(),
            to: identity,
            env: BTreeMap::new(),
            domain: None,
            revision: 0,
            status: Status::default(),
        }
    }

    /// For an operation that is being planned, or read from a record.
    pub fn with_status(self, status: Status) -> Self {
        Self { status, ..self }
    }

    /// Sets the labels and taints that its new Node is to get.
    pub(crate) fn with_metadata(mut self, metadata: Option<SavedNodeMetadata>) -> Self {
        self.status.saved.metadata = metadata.map(Box::new);
        self
    }

    /// A fresh start with these tasks. Only the labels and taints that its Node is to get are kept.
    pub(crate) fn with_tasks(mut self, tasks: Tasks) -> Self {
        let saved = Saved { metadata: self.status.saved.metadata.take(), ..Saved::default() };
        self.with_status(Status { state: State::Queued(tasks), saved, ..Status::default() })
    }

    pub fn method(&self) -> Method {
        self.action.method()
    }

    /// For an operation that an edit has planned. Its host's journal may hold the tasks of the one that it replaces.
    pub(crate) fn of_revision(mut self, revision: usize) -> Self {
        let edits = u32::try_from(revision).unwrap_or(u32::MAX);
        self.status.position = edits.saturating_mul(POSITIONS_PER_REVISION);
        Self { revision, ..self }
    }

    /// It has at most prepared, so an edit of the rollout replaces it. A host that needed nothing may need the edit.
    pub fn is_untouched(&self) -> bool {
        let has_ended = self.outcome_kind().is_some_and(|kind| kind != OutcomeKind::Unneeded);
        let has_begun = self.lease.is_some() || self.attempt > 0 || has_ended;
        self.action.is_selected() && !has_begun
    }

    /// Whether its cluster will have to do without the node.
    pub fn leaves_for_good(&self) -> bool {
        self.method() == Method::Remove || self.from.cluster != self.to.cluster
    }

    /// Whether a driver creates and deletes its machine.
    pub fn has_driver(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.has_driver)
    }

    /// Whether it can start with no agent connected.
    pub fn needs_no_agent(&self) -> bool {
        use Task::{AcquireLease, DeleteMachine, DeleteMachineRecord, Provision, Release};
        let is_not_on_host = |task: &Task| {
            matches!(task, AcquireLease | DeleteMachine | DeleteMachineRecord | Release)
        };
        let tasks = self.tasks();
        self.action.is_confirmed_off()
            || tasks.contains(&Task::PowerOn)
            || self.has_driver() && (tasks.contains(&Provision) || tasks.iter().all(is_not_on_host))
    }

    /// Whether the rollout's steps run on this host. A replacement's steps set up the new host, and not the old.
    pub fn has_steps(&self, spec: &RolloutSpec) -> bool {
        match self.action {
            Action::InPlace(_) | Action::Rejoin(_) => true,
            Action::Add(source) => source != Source::Surge,
            Action::Remove(how) => how == Removal::Drained && spec.method != Method::Replace,
            Action::Repair => false,
        }
    }

    /// The step or hook that `task` runs, if it runs one and the rollout sets it.
    pub fn step_of<'a>(&'a self, task: Task, spec: &'a RolloutSpec) -> Option<&'a Step> {
        match task {
            Task::Prepare(index) => spec.prepare.get(index),
            Task::SetUp(index) => self.machine.as_ref()?.template_spec.steps.get(index),
            Task::Step(index) => spec.steps.get(index),
            Task::Undo(index) => spec.undo_steps().get(index),
            Task::BeforeDrain => spec.hooks.before_drain.as_ref(),
            Task::AfterJoin => spec.hooks.after_join.as_ref(),
            Task::OnFailure => spec.hooks.on_failure.as_ref(),
            _ => None,
        }
    }

    /// The step or hook that has been started, and has not ended.
    pub fn running_step<'a>(&'a self, spec: &'a RolloutSpec) -> Option<&'a Step> {
        self.started()?;
        self.step_of(self.task()?, spec)
    }

    /// Names the step at which it waits for a person, or for the caller of `begin`.
    pub(crate) fn manual_step(&self, spec: &RolloutSpec) -> Option<String> {
        if self.started().is_some() && self.task() == Some(Task::AwaitCaller) {
            return Some("the end of the change".into());
        }
        let step = self.running_step(spec)?;
        matches!(step.kind, StepKind::Manual(_)).then(|| step.to_string())
    }

    /// Whether a person who says `name` means this operation.
    pub fn answers_to(&self, name: &str) -> bool {
        [self.host.as_str(), self.from.name.as_str(), self.to.name.as_str()].contains(&name)
    }

    /// The cluster and name of its Node, or without one, those that it had at the start.
    pub fn current_name(&self) -> (&ClusterName, &NodeName) {
        let node = self.saved.node.as_ref();
        node.map_or((&self.from.cluster, &self.from.name), |it| (&it.cluster, &it.node))
    }

    /// Who the host joins as. After a revert, that is who it was before.
    pub fn joins_as(&self) -> NodeIdentity {
        match self.outcome_kind() {
            Some(OutcomeKind::Failed(Failure::Reverted)) => {
                NodeIdentity { address: None, ..self.from.clone() }
            }
            _ => self.to.clone(),
        }
    }

    /// The lease that it takes in `cluster`.
    pub(crate) fn lease_in(&self, cluster: &ClusterName) -> NodeLease {
        let is_extra = self.method() == Method::Add
            || self.action.cleans_revoked()
            || self.machine.is_some() && self.nodeless;
        NodeLease { cluster: cluster.clone(), is_extra }
    }

    /// What the guard must allow, if the host is a server.
    pub(crate) fn server_change(&self, spec: &RolloutSpec) -> ServerChange<'_> {
        ServerChange {
            host: &self.host,
            node: &self.from.name,
            runs_etcd: self.roles.etcd,
            disruption: match self.action {
                Action::InPlace(_) | Action::Repair => Disruption::Restarts,
                Action::Add(_) => Disruption::Joins,
                Action::Rejoin(_) => Disruption::Leaves { for_good: false },
                Action::Remove(_) => Disruption::Leaves { for_good: true },
            },
            allows_downtime: spec.allow_control_plane_downtime,
            // A second attempt only takes back the member that the first one added.
            allows_lone_member: self.is_detached()
                || spec.waives(Check::LoneEtcdMember, self.from.name.as_str()),
        }
    }

    /// The tasks that delete a machine which was provisioned and never served, if that is safe without asking.
    pub(super) fn deprovisioning(&self) -> Option<&'static [Task]> {
        if self.provisioning != Provisioning::Begun {
            None
        } else if !self.has_driver() {
            (!self.has_changed_host).then_some(&[Task::DeleteMachineRecord])
        } else if self.roles.is_server() && self.has_changed_host {
            // A server that failed to join may already be an etcd member, so a person must decide.
            None
        } else {
            Some(&[Task::DeleteMachine, Task::Deregister, Task::DeleteMachineRecord])
        }
    }

    /// How a request ends whose caller gives up before the change. Only a person frees the slot of a failed host.
    pub(crate) fn withdrawal(&self, reason: impl Into<String>) -> Event {
        if self.was_unfit {
            Event::Interrupted(Stop::new(OutcomeKind::Failed(Failure::Task), reason, &[]))
        } else {
            Event::Cancelled(OutcomeKind::Cancelled, reason.into())
        }
    }

    /// The tasks that let go of a node which was cordoned and not changed.
    pub(super) fn way_back(&self) -> &'static [Task] {
        if self.was_unfit {
            &[Task::RestoreReplicas, Task::Quarantine, Task::Release]
        } else {
            &[Task::RestoreReplicas, Task::AfterJoin, Task::Uncordon, Task::Release]
        }
    }
}
