//! A host's power: which entry of `power.hosts` is its own, what a fence agent said of it, and what follows from that.

use crate::finding::{Finding, refusal, warning};
use crate::spec::{ClusterSpec, Parameters};
use crate::{CredentialName, HostId, HumanDuration, NodeName};

/// A fence agent that ignores the end of its time is killed this much later.
const KILLED_AFTER: HumanDuration = HumanDuration::seconds(10);

/// All that a fence agent needs to reach one machine, but for the credential's values.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Switch {
    pub agent: String,
    pub credential: Option<CredentialName>,
    pub parameters: Parameters,
    pub timeout: HumanDuration,
}

/// Each ends with a reading of the power.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerAction {
    Status,
    Off,
    On,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    On,
    /// The machine is off, and nothing shows that it is another than the host's.
    Off,
    /// The machine is off while the host's agent answers, so the entry leads to another machine.
    OffButSpeaking,
    /// These other hosts went silent with the cut, so the entry may lead to one of them.
    SilencedOthers(Vec<NodeName>),
    /// The fence agent failed, hung or was unclear. The host does not count as off.
    Unknown(String),
}

/// What a plan relies on a host's power for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reliance {
    /// Only something that goes wrong would call for it.
    Fallback,
    Cut,
    /// It is to bear out `confirmedOff`.
    Proof,
}

impl Switch {
    /// An entry under the host's id comes first, since only that outlasts a new name.
    pub fn of(cluster: &ClusterSpec, host: &HostId, name: &NodeName) -> Option<Self> {
        let power = cluster.power.as_ref()?;
        let own = power.hosts.get(host.as_str()).or_else(|| power.hosts.get(name.as_str()))?;
        Some(Self {
            agent: power.agent.clone(),
            credential: power.credential.clone(),
            parameters: power.parameters_with(own),
            timeout: power.timeout,
        })
    }

    /// No call lasts longer, even if the coordinator that began it has died.
    pub fn longest_call(&self) -> HumanDuration {
        self.timeout.plus(KILLED_AFTER)
    }
}

impl Reading {
    /// One word, for tables and metrics.
    pub fn state(&self) -> &'static str {
        match self {
            Self::On => "On",
            Self::Off => "Off",
            Self::OffButSpeaking | Self::SilencedOthers(_) => "WrongEntry",
            Self::Unknown(_) => "Unreachable",
        }
    }

    pub fn finding(&self, node: &NodeName, reliance: Reliance) -> Option<Finding> {
        let check_it = "check the device, the credential and its entry under `power.hosts`";
        Some(match (self, reliance) {
            (Self::OffButSpeaking | Self::SilencedOthers(_), _) => refusal(
                "wrong-power-entry",
                node,
                format!(
                    "the power of {node} reads as off while its agent answers, so its entry leads to another machine"
                ),
                "correct its entry under `power.hosts`",
            ),
            (Self::On, Reliance::Proof) => refusal(
                "not-off",
                node,
                format!("{node} is under `confirmedOff`, but its power is on"),
                "power it off",
            ),
            (Self::Unknown(cause), Reliance::Proof) => refusal(
                "not-off",
                node,
                format!("{node} is under `confirmedOff`, but its power cannot be read: {cause}"),
                format!("{check_it}; if the device is gone too, have an admin remove that entry"),
            ),
            (Self::Unknown(cause), Reliance::Cut | Reliance::Fallback) => {
                let message = format!("the power of {node} cannot be reached: {cause}");
                if reliance == Reliance::Cut {
                    refusal("power", node, message, check_it)
                } else {
                    warning("power", node, message, check_it)
                }
            }
            (Self::On | Self::Off, _) => return None,
        })
    }
}
