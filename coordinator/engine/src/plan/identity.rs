//! Whether a new name, address or cluster is free to take, and what becomes of node-local data.

use std::collections::BTreeSet;

use super::PlannedVolume;
use crate::checks::LocalVolume;
use crate::finding::{Check, Finding, refusal, warning};
use crate::host::Distribution;
use crate::kube::Node;
use crate::lifecycle::{NodeIdentity, NodeOperation};
use crate::spec::{Method, NewAddress, RolloutSpec};
use crate::{Observed, checks, text};

pub(super) fn check(
    going: &[NodeOperation],
    spec: &RolloutSpec,
    is_partial: bool,
    observed: &Observed<'_>,
    findings: &mut Vec<Finding>,
) -> Vec<PlannedVolume> {
    let mut names = BTreeSet::new();
    let mut volumes = Vec::new();
    for op in going {
        if op.method().joins() && !op.nodeless {
            // A dead host is removed before its replacement joins, which may so take its name and address.
            let dead =
                op.after.as_ref().and_then(|host| going.iter().find(|other| other.host == *host));
            let own =
                if op.method() == Method::Rejoin { Some(op) } else { dead }.map(|it| &it.from);
            findings.extend(name_is_free(op, own, names.insert(&op.to.name), observed));
            findings.extend(address_is_free(op, own, observed));
            findings.extend(version_suits(op, spec, observed));
        }
        let is_left_alone =
            op.action.is_confirmed_off() && !op.has_driver() && !is_replaced(op, spec);
        if op.method().leaves() && !is_left_alone {
            volumes.extend(local_data(op, spec, observed, findings));
        }
    }
    // In an edit or a pool's change, a volume may belong to a node that is not among these.
    if is_partial {
        return volumes;
    }
    for named in spec.keep.iter().chain(&spec.discard) {
        if !volumes.iter().any(|volume| volume.name == named.volume) {
            let hint = text::hint(&named.volume, volumes.iter().map(|volume| volume.name.as_str()));
            let message = format!("no selected node has a local volume {}{hint}", named.volume);
            findings.push(refusal(
                "no-such-volume",
                &named.volume,
                message,
                "name it as `noderoll plan` lists it",
            ));
        }
    }
    volumes
}

fn name_is_free(
    op: &NodeOperation,
    own: Option<&NodeIdentity>,
    first_to_want_it: bool,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let (node, to) = (&op.from.name, &op.to);
    let keeps_its_own = own.is_some_and(|own| (&to.cluster, &to.name) == (&own.cluster, &own.name));
    let taken =
        !first_to_want_it || !keeps_its_own && observed.node(&to.cluster, &to.name).is_some();
    let remedy = format!("give it another under `overrides: {{{node}: {{name: NAME}}}}`");
    if !crate::spec::is_node_name(to.name.as_str()) {
        return Some(refusal(
            "node-name",
            node,
            format!("the hostname {} cannot name a Node", to.name),
            remedy,
        ));
    }
    taken.then(|| {
        refusal(
            "node-name",
            node,
            format!("the name {} is taken in cluster {}", to.name, to.cluster),
            remedy,
        )
    })
}

fn address_is_free(
    op: &NodeOperation,
    own: Option<&NodeIdentity>,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let Some(NewAddress::Fixed(wanted)) = op.to.address else { return None };
    let mut nodes = observed.clusters.get(&op.to.cluster)?.snapshot.nodes.values();
    let holder = nodes.find(|node| {
        own.is_none_or(|own| own.name != node.name)
            && node.addresses.iter().any(|address| address.parse() == Ok(wanted))
    })?;
    Some(refusal(
        "node-address",
        &op.from.name,
        format!("Node {} has the address {wanted}", holder.name),
        "choose a free address",
    ))
}

/// A host that moves keeps its kubelet, unless it gets another distribution's or a peer's.
fn version_suits(
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let (node, target) = (&op.from.name, &spec.move_to.as_ref()?.cluster);
    let keeps_its_kubelet =
        [op.saved.distribution, observed.distribution(target, None)] == [Distribution::Kubeadm; 2];
    let waived = spec.waives(Check::VersionSkew, node.as_str());
    let ours = observed.node(&op.from.cluster, node)?.minor_version()?;
    let theirs = observed.nodes(target).filter_map(Node::minor_version).max()?;
    let message = format!(
        "{node} has Kubernetes 1.{ours}, and kubeadm cannot join that to cluster {target}, which has 1.{theirs}"
    );
    let remedy = format!(
        "install the right version in a step, and set `waive: [{{check: {}, object: {node}}}]`",
        Check::VersionSkew
    );
    (keeps_its_kubelet && ours != theirs && !waived)
        .then(|| refusal(&Check::VersionSkew.to_string(), node, message, remedy))
}

fn is_replaced(op: &NodeOperation, spec: &RolloutSpec) -> bool {
    spec.method == Method::Replace && op.action.is_selected()
}

fn local_data(
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
    findings: &mut Vec<Finding>,
) -> Vec<PlannedVolume> {
    let node = &op.from.name;
    let Some(view) = observed.clusters.get(&op.from.cluster) else { return Vec::new() };
    let volumes = checks::local_volumes(view.snapshot, node);
    for volume in &volumes {
        findings.extend(if spec.discards(&volume.name) {
            can_be_discarded(volume, &volumes, op, spec)
        } else {
            can_be_kept(volume, op, spec)
        });
    }
    let planned = |volume: LocalVolume| PlannedVolume {
        host: op.host.clone(),
        node: node.clone(),
        path: volume.path.known().unwrap_or_default().to_owned(),
        discarded: spec.discards(&volume.name),
        name: volume.name,
    };
    volumes.into_iter().map(planned).collect()
}

fn can_be_discarded(
    volume: &LocalVolume,
    all: &[LocalVolume],
    op: &NodeOperation,
    spec: &RolloutSpec,
) -> Option<Finding> {
    let (name, node) = (&volume.name, &op.from.name);
    let Some(path) = volume.path.known().filter(|_| !op.action.is_confirmed_off()) else {
        let message =
            format!("volume {name} is under `discard`, but noderoll cannot erase it from {node}");
        let remedy = "delete its claim and PersistentVolume, or wipe the disk";
        let loses_its_machine = op.has_driver() && op.method() == Method::Remove;
        return (!loses_its_machine).then(|| warning("local-data", name, message, remedy));
    };
    if checks::is_system_directory(path) {
        let message = format!("volume {name} is {path} on {node}, which holds more than a volume");
        return Some(refusal("local-data", name, message, "take it out of `discard`"));
    }
    let kept = &all.iter().find(|other| other.path.is(path) && !spec.discards(&other.name))?.name;
    let message = format!(
        "volumes {name} and {kept} are both {path} on {node}, and only {name} is under `discard`"
    );
    Some(refusal("local-data", name, message, "discard both, or neither"))
}

fn can_be_kept(volume: &LocalVolume, op: &NodeOperation, spec: &RolloutSpec) -> Option<Finding> {
    let (name, node) = (&volume.name, &op.from.name);
    let refuse =
        |message: String, remedy: String| Some(refusal("local-data", name, message, remedy));
    let is_unsaid = !spec.keep.iter().any(|kept| kept.volume == *name);
    let is_renamed = op.to.name != *node && spec.move_to.is_none();
    let discard = format!("`discard: [{{volume: {name}}}]`");
    let keep = format!("`keep: [{{volume: {name}}}]`");
    if op.has_driver() && op.method() == Method::Remove {
        refuse(
            format!("volume {name} would be deleted with the machine {node}"),
            format!("move its data, or accept its loss with {discard}"),
        )
    } else if is_unsaid && spec.move_to.is_some() {
        refuse(
            format!("volume {name} would go with {node} to the other cluster"),
            format!("set {keep} or {discard}"),
        )
    } else if is_unsaid && spec.reinstalls() {
        refuse(
            format!("reinstalling {node} may destroy volume {name}"),
            format!("set {keep} if its disk is not wiped, or {discard}"),
        )
    } else if is_unsaid && volume.pinned_to_node && is_replaced(op, spec) {
        refuse(
            format!("volume {name} would stay on {node}, and its replacement would not have it"),
            format!("move its data, set {keep} to leave it there, or {discard}"),
        )
    } else if is_renamed && volume.pinned_to_name {
        Some(refusal(
            "stranded-volume",
            name,
            format!(
                "volume {name} is tied to the name {node}, and renaming the node would strand it"
            ),
            format!("keep the node's name, or accept the loss of the data with {discard}"),
        ))
    } else if is_renamed && is_unsaid && volume.path.known().is_none() {
        refuse(
            format!("the driver of volume {name} may not know {node} under a new name"),
            format!("set {keep} if it goes by a label that you set, or {discard}"),
        )
    } else {
        None
    }
}
