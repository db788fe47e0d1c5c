//! The tasks of the one life cycle, and the phases that they show under.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The numbers are places in the rollout's `prepare`, `steps`, `undo` and `gates`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Needed,
    Prepare(usize),
    /// Back to the queue, until the budget allows the node lease.
    Lease,
    /// Takes a spare host, or has a driver make a machine.
    Provide,
    /// A step of its template.
    SetUp(usize),
    GateBefore(usize),
    /// Could the host leave and join right now?
    Preflight,
    /// Of etcd, on a host that stays.
    Snapshot,
    /// Points other nodes away from a server that is to leave.
    Repoint,
    Cordon,
    BeforeDrain,
    Drain,
    /// Keeps on the coordinator what a reinstall, or the vendor's script, would destroy.
    SaveSettings,
    MoveLeader,
    Stop,
    RemoveMember,
    /// The coordinator's leave hook, for a host that is off.
    Farewell,
    Deregister,
    Uninstall,
    Clean,
    /// To the caller of `begin`, until it says `finish`.
    HandOver,
    Step(usize),
    Undo(usize),
    /// Disarms the reverts.
    KeepChanges,
    Join,
    Heartbeat,
    /// A server votes again, and serves the same cluster.
    Serve,
    Verify,
    /// A gate that is passed before workloads return.
    GateCordoned(usize),
    AfterJoin,
    Uncordon,
    Settle,
    GateAfter(usize),
    /// Ends the identity of a host that is confirmed off.
    Revoke,
    /// Drained, it waits for the soak of a blue-green change.
    Standby,
    /// Its driver deletes its machine.
    Destroy,
    /// Its machine is struck off.
    Forget,
    /// Undoes what an unfinished drain scaled up.
    PutBack,
    /// Cordons a failed node again, if it still has a Node.
    Fence,
    Quarantine,
    Release,
    OnFailure,
}

/// What operators see: a run of tasks under one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// For its lease, or for a retry.
    Queued,
    Prepare,
    Create,
    Gate,
    Snapshot,
    Cordon,
    Drain,
    Leave,
    Clean,
    Steps,
    Join,
    Verify,
    Uncordon,
    Settle,
    Soak,
    Delete,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queued => "Queued",
            Self::Prepare => "Prepare",
            Self::Create => "Create",
            Self::Gate => "Gate",
            Self::Snapshot => "Snapshot",
            Self::Cordon => "Cordon",
            Self::Drain => "Drain",
            Self::Leave => "Leave",
            Self::Clean => "Clean",
            Self::Steps => "Steps",
            Self::Join => "Join",
            Self::Verify => "Verify",
            Self::Uncordon => "Uncordon",
            Self::Settle => "Settle",
            Self::Soak => "Soak",
            Self::Delete => "Delete",
        })
    }
}

impl Task {
    pub(super) const LEAVING: [Self; 5] =
        [Self::Stop, Self::RemoveMember, Self::Deregister, Self::Uninstall, Self::Clean];

    /// `None` for bookkeeping, which shows under the phase around it.
    pub fn phase(self) -> Option<Phase> {
        Some(match self {
            Self::Needed | Self::Prepare(_) => Phase::Prepare,
            Self::GateBefore(_) | Self::GateCordoned(_) | Self::GateAfter(_) => Phase::Gate,
            Self::Provide => Phase::Create,
            Self::Standby => Phase::Soak,
            Self::Destroy => Phase::Delete,
            Self::Snapshot => Phase::Snapshot,
            Self::Repoint | Self::Cordon => Phase::Cordon,
            Self::Drain => Phase::Drain,
            Self::SaveSettings
            | Self::Stop
            | Self::RemoveMember
            | Self::Farewell
            | Self::Deregister
            | Self::Uninstall
            | Self::Revoke => Phase::Leave,
            Self::Clean => Phase::Clean,
            Self::HandOver | Self::SetUp(_) | Self::Step(_) | Self::Undo(_) | Self::KeepChanges => {
                Phase::Steps
            }
            Self::Join => Phase::Join,
            Self::Heartbeat | Self::Serve | Self::Verify => Phase::Verify,
            Self::Uncordon => Phase::Uncordon,
            Self::Settle => Phase::Settle,
            Self::BeforeDrain
            | Self::AfterJoin
            | Self::OnFailure
            | Self::Lease
            | Self::Forget
            | Self::Preflight
            | Self::MoveLeader
            | Self::PutBack
            | Self::Fence
            | Self::Quarantine
            | Self::Release => return None,
        })
    }

    /// Whether it runs one of the operator's programs that is no part of the change itself.
    pub(crate) fn is_a_hook(self) -> bool {
        matches!(
            self,
            Self::Needed | Self::Prepare(_) | Self::BeforeDrain | Self::AfterJoin | Self::OnFailure
        )
    }

    /// Once one of these has begun, the host is no longer as we found it.
    pub fn changes_the_host(self) -> bool {
        matches!(
            self,
            Self::Stop
                | Self::RemoveMember
                | Self::Farewell
                | Self::Deregister
                | Self::Step(_)
                | Self::Undo(_)
                | Self::SetUp(_)
                | Self::HandOver
                | Self::Destroy
                | Self::Join
        )
    }

    pub fn comes_after_the_change(self) -> bool {
        matches!(
            self,
            Self::Heartbeat
                | Self::Serve
                | Self::Verify
                | Self::GateCordoned(_)
                | Self::AfterJoin
                | Self::Uncordon
                | Self::Settle
                | Self::GateAfter(_)
                | Self::Release
        )
    }
}
