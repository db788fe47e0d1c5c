//! What points at a server that is about to go.

use super::{Plane, Reference, host_in, is_among};
use crate::cluster::Node;
use crate::host::{Distribution, Host, Mark, Storage};
use crate::rollout::Turn;
use crate::{NodeName, World};

#[derive(Debug, Default)]
pub struct References<'a> {
    /// The cluster's own settings, which only the operator may change.
    pub settings: Vec<&'a Reference>,
    pub our_kubeconfig: bool,
    /// Nodes that reach the API through it.
    pub dependants: Vec<Dependant<'a>>,
    /// API servers that name it as an etcd endpoint, and whether they name no other.
    pub etcd_clients: Vec<(&'a NodeName, bool)>,
}

#[derive(Debug)]
pub struct Dependant<'a> {
    pub host: &'a Host,
    pub node: &'a NodeName,
    /// Where we can point it instead, as `HOST` or `HOST:PORT`.
    pub instead: Option<String>,
}

pub fn to<'a>(turn: &Turn, plane: &Plane, world: &World<'a>) -> References<'a> {
    let cluster = &turn.origin.cluster;
    let names = names(turn, plane, world);
    let is_it = |url: &str| is_among(host_in(url), &names);
    let api = world.survey.api_of(cluster);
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

    for (host, node) in world.members(cluster).filter(|(host, _)| host.id != turn.host) {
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
            _ if !host.connected || world.is_marked(&host.id, Mark::Held) => None,
            Distribution::Kubeadm => {
                api.and_then(|api| api.published.clone()).filter(|to| !is_it(to))
            }
            Distribution::K3s | Distribution::Rke2 => {
                let survivors = plane.api_servers_without(&turn.host);
                survivors.min_by_key(|(on, _)| **on == host.id).map(|(_, it)| it.address.clone())
            }
            _ => None,
        };
        // One that is down already loses nothing, and must not hold up the mending of the control plane.
        if instead.is_some() || host.connected {
            found.dependants.push(Dependant { host, node: &node.name, instead });
        }
    }
    found
}

/// Not every address that a Node's host has: a virtual one moves to another host when this one stops.
fn names<'a>(turn: &'a Turn, plane: &'a Plane, world: &World<'a>) -> Vec<&'a str> {
    let facts = world.hosts.get(&turn.host).map(|host| &host.facts);
    let of_node =
        world.node(&turn.origin.cluster, &turn.origin.name).map(|node: &Node| &node.addresses);
    let addresses = of_node.or(facts.map(|facts| &facts.addresses)).into_iter().flatten();
    let advertised = plane.api_server_on(&turn.host).map(|server| &server.address);
    let all = addresses.chain(advertised).chain(facts.map(|facts| &facts.hostname));
    all.map(String::as_str).chain([turn.origin.name.as_str()]).collect()
}

impl References<'_> {
    /// What a person must repoint before the host can leave.
    pub fn obstacles(&self) -> Vec<String> {
        let settings = self.settings.iter().map(|reference| reference.setting.clone());
        // These follow once the settings that they go by have been mended.
        let stuck =
            self.dependants.iter().filter(|it| it.instead.is_none() && self.settings.is_empty());
        settings.chain(stuck.map(|it| format!("the server address of {}", it.node))).collect()
    }
}
