//! What all the operations of one run share.

use std::fmt;

use jiff::Timestamp;

use super::{NodeOperation, OutcomeKind};
use crate::observed::Caller;
use crate::spec::{BlueGreen, RolloutSpec};
use crate::{
    ChangeName, ClusterName, HostId, HumanDuration, LeaseId, Observed, RolloutName, RunId, StepId,
    UserName,
};

#[derive(Clone, Debug, PartialEq)]
pub struct RunMeta {
    pub name: RolloutName,
    pub run: u32,
    pub applied_at: Timestamp,
    pub applied_by: String,
    /// Who applied the file that `spec` is from, and so knows the secrets in it.
    pub author: Option<UserName>,
    pub spec: RolloutSpec,
    /// What the file said before each edit. An operation that had begun by then still follows its own revision.
    pub earlier: Vec<RolloutSpec>,
    pub origin: Origin,
    pub direction: Direction,
    pub control: Control,
    /// The last wave that a person has approved.
    pub approved: Option<u32>,
    /// Who aborted it, and the reason that they gave.
    pub aborted_by: Option<String>,
}

/// What made the run.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Rollout,
    /// A change of the pool that has the run's name. It is `automatic` if no person asked for it.
    Pool {
        blue_green: Option<BlueGreen>,
        automatic: bool,
    },
    Request(Request),
    /// The repair of one host. `number` counts those that have followed each other closely, this one included.
    Repair {
        number: usize,
    },
}

/// A host's own request to be taken out of service.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub host: HostId,
    pub change: ChangeName,
    pub revision: Option<String>,
    /// How long the caller may stay away from the queue, and how long it may keep the drained node.
    pub hold: HumanDuration,
    /// The caller has said `finish`.
    pub finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    /// A rollback of the run before. It is `automatic` if a failing gate started it.
    Back {
        automatic: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Go,
    Paused,
    Aborted,
}

impl RunMeta {
    /// The time keeps the id apart from that of a deleted run with the same name and number.
    pub fn id(&self) -> RunId {
        self.run_part().to_string().into()
    }

    fn run_part(&self) -> impl fmt::Display {
        let time = self.applied_at.as_microsecond();
        fmt::from_fn(move |f| write!(f, "{}.{}.{time:x}", self.name, self.run))
    }

    /// Agents' journals hold these ids, so their form is a stored format.
    pub fn lease_id(&self, op: &NodeOperation) -> LeaseId {
        self.lease_part(op).to_string().into()
    }

    fn lease_part(&self, op: &NodeOperation) -> impl fmt::Display {
        // A surge node has two operations in one run.
        let second = if op.action.removes_surge() { "-out" } else { "" };
        fmt::from_fn(move |f| write!(f, "{}.{}{second}.{}", self.run_part(), op.host, op.attempt))
    }

    /// An edit has put another operation in this one's place, which is left only until its hook ends.
    pub(crate) fn has_replaced(&self, op: &NodeOperation) -> bool {
        op.outcome_kind() == Some(OutcomeKind::Cancelled)
            && op.revision < self.earlier.len()
            && op.action.is_selected()
            && self.control != Control::Aborted
    }

    pub fn step_id(&self, op: &NodeOperation) -> StepId {
        format!("{}.{}", self.lease_part(op), op.position).into()
    }

    pub fn spec_of(&self, op: &NodeOperation) -> &RolloutSpec {
        self.earlier.get(op.revision).unwrap_or(&self.spec)
    }

    /// The cluster whose nodes the run takes.
    pub fn cluster(&self) -> &ClusterName {
        match (&self.spec.move_to, self.direction) {
            (Some(target), Direction::Back { .. }) => &target.cluster,
            _ => &self.spec.cluster,
        }
    }

    pub fn request(&self) -> Option<&Request> {
        if let Origin::Request(request) = &self.origin { Some(request) } else { None }
    }

    pub fn is_request_for(&self, change: &ChangeName) -> bool {
        self.request().is_some_and(|request| request.change == *change)
    }

    pub fn is_repair(&self) -> bool {
        matches!(self.origin, Origin::Repair { .. })
    }

    pub fn is_pool_change(&self) -> bool {
        matches!(self.origin, Origin::Pool { .. })
    }

    pub(crate) fn is_automatic(&self) -> bool {
        matches!(self.origin, Origin::Pool { automatic: true, .. })
    }

    pub fn blue_green(&self) -> Option<BlueGreen> {
        if let Origin::Pool { blue_green, .. } = self.origin { blue_green } else { None }
    }

    /// When a request will be given up. `None` while its caller is there, and once its host has been changed.
    pub(crate) fn abandoned_at(
        &self,
        op: &NodeOperation,
        observed: &Observed<'_>,
    ) -> Option<Timestamp> {
        let request = self.request()?;
        let left_at = match observed.callers.get(&(request.host.clone(), request.change.clone())) {
            _ if op.has_changed_host => return None,
            Some(Caller::Present) => return None,
            Some(Caller::LeftAt(at)) => *at,
            None => observed.leader_since,
        };
        Some(request.hold.after(left_at.max(op.reached_at)))
    }
}
