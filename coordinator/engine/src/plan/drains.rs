//! What would stand in the way of the plan's drains, with the nodes that it adds or gives back imagined in place.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::checks::{self, Check, Finding, Severity};
use crate::cluster::Node;
use crate::drain::Undrainable;
use crate::rollout::{Part, Rollout, Task, Turn, Verdict};
use crate::spec::Method;
use crate::{ClusterName, NodeName, World, imprint};

pub(super) fn check(
    going: &[Turn],
    draft: &Rollout,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Vec<Finding> {
    let spec = &draft.header.spec;
    let Some(view) = world.clusters.get(&spec.cluster).filter(|_| spec.method != Method::Add)
    else {
        return Vec::new();
    };
    let nodes: Vec<NodeName> = going
        .iter()
        .filter(|turn| !turn.confirmed_off && turn.method != Method::Add)
        .map(|turn| turn.origin.name.clone())
        .collect();
    // A replacement has the labels and taints of the node that it replaces.
    let nodes_return =
        spec.method != Method::Remove && spec.move_to.is_none() && draft.header.pool.is_none();
    // A template's nodes are taken to be as large as an old one.
    let (mut snapshot, model) = (
        Cow::Borrowed(view.snapshot),
        nodes.first().and_then(|name| view.snapshot.nodes.get(name)),
    );
    for (turn, model) in
        going.iter().filter(|turn| turn.part == Part::Supply).zip(model.into_iter().cycle())
    {
        let imagined = turn
            .memory
            .carried
            .iter()
            .map(|given| (turn.goal.name.clone(), given.imagine(&turn.goal.name, model)));
        snapshot.to_mut().nodes.extend(imagined);
    }
    for node in given_back(&spec.cluster, rollouts, world) {
        snapshot.to_mut().nodes.insert(node.name.clone(), node);
    }
    let policy = spec.drain_policy();
    let mut findings = checks::findings(
        &snapshot,
        &checks::Scope {
            nodes: &nodes,
            policy: &policy,
            nodes_return,
            has_gate: !spec.gates.is_empty(),
            now: world.now,
        },
    );
    // The other behaviours go on past a node that will not drain. One whose pods fit nowhere drains all too well.
    if policy.undrainable_node_behavior != Undrainable::Schedule {
        let stops_the_drain =
            |finding: &&mut Finding| finding.check != Check::FitsNowhere.to_string();
        findings
            .iter_mut()
            .filter(stops_the_drain)
            .for_each(|finding| finding.severity = Severity::Warning);
    }
    findings
}

/// The nodes that an aborted run has cordoned or tainted, and not changed, as they are about to be again.
fn given_back(cluster: &ClusterName, rollouts: &[Rollout], world: &World<'_>) -> Vec<Node> {
    // A later run has the last word on a host.
    let turns = rollouts.iter().flat_map(|run| &run.turns);
    let newest: HashMap<_, _> = turns.map(|turn| (&turn.host, turn)).collect();
    let cancelled = newest.into_values().filter(|turn| turn.verdict() == Some(Verdict::Cancelled));
    let mut nodes = Vec::new();
    for turn in cancelled {
        let Some((_, node)) = world.node_of(&turn.host).filter(|(its, _)| *its == cluster) else {
            continue;
        };
        let uncordons = turn.todo.contains(&Task::Uncordon);
        if uncordons || imprint::is_fenced(node) {
            nodes.push(imprint::imagine_given_back(node, uncordons));
        }
    }
    nodes
}
