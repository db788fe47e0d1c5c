//! Resolving `nodes` to hosts, once, and putting them in order.

use std::collections::BTreeMap;

use super::refusal;
use crate::checks::Finding;
use crate::cluster::Node;
use crate::host::Distribution;
use crate::imprint::Carried;
use crate::rollout::{Identity, Rollout, Turn};
use crate::servers::{Plane, Role, Roles};
use crate::spec::{Method, NewAddress, Override, RolloutSpec};
use crate::{HostId, NodeName, World, suggest};

/// A Node, or for `Add` a host, that `nodes` may pick.
struct Candidate<'a> {
    host: HostId,
    name: NodeName,
    node: Option<&'a Node>,
    labels: &'a BTreeMap<String, String>,
    address: Option<&'a String>,
    /// False for a host that only its name can pick.
    eligible: bool,
    /// The turn that has taken it out of its cluster, and knows what it was there.
    taken_out_by: Option<&'a Turn>,
}

impl Candidate<'_> {
    fn is_named(&self, name: &NodeName) -> bool {
        name.as_str().eq_ignore_ascii_case(self.name.as_str())
            || name.as_str() == self.host.as_str()
    }
}

pub(super) fn turns(
    spec: &RolloutSpec,
    edited: Option<&Rollout>,
    taken_out: &[&Turn],
    world: &World<'_>,
    findings: &mut Vec<Finding>,
) -> Vec<Turn> {
    let plane = Plane::of(&spec.cluster, world);
    let mut candidates = candidates(spec, &plane, world);
    if spec.method != Method::Add {
        candidates.extend(taken_out.iter().filter_map(|turn| between_nodes(turn, spec, world)));
    }
    let earlier = edited.map_or(&[][..], |rollout| &rollout.turns);
    let begun = |is_it: &dyn Fn(&Turn) -> bool| {
        edited.is_some_and(|rollout| {
            rollout.turns.iter().any(|turn| is_it(turn) && !rollout.edit_reaches(turn))
        })
    };
    let same_selection = edited.is_some_and(|rollout| {
        (&rollout.header.spec.nodes, rollout.header.spec.method) == (&spec.nodes, spec.method)
    });

    let picks = |candidate: &&Candidate<'_>| match (&spec.nodes.names, &spec.nodes.selector) {
        (None, None) if spec.method == Method::Replace => {
            change_for(spec, |name| candidate.is_named(name)).is_some()
        }
        _ if same_selection => earlier.iter().any(|turn| turn.host == candidate.host),
        _ if spec.nodes.pool.is_some() => {
            world.estate.machines.get(&candidate.host).is_some_and(|it| it.pool == spec.nodes.pool)
        }
        (Some(names), _) => names.iter().any(|name| candidate.is_named(name)),
        (None, selector) => {
            candidate.eligible
                && selector.as_ref().is_none_or(|selector| selector.matches(candidate.labels))
        }
    };
    let picked: Vec<_> = candidates
        .iter()
        .filter(picks)
        .filter(|candidate| !world.estate.is_revoked(&candidate.host))
        .filter(|candidate| !begun(&|turn| turn.host == candidate.host))
        .collect();

    let what = if spec.method == Method::Add {
        "enrolled host".to_owned()
    } else {
        format!("Node in cluster {}", spec.cluster)
    };
    let unknown = |name: &&NodeName, among: &[&Candidate<'_>]| {
        !among.iter().any(|candidate| candidate.is_named(name))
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
        let selector = spec
            .nodes
            .selector
            .as_ref()
            .map(ToString::to_string)
            .or(spec.nodes.pool.as_ref().map(ToString::to_string))
            .unwrap_or("nodes".into());
        let what =
            if spec.method == Method::Add { "enrolled host outside a cluster" } else { &what };
        findings.push(refusal(
            "nothing-selected",
            &selector,
            format!("the selector matches no {what}"),
            "see `noderoll get hosts` and `kubectl get nodes --show-labels`",
        ));
    }

    let place = |candidate: &Candidate<'_>| {
        spec.nodes.names.iter().flatten().position(|name| candidate.is_named(name))
    };
    let upgrades = spec.kubernetes_version.is_some();
    let mut turns: Vec<_> = picked
        .into_iter()
        .map(|candidate| (candidate, turn(candidate, spec, &plane, world)))
        .collect();
    turns.sort_by_cached_key(|(candidate, turn)| {
        // A member that is down must be mended before another can go, and the leader need then move only once.
        let member = plane.member_on(&turn.host).map(|it| (it.trouble.is_none(), it.leader));
        (
            turn.rank(upgrades, false),
            member.unwrap_or((true, false)),
            turn.domain.clone(),
            place(candidate),
            candidate.name.clone(),
        )
    });
    let is_plain = |(_, turn): &&mut (_, Turn)| turn.rank(upgrades, true) == 0;
    let (servers, canaries) = (
        turns.iter_mut().take_while(|it| !is_plain(it)).count(),
        turns.iter_mut().filter(is_plain).count().min(spec.canary.count),
    );
    turns[..servers + canaries].rotate_right(canaries);

    let mut turns: Vec<_> = turns.into_iter().map(|(_, turn)| turn).collect();
    if spec.method == Method::Replace {
        let spares = hosts(world).collect::<Vec<_>>();
        turns = turns
            .into_iter()
            .flat_map(|old| {
                replacement(old, &spares, spec, &plane, world).unwrap_or_else(|refused| {
                    findings.push(*refused);
                    Vec::new()
                })
            })
            .collect();
    }
    turns
}

fn change_for(spec: &RolloutSpec, is_named: impl Fn(&NodeName) -> bool) -> Option<&Override> {
    spec.overrides.iter().find(|(name, _)| is_named(name)).map(|(_, change)| change)
}

fn turn(candidate: &Candidate<'_>, spec: &RolloutSpec, plane: &Plane, world: &World<'_>) -> Turn {
    let change = change_for(spec, |name| candidate.is_named(name)).cloned().unwrap_or_default();
    let address = candidate.address.and_then(|address| address.parse().ok()).map(NewAddress::Fixed);
    let mut roles = match candidate.taken_out_by {
        Some(other) => other.roles,
        None => world.roles(&candidate.host, candidate.node),
    };
    roles.etcd |= plane.member_on(&candidate.host).is_some();
    let mut turn = Turn {
        host: candidate.host.clone(),
        method: spec.method,
        roles,
        nodeless: candidate.node.is_none() && candidate.taken_out_by.is_none(),
        machine: world.estate.machines.get(&candidate.host).cloned(),
        hosts_coordinator: world
            .hosts
            .get(&candidate.host)
            .is_some_and(|host| host.hosts_coordinator),
        origin: Identity { cluster: spec.cluster.clone(), name: candidate.name.clone(), address },
        goal: Identity {
            cluster: spec.move_to.as_ref().map_or(&spec.cluster, |target| &target.cluster).clone(),
            name: change.name.unwrap_or_else(|| candidate.name.clone()),
            address: change.address,
        },
        env: change.env,
        domain: spec
            .one_at_a_time_by
            .as_ref()
            .and_then(|label| candidate.labels.get(label))
            .cloned(),
        confirmed_off: spec.confirmed_off.iter().any(|name| candidate.is_named(name)),
        ..Turn::default()
    };
    if spec.method == Method::Add {
        turn.roles = Roles::from(&spec.roles[..]);
        turn.nodeless = spec.roles == [Role::Etcd]
            && world.distribution(&spec.cluster, None) == Distribution::Custom;
        turn.memory.carried = (!turn.roles.worker).then(|| Carried::dedicated(&spec.cluster));
    }
    turn
}

/// The `Add` and then the `Remove`; for a host that is off, the other way round.
fn replacement(
    old: Turn,
    spares: &[Candidate<'_>],
    spec: &RolloutSpec,
    plane: &Plane,
    world: &World<'_>,
) -> Result<Vec<Turn>, Box<Finding>> {
    let node = &old.origin.name;
    let refuse =
        |message: String, remedy: String| Box::new(refusal("replacement", node, message, remedy));
    let change = change_for(spec, |name| {
        name.as_str().eq_ignore_ascii_case(node.as_str()) || name.as_str() == old.host.as_str()
    });
    let Some((change, wanted)) =
        change.and_then(|change| Some((change, change.replacement.as_ref()?)))
    else {
        return Err(refuse(
            format!("{node} has no replacement"),
            format!("say `overrides: {{{node}: {{replacement: HOST}}}}`"),
        ));
    };
    let spare = match spares
        .iter()
        .filter(|spare| spare.is_named(wanted) && spare.host != old.host)
        .collect::<Vec<_>>()[..]
    {
        [spare] => spare,
        [] => {
            let hint = suggest::hint(
                wanted.as_str(),
                spares.iter().filter(|it| it.eligible).map(|it| it.name.as_str()),
            );
            return Err(refuse(
                format!("there is no enrolled host named {wanted}{hint}"),
                "see `noderoll get hosts`".into(),
            ));
        }
        _ => {
            return Err(refuse(
                format!("several hosts are named {wanted}"),
                "give the id from `noderoll get hosts`".into(),
            ));
        }
    };
    let mut new = Turn {
        method: Method::Add,
        roles: old.roles,
        nodeless: old.nodeless,
        env: old.env.clone(),
        domain: old.domain.clone(),
        confirmed_off: false,
        ..turn(spare, spec, plane, world)
    };
    new.goal = Identity {
        name: change.name.clone().unwrap_or_else(|| spare.name.clone()),
        ..old.goal.clone()
    };
    new.memory.carried =
        world.node(&spec.cluster, node).map(|node| Carried::handed_down(&spec.cluster, node));
    let old = Turn {
        method: Method::Remove,
        goal: Identity { address: None, ..old.origin.clone() },
        ..old
    };
    let (first, second) = if old.confirmed_off { (old, new) } else { (new, old) };
    let after = Some(first.host.clone());
    Ok(vec![first, Turn { after, ..second }])
}

fn hosts<'a>(world: &World<'a>) -> impl Iterator<Item = Candidate<'a>> {
    world.hosts.values().map(|host| Candidate {
        host: host.id.clone(),
        name: host.facts.hostname.to_lowercase().into(),
        node: None,
        labels: &host.labels,
        address: host.facts.addresses.first(),
        eligible: host.is_spare() && world.node_of(&host.id).is_none(),
        taken_out_by: None,
    })
}

/// A node in the middle of a `Rejoin` has no Node, and is picked by the labels that were saved from it.
fn between_nodes<'a>(
    turn: &'a Turn,
    spec: &RolloutSpec,
    world: &World<'a>,
) -> Option<Candidate<'a>> {
    let has_a_node = world.node_of(&turn.host).is_some()
        || [&turn.origin, &turn.goal].iter().any(|it| world.node(&it.cluster, &it.name).is_some());
    if turn.method != Method::Rejoin || turn.origin.cluster != spec.cluster || has_a_node {
        return None;
    }
    Some(Candidate {
        host: turn.host.clone(),
        name: turn.origin.name.clone(),
        node: None,
        labels: turn.memory.carried.as_ref()?.labels(),
        address: world.hosts.get(&turn.host)?.facts.addresses.first(),
        eligible: true,
        taken_out_by: Some(turn),
    })
}

fn candidates<'a>(spec: &RolloutSpec, plane: &Plane, world: &World<'a>) -> Vec<Candidate<'a>> {
    if spec.method == Method::Add {
        return hosts(world).collect();
    }
    let of_node = |node: &'a Node| Candidate {
        host: world.host_of(&spec.cluster, node),
        name: node.name.clone(),
        node: Some(node),
        labels: &node.labels,
        address: node.addresses.iter().find(|address| address.parse::<std::net::IpAddr>().is_ok()),
        eligible: true,
        taken_out_by: None,
    };
    let nodes =
        world.clusters.get(&spec.cluster).into_iter().flat_map(|view| view.snapshot.nodes.values());
    // A selector for workers is usually the lack of a label, which these would match.
    let is_etcd_alone = |it: &Candidate<'_>| {
        plane.member_on(&it.host).is_some() && world.node_of(&it.host).is_none() && !it.eligible
    };
    nodes.map(of_node).chain(hosts(world).filter(is_etcd_alone)).collect()
}
