//! The run that brings a pool from the machines that it has to those that it should have.

use crate::finding::Finding;
use crate::host::Mark;
use crate::lifecycle::{Action, NodeOperation, Origin, Removal};
use crate::registry::{Machine, MachineStatus, Pool, PoolRefusal, PoolRegistry};
use crate::run::Run;
use crate::spec::{Amount, Method, PoolSpec, RolloutSpec};
use crate::supply::{MachineRequest, removal};
use crate::{HostId, Observed, PoolName, node_patch};

#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    /// Every machine that is missing is added, and every one that is not wanted is removed.
    Whole,
    /// Only these are removed. Their replacements come first if all can be had, and otherwise afterwards.
    Only(Vec<HostId>),
    /// Missing machines are added, and none is removed.
    TopUp,
}

pub struct PoolChange {
    /// The run has no operations if there is nothing to do.
    pub run: Run,
    /// Why it has too few new machines.
    pub shortage: Option<Finding>,
}

pub fn change(
    name: &PoolName,
    spec: &PoolSpec,
    reach: &Reach,
    by: &str,
    runs: &[Run],
    observed: &Observed<'_>,
) -> PoolChange {
    let (mut staying, mut going): (Vec<_>, Vec<_>) = observed
        .registry
        .machines_of(name)
        .partition(|(_, machine)| machine.status == MachineStatus::Member);
    staying.sort_by_cached_key(|(host, machine)| dispensability(host, machine, observed));
    going.extend(staying.drain(spec.count.min(staying.len())..).rev());
    let missing = match reach {
        Reach::Whole => spec.count - staying.len(),
        Reach::Only(hosts) => {
            going.retain(|(host, _)| hosts.contains(host));
            going.len().min(spec.count - staying.len())
        }
        // A retiring node that still serves needs no replacement until it has gone.
        Reach::TopUp => {
            let serving = going
                .drain(..)
                .filter_map(|(host, _)| observed.node_of(host))
                .filter(|(_, node)| !node_patch::is_quarantined(node));
            spec.count.saturating_sub(staying.len() + serving.count())
        }
    };
    let request = MachineRequest {
        rollout: &name.rollout(),
        cluster: &spec.cluster,
        template: &spec.template,
        like: Some(spec),
        pool: Some(name),
    };
    let (added, shortage) = match request.operations(missing, runs, observed) {
        (_, Some(_)) if matches!(reach, Reach::Only(_)) => (Vec::new(), None),
        supply => supply,
    };
    let mut removed: Vec<_> =
        going.into_iter().map(|(host, machine)| removal(host, machine, spec, observed)).collect();
    removed.sort_by_key(|op| !op.action.is_confirmed_off());
    let operations = [added, removed].concat();
    PoolChange { run: run(name, spec, operations, by, runs, observed), shortage }
}

/// A pool that shrinks loses its worst nodes first, and then its newest.
fn dispensability(host: &HostId, machine: &Machine, observed: &Observed<'_>) -> impl Ord + use<> {
    let node = observed.node_of(host).map(|(_, node)| node);
    let is_needed = observed.hosts.get(host).is_some_and(|host| host.hosts_coordinator)
        || observed.is_marked(host, Mark::Held);
    (
        !is_needed,
        node.is_none_or(|node| !node.ready),
        node.is_some_and(node_patch::is_quarantined),
        observed.registry.is_outdated(machine),
        machine.since,
        machine.name.clone(),
    )
}

pub(super) fn run(
    name: &PoolName,
    pool: &PoolSpec,
    mut operations: Vec<NodeOperation>,
    by: &str,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Run {
    let has = |method| operations.iter().any(|op| op.method() == method);
    let method = match (has(Method::Add), has(Method::Remove)) {
        (true, true) => Method::Replace,
        (true, false) => Method::Add,
        (false, _) => Method::Remove,
    };
    let mut spec = RolloutSpec { cluster: pool.cluster.clone(), method, ..pool.rollout.clone() };
    if spec.max_surge.is_zero() && spec.max_unavailable.is_none() {
        spec.max_surge = Amount::Nodes(1);
    }
    let blue_green = if method == Method::Replace { pool.blue_green } else { None };
    for op in &mut operations {
        if blue_green.is_some() && op.action.scales_down() {
            op.action = Action::Remove(Removal::BlueGreen);
        }
    }
    let mut run = Run::next(&name.rollout(), spec, operations, by, runs, observed.now);
    run.meta.origin = Origin::Pool { blue_green, automatic: false };
    run
}

/// Gives the old machines of a migration back to the pool that they were in, and marks the new ones to go.
/// Says which those are.
pub fn roll_back(
    registry: &mut PoolRegistry,
    name: &PoolName,
    run: &Run,
) -> Result<Vec<HostId>, PoolRefusal> {
    let impossible = |why: &str| {
        Err(PoolRefusal::Impossible(format!("pool {name} cannot be rolled back: {why}")))
    };
    let old = || run.operations.iter().filter(|op| op.action.scales_down());
    let new = || run.operations.iter().filter(|op| op.action.provisions());
    if run.meta.spec.method != Method::Replace {
        return impossible("its last change replaced no node; scale it instead");
    } else if old().any(|op| op.has_changed_host) {
        return impossible(
            "an old node has been removed already; point it at the old template, and apply that",
        );
    } else if new().any(|op| op.is_active()) {
        return impossible(
            "a new node is being added; pause the rollout, and let that node finish",
        );
    }
    let pool = registry.pool(name)?.clone();
    let old: Vec<_> = old().map(|op| &op.host).collect();
    let was_theirs = |before: &(PoolName, PoolSpec)| {
        before.0 != *name
            || old.iter().any(|host| {
                registry.machines.get(*host).is_some_and(|it| it.template != pool.spec.template)
            })
    };
    let (home, spec) = pool
        .before
        .clone()
        .map(|before| *before)
        .filter(was_theirs)
        .unwrap_or((name.clone(), pool.spec));
    let new: Vec<_> = new().map(|op| op.host.clone()).collect();
    new.iter().for_each(|host| registry.retire(host));
    registry.delete_pool(name)?;
    for (_, machine) in registry.machines.iter_mut().filter(|(host, _)| old.contains(host)) {
        machine.pool = Some(home.clone());
        machine.status = MachineStatus::Member;
    }
    registry.pools.insert(home, Pool { spec, deleting: false, before: None });
    Ok(new)
}
