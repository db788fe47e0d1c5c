//! What would stand in the way of the plan's drains, with the nodes that it adds or gives back imagined in place.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use crate::checks::Fate;
use crate::drain::Undrainable;
use crate::finding::{Check, Finding, Severity, refusal};
use crate::kube::Node;
use crate::lifecycle::{NodeOperation, OutcomeKind, Task};
use crate::run::Run;
use crate::spec::{Method, Step, StepKind};
use crate::{ClusterName, NodeName, Observed, checks, node_patch};

pub(super) fn check(
    going: &[NodeOperation],
    waves: &[Vec<NodeName>],
    draft: &Run,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Vec<Finding> {
    let spec = &draft.meta.spec;
    let Some(view) = observed.clusters.get(&spec.cluster) else { return Vec::new() };
    if spec.method == Method::Add {
        return Vec::new();
    }
    if spec.drain.enabled == Some(false) {
        return without_a_drain(draft).into_iter().collect();
    }
    let nodes: Vec<&NodeName> = going
        .iter()
        .filter(|op| !op.action.is_confirmed_off() && op.method() != Method::Add)
        .map(|op| &op.from.name)
        .collect();
    let fate = match spec.method {
        _ if spec.move_to.is_some() || draft.meta.is_pool_change() => Fate::Leave,
        Method::Remove => Fate::Leave,
        Method::Replace => Fate::AreReplaced,
        Method::InPlace | Method::Rejoin | Method::Add => Fate::Return,
    };
    // A template's nodes are taken to be as large as an old one.
    let mut snapshot = Cow::Borrowed(view.snapshot);
    let model = nodes.first().and_then(|name| view.snapshot.nodes.get(*name));
    for op in going.iter().filter(|op| op.action.provisions()) {
        if let Some((given, model)) = op.saved.metadata.as_ref().zip(model) {
            snapshot.to_mut().nodes.insert(op.to.name.clone(), given.imagine(&op.to.name, model));
        }
    }
    for node in given_back(&spec.cluster, runs, observed) {
        snapshot.to_mut().nodes.insert(node.name.clone(), node);
    }
    let policy = observed.drain_policy(&spec.cluster, spec);
    let mut findings = checks::findings(
        &snapshot,
        &checks::Scope {
            waves: out_together(&nodes, waves),
            policy: &policy,
            fate,
            has_gate: !spec.gates.is_empty(),
            now: observed.now,
        },
    );
    // The other behaviours go on past a node that will not drain. One whose pods fit nowhere, or come back, drains all too well.
    if policy.undrainable_node_behavior != Undrainable::Schedule {
        let drain_well = [Check::FitsNowhere, Check::ToleratesCordon].map(|it| it.to_string());
        let stops_the_drain = |finding: &&mut Finding| !drain_well.contains(&finding.check);
        findings
            .iter_mut()
            .filter(stops_the_drain)
            .for_each(|finding| finding.severity = Severity::Warning);
    }
    findings
}

/// Pods outlive only a change that leaves the host running, and in its cluster.
fn without_a_drain(draft: &Run) -> Option<Finding> {
    let spec = &draft.meta.spec;
    let is_outlived = |step: &&Step| {
        matches!(step.kind, StepKind::Run { .. } | StepKind::BuiltIn(_) | StepKind::Manual(_))
    };
    let cause = match spec.steps.iter().chain(&spec.undo).find(|step| !is_outlived(step)) {
        _ if spec.method != Method::InPlace => format!("`method: {}`", spec.method),
        None if !spec.max_surge.is_zero() => "the removal of the surge nodes".to_owned(),
        step => step?.to_string(),
    };
    let message = format!("{cause} would stop pods that were not drained");
    Some(refusal("drain-disabled", &draft.meta.name, message, "leave `drain.enabled: false` out"))
}

/// A node that no wave has, since it waits for a person, goes by itself.
fn out_together<'a>(nodes: &[&'a NodeName], waves: &'a [Vec<NodeName>]) -> Vec<Vec<&'a NodeName>> {
    let mut left: HashSet<_> = nodes.iter().copied().collect();
    let mut together: Vec<Vec<_>> =
        waves.iter().map(|wave| wave.iter().filter(|node| left.remove(node)).collect()).collect();
    together.extend(nodes.iter().filter(|node| left.contains(*node)).map(|node| vec![*node]));
    together
}

/// The nodes that an aborted run has cordoned or tainted, and not changed, as they are about to be again.
fn given_back(cluster: &ClusterName, runs: &[Run], observed: &Observed<'_>) -> Vec<Node> {
    // A later run has the last word on a host.
    let operations = runs.iter().flat_map(|run| &run.operations);
    let newest: HashMap<_, _> = operations.map(|op| (&op.host, op)).collect();
    let cancelled =
        newest.into_values().filter(|op| op.outcome_kind() == Some(OutcomeKind::Cancelled));
    let mut nodes = Vec::new();
    for op in cancelled {
        let Some((_, node)) = observed.node_of(&op.host).filter(|(its, _)| *its == cluster) else {
            continue;
        };
        let uncordons = op.tasks().contains(&Task::Uncordon);
        if uncordons || node_patch::is_retiring(node) {
            nodes.push(node_patch::imagine_given_back(node, uncordons));
        }
    }
    nodes
}
