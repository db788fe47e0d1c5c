//! What is on record of the work that no person starts: schedules, and hosts' requests that were refused.

use jiff::Timestamp;

use super::Actor;
use crate::spec::RolloutSpec;
use crate::{ChangeName, HostId};

/// A rollout that starts by itself. It outlasts its runs, which are ordinary ones.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    /// This has a `schedule`.
    pub spec: RolloutSpec,
    /// Each start is planned with the rights that this user had when they applied it.
    pub author: Actor,
    pub paused: bool,
    /// No start at or before this time is made any more.
    pub handled_until: Timestamp,
    /// The last run after which a person has said that the schedule may go on.
    pub resumed_after: u32,
    /// This stays until a run starts, or a person edits or resumes the schedule.
    pub missed: Option<MissedStart>,
}

/// A start that made no run, though nothing was meant to stop it.
#[derive(Clone, Debug, PartialEq)]
pub struct MissedStart {
    pub due: Timestamp,
    pub reason: String,
    pub first_tried_at: Timestamp,
    /// `None` once it is given up.
    pub retry_at: Option<Timestamp>,
}

/// A host asked to be taken out of service, and is still waiting to be allowed into the queue.
#[derive(Clone, Debug, PartialEq)]
pub struct RefusedRequest {
    pub host: HostId,
    pub change: ChangeName,
    pub reason: String,
    pub since: Timestamp,
    pub last_asked_at: Timestamp,
    pub boot_id: String,
}
