//! Resolving `nodes` to hosts, once, and putting them in order.

use std::collections::BTreeMap;

use crate::control_plane::ControlPlane;
use crate::finding::{Finding, refusal};
use crate::host::Distribution;
use crate::kube::Node;
use crate::lifecycle::{Action, Change, NodeIdentity, NodeOperation, Removal, Source};
use crate::node_patch::SavedNodeMetadata;
use crate::run::Run;
use crate::schedule::rank;
use crate::spec::{Method, NewAddress, Override, Role, Roles, RolloutSpec};
use crate::{ClusterName, HostId, NodeName, Observed, checks, text};

/// A Node, or for `Add` a host, that `nodes` may pick.
struct Candidate<'a> {
    host: HostId,
    name: NodeName,
    node: Option<&'a Node>,
    labels: &'a BTreeMap<String, String>,
    address: Option<&'a String>,
    /// A host that is not eligible can be picked only by its name, and not by a selector.
    eligible: bool,
    /// The operation that has taken it out of its cluster, and knows what it was there.
    taken_out_by: Option<&'a NodeOperation>,
}

impl Candidate<'_> {
    fn is_named(&self, name: &NodeName) -> bool {
        name.as_str().eq_ignore_ascii_case(self.name.as_str())
            || name.as_str() == self.host.as_str()
    }
}

pub(super) fn operations(
    spec: &RolloutSpec,
    edited: Option<&Run>,
    taken_out: &[&NodeOperation],
    observed: &Observed<'_>,
    findings: &mut Vec<Finding>,
) -> Vec<NodeOperation> {
    let plane = ControlPlane::of(&spec.cluster, observed);
    let mut candidates = candidates(spec, &plane, observed);
    if spec.method != Method::Add {
        candidates.extend(taken_out.iter().filter_map(|op| between_nodes(op, spec, observed)));
    }
    let earlier = edited.map_or(&[][..], |run| &run.operations);
    let begun = |is_it: &dyn Fn(&NodeOperation) -> bool| {
        edited.is_some_and(|run| run.operations.iter().any(|op| is_it(op) && !run.edit_reaches(op)))
    };
    let same_selection = edited.is_some_and(|run| {
        (&run.meta.spec.nodes, run.meta.spec.method) == (&spec.nodes, spec.method)
    });

    let picks = |candidate: &&Candidate<'_>| match (&spec.nodes.names, &spec.nodes.selector) {
        (None, None) if spec.method == Method::Replace => {
            change_for(spec, |name| candidate.is_named(name)).is_some()
        }
        _ if same_selection => earlier.iter().any(|op| op.host == candidate.host),
        _ if spec.nodes.pool.is_some() => observed
            .registry
            .machines
            .get(&candidate.host)
            .is_some_and(|it| it.pool == spec.nodes.pool),
        (Some(names), _) => names.iter().any(|name| candidate.is_named(name)),
        (None, selector) => {
            candidate.eligible
                && selector.as_ref().is_none_or(|selector| selector.matches(candidate.labels))
        }
    };
    let picked: Vec<_> = candidates
        .iter()
        .filter(picks)
        .filter(|candidate| !observed.registry.is_revoked(&candidate.host))
        .filter(|candidate| !begun(&|op| op.host == candidate.host))
        .collect();

    let what = if spec.method == Method::Add {
        "enrolled host".to_owned()
    } else {
        format!("Node in cluster {}", spec.cluster)
    };
    let unknown = |name: &&NodeName, among: &[&Candidate<'_>]| {
        !among.iter().any(|candidate| candidate.is_named(name))
            && !begun(&|op| op.answers_to(name.as_str()))
    };
    for name in spec.nodes.names.iter().flatten().filter(|name| unknown(name, &picked)) {
        let hint =
            text::hint(name.as_str(), candidates.iter().map(|candidate| candidate.name.as_str()));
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
            text::hint(name.as_str(), picked.iter().map(|candidate| candidate.name.as_str()));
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
    let mut operations: Vec<_> = picked
        .into_iter()
        .map(|candidate| (candidate, operation(candidate, spec, &plane, observed)))
        .collect();
    operations.sort_by_cached_key(|(candidate, op)| {
        // A member that is down goes first, since no other can go before it is back. The leader goes last, so that it moves only once.
        let member = plane.member_on(&op.host).map(|it| (it.error.is_none(), it.leader));
        (
            rank(op, upgrades, false),
            member.unwrap_or((true, false)),
            op.domain.clone(),
            place(candidate),
            candidate.name.clone(),
        )
    });
    let is_plain = |(_, op): &&mut (_, NodeOperation)| rank(op, upgrades, true) == 0;
    let (servers, canaries) = (
        operations.iter_mut().take_while(|it| !is_plain(it)).count(),
        operations.iter_mut().filter(is_plain).count().min(spec.canary.count),
    );
    operations[..servers + canaries].rotate_right(canaries);

    let mut operations: Vec<_> = operations.into_iter().map(|(_, op)| op).collect();
    if spec.method == Method::Replace {
        let spares = hosts(observed).collect::<Vec<_>>();
        operations = operations
            .into_iter()
            .flat_map(|old| {
                replacement(old, &spares, spec, &plane, observed).unwrap_or_else(|refused| {
                    findings.push(*refused);
                    Vec::new()
                })
            })
            .collect();
    }
    operations
}

fn change_for(spec: &RolloutSpec, is_named: impl Fn(&NodeName) -> bool) -> Option<&Override> {
    spec.overrides.iter().find(|(name, _)| is_named(name)).map(|(_, change)| change)
}

fn operation(
    candidate: &Candidate<'_>,
    spec: &RolloutSpec,
    plane: &ControlPlane,
    observed: &Observed<'_>,
) -> NodeOperation {
    let host = &candidate.host;
    let is_off = spec.confirmed_off.iter().any(|name| candidate.is_named(name));
    let action = match spec.method {
        Method::InPlace => Action::InPlace(Change::Steps),
        Method::Rejoin => Action::Rejoin(Change::Steps),
        Method::Add => Action::Add(Source::Enrolled),
        Method::Remove | Method::Replace if is_off => Action::Remove(Removal::ConfirmedOff),
        Method::Remove | Method::Replace => Action::Remove(Removal::Drained),
    };
    let change = change_for(spec, |name| candidate.is_named(name)).cloned().unwrap_or_default();
    let mut op = NodeOperation::new(host.clone(), action, &spec.cluster, &candidate.name);
    op.roles =
        candidate.taken_out_by.map_or_else(|| observed.roles(host, candidate.node), |it| it.roles);
    op.roles.etcd |= plane.member_on(host).is_some();
    op.nodeless = candidate.node.is_none() && candidate.taken_out_by.is_none();
    op.machine = observed.registry.machines.get(host).cloned().map(Box::new);
    op.hosts_coordinator = observed.hosts.get(host).is_some_and(|host| host.hosts_coordinator);
    op.from.address = candidate.address.and_then(|it| it.parse().ok()).map(NewAddress::Fixed);
    op.to = NodeIdentity {
        cluster: spec.move_to.as_ref().map_or(&spec.cluster, |target| &target.cluster).clone(),
        name: change.name.unwrap_or_else(|| candidate.name.clone()),
        address: change.address,
    };
    op.env = change.env;
    op.domain = spec.one_at_a_time_by.as_ref().and_then(|key| candidate.labels.get(key)).cloned();
    if spec.method != Method::Add {
        return op;
    }
    op.roles = Roles::from(&spec.roles[..]);
    op.nodeless = spec.roles == [Role::Etcd]
        && observed.distribution(&spec.cluster, None) == Distribution::Custom;
    let dedicated = (!op.roles.worker).then(|| SavedNodeMetadata::dedicated(&spec.cluster));
    op.with_metadata(dedicated)
}

/// The `Add` and then the `Remove`; for a host that is off, the other way round.
fn replacement(
    mut old: NodeOperation,
    spares: &[Candidate<'_>],
    spec: &RolloutSpec,
    plane: &ControlPlane,
    observed: &Observed<'_>,
) -> Result<Vec<NodeOperation>, Box<Finding>> {
    let node = &old.from.name;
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
            format!("set `overrides: {{{node}: {{replacement: HOST}}}}`"),
        ));
    };
    let spare = match spares
        .iter()
        .filter(|spare| spare.is_named(wanted) && spare.host != old.host)
        .collect::<Vec<_>>()[..]
    {
        [spare] => spare,
        [] => {
            let hint = text::hint(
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
    let inherited = inheritance(&spec.cluster, node, observed);
    let mut new = operation(spare, spec, plane, observed).with_metadata(inherited);
    new.action = Action::Add(Source::Enrolled);
    new.roles = old.roles;
    new.nodeless = old.nodeless;
    new.env = old.env.clone();
    new.domain = old.domain.clone();
    new.to =
        NodeIdentity { name: change.name.clone().unwrap_or_else(|| spare.name.clone()), ..old.to };
    old.to = NodeIdentity { address: None, ..old.from.clone() };
    let (first, mut second) = if old.action.is_confirmed_off() { (old, new) } else { (new, old) };
    second.after = Some(first.host.clone());
    Ok(vec![first, second])
}

/// A label that stands for the old host itself would lead pods to a host without their data.
/// Kubernetes' own labels, such as a zone, describe a place or a role, which the new host takes over.
fn inheritance(
    cluster: &ClusterName,
    name: &NodeName,
    observed: &Observed<'_>,
) -> Option<SavedNodeMetadata> {
    let mut metadata = SavedNodeMetadata::handed_down(cluster, observed.node(cluster, name)?);
    let volumes = checks::local_volumes(observed.clusters.get(cluster)?.snapshot, name);
    metadata.labels.retain(|key, value| {
        // A driver labels a node that has no volume yet, too.
        let is_a_drivers = key.contains('/') && value == name.as_str();
        let pins_data = volumes.iter().any(|volume| volume.pinned_by.contains(key));
        key.contains("kubernetes.io/") || !(is_a_drivers || pins_data)
    });
    Some(metadata)
}

fn hosts<'a>(observed: &Observed<'a>) -> impl Iterator<Item = Candidate<'a>> {
    observed.hosts.values().map(|host| Candidate {
        host: host.id.clone(),
        name: host.facts.hostname.to_lowercase().into(),
        node: None,
        labels: &host.labels,
        address: host.facts.addresses.first(),
        eligible: host.is_spare() && observed.node_of(&host.id).is_none(),
        taken_out_by: None,
    })
}

/// A node in the middle of a `Rejoin` has no Node, and is picked by the labels that were saved from it.
fn between_nodes<'a>(
    op: &'a NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'a>,
) -> Option<Candidate<'a>> {
    let has_a_node = observed.node_of(&op.host).is_some()
        || [&op.from, &op.to].iter().any(|it| observed.node(&it.cluster, &it.name).is_some());
    if op.method() != Method::Rejoin || op.from.cluster != spec.cluster || has_a_node {
        return None;
    }
    Some(Candidate {
        host: op.host.clone(),
        name: op.from.name.clone(),
        node: None,
        labels: &op.saved.metadata.as_ref()?.labels,
        address: observed.hosts.get(&op.host)?.facts.addresses.first(),
        eligible: true,
        taken_out_by: Some(op),
    })
}

fn candidates<'a>(
    spec: &RolloutSpec,
    plane: &ControlPlane,
    observed: &Observed<'a>,
) -> Vec<Candidate<'a>> {
    if spec.method == Method::Add {
        return hosts(observed).collect();
    }
    let of_node = |node: &'a Node| Candidate {
        host: observed.host_of(&spec.cluster, node),
        name: node.name.clone(),
        node: Some(node),
        labels: &node.labels,
        address: node.addresses.iter().find(|address| address.parse::<std::net::IpAddr>().is_ok()),
        eligible: true,
        taken_out_by: None,
    };
    // A selector for workers is usually the lack of a label, which these would match.
    let is_etcd_alone = |it: &Candidate<'_>| {
        plane.member_on(&it.host).is_some() && observed.node_of(&it.host).is_none() && !it.eligible
    };
    observed
        .nodes(&spec.cluster)
        .map(of_node)
        .chain(hosts(observed).filter(is_etcd_alone))
        .collect()
}
