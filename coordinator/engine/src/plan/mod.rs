//! What a rollout would do, and every reason why it should not. It changes nothing.

mod hosts;
mod identity;
mod select;
mod servers;

pub use servers::QuorumStep;

use crate::admit::budget::Budget;
use crate::admit::order::Order;
use crate::admit::pace::{self, Pace};
use crate::checks::{self, Check, Finding, Severity};
use crate::drain::Undrainable;
use crate::job::Preflight;
use crate::rollout::{Rollout, Stage, Turn};
use crate::spec::{Checkpoint, Method, RolloutSpec, Window};
use crate::{HostId, NodeName, RolloutName, Span, Wait, World};

#[derive(Debug, Default)]
pub struct Plan {
    /// In order. For an edit, only those that have not begun.
    pub turns: Vec<Turn>,
    /// Who would be out together, if every node took equally long.
    pub waves: Vec<Vec<NodeName>>,
    pub quorum: Vec<QuorumStep>,
    pub findings: Vec<Finding>,
    pub volumes: Vec<PlannedVolume>,
    /// What the edge must still ask the cluster and each host.
    pub preflights: Vec<(HostId, NodeName, Preflight)>,
}

#[derive(Debug)]
pub struct PlannedVolume {
    pub host: HostId,
    pub node: NodeName,
    pub name: String,
    pub path: String,
    pub discarded: bool,
}

impl Plan {
    pub fn is_refused(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Blocker)
    }
}

/// `edited` is the unfinished run that this file would change, if there is one.
pub fn plan(
    name: &RolloutName,
    spec: &RolloutSpec,
    edited: Option<&Rollout>,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Plan {
    let mut plan = Plan::default();
    for cluster in
        [&spec.cluster].into_iter().chain(spec.move_to.iter().map(|target| &target.cluster))
    {
        if let Err(trouble) = world.cluster(cluster) {
            let wait = Wait::Cluster(cluster.clone(), trouble);
            let remedy = wait.remedy(name, &NodeName::default()).unwrap_or_default();
            plan.findings.push(refusal("cluster", cluster, wait.to_string(), remedy));
        }
    }
    if plan.is_refused() {
        return plan;
    }

    plan.turns = select::turns(spec, edited, world, &mut plan.findings);
    for turn in plan.turns.iter_mut().filter(|turn| turn.stage == Stage::Queued) {
        hosts::check(turn, spec, rollouts, world, &mut plan.findings);
    }
    // Checked with each host seated as it will be when it gets its lease.
    let mut going: Vec<Turn> =
        plan.turns.iter().filter(|turn| turn.stage == Stage::Queued).cloned().collect();
    going.iter_mut().for_each(|turn| crate::tick::take_seat(turn, world));
    plan.volumes = identity::check(&going, spec, edited.is_some(), world, &mut plan.findings);

    plan.quorum = servers::check(&going, spec, world, &mut plan.findings);
    let rollout = Rollout::new(name.clone(), 1, spec.clone(), plan.turns.clone(), "", world.now);
    let budget = Budget::of(&spec.cluster, rollouts, world);
    plan.waves = waves(rollout.clone(), budget.limit(rollout.limit()), world);
    plan.findings.extend(delays(&rollout, &budget, world));
    plan.findings.extend(drain_findings(&going, spec, world));
    if spec.method != Method::InPlace {
        let asked = going.iter().filter_map(|turn| {
            Some((turn, world.hosts.get(&turn.host).filter(|host| host.connected)?))
        });
        let asked = asked.map(|(turn, host)| {
            (
                host.id.clone(),
                turn.origin.name.clone(),
                crate::advance::preflight(turn, spec, host, world),
            )
        });
        plan.preflights = asked.collect();
    }
    plan
}

/// Runs the rollout's own pacing, with every node succeeding at once.
fn waves(mut rollout: Rollout, limit: usize, world: &World<'_>) -> Vec<Vec<NodeName>> {
    let spec = &mut rollout.header.spec;
    (spec.canary.soak, spec.canary.approve) = (Span::ZERO, false);
    spec.batches = spec.batches.map(|_| Checkpoint::default());
    let through_rke = spec.method != Method::InPlace
        && world.clusters.get(&spec.cluster).is_some_and(|view| view.spec.rke.is_some());
    let limit = if through_rke {
        1
    } else if spec.method == Method::Add {
        usize::MAX
    } else {
        limit
    };

    let mut waves = Vec::new();
    while let Pace::Open { wave, room } = pace::of(&rollout, world.now) {
        let (mut order, mut members) = (Order::of(&rollout), Vec::<(usize, &Turn)>::new());
        for (place, turn) in
            rollout.turns.iter().enumerate().filter(|(_, turn)| turn.stage == Stage::Queued)
        {
            let goes_with = |(_, first): &(_, &Turn)| {
                first.domain == turn.domain && !first.roles.is_server() && !turn.roles.is_server()
            };
            if members.len() < room.min(limit).max(1)
                && members.first().is_none_or(goes_with)
                && order.allows(turn, wave, false).is_ok()
            {
                order.note_start(turn);
                members.push((place, turn));
            }
        }
        let (places, names): (Vec<_>, Vec<_>) =
            members.into_iter().map(|(place, turn)| (place, turn.origin.name.clone())).unzip();
        if places.is_empty() {
            break;
        }
        for place in places {
            rollout.turns[place].wave = Some(wave);
            rollout.turns[place].end(false, world.now);
        }
        waves.push(names);
    }
    waves
}

/// What would keep the rollout from starting right away.
fn delays(rollout: &Rollout, budget: &Budget, world: &World<'_>) -> Vec<Finding> {
    let header = &rollout.header;
    let of_the_cluster = world.clusters.get(header.cluster()).map(|view| &view.spec.windows);
    let windows = of_the_cluster.into_iter().chain([&header.spec.windows]);
    let closed = windows
        .filter_map(|windows| Window::next_opening(windows, world.now))
        .max()
        .map(|opens| ("window", Wait::Window { opens }));
    let queued = rollout
        .turns
        .iter()
        .filter(|turn| turn.stage == Stage::Queued && turn.method != Method::Add);
    let full = queued
        .filter_map(|turn| budget.allows(&turn.host, rollout.limit()).err())
        .next()
        .map(|wait| ("budget", wait));
    let finding = |(check, wait): (&str, Wait)| {
        let remedy = wait
            .remedy(&header.name, &NodeName::default())
            .unwrap_or_else(|| "nothing; it goes on by itself".into());
        warning(check, header.cluster(), format!("the rollout will wait for {wait}"), remedy)
    };
    closed.into_iter().chain(full).map(finding).collect()
}

fn drain_findings(going: &[Turn], spec: &RolloutSpec, world: &World<'_>) -> Vec<Finding> {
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
    let nodes_return = spec.method != Method::Remove && spec.move_to.is_none();
    let policy = spec.drain_policy();
    let mut findings = checks::findings(
        view.snapshot,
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

pub fn refusal(
    check: &str,
    object: impl ToString,
    message: impl Into<String>,
    remedy: impl Into<String>,
) -> Finding {
    Finding {
        check: check.to_owned(),
        severity: Severity::Blocker,
        object: object.to_string(),
        nodes: Vec::new(),
        message: message.into(),
        remedy: remedy.into(),
    }
}

pub fn warning(
    check: &str,
    object: impl ToString,
    message: impl Into<String>,
    remedy: impl Into<String>,
) -> Finding {
    Finding { severity: Severity::Warning, ..refusal(check, object, message, remedy) }
}
