//! The guard: whether the rest of the control plane can do without one host, or take one more.

use super::{ControlPlane, Datastore, Etcd, Member};
use crate::finding::Check;
use crate::{HostId, NodeName, some_of};

/// What is about to be done to a server.
pub struct ServerChange<'a> {
    pub host: &'a HostId,
    pub node: &'a NodeName,
    pub runs_etcd: bool,
    pub disruption: Disruption,
    pub allows_downtime: bool,
    pub allows_lone_member: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disruption {
    Restarts,
    Leaves { for_good: bool },
    Joins,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unsafe {
    #[error("the cluster's datastore is unknown: {0}")]
    UnknownDatastore(String),
    #[error("etcd has raised the alarm {0}")]
    Alarm(String),
    #[error("it is unclear whether {0} is a member of the cluster's etcd")]
    Unplaced(NodeName),
    #[error("{0} is the cluster's only control-plane node, so it can only be changed in place")]
    OnlyServer(NodeName),
    #[error(
        "etcd needs {needed} of its {voters} voters, and without {node} it would have {left}{unhealthy}"
    )]
    Quorum { node: NodeName, voters: usize, needed: usize, left: usize, unhealthy: String },
    #[error("without {0}, etcd would have one member")]
    LoneMember(NodeName),
    #[error("without {0}, no API server is known to be ready{1}")]
    LastApiServer(NodeName, String),
    #[error("etcd takes a new member only while all the others vote{0}")]
    Degraded(String),
}

impl Unsafe {
    pub fn check(&self) -> String {
        match self {
            Self::UnknownDatastore(_) | Self::Unplaced(_) => "datastore".into(),
            Self::LoneMember(_) => Check::LoneEtcdMember.to_string(),
            Self::OnlyServer(_) | Self::LastApiServer(..) => "last-api-server".into(),
            Self::Alarm(_) | Self::Quorum { .. } | Self::Degraded(_) => "quorum".into(),
        }
    }

    pub fn remedy(&self) -> String {
        let or_accept =
            "for an InPlace change, `allowControlPlaneDowntime: true` accepts the outage";
        match self {
            Self::UnknownDatastore(_) | Self::Unplaced(_) => {
                "enrol every control-plane and etcd host, and see `noderoll get etcd`".into()
            }
            Self::Alarm(_) => "remove the cause of the alarm, and run `etcdctl alarm disarm`".into(),
            Self::OnlyServer(_) => "change it in place, or `Add` another server first".into(),
            Self::Quorum { unhealthy, .. } if unhealthy.is_empty() => format!("add a server; {or_accept}"),
            Self::Quorum { .. } | Self::Degraded(_) => {
                "see `noderoll get etcd`; bring that member back, or skip any control-plane node that is waiting and `Replace` the lost one under `confirmedOff`".into()
            }
            Self::LoneMember(node) => format!(
                "add a server first, or set `waive: [{{check: {}, object: {node}}}]`",
                Check::LoneEtcdMember
            ),
            Self::LastApiServer(..) => format!("start another API server that the coordinator can reach; {or_accept}"),
        }
    }
}

impl ControlPlane {
    pub fn permits(&self, change: &ServerChange<'_>) -> Result<(), Unsafe> {
        let (host, step, node) = (change.host, change.disruption, || change.node.clone());
        if let Datastore::Unknown(cause) = &self.datastore {
            return Err(Unsafe::UnknownDatastore(cause.clone()));
        }
        if step == Disruption::Restarts && change.allows_downtime {
            return Ok(());
        }
        if let Some(etcd) = self.etcd() {
            etcd.permits(change)?;
        }
        if step == Disruption::Joins || self.api_servers_without(host).next().is_some() {
            return Ok(());
        }
        let others = self.api_servers.iter().filter(|(on, _)| on.as_ref() != Some(host));
        let causes = others.map(|(_, server)| {
            let cause = server.error.as_deref().unwrap_or("it is no known host's address");
            format!("{}: {cause}", server.address)
        });
        match in_brackets(causes) {
            causes
                if causes.is_empty()
                    && step != Disruption::Restarts
                    && self.api_server_on(host).is_some() =>
            {
                Err(Unsafe::OnlyServer(node()))
            }
            causes => Err(Unsafe::LastApiServer(node(), causes)),
        }
    }

    /// Whether the host still runs a healthy etcd member or API server.
    pub fn depends_on(&self, host: &HostId) -> bool {
        self.member_on(host).is_some_and(|member| member.error.is_none())
            || self.api_server_on(host).is_some_and(|server| server.error.is_none())
    }
}

impl Etcd {
    fn permits(&self, change: &ServerChange<'_>) -> Result<(), Unsafe> {
        let (host, step, node) = (change.host, change.disruption, || change.node.clone());
        let others = || self.members.iter().filter(|member| !member.is_on(host));
        if let Some(alarm) = self.alarms.first() {
            return Err(Unsafe::Alarm(alarm.clone()));
        }
        let votes = self.voters().any(|member| member.is_on(host));
        let is_listed = others().count() < self.members.len();
        if step != Disruption::Joins
            && change.runs_etcd
            && !is_listed
            && others().any(|it| it.host.is_none())
        {
            return Err(Unsafe::Unplaced(node()));
        }
        let unhealthy = in_brackets(others().filter_map(fault));
        let (voters, needed) = (self.voters().count(), self.quorum());
        let left = self.healthy_voters().filter(|member| !member.is_on(host)).count();
        let leaves = votes && matches!(step, Disruption::Leaves { .. });
        match voters {
            1 if leaves => return Err(Unsafe::OnlyServer(node())),
            2 if leaves && !change.allows_lone_member && left == 1 => {
                return Err(Unsafe::LoneMember(node()));
            }
            // Both voters are healthy, and this one is removed from etcd while it still runs.
            2 if leaves && left == 1 => {}
            _ if left < needed && step != Disruption::Joins => {
                return Err(Unsafe::Quorum { node: node(), voters, needed, left, unhealthy });
            }
            _ => {}
        }
        let joins = matches!(step, Disruption::Joins | Disruption::Leaves { for_good: false });
        if joins && change.runs_etcd && !unhealthy.is_empty() {
            Err(Unsafe::Degraded(unhealthy))
        } else {
            Ok(())
        }
    }
}

fn fault(member: &Member) -> Option<String> {
    let cause = if member.learner { Some("it is a learner") } else { member.error.as_deref() };
    Some(format!("{}: {}", member.name, cause?))
}

fn in_brackets(causes: impl Iterator<Item = String>) -> String {
    let causes: Vec<_> = causes.collect();
    if causes.is_empty() { String::new() } else { format!(" ({})", some_of(&causes)) }
}
