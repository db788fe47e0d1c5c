//! Whether the nodes have the label by which `oneAtATimeBy` is to keep them apart.

use std::collections::BTreeSet;

use crate::finding::{Finding, refusal, warning};
use crate::kube::Labels;
use crate::lifecycle::NodeOperation;
use crate::spec::{Method, RolloutSpec};
use crate::{Observed, text};

const CHECK: &str = "no-such-label";

/// With `is_partial`, these are only some of the nodes that the label is meant for, so any in the cluster may show it.
pub(super) fn check(
    going: &[NodeOperation],
    spec: &RolloutSpec,
    is_partial: bool,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let key = spec.one_at_a_time_by.as_ref()?;
    // A replacement is in the domain of the node that it replaces.
    let is_selected = |op: &&NodeOperation| {
        op.action.is_paced() && (op.method() == Method::Add) == (spec.method == Method::Add)
    };
    let selected: Vec<_> = going.iter().filter(is_selected).collect();
    let lacking: Vec<_> =
        selected.iter().filter(|op| op.domain.is_none()).map(|op| op.from.name.clone()).collect();
    if lacking.is_empty() {
        return None;
    }
    let own = selected.iter().filter_map(|op| labels_of(op, observed));
    let others = observed.nodes(&spec.cluster).filter(|_| is_partial).map(|node| &node.labels);
    let known: BTreeSet<_> = own.chain(others).flat_map(Labels::keys).map(String::as_str).collect();
    if lacking.len() < selected.len() || known.contains(key.as_str()) {
        let message = format!(
            "nodes without the label {key} of `oneAtATimeBy` will be changed one at a time: {}",
            text::some_of(&lacking)
        );
        let finding = warning(
            CHECK,
            key,
            message,
            "label them, so that they are changed together with their peers",
        );
        return Some(Finding { nodes: lacking, ..finding });
    }
    let hint = nearest(key, &known).map(|near| format!("; did you mean {near}?"));
    let message = format!(
        "no selected node has the label {key} of `oneAtATimeBy`{}",
        hint.unwrap_or_default()
    );
    Some(refusal(CHECK, key, message, "name a label that the nodes have, or give them this one"))
}

fn labels_of<'a>(op: &NodeOperation, observed: &Observed<'a>) -> Option<&'a Labels> {
    let node =
        observed.node(&op.from.cluster, &op.from.name).filter(|_| op.method() != Method::Add);
    node.map(|node| &node.labels).or_else(|| Some(&observed.hosts.get(&op.host)?.labels))
}

/// People leave the prefix out, or write an old one, so the names after it are compared first.
fn nearest<'a>(key: &'a str, known: &BTreeSet<&'a str>) -> Option<&'a str> {
    let name = |key: &'a str| key.rsplit('/').next().unwrap_or(key);
    let near = text::nearest(name(key), known.iter().map(|key| name(key)));
    let namesakes = || known.iter().copied().filter(|key| Some(name(key)) == near);
    text::nearest(key, namesakes())
        .or_else(|| namesakes().min_by_key(|key| key.len()))
        .or_else(|| text::nearest(key, known.iter().copied()))
}
