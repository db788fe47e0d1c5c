//! The guard: whether the rest of the control plane can do without one host, or take one more.

use super::{Datastore, Etcd, Member, Plane};
use crate::checks::Check;
use crate::rollout::Turn;
use crate::spec::{Method, RolloutSpec};
use crate::{HostId, NodeName, some_of};

/// What a turn does to its host's place in the control plane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    Rests,
    Leaves { for_good: bool },
    Joins,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Allowances {
    pub downtime: bool,
    pub lone_member: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Danger {
    #[error("the cluster's datastore is unknown: {0}")]
    UnknownDatastore(String),
    #[error("etcd has raised the alarm {0}")]
    Alarm(String),
    #[error("it is unclear whether {0} is a member of the cluster's etcd")]
    Unplaced(NodeName),
    #[error("{0} is the cluster's only server, and is never wiped")]
    OnlyServer(NodeName),
    #[error(
        "etcd needs {needed} of its {voters} voters, and without {node} it would have {left}{ailing}"
    )]
    Quorum { node: NodeName, voters: usize, needed: usize, left: usize, ailing: String },
    #[error("without {0}, etcd would have one member")]
    LoneMember(NodeName),
    #[error("without {0}, no API server is known to be ready{1}")]
    LastApiServer(NodeName, String),
    #[error("etcd takes a new member only while all the others vote{0}")]
    Degraded(String),
}

impl Danger {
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
            Self::Alarm(_) => "mend its cause, and run `etcdctl alarm disarm`".into(),
            Self::OnlyServer(_) => "change it in place, or `Add` another server first".into(),
            Self::Quorum { ailing, .. } if ailing.is_empty() => format!("add a server; {or_accept}"),
            Self::Quorum { .. } | Self::Degraded(_) => {
                "see `noderoll get etcd`; bring that member back, or `skip` any server that waits and `Replace` it under `confirmedOff`".into()
            }
            Self::LoneMember(node) => format!(
                "add a server first, or say `waive: [{{check: {}, object: {node}}}]`",
                Check::LoneEtcdMember
            ),
            Self::LastApiServer(..) => format!("bring another up, within the coordinator's reach; {or_accept}"),
        }
    }
}

impl Move {
    pub fn of(turn: &Turn) -> Self {
        match turn.method {
            Method::InPlace => Self::Rests,
            Method::Add => Self::Joins,
            method => Self::Leaves { for_good: !method.joins() },
        }
    }
}

impl Allowances {
    pub fn of(turn: &Turn, spec: &RolloutSpec) -> Self {
        Self {
            downtime: spec.allow_control_plane_downtime,
            // A second attempt only takes back what the first one added.
            lone_member: turn.memory.out
                || spec.waives(Check::LoneEtcdMember, turn.origin.name.as_str()),
        }
    }
}

impl Plane {
    pub fn permits(&self, turn: &Turn, step: Move, allowed: Allowances) -> Result<(), Danger> {
        let (host, node) = (&turn.host, || turn.origin.name.clone());
        if let Datastore::Unknown(cause) = &self.datastore {
            return Err(Danger::UnknownDatastore(cause.clone()));
        }
        if step == Move::Rests && allowed.downtime {
            return Ok(());
        }
        if let Some(etcd) = self.etcd() {
            etcd.permits(turn, step, allowed)?;
        }
        if step == Move::Joins || self.api_servers_without(host).next().is_some() {
            return Ok(());
        }
        let others = self.api_servers.iter().filter(|(on, _)| on.as_ref() != Some(host));
        let causes = others.map(|(_, server)| {
            let cause = server.trouble.as_deref().unwrap_or("it is no known host's address");
            format!("{}: {cause}", server.address)
        });
        match in_brackets(causes) {
            causes
                if causes.is_empty()
                    && step != Move::Rests
                    && self.api_server_on(host).is_some() =>
            {
                Err(Danger::OnlyServer(node()))
            }
            causes => Err(Danger::LastApiServer(node(), causes)),
        }
    }

    /// Whether there is anything left to lose by taking the host.
    pub fn leans_on(&self, host: &HostId) -> bool {
        self.member_on(host).is_some_and(|member| member.trouble.is_none())
            || self.api_server_on(host).is_some_and(|server| server.trouble.is_none())
    }
}

impl Etcd {
    fn permits(&self, turn: &Turn, step: Move, allowed: Allowances) -> Result<(), Danger> {
        let (host, node) = (&turn.host, || turn.origin.name.clone());
        let others = || self.members.iter().filter(|member| !member.is_on(host));
        if let Some(alarm) = self.alarms.first() {
            return Err(Danger::Alarm(alarm.clone()));
        }
        let votes = self.voters().any(|member| member.is_on(host));
        let is_listed = others().count() < self.members.len();
        if step != Move::Joins
            && turn.roles.etcd
            && !is_listed
            && others().any(|it| it.host.is_none())
        {
            return Err(Danger::Unplaced(node()));
        }
        let ailing = in_brackets(others().filter_map(ailment));
        let (voters, needed) = (self.voters().count(), self.quorum());
        let left = self.healthy_voters().filter(|member| !member.is_on(host)).count();
        let leaves = votes && matches!(step, Move::Leaves { .. });
        match voters {
            1 if leaves => return Err(Danger::OnlyServer(node())),
            2 if leaves && !allowed.lone_member && left == 1 => {
                return Err(Danger::LoneMember(node()));
            }
            // Both are healthy, and this one is removed while it still runs.
            2 if leaves && left == 1 => {}
            _ if left < needed && step != Move::Joins => {
                return Err(Danger::Quorum { node: node(), voters, needed, left, ailing });
            }
            _ => {}
        }
        let joins = matches!(step, Move::Joins | Move::Leaves { for_good: false });
        if joins && turn.roles.etcd && !ailing.is_empty() {
            Err(Danger::Degraded(ailing))
        } else {
            Ok(())
        }
    }
}

fn ailment(member: &Member) -> Option<String> {
    let cause = if member.learner { Some("it is a learner") } else { member.trouble.as_deref() };
    Some(format!("{}: {}", member.name, cause?))
}

fn in_brackets(causes: impl Iterator<Item = String>) -> String {
    let causes: Vec<_> = causes.collect();
    if causes.is_empty() { String::new() } else { format!(" ({})", some_of(&causes)) }
}
