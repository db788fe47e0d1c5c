//! What would stand in the way of the plan's drains, with the nodes that it adds imagined in place.

use std::borrow::Cow;

use crate::checks::{self, Check, Finding, Severity};
use crate::drain::Undrainable;
use crate::rollout::{Part, Rollout, Turn};
use crate::spec::Method;
use crate::{NodeName, World};

pub(super) fn check(going: &[Turn], draft: &Rollout, world: &World<'_>) -> Vec<Finding> {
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
