//! What an operation does to its host.

use crate::spec::Method;

/// A `Replace` is no action of its own: it is an `Add` of one host and a `Remove` of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    InPlace(Change),
    Rejoin(Change),
    Add(Source),
    Remove(Removal),
    /// Tries the remedies that keep the host, on a node that is NotReady.
    Repair,
}

/// Who changes the host while it is drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The rollout's `steps`, or in a rollback its `undo`.
    Steps,
    /// The program on the host that called `begin`.
    Caller,
}

/// Where a new node's host comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The rollout names a host that is enrolled already.
    Enrolled,
    /// A template provides it, as a member of a pool.
    Pool,
    /// A template provides it, for as long as the rollout lasts.
    Surge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    /// The rollout selects a node that is running.
    Drained,
    /// The rollout selects a node that a person vouches is powered off.
    ConfirmedOff,
    /// A pool no longer needs the node.
    ScaleDown,
    /// The same, but the node stays, drained, until the new nodes have soaked.
    BlueGreen,
    /// A pool gives up a node that is down.
    Unreachable,
    /// A surge node goes at the end of its rollout.
    Surge,
    /// A host that was given up and revoked has come back, and is cleaned.
    Revoked,
}

impl Action {
    pub fn method(self) -> Method {
        match self {
            Self::InPlace(_) | Self::Repair => Method::InPlace,
            Self::Rejoin(_) => Method::Rejoin,
            Self::Add(_) => Method::Add,
            Self::Remove(_) => Method::Remove,
        }
    }

    /// Whether the rollout's `nodes` picked the host.
    pub fn is_selected(self) -> bool {
        match self {
            Self::InPlace(_) | Self::Rejoin(_) => true,
            Self::Add(source) => source == Source::Enrolled,
            Self::Remove(removal) => matches!(removal, Removal::Drained | Removal::ConfirmedOff),
            Self::Repair => false,
        }
    }

    /// Whether the canary, the batches and `maxUnavailable` decide when it starts.
    pub fn is_paced(self) -> bool {
        self.is_selected() || self.scales_down() || self == Self::Remove(Removal::Unreachable)
    }

    pub fn provisions(self) -> bool {
        matches!(self, Self::Add(Source::Pool | Source::Surge))
    }

    pub fn scales_down(self) -> bool {
        matches!(self, Self::Remove(Removal::ScaleDown | Removal::BlueGreen))
    }

    pub fn removes_surge(self) -> bool {
        self == Self::Remove(Removal::Surge)
    }

    pub fn cleans_revoked(self) -> bool {
        self == Self::Remove(Removal::Revoked)
    }

    /// Whether the host is taken to be off, so that it is neither drained nor asked for anything.
    pub fn is_confirmed_off(self) -> bool {
        matches!(self, Self::Remove(Removal::ConfirmedOff | Removal::Unreachable))
    }

    pub fn is_requested(self) -> bool {
        matches!(self, Self::InPlace(Change::Caller) | Self::Rejoin(Change::Caller))
    }
}
