//! What a rollout would do, and every reason why it should not. It changes nothing.

mod drains;
mod hosts;
mod identity;
mod retries;
mod select;
mod servers;
mod waves;

pub(crate) use retries::after_an_edit;
pub use servers::QuorumStep;

use std::collections::HashMap;

use crate::admit::budget::Budget;
use crate::admit::{closed_window, takeover};
use crate::checks::{Finding, Severity};
use crate::job::Preflight;
use crate::pools::supply;
use crate::rollout::{Capacity, Direction, Part, Rollout, Stage, Turn, itinerary};
use crate::spec::{Amount, Method, RolloutSpec};
use crate::{ClusterName, HostId, NodeName, RolloutName, Wait, World};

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
    plan.findings.extend(out_of_reach(name, spec, world));
    if plan.is_refused() {
        return plan;
    }
    let taken_out = taken_out(name, rollouts);
    let mut turns = select::turns(spec, edited, &taken_out, world, &mut plan.findings);
    if edited.is_none() {
        match supply::surge(name, spec, turns.len(), rollouts, world) {
            Ok((added, removed)) => turns = [added, turns, removed].concat(),
            Err(finding) => plan.findings.push(*finding),
        }
    }
    for turn in &mut turns {
        turn.todo = itinerary(spec, Direction::Forward, turn);
    }
    let mut draft = Rollout::new(name.clone(), 1, spec.clone(), turns, "", world.now);
    if edited.is_some() && !spec.max_surge.is_zero() {
        // Its surge nodes are in the run already.
        draft.header.spec.max_unavailable = Some(Amount::Nodes(Capacity::of(&draft).window()));
    }
    examine(plan, draft, edited.is_some(), rollouts, world)
}

/// The plan of a pool's change.
pub fn of_run(run: Rollout, rollouts: &[Rollout], world: &World<'_>) -> Plan {
    let plan = Plan {
        findings: out_of_reach(&run.header.name, &run.header.spec, world),
        ..Plan::default()
    };
    if plan.is_refused() { plan } else { examine(plan, run, true, rollouts, world) }
}

/// The turns that have a host outside its cluster, as far as rollout `name` can go by what that host was.
fn taken_out<'a>(name: &RolloutName, rollouts: &'a [Rollout]) -> Vec<&'a Turn> {
    let mut turns = Vec::new();
    for run in rollouts {
        let comes_back_the_same = |turn: &Turn| {
            (&turn.goal.cluster, &turn.goal.name) == (&turn.origin.cluster, &turn.origin.name)
        };
        let out = run.turns.iter().filter(|turn| turn.lease.is_some() && turn.memory.out);
        turns.extend(out.filter(|turn| run.header.name == *name || comes_back_the_same(turn)));
    }
    turns
}

fn out_of_reach(name: &RolloutName, spec: &RolloutSpec, world: &World<'_>) -> Vec<Finding> {
    let clusters =
        [&spec.cluster].into_iter().chain(spec.move_to.iter().map(|target| &target.cluster));
    let finding = |cluster: &ClusterName| {
        let wait = Wait::Cluster(cluster.clone(), world.cluster(cluster).err()?);
        Some(refusal(
            "cluster",
            cluster,
            wait.to_string(),
            wait.remedy(name, &NodeName::default()).unwrap_or_default(),
        ))
    };
    clusters.filter_map(finding).collect()
}

/// With `is_partial`, the file may name volumes of nodes that are not in the draft.
fn examine(
    mut plan: Plan,
    mut draft: Rollout,
    is_partial: bool,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Plan {
    let spec = &draft.header.spec;
    // A machine that has yet to be made, and a surge node at its end, cannot be looked at now.
    let is_there =
        |turn: &Turn| turn.part != Part::Unsurge && !(turn.part == Part::Supply && turn.is_made());
    let taken: HashMap<_, _> = rollouts
        .iter()
        .flat_map(|run| run.active_turns().map(|turn| (&turn.host, &run.header.name)))
        .collect();
    let taken_out = taken_out(&draft.header.name, rollouts);
    for turn in draft.turns.iter_mut().filter(|turn| turn.stage == Stage::Queued && is_there(turn))
    {
        // It may be rebooting, or down since it failed. Its turn waits, and the others need not.
        if !world.is_connected(&turn.host) && taken_out.iter().any(|other| other.host == turn.host)
        {
            continue;
        }
        let taken_by = taken.get(&turn.host).copied();
        hosts::check(turn, spec, taken_by, world, &mut plan.findings);
    }

    // Checked with each host seated as it will be when it gets its lease.
    let mut going: Vec<Turn> = draft
        .turns
        .iter()
        .filter(|turn| turn.stage == Stage::Queued && turn.part != Part::Unsurge)
        .cloned()
        .collect();
    for turn in &mut going {
        if let Some(other) = taken_out.iter().find(|other| other.host == turn.host) {
            turn.memory.clone_from(&other.memory);
        }
        crate::tick::take_seat(turn, world);
    }
    plan.volumes = identity::check(&going, spec, is_partial, world, &mut plan.findings);
    let waves = waves::of(draft.clone(), rollouts, world);
    let numbered = waves.iter().enumerate().rev();
    let wave_of: HashMap<_, _> =
        numbered.flat_map(|(number, wave)| wave.iter().map(move |node| (node, number))).collect();
    going.sort_by_cached_key(|turn| wave_of.get(&turn.origin.name).copied().unwrap_or(usize::MAX));
    plan.quorum = servers::check(&going, spec, world, &mut plan.findings);
    plan.findings.extend(delays(&draft, &Budget::of(&spec.cluster, rollouts, world), world));
    plan.findings.extend(left_out_of_service(&going, &draft, rollouts, world));
    plan.findings.extend(drains::check(&going, &draft, rollouts, world));
    if draft.blue_green().is_some()
        && world.clusters.get(&spec.cluster).is_some_and(|view| view.spec.rke.is_some())
    {
        plan.findings.push(refusal(
            "blue-green",
            &draft.header.name,
            "`rke up` would uncordon the drained nodes",
            "leave `blueGreen` out",
        ));
    }
    for turn in going.iter().filter(|turn| turn.method != Method::InPlace && !turn.nodeless) {
        let host = world.hosts.get(&turn.host).filter(|host| host.connected);
        plan.preflights.extend(host.map(|host| {
            (
                host.id.clone(),
                turn.origin.name.clone(),
                crate::advance::preflight(turn, spec, host, world),
            )
        }));
    }
    Plan { waves, turns: draft.turns, ..plan }
}

/// What would keep the rollout from starting right away.
fn delays(rollout: &Rollout, budget: &Budget, world: &World<'_>) -> Vec<Finding> {
    let header = &rollout.header;
    let closed = closed_window(rollout, world).map(|wait| ("window", wait));
    let mut queued = rollout
        .turns
        .iter()
        .filter(|turn| turn.stage == Stage::Queued && turn.method != Method::Add);
    let window = Capacity::of(rollout).window();
    let full = queued
        .find_map(|turn| budget.allows(&turn.host, window).err())
        .map(|wait| ("budget", wait));
    let finding = |(check, wait): (&str, Wait)| {
        let remedy = wait
            .remedy(&header.name, &NodeName::default())
            .unwrap_or_else(|| "nothing; it goes on by itself".into());
        warning(check, header.cluster(), format!("the rollout will wait for {wait}"), remedy)
    };
    closed.into_iter().chain(full).map(finding).collect()
}

/// The selected hosts that the rollout will not take until a person has dealt with them.
fn left_out_of_service(
    going: &[Turn],
    draft: &Rollout,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Vec<Finding> {
    let turns = rollouts.iter().flat_map(|run| run.turns.iter().map(|turn| (&run.header, turn)));
    let holders: HashMap<_, _> = turns
        .filter(|(_, turn)| turn.stage == Stage::Ended && turn.lease.is_some())
        .map(|(run, turn)| (&turn.host, (run, turn)))
        .collect();
    let finding = |turn: &Turn| {
        let (node, holder) = (&turn.origin.name, holders.get(&turn.host).copied());
        let wait = takeover::check(&draft.header, turn, holder, world).err()?;
        let remedy = wait.remedy(&draft.header.name, node)?;
        Some(warning("out-of-service", node, format!("{node} will wait for {wait}"), remedy))
    };
    going.iter().filter_map(finding).collect()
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
