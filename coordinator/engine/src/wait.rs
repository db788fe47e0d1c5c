//! Why a node is not moving: what blocks it, whether waiting helps, and the next command.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;

use crate::advice::{self, Advice, kubectl, noderoll, on_host};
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
            Cause::Taken(rollout) => write!(f, "{} is being changed by {rollout}", self.node),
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
            // A limit of 0 ends by itself, once another run's surge node serves.
            Self::Budget { limit, outages } => {
                let stuck = outages.iter().filter(|outage| outage.cause.needs_a_person());
                stuck.count() >= (*limit).max(1)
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
            Self::Budget { .. } => "a slot under maxUnavailable".into(),
            Self::Caller { .. } => "the host to continue its request".into(),
            Self::For(what) => what.into(),
            Self::Drain(blockers) => {
                blockers.iter().find(|blocker| !blocker.is_routine())?.to_string().into()
            }
            other => other.to_string().into(),
        })
    }

    /// The commands that end it, or that show more.
    pub fn advice(&self, rollout: &RolloutName, cluster: &ClusterName, node: &NodeName) -> Advice {
        let (rollout, name) = (rollout.as_str(), node.as_str());
        let of = |verb, node: &NodeName| noderoll(&[verb, &advice::node_name(cluster, node)]);
        let skip = || noderoll(&["skip", rollout, name]);
        let after_failure = |by: &RolloutName, node: &NodeName| {
            let retry = noderoll(&["retry", by.as_str(), node.as_str()]);
            Advice::run([retry, of("why", node), of("write-off", node)])
        };
        match self {
            Self::Paused => Advice::run([noderoll(&["resume", rollout])]),
            Self::Halted => Advice::run([noderoll(&["status", rollout])]),
            Self::Approval { .. } => Advice::run([noderoll(&["approve", rollout])]),
            Self::Manual(_) => Advice::run([noderoll(&["approve", rollout, name])]),
            Self::Held => Advice::run([of("release", node), skip()]),
            Self::AgentDisconnected | Self::AgentReturning { .. } => {
                Advice::run([on_host(name, &["systemctl", "status", "noderoll-agent"])])
            }
            Self::Unbound => Advice::run([noderoll(&["get", "hosts"]), skip()]),
            Self::Server => Advice::run([skip()]),
            Self::Partner { node: first, stopped_short: true } => {
                Advice::run([noderoll(&["retry", rollout, first.as_str()]), skip()])
            }
            Self::OtherServer { node, by, failed: true } => after_failure(by, node),
            Self::Guard(reason) => Advice::run([noderoll(&["get", "etcd"])]).after(reason.remedy()),
            Self::Caller { .. } => Advice::run([on_host(name, &["noderoll-agent", "status"])])
                .after(format!("repeat the command on {name} that made the request")),
            Self::Holder(change) => {
                let finish = ["noderoll-agent", "finish", "--change", change.as_str()];
                Advice::run([on_host(name, &finish)])
            }
            Self::Resync => Advice::run([noderoll(&["get", "hosts"])])
                .after("start the agents that are disconnected, and write off any host that is lost"),
            Self::Capacity { coming: false } => {
                Advice::run([noderoll(&["status", rollout]), noderoll(&["abort", rollout])])
                    .after("retry the new node that failed")
            }
            Self::Repointing(_) => {
                Advice::default().after("point each at a load balancer in front of the API servers")
            }
            Self::Taken { by } => Advice::run([noderoll(&["status", by.as_str()])]),
            // `retry` reaches only the newest run of a name, which is the one that waits.
            Self::FailedIn(by) if by.as_str() == rollout => Advice::run([of("write-off", node)])
                .after("apply the file with `method: Rejoin` and --again; write it off only if it is lost"),
            Self::FailedIn(by) => {
                Advice::run([noderoll(&["retry", by.as_str(), name]), of("why", node), skip()])
            }
            Self::Quarantined => Advice::run([of("uncordon", node), skip()]),
            Self::Cluster(cluster, ClusterError::Foreign(_)) => {
                Advice::run([noderoll(&["take-over", cluster.as_str()])])
            }
            Self::Cluster(..) => Advice::run([noderoll(&["get", "clusters"])]),
            Self::Reinstall { .. } => {
                let host = advice::node_name(cluster, node);
                Advice::run([noderoll(&["token", "create", "--host", &host])])
                    .after("enrol the reinstalled OS with a token for this host")
            }
            Self::Drain(blockers) => {
                let worst = blockers.iter().min_by_key(|blocker| blocker.waiting_helps);
                worst.map(|blocker| Advice::of_remedy(&blocker.remedy)).unwrap_or_default()
            }
            Self::Budget { outages, .. } => {
                match outages.iter().max_by_key(|outage| outage.cause.needs_a_person()) {
                    None | Some(Outage { cause: Cause::Taken(_), .. }) => Advice::default(),
                    Some(Outage { node, cause: Cause::Failed(by) }) => after_failure(by, node),
                    Some(Outage { node, cause: Cause::NotReady }) => {
                        Advice::run([of("why", node), of("write-off", node)])
                    }
                    Some(Outage { node, cause: Cause::Cordoned }) => {
                        Advice::run([kubectl(&["uncordon", node.as_str()]), of("hold", node)])
                    }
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
            | Self::For(_) => Advice::default(),
        }
    }
}

/// Completes "waiting for ...".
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
            Self::Budget { outages, .. } if outages.is_empty() => f.write_str("a surge node to add capacity"),
            Self::Budget { limit, outages } => {
                write!(f, "a slot under maxUnavailable: {} unavailable, {limit} allowed ({})", outages.len(), some_of(outages))
            }
            Self::Contention(cause) => write!(f, "another node to be back, since {cause}"),
            Self::Held => f.write_str("its hold to be released"),
            Self::AgentDisconnected | Self::AgentReturning { .. } => f.write_str("its agent to connect"),
            Self::Unbound => f.write_str("a Node that clearly belongs to this host"),
            Self::Server => f.write_str("a person: it has become an etcd or control-plane host since the rollout was applied"),
            Self::Partner { node, .. } => write!(f, "the other half of its replacement, {node}"),
            Self::OtherServer { node, by, .. } => write!(f, "its turn: control-plane and etcd nodes go one at a time, and {node} is out in rollout {by}"),
            Self::Capacity { .. } => f.write_str("a new node to take its place"),
            Self::BlueGreenSoak { until: None } => f.write_str("the other old nodes to be drained"),
            Self::BlueGreenSoak { until: Some(until) } => write!(f, "the soak to end, at {until:.0}; until then it can be rolled back"),
            Self::Probe => f.write_str("a health check of etcd and the API servers"),
            Self::Guard(reason) => write!(f, "the control plane to be safe without it: {reason}"),
            Self::Repointing(settings) => write!(f, "these settings to use another API server: {}", some_of(settings)),
            Self::Taken { by } => write!(f, "rollout {by} to finish with it"),
            Self::FailedIn(by) => write!(f, "a person: it failed in rollout {by}, and is still out of service"),
            Self::Quarantined => f.write_str("a person: it is quarantined"),
            Self::Cluster(cluster, error) => write!(f, "cluster {cluster}: {error}"),
            Self::Manual(text) => write!(f, "approval of a manual step: {text}"),
            Self::Reinstall { .. } => f.write_str("its reinstalled OS to enrol"),
            Self::Caller { until } => write!(f, "the host to continue its request, until {until:.0}"),
            Self::Holder(change) => write!(f, "the host to finish its change {change}"),
            Self::Resync => f.write_str("agents to report their progress since the backup"),
            Self::Drain(blockers) => f.write_str(&some_of(blockers)),
            Self::For(what) => f.write_str(what),
        }
    }
}

pub(crate) fn wave_name(wave: u32) -> String {
    if wave == 0 { "the canary".to_owned() } else { format!("batch {wave}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget(limit: usize, causes: &[Cause]) -> Wait {
        let outage = |cause: &Cause| Outage { node: "w1".into(), cause: cause.clone() };
        Wait::Budget { limit, outages: causes.iter().map(outage).collect() }
    }

    #[test]
    fn a_full_budget_needs_a_person_only_if_no_slot_frees_itself() {
        assert!(budget(1, &[Cause::Cordoned]).needs_a_person());
        assert!(!budget(2, &[Cause::Cordoned, Cause::NotReady]).needs_a_person());
        assert!(!budget(0, &[]).needs_a_person());
    }
}
