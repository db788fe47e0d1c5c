//! Why a node is not moving: what blocks it, whether waiting helps, and the next command.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;

use crate::contention::Contention;
use crate::control_plane::Unsafe;
use crate::drain::Blocker;
use crate::observed::ClusterError;
use crate::text::some_of;
use crate::{ChangeName, ClusterName, NodeName, RolloutName};

#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    Paused,
    Halted,
    /// As many of the rollout's nodes are under way as its pace allows.
    Queue,
    Soak {
        wave: u32,
        until: Timestamp,
        approve: bool,
    },
    Approval {
        wave: u32,
    },
    Window {
        opens: Timestamp,
    },
    /// Nodes of this other zone or rack are out.
    Domain(String),
    Budget {
        limit: usize,
        outages: Arc<[Outage]>,
    },
    /// The cluster could not bear it beside the nodes that are out.
    Contention(Contention),
    Held,
    AgentDisconnected,
    /// The coordinator has only just started. Until this time, no later node goes in the place of this one.
    AgentReturning {
        until: Timestamp,
    },
    /// The host's Node cannot be found, or is in doubt.
    Unbound,
    /// It was a worker when the rollout was applied.
    Server,
    /// The other half of its replacement.
    Partner {
        node: NodeName,
        stopped_short: bool,
    },
    /// This other server is out.
    OtherServer {
        node: NodeName,
        by: RolloutName,
        failed: bool,
    },
    /// A fresh probe of the control plane.
    Probe,
    /// New nodes, without which none can be taken.
    Capacity {
        coming: bool,
    },
    /// The other old nodes to be drained, and then this time.
    BlueGreenSoak {
        until: Option<Timestamp>,
    },
    Guard(Unsafe),
    /// These still point at a server that is to leave.
    Repointing(Vec<String>),
    Taken {
        by: RolloutName,
    },
    /// This rollout left the host out of service.
    FailedIn(RolloutName),
    Quarantined,
    Cluster(ClusterName, ClusterError),
    Manual(String),
    /// The caller of a host's request is away, and the request is given up at this time.
    Caller {
        until: Timestamp,
    },
    /// The caller has the host, for this change.
    Holder(ChangeName),
    /// A restored run has yet to hear from all of its hosts.
    Resync,
    Reinstall {
        started: bool,
    },
    Drain(Arc<[Blocker]>),
    /// Work that is under way, or something that the cluster has yet to show.
    For(String),
}

/// A node that counts against its cluster's budget.
#[derive(Clone, Debug, PartialEq)]
pub struct Outage {
    pub node: NodeName,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Taken(RolloutName),
    /// Its operation has failed, and still holds its lease.
    Failed(RolloutName),
    NotReady,
    Cordoned,
}

impl Cause {
    pub fn needs_a_person(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Cordoned)
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Taken(rollout) => write!(f, "{} is taken by {rollout}", self.node),
            Cause::Failed(rollout) => write!(f, "{} failed in {rollout}", self.node),
            Cause::NotReady => write!(f, "{} is NotReady", self.node),
            Cause::Cordoned => write!(f, "{} is cordoned", self.node),
        }
    }
}

impl Wait {
    /// Whether only a person can end the wait.
    pub fn needs_a_person(&self) -> bool {
        match self {
            Self::Paused
            | Self::Halted
            | Self::Approval { .. }
            | Self::Held
            | Self::FailedIn(_)
            | Self::Quarantined
            | Self::Server
            | Self::Repointing(_)
            | Self::Manual(_) => true,
            Self::Partner { stopped_short, .. }
            | Self::OtherServer { failed: stopped_short, .. } => *stopped_short,
            Self::Reinstall { started } | Self::Capacity { coming: started } => !started,
            Self::Cluster(_, error) => !matches!(error, ClusterError::Unreachable(_)),
            Self::Budget { limit, outages } => {
                outages.iter().filter(|outage| outage.cause.needs_a_person()).count() >= *limit
            }
            _ => false,
        }
    }

    /// When it ends by itself, if that is known.
    pub fn until(&self) -> Option<Timestamp> {
        match self {
            Self::AgentReturning { until }
            | Self::Caller { until }
            | Self::Soak { until, .. }
            | Self::Window { opens: until } => Some(*until),
            Self::BlueGreenSoak { until } => *until,
            _ => None,
        }
    }

    /// Describes the wait for the timeline, in words that do not change from one moment to the next.
    pub(crate) fn summary(&self) -> Option<Cow<'_, str>> {
        Some(match self {
            Self::Queue | Self::Contention(_) => return None,
            Self::Budget { .. } => "a slot".into(),
            Self::Caller { .. } => "its caller to return".into(),
            Self::For(what) => what.into(),
            Self::Drain(blockers) => {
                blockers.iter().find(|blocker| !blocker.is_routine())?.to_string().into()
            }
            other => other.to_string().into(),
        })
    }

    /// The command that ends it, or the thing to look at.
    pub fn remedy(&self, rollout: &RolloutName, node: &NodeName) -> Option<String> {
        Some(match self {
            Self::Paused => format!("noderoll resume {rollout}"),
            Self::Halted => format!("noderoll status {rollout}"),
            Self::Approval { .. } | Self::Manual(_) => format!("noderoll approve {rollout}"),
            Self::Held => format!("noderoll release {node}, or noderoll skip {rollout} {node}"),
            Self::AgentDisconnected | Self::AgentReturning { .. } => {
                format!("on {node}: systemctl status noderoll-agent")
            }
            Self::Unbound => format!("noderoll get hosts, or noderoll skip {rollout} {node}"),
            Self::Server => format!("noderoll skip {rollout} {node}"),
            Self::Partner { node: first, stopped_short: true } => {
                format!("noderoll retry {rollout} {first}, or noderoll skip {rollout} {node}")
            }
            Self::OtherServer { node, by, failed: true } => {
                format!("noderoll retry {by} {node}, or noderoll write-off {node}")
            }
            Self::Guard(reason) => reason.remedy(),
            Self::Caller { .. } => format!("on {node}: run `noderoll-agent begin` again"),
            Self::Holder(change) => format!("on {node}: noderoll-agent finish --change {change}"),
            Self::Resync => {
                "noderoll get hosts; `write-off` a host whose agent will not come back".into()
            }
            Self::Capacity { coming: false } => {
                format!("retry the new node that is missing, or noderoll abort {rollout}")
            }
            Self::Repointing(_) => "point each at a load balancer in front of the servers".into(),
            Self::Taken { by } => format!("noderoll status {by}"),
            // `retry` reaches only the newest run of a name, which is the one that waits.
            Self::FailedIn(by) if by == rollout => {
                format!(
                    "apply {rollout} with `method: Rejoin` and --again, or noderoll write-off {node}"
                )
            }
            Self::FailedIn(by) => {
                format!("noderoll retry {by} {node}, or noderoll skip {rollout} {node}")
            }
            Self::Quarantined => {
                format!("kubectl uncordon {node} once it is fit, or noderoll skip {rollout} {node}")
            }
            Self::Cluster(cluster, ClusterError::Foreign(_)) => {
                format!("noderoll take-over {cluster}")
            }
            Self::Cluster(..) => "noderoll get clusters".to_owned(),
            Self::Reinstall { .. } => {
                format!("noderoll token create --host {node}, and enrol the fresh OS with it")
            }
            Self::Drain(blockers) => {
                blockers.iter().min_by_key(|blocker| blocker.waiting_helps)?.remedy.clone()
            }
            Self::Budget { outages, .. } => {
                let Outage { node, cause } =
                    outages.iter().max_by_key(|outage| outage.cause.needs_a_person())?;
                match cause {
                    Cause::Taken(_) => return None,
                    Cause::Failed(by) => {
                        format!("noderoll retry {by} {node}, or noderoll write-off {node}")
                    }
                    Cause::NotReady => format!("bring {node} back, or noderoll write-off {node}"),
                    Cause::Cordoned => format!("kubectl uncordon {node}, or noderoll hold {node}"),
                }
            }
            Self::Queue
            | Self::Soak { .. }
            | Self::Window { .. }
            | Self::Domain(_)
            | Self::Contention(_)
            | Self::Partner { .. }
            | Self::OtherServer { .. }
            | Self::Probe
            | Self::Capacity { .. }
            | Self::BlueGreenSoak { .. }
            | Self::For(_) => return None,
        })
    }
}

/// Completes "waits for ...".
impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |wave: &u32| wave_name(*wave);
        match self {
            Self::Paused => f.write_str("the paused rollout to be resumed"),
            Self::Halted => f.write_str("a person to deal with the failure that halted the rollout"),
            Self::Queue => f.write_str("its turn"),
            Self::Soak { wave, until, .. } => write!(f, "{} to soak, until {until:.0}", name(wave)),
            Self::Approval { wave } => write!(f, "approval of {}", name(wave)),
            Self::Window { opens } => write!(f, "the maintenance window, which opens at {opens:.0}"),
            Self::Domain(domain) => write!(f, "the nodes in {domain} to be back"),
            Self::Budget { outages, .. } if outages.is_empty() => f.write_str("a slot, which a surge node will open"),
            Self::Budget { limit, outages } => {
                write!(f, "a slot: {} unavailable, {limit} allowed ({})", outages.len(), some_of(outages))
            }
            Self::Contention(cause) => write!(f, "another node to be back, since {cause}"),
            Self::Held => f.write_str("its hold to be released"),
            Self::AgentDisconnected | Self::AgentReturning { .. } => f.write_str("its agent to connect"),
            Self::Unbound => f.write_str("exactly one Node that is known to be this host's"),
            Self::Server => f.write_str("a person: it has become an etcd or control-plane host since the rollout was applied"),
            Self::Partner { node, .. } => write!(f, "the other half of its replacement, {node}"),
            Self::OtherServer { node, by, .. } => write!(f, "its turn: one server is out at a time, and {by} has {node}"),
            Self::Capacity { .. } => f.write_str("a new node to take its place"),
            Self::BlueGreenSoak { until: None } => f.write_str("the other old nodes to be drained"),
            Self::BlueGreenSoak { until: Some(until) } => write!(f, "the soak to end, at {until:.0}; until then it can be rolled back"),
            Self::Probe => f.write_str("a fresh look at etcd and the API servers"),
            Self::Guard(reason) => write!(f, "the control plane to allow it: {reason}"),
            Self::Repointing(settings) => write!(f, "these to point elsewhere: {}", some_of(settings)),
            Self::Taken { by } => write!(f, "rollout {by} to finish with it"),
            Self::FailedIn(by) => write!(f, "a person: it failed in rollout {by}, and is still out of service"),
            Self::Quarantined => f.write_str("a person: it is quarantined"),
            Self::Cluster(cluster, error) => write!(f, "cluster {cluster}: {error}"),
            Self::Manual(text) => write!(f, "approval of a manual step: {text}"),
            Self::Reinstall { .. } => f.write_str("its fresh OS to enrol"),
            Self::Caller { until } => write!(f, "its caller to return, until {until:.0}"),
            Self::Holder(change) => write!(f, "its holder to finish {change}"),
            Self::Resync => f.write_str("the restored rollouts to be resynced with their agents' journals"),
            Self::Drain(blockers) => f.write_str(&some_of(blockers)),
            Self::For(what) => f.write_str(what),
        }
    }
}

pub(crate) fn wave_name(wave: u32) -> String {
    if wave == 0 { "the canary".to_owned() } else { format!("batch {wave}") }
}
