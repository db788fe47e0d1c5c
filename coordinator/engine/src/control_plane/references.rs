//! What points at a server that is about to go.

use super::{ControlPlane, host_in, is_among};
use crate::host::{Distribution, Host, Mark, Storage};
use crate::probe::Reference;
use crate::{ClusterName, HostId, NodeName, Observed};

#[derive(Debug, Default)]
pub struct References<'a> {
    /// The cluster's own settings, which only the operator may change.
    pub settings: Vec<&'a Reference>,
    pub our_kubeconfig: bool,
    /// Nodes that reach the API through it.
    pub dependents: Vec<Dependent<'a>>,
    /// API servers that name it as an etcd endpoint, and whether they name no other.
    pub etcd_clients: Vec<(&'a NodeName, bool)>,
}

#[derive(Debug)]
pub struct Dependent<'a> {
    pub host: &'a Host,
    pub node: &'a NodeName,
    /// Where we can point it instead, as `HOST` or `HOST:PORT`.
    pub instead: Option<String>,
}

pub fn to<'a>(
    server: &HostId,
    cluster: &ClusterName,
    name: &NodeName,
    plane: &ControlPlane,
    observed: &Observed<'a>,
) -> References<'a> {
    // A Node's addresses are taken over its host's, since a virtual one moves to another host when this one stops.
    let facts = observed.hosts.get(server).map(|host| &host.facts);
    let of_node = observed.node(cluster, name).map(|node| &node.addresses);
    let addresses = of_node.or(facts.map(|facts| &facts.addresses)).into_iter().flatten();
    let advertised = plane.api_server_on(server).map(|server| &server.address);
    let names = addresses.chain(advertised).chain(facts.map(|facts| &facts.hostname));
    let names: Vec<_> = names.map(String::as_str).chain([name.as_str()]).collect();
    let is_it = |url: &str| is_among(host_in(url), &names);
    let api = observed.probe.api_of(cluster);
    let leads_only_here = |it: &&Reference| {
        is_among(&it.host, &names)
            || !it.addresses.is_empty()
                && it.addresses.iter().all(|address| is_among(address, &names))
    };
    let (ours, settings): (Vec<_>, Vec<_>) = api
        .iter()
        .flat_map(|api| &api.references)
        .filter(leads_only_here)
        .partition(|it| it.is_ours);
    let mut found =
        References { settings, our_kubeconfig: !ours.is_empty(), ..References::default() };

    for (host, node) in observed.members(cluster).filter(|(host, _)| host.id != *server) {
        let Some(installed) = &host.facts.installation else { continue };
        if let Storage::Etcd(endpoints) = &installed.storage
            && endpoints.iter().any(|endpoint| is_it(endpoint))
        {
            found.etcd_clients.push((&node.name, endpoints.iter().all(|endpoint| is_it(endpoint))));
        }
        if !is_it(&installed.server) {
            continue;
        }
        let instead = match installed.distribution {
            _ if !host.connected || observed.is_marked(&host.id, Mark::Held) => None,
            Distribution::Kubeadm => {
                api.and_then(|api| api.published.clone()).filter(|to| !is_it(to))
            }
            Distribution::K3s | Distribution::Rke2 => {
                let survivors = plane.api_servers_without(server);
                survivors.min_by_key(|(on, _)| **on == host.id).map(|(_, it)| it.address.clone())
            }
            _ => None,
        };
        // A node that is down already loses nothing, and must not hold up the repair of the control plane.
        if instead.is_some() || host.connected {
            found.dependents.push(Dependent { host, node: &node.name, instead });
        }
    }
    found
}

impl References<'_> {
    /// What a person must repoint before the host can leave.
    pub fn obstacles(&self) -> Vec<String> {
        let settings = self.settings.iter().map(|reference| reference.setting.clone());
        // Such nodes can be repointed once the cluster's own settings have been fixed, so they are not listed before.
        let stuck =
            self.dependents.iter().filter(|it| it.instead.is_none() && self.settings.is_empty());
        settings.chain(stuck.map(|it| format!("the server address of {}", it.node))).collect()
    }
}
