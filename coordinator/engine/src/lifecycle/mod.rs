//! The life cycle of one node: the one state machine that rollouts, pools and hosts' requests all use.
//!
//! A [`NodeOperation`] has an [`Action`], which `workflow` turns into a list of [`Task`]s. `task` has one table
//! of what each task is, and `tasks` has their code. A task only reads: it says what it waits for, or gives an
//! [`Event`]. [`NodeOperation::apply`] is the only code that changes an operation's state or its lease.

mod action;
mod advance;
pub(crate) mod built_in;
mod operation;
mod retry;
mod run_meta;
mod task;
mod tasks;
mod timeline;
mod workflow;

pub use action::{Action, Change, Removal, Source};
pub(crate) use advance::{Advance, advance};
pub use operation::{
    Cursor, EtcdBaseline, Event, Failure, IllegalTransition, NodeIdentity, NodeLease,
    NodeOperation, NodeState, Outcome, OutcomeKind, Provisioning, Saved, SavedPower, Started,
    State, Status, Stop, Tasks,
};
pub(crate) use retry::retry;
pub use run_meta::{Control, Direction, Origin, Request, RunMeta};
pub use task::{Phase, Task};
pub(crate) use tasks::timeouts::AGENTS_RETURN_WITHIN;
pub(crate) use tasks::{RunContext, find_node, locate, preflight};
pub use timeline::{PhaseSpan, Timeline};
pub(crate) use workflow::readmission;
pub use workflow::workflow;
