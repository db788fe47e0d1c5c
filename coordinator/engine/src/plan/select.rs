//! Resolving `nodes` to hosts, once, and putting them in order.

use std::collections::BTreeMap;

use super::refusal;
use crate::checks::Finding;
use crate::cluster::Node;
use crate::host::Host;
use crate::rollout::{Direction, Identity, Rollout, Turn, itinerary};
use crate::spec::{Method, NewAddress, RolloutSpec};
use crate::{HostId, NodeName, World, suggest};

/// A Node, or for `Add` a host, that `nodes` may pick.
struct Candidate<'a> {
    host: HostId,
    name: NodeName,
    labels: &'a BTreeMap<String, String>,
    address: Option<&'a String>,
    /// False for a host that only its name can pick, to be told why it cannot be added.
    eligible: bool,
}

pub(super) fn turns(
    spec: &RolloutSpec,
    edited: Option<&Rollout>,
    world: &World<'_>,
    findings: &mut Vec<Finding>,
) -> Vec<Turn> {
    let candidates = candidates(spec, world);
    let earlier = edited.map_or(&[][..], |rollout| &rollout.turns);
    let begun = |is_it: &dyn Fn(&Turn) -> bool| {
        earlier.iter().any(|turn| !turn.is_untouched() && is_it(turn))
    };
    let same_selection = edited.is_some_and(|rollout| {
        (&rollout.header.spec.nodes, rollout.header.spec.method) == (&spec.nodes, spec.method)
    });
    let is_named = |candidate: &Candidate<'_>, name: &NodeName| {
        name.as_str().eq_ignore_ascii_case(candidate.name.as_str())
            || name.as_str() == candidate.host.as_str()
    };
    let picks = |candidate: &&Candidate<'_>| match (&spec.nodes.names, &spec.nodes.selector) {
        _ if same_selection => earlier.iter().any(|turn| turn.host == candidate.host),
        (Some(names), _) => names.iter().any(|name| is_named(candidate, name)),
        (None, selector) => {
            candidate.eligible
                && selector.as_ref().is_none_or(|selector| selector.matches(candidate.labels))
        }
    };
    let mut picked: Vec<_> = candidates
        .iter()
        .filter(picks)
        .filter(|candidate| !begun(&|turn| turn.host == candidate.host))
        .collect();

    let what = if spec.method == Method::Add {
        "enrolled host".to_owned()
    } else {
        format!("Node in cluster {}", spec.cluster)
    };
    let unknown = |name: &&NodeName, among: &[&Candidate<'_>]| {
        !among.iter().any(|candidate| is_named(candidate, name))
            && !begun(&|turn| turn.answers_to(name.as_str()))
    };
    for name in spec.nodes.names.iter().flatten().filter(|name| unknown(name, &picked)) {
        let hint = suggest::hint(
            name.as_str(),
            candidates.iter().map(|candidate| candidate.name.as_str()),
        );
        findings.push(refusal(
            "no-such-node",
            name,
            format!("there is no {what} named {name}{hint}"),
            "see `noderoll get hosts`",
        ));
    }
    for name in
        spec.overrides.keys().chain(&spec.confirmed_off).filter(|name| unknown(name, &picked))
    {
        let hint =
            suggest::hint(name.as_str(), picked.iter().map(|candidate| candidate.name.as_str()));
        let message = format!(
            "{name} is under `overrides` or `confirmedOff`, but `nodes` does not select it{hint}"
        );
        findings.push(refusal(
            "not-selected",
            name,
            message,
            "use the name that the node has now, and select it",
        ));
    }
    if picked.is_empty() && earlier.is_empty() && spec.nodes.names.is_none() {
        let selector =
            spec.nodes.selector.as_ref().map_or_else(|| "nodes".to_owned(), ToString::to_string);
        let what =
            if spec.method == Method::Add { "enrolled host outside a cluster" } else { &what };
        findings.push(refusal(
            "nothing-selected",
            &selector,
            format!("the selector matches no {what}"),
            "see `noderoll get hosts` and `kubectl get nodes --show-labels`",
        ));
    }

    let domain = |candidate: &Candidate<'_>| {
        spec.one_at_a_time_by.as_ref().and_then(|label| candidate.labels.get(label)).cloned()
    };
    let place = |candidate: &Candidate<'_>| {
        spec.nodes.names.iter().flatten().position(|name| is_named(candidate, name))
    };
    picked.sort_by_cached_key(|candidate| {
        (domain(candidate), place(candidate), candidate.name.clone())
    });
    let turn = |candidate: &Candidate<'_>| {
        let change = spec
            .overrides
            .iter()
            .find(|(name, _)| is_named(candidate, name))
            .map(|(_, change)| change.clone())
            .unwrap_or_default();
        let confirmed_off = spec.confirmed_off.iter().any(|name| is_named(candidate, name));
        let address =
            candidate.address.and_then(|address| address.parse().ok()).map(NewAddress::Fixed);
        Turn {
            host: candidate.host.clone(),
            origin: Identity {
                cluster: spec.cluster.clone(),
                name: candidate.name.clone(),
                address,
            },
            goal: Identity {
                cluster: spec
                    .move_to
                    .as_ref()
                    .map_or(&spec.cluster, |target| &target.cluster)
                    .clone(),
                name: change.name.unwrap_or_else(|| candidate.name.clone()),
                address: change.address,
            },
            env: change.env,
            domain: domain(candidate),
            confirmed_off,
            todo: itinerary(spec, Direction::Forward, confirmed_off),
            ..Turn::default()
        }
    };
    picked.into_iter().map(turn).collect()
}

fn candidates<'a>(spec: &RolloutSpec, world: &World<'a>) -> Vec<Candidate<'a>> {
    let of_host = |host: &'a Host| Candidate {
        host: host.id.clone(),
        name: host.facts.hostname.to_lowercase().into(),
        labels: &host.labels,
        address: host.facts.addresses.first(),
        eligible: host.is_spare() && world.node_of(&host.id).is_none(),
    };
    let of_node = |node: &'a Node| Candidate {
        host: world.host_of(&spec.cluster, node),
        name: node.name.clone(),
        labels: &node.labels,
        address: node.addresses.iter().find(|address| address.parse::<std::net::IpAddr>().is_ok()),
        eligible: true,
    };
    if spec.method == Method::Add {
        return world.hosts.values().map(of_host).collect();
    }
    world
        .clusters
        .get(&spec.cluster)
        .into_iter()
        .flat_map(|view| view.snapshot.nodes.values())
        .map(of_node)
        .collect()
}
