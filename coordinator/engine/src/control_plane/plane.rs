//! One cluster's control plane, pieced together from a probe.

use std::collections::BTreeSet;

use super::{host_in, is_among};
use crate::host::Storage;
use crate::kube::Node;
use crate::probe::{ApiServer, EtcdId, EtcdMember, EtcdStatus, MemberId};
use crate::{ClusterName, HostId, Observed};

#[derive(Clone, Debug)]
pub struct ControlPlane {
    pub datastore: Datastore,
    /// Each API server comes with its host, if that is known.
    pub api_servers: Vec<(Option<HostId>, ApiServer)>,
}

#[derive(Clone, Debug)]
pub enum Datastore {
    Etcd(Etcd),
    /// SQLite or an SQL database, which has no quorum to keep.
    Sql,
    Unknown(String),
}

#[derive(Clone, Debug)]
pub struct Etcd {
    pub id: EtcdId,
    pub members: Vec<Member>,
    pub alarms: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub id: MemberId,
    pub name: String,
    pub host: Option<HostId>,
    pub peer_urls: Vec<String>,
    pub learner: bool,
    pub leader: bool,
    /// Why it is not known to be healthy.
    pub error: Option<String>,
    pub version: String,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tally {
    pub voters: usize,
    pub healthy: usize,
    /// How many more voters may fail; `None` without a quorum.
    pub failures_tolerated: Option<usize>,
}

/// A machine that may run a member or an API server.
struct Machine<'a> {
    host: HostId,
    names: Vec<&'a str>,
}

impl ControlPlane {
    pub fn of(cluster: &ClusterName, observed: &Observed<'_>) -> Self {
        let servers: Vec<_> = observed.servers(cluster).collect();
        let machines = machines(&servers, observed);
        let probed = observed.probe.api_of(cluster);
        let placed = |server: &ApiServer| (owner(&server.address, &machines), server.clone());
        Self {
            datastore: datastore(&servers, &machines, observed),
            api_servers: probed.iter().flat_map(|api| &api.servers).map(placed).collect(),
        }
    }

    pub fn etcd(&self) -> Option<&Etcd> {
        if let Datastore::Etcd(etcd) = &self.datastore { Some(etcd) } else { None }
    }

    pub fn member_on(&self, host: &HostId) -> Option<&Member> {
        self.etcd()?.members.iter().find(|member| member.is_on(host))
    }

    pub fn api_server_on(&self, host: &HostId) -> Option<&ApiServer> {
        self.api_servers.iter().find(|(on, _)| on.as_ref() == Some(host)).map(|(_, server)| server)
    }

    /// The API servers that are ready, and certainly on other hosts.
    pub fn api_servers_without(
        &self,
        host: &HostId,
    ) -> impl Iterator<Item = (&HostId, &ApiServer)> {
        let placed =
            self.api_servers.iter().filter_map(|(on, server)| Some((on.as_ref()?, server)));
        placed.filter(move |(on, server)| *on != host && server.error.is_none())
    }
}

impl Etcd {
    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.learner)
    }

    pub fn healthy_voters(&self) -> impl Iterator<Item = &Member> {
        self.voters().filter(|member| member.error.is_none())
    }

    pub fn quorum(&self) -> usize {
        self.voters().count() / 2 + 1
    }

    pub fn tally(&self) -> Tally {
        let healthy = self.healthy_voters().count();
        Tally {
            voters: self.voters().count(),
            healthy,
            failures_tolerated: healthy.checked_sub(self.quorum()),
        }
    }
}

impl Member {
    pub fn is_on(&self, host: &HostId) -> bool {
        self.host.as_ref() == Some(host)
    }
}

/// Hosts with a Node come first and spares last, since a dead server's address may have been given to a spare.
fn machines<'a>(servers: &[(HostId, &'a Node)], observed: &Observed<'a>) -> Vec<Machine<'a>> {
    let mut without_node: Vec<_> =
        observed.hosts.values().filter(|host| observed.node_of(&host.id).is_none()).collect();
    without_node.sort_by_key(|host| host.is_spare());
    let with_node = servers.iter().map(|(host, node)| (host, Some(*node)));
    let machine = |(host, node): (&HostId, Option<&'a Node>)| {
        let facts = observed.hosts.get(host).map(|host| &host.facts);
        let of_host =
            facts.into_iter().flat_map(|facts| facts.addresses.iter().chain([&facts.hostname]));
        let of_node = node.into_iter().flat_map(|node| &node.addresses);
        let names =
            of_host.chain(of_node).map(String::as_str).chain(node.map(|node| node.name.as_str()));
        Machine { host: host.clone(), names: names.collect() }
    };
    with_node.chain(without_node.into_iter().map(|host| (&host.id, None))).map(machine).collect()
}

fn owner(address: &str, machines: &[Machine<'_>]) -> Option<HostId> {
    machines
        .iter()
        .find(|machine| is_among(address, &machine.names))
        .map(|found| found.host.clone())
}

/// The cluster's etcd is the one that its API servers write to.
fn datastore(
    servers: &[(HostId, &Node)],
    machines: &[Machine<'_>],
    observed: &Observed<'_>,
) -> Datastore {
    let status_of = |host: &HostId| observed.probe.etcd.get(host)?.as_ref().ok();
    let all = || observed.probe.etcd.values().flatten();
    let (mut ids, mut has_etcd, mut has_sql) = (BTreeSet::new(), false, false);
    for (host, _) in servers {
        match observed.installation(host).map(|installed| &installed.storage) {
            Some(Storage::Sql) => has_sql = true,
            Some(Storage::Etcd(endpoints)) => {
                has_etcd = true;
                let behind = |endpoint: &String| match host_in(endpoint) {
                    "127.0.0.1" | "::1" | "localhost" => status_of(host),
                    address => {
                        owner(address, machines).and_then(|on| status_of(&on)).or_else(|| {
                            all().find(|status| {
                                status.members.iter().any(|it| it.client_urls.contains(endpoint))
                            })
                        })
                    }
                };
                ids.extend(endpoints.iter().filter_map(behind).map(|status| status.etcd));
            }
            Some(Storage::Unknown) | None => {}
        }
    }
    // If a server has founded an etcd of its own, the etcd with more members is taken to be the real one.
    let size = |id: &EtcdId| {
        all().filter(|status| status.etcd == *id).map(|status| status.members.len()).max()
    };
    let id = ids.into_iter().max_by_key(size);
    let reporters = all().filter(|status| Some(status.etcd) == id);
    let trust = |status: &&EtcdStatus| {
        (status.error.is_none(), !observed.probe.is_stray(status), status.raft_index)
    };
    match reporters.max_by_key(trust) {
        Some(best) => Datastore::Etcd(etcd(best, machines, observed)),
        None if has_etcd => {
            let silence = observed.probe.etcd.values().find_map(|status| status.as_ref().err());
            let cause = silence.map_or("no agent is on any of its hosts", String::as_str);
            Datastore::Unknown(format!(
                "the etcd that its API servers use does not answer: {cause}"
            ))
        }
        // A k3s server that has lost its data starts on SQLite, whatever the others use.
        None if has_sql => Datastore::Sql,
        None => Datastore::Unknown("no agent on a control-plane host can tell what it is".into()),
    }
}

fn etcd(best: &EtcdStatus, machines: &[Machine<'_>], observed: &Observed<'_>) -> Etcd {
    let member = |listed: &EtcdMember| {
        let reporter = observed.probe.etcd.iter().find_map(|(host, status)| {
            let status = status
                .as_ref()
                .ok()
                .filter(|status| (status.etcd, status.member) == (best.etcd, listed.id));
            Some((host, status?))
        });
        let by_address = || listed.peer_urls.iter().find_map(|url| owner(host_in(url), machines));
        // A host whose agent reports another member, of any etcd, does not run this one.
        let is_silent = |host: &HostId| !matches!(observed.probe.etcd.get(host), Some(Ok(_)));
        let host =
            reporter.map(|(host, _)| host.clone()).or_else(|| by_address().filter(is_silent));
        let silence = || {
            let cause = host.as_ref().and_then(|host| observed.probe.etcd.get(host)?.clone().err());
            Some(cause.unwrap_or_else(|| "it has no agent".into()))
        };
        Member {
            id: listed.id,
            name: if listed.name.is_empty() { listed.id.to_string() } else { listed.name.clone() },
            peer_urls: listed.peer_urls.clone(),
            learner: listed.learner,
            leader: listed.id == best.leader,
            error: reporter.map_or_else(silence, |(_, status)| status.error.clone()),
            version: reporter.map(|(_, status)| status.version.clone()).unwrap_or_default(),
            bytes: reporter.map_or(0, |(_, status)| status.bytes),
            host,
        }
    };
    let mut members: Vec<_> = best.members.iter().map(member).collect();
    members.sort_by(|one, other| one.name.cmp(&other.name));
    Etcd { id: best.etcd, members, alarms: best.alarms.clone() }
}
