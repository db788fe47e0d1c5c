//! The run that brings a pool from the machines that it has to those that it should have.

use super::supply::{Demand, retirement};
use super::{Estate, Machine, Pool, Refusal, Standing};
use crate::checks::Finding;
use crate::rollout::{Direction, Part, PoolRun, Rollout, Stage, Turn, itinerary};
use crate::spec::{Amount, Method, PoolSpec, RolloutSpec};
use crate::{HostId, PoolName, World, imprint};

#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    /// All that differs.
    Whole,
    /// These go. Their replacements come first if all can be had, and otherwise afterwards.
    Only(Vec<HostId>),
    /// Nothing goes.
    TopUp,
}

pub struct Change {
    /// It has no turns if there is nothing to do.
    pub run: Rollout,
    /// Why it has too few new machines.
    pub shortage: Option<Finding>,
}

pub fn change(
    name: &PoolName,
    spec: &PoolSpec,
    reach: &Reach,
    by: &str,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Change {
    let (mut staying, mut going): (Vec<_>, Vec<_>) = world
        .estate
        .machines_of(name)
        .partition(|(_, machine)| machine.standing == Standing::Member);
    staying.sort_by_cached_key(|(host, machine)| dispensability(host, machine, world));
    going.extend(staying.drain(spec.count.min(staying.len())..).rev());
    let missing = match reach {
        Reach::Whole => spec.count - staying.len(),
        Reach::Only(hosts) => {
            going.retain(|(host, _)| hosts.contains(host));
            going.len().min(spec.count - staying.len())
        }
        // One that is to go, and still serves, needs no replacement until it has gone.
        Reach::TopUp => {
            let serving = going
                .drain(..)
                .filter_map(|(host, _)| world.node_of(host))
                .filter(|(_, node)| !imprint::is_quarantined(node));
            spec.count.saturating_sub(staying.len() + serving.count())
        }
    };
    let demand = Demand {
        rollout: &name.rollout(),
        cluster: &spec.cluster,
        template: &spec.template,
        like: Some(spec),
        pool: Some(name),
    };
    let (added, shortage) = match demand.turns(missing, rollouts, world) {
        (_, Some(_)) if matches!(reach, Reach::Only(_)) => (Vec::new(), None),
        supply => supply,
    };
    let mut removed: Vec<_> =
        going.into_iter().map(|(host, machine)| retirement(host, machine, spec, world)).collect();
    removed.sort_by_key(|turn| turn.part != Part::Scrap);
    let turns = [added, removed].concat();
    Change { run: run(name, spec, turns, by, rollouts, world), shortage }
}

/// A pool that shrinks loses its worst nodes first, and then its newest.
fn dispensability(host: &HostId, machine: &Machine, world: &World<'_>) -> impl Ord + use<> {
    let node = world.node_of(host).map(|(_, node)| node);
    let is_needed = world.hosts.get(host).is_some_and(|host| host.hosts_coordinator)
        || world.is_marked(host, crate::host::Mark::Held);
    (
        !is_needed,
        node.is_none_or(|node| !node.ready),
        node.is_some_and(imprint::is_quarantined),
        world.estate.is_outdated(machine),
        machine.since,
        machine.name.clone(),
    )
}

pub(super) fn run(
    name: &PoolName,
    pool: &PoolSpec,
    mut turns: Vec<Turn>,
    by: &str,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Rollout {
    let has = |method| turns.iter().any(|turn| turn.method == method);
    let method = match (has(Method::Add), has(Method::Remove)) {
        (true, true) => Method::Replace,
        (true, false) => Method::Add,
        (false, _) => Method::Remove,
    };
    let mut spec = RolloutSpec { cluster: pool.cluster.clone(), method, ..pool.rollout.clone() };
    if spec.max_surge.is_zero() && spec.max_unavailable.is_none() {
        spec.max_surge = Amount::Nodes(1);
    }
    let blue_green = pool.blue_green.filter(|_| method == Method::Replace);
    for turn in &mut turns {
        turn.stands_by = blue_green.is_some() && turn.part == Part::Retire;
        turn.todo = itinerary(&spec, Direction::Forward, turn);
    }
    let number = Rollout::next_number(rollouts, &name.rollout());
    let mut run = Rollout::new(name.rollout(), number, spec, turns, by, world.now);
    run.header.pool = Some(PoolRun { blue_green, automatic: false });
    run
}

/// Gives the old machines of a migration back to the pool that they were in, and marks the new ones to go.
/// Says which those are.
pub fn roll_back(
    estate: &mut Estate,
    name: &PoolName,
    run: &Rollout,
) -> Result<Vec<HostId>, Refusal> {
    let impossible =
        |why: &str| Err(Refusal::Impossible(format!("pool {name} cannot be rolled back: {why}")));
    let of_part = |part| run.turns.iter().filter(move |turn| turn.part == part);
    if run.header.spec.method != Method::Replace {
        return impossible("its last change replaced no node; `noderoll scale` it instead");
    } else if of_part(Part::Retire).any(|turn| turn.memory.changed) {
        return impossible(
            "an old node has been removed already; point it at the old template, and apply that",
        );
    } else if of_part(Part::Supply).any(|turn| turn.stage == Stage::Active) {
        return impossible("a new node is on its way in; `noderoll pause` it, and let that finish");
    }
    let pool = estate.pool(name)?.clone();
    let old: Vec<_> = of_part(Part::Retire).map(|turn| &turn.host).collect();
    let was_theirs = |before: &(PoolName, PoolSpec)| {
        before.0 != *name
            || old.iter().any(|host| {
                estate.machines.get(*host).is_some_and(|it| it.template != pool.spec.template)
            })
    };
    let (home, spec) = pool
        .before
        .clone()
        .map(|before| *before)
        .filter(was_theirs)
        .unwrap_or((name.clone(), pool.spec));
    let new: Vec<_> = of_part(Part::Supply).map(|turn| turn.host.clone()).collect();
    new.iter().for_each(|host| estate.retire(host));
    estate.delete_pool(name)?;
    for (_, machine) in estate.machines.iter_mut().filter(|(host, _)| old.contains(host)) {
        (machine.pool, machine.standing) = (Some(home.clone()), Standing::Member);
    }
    estate.pools.insert(home, Pool { spec, deleting: false, before: None });
    Ok(new)
}
