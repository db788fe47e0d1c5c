//! Whether a new name, address or cluster is free to take, and what becomes of node-local data.

use std::collections::BTreeSet;

use super::PlannedVolume;
use crate::finding::{Check, Finding, refusal};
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
        if op.method().leaves() && (!op.action.is_confirmed_off() || op.has_driver()) {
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
        "install the right version in a step, and say `waive: [{{check: {}, object: {node}}}]`",
        Check::VersionSkew
    );
    (keeps_its_kubelet && ours != theirs && !waived)
        .then(|| refusal(&Check::VersionSkew.to_string(), node, message, remedy))
}

fn local_data(
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
    findings: &mut Vec<Finding>,
) -> Vec<PlannedVolume> {
    let node = &op.from.name;
    let Some(view) = observed.clusters.get(&op.from.cluster) else { return Vec::new() };
    let mut planned = Vec::new();
    for volume in checks::local_volumes(view.snapshot, node) {
        let (name, discarded) = (&volume.name, spec.discards(&volume.name));
        let decided = discarded || spec.keep.iter().any(|kept| kept.volume == *name);
        let mut refuse = |check, message: String, remedy: String| {
            findings.push(refusal(check, name, message, remedy))
        };
        let discard = format!("`discard: [{{volume: {name}}}]`");
        let keep = format!("`keep: [{{volume: {name}}}]`");
        if discarded && checks::is_system_directory(&volume.path) {
            refuse(
                "local-data",
                format!(
                    "volume {name} is {} on {node}, which holds more than a volume",
                    volume.path
                ),
                "take it out of `discard`".into(),
            );
        } else if !discarded && op.has_driver() && op.method() == Method::Remove {
            refuse(
                "local-data",
                format!("volume {name} would be deleted with the machine {node}"),
                format!("move its data, or give it up with {discard}"),
            );
        } else if !decided && spec.move_to.is_some() {
            refuse(
                "local-data",
                format!("volume {name} would go with {node} to the other cluster"),
                format!("say {keep} or {discard}"),
            );
        } else if !decided && spec.reinstalls() {
            refuse(
                "local-data",
                format!("reinstalling {node} may destroy volume {name}"),
                format!("say {keep} if its disk is spared, or {discard}"),
            );
        } else if !discarded
            && volume.pinned_to_name
            && op.to.name != *node
            && spec.move_to.is_none()
        {
            let message = format!(
                "volume {name} is tied to the name {node}, and renaming the node would strand it"
            );
            refuse(
                "stranded-volume",
                message,
                format!("keep the node's name, or give the data up with {discard}"),
            );
        }
        planned.push(PlannedVolume {
            host: op.host.clone(),
            node: node.clone(),
            name: volume.name,
            path: volume.path,
            discarded,
        });
    }
    planned
}
