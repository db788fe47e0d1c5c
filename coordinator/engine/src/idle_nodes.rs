//! The patches for Nodes that no operation is at work on: their pool's labels and taints, and no leftovers of ours.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use crate::job::{Job, Work};
use crate::lifecycle::NodeOperation;
use crate::registry::{Machine, PoolMetadata, PoolRegistry};
use crate::run::{Capacity, OperationIndex, Run, RunState};
use crate::spec::Method;
use crate::{HostId, Observed, Wait, node_patch};

/// In each cluster. A rollout that starts has a patch for every Node.
const PATCHES_AT_ONCE: usize = 32;

pub fn patches(
    runs: &[Run],
    waits: &BTreeMap<OperationIndex, Wait>,
    observed: &Observed<'_>,
) -> Vec<Job> {
    let (mut leased, mut retiring, mut upcoming) = (HashMap::new(), HashMap::new(), HashSet::new());
    for (index, run) in runs.iter().enumerate() {
        for op in run.operations.iter().filter(|op| op.lease.is_some()) {
            leased.extend(op.saved.node.iter().map(|node_ref| (&node_ref.uid, op.is_active())));
        }
        if run.has_work() {
            let capacity = Capacity::of(run);
            retiring.extend(
                run.operations
                    .iter()
                    .filter_map(|op| Some((&op.host, capacity.retiring_taint(op)?))),
            );
            upcoming.extend(hosts_to_avoid(run, observed, |place| waits.get(&(index, place))));
        }
    }
    // What a Node shows is evidence for as long as a restored run is unsure of its hosts.
    let is_sure =
        |cluster| !runs.iter().any(|run| run.meta.cluster() == cluster && run.needs_resync());
    let mut jobs = Vec::new();
    for (cluster, view) in
        observed.clusters.iter().filter(|(cluster, view)| view.error.is_none() && is_sure(*cluster))
    {
        let patches = view.snapshot.nodes.values().filter_map(|node| {
            let is_active = leased.get(&node.uid);
            if is_active == Some(&true) {
                return None;
            }
            let host = observed.host_of(cluster, node);
            let machine = observed.registry.machines.get(&host);
            let idle = node_patch::Idle {
                leased: is_active.is_some(),
                retiring: retiring.get(&host).copied(),
                upcoming: upcoming.contains(&host),
                pool: machine.and_then(|machine| machine.pool.as_ref()),
                given: machine.and_then(|machine| kept_up_to_date(machine, observed.registry)),
            };
            let work = Work::Patch(cluster.clone(), node_patch::reconcile_idle(node, idle)?);
            Some(Job {
                id: format!("idle.{}.{}", node.uid, node.resource_version).into(),
                host,
                work,
            })
        });
        jobs.extend(patches.take(PATCHES_AT_ONCE));
    }
    jobs
}

/// The hosts that the run has yet to drain, where a pod would have to move twice. While the run stands still
/// none is avoided, or every new pod would go to the few nodes whose change is not yet trusted.
fn hosts_to_avoid<'a>(
    run: &'a Run,
    observed: &Observed<'_>,
    wait_of: impl Fn(usize) -> Option<&'a Wait>,
) -> impl Iterator<Item = &'a HostId> {
    let is_moving = |(place, op): (usize, &NodeOperation)| {
        op.is_active()
            && !op.is_preparing_ahead()
            && !wait_of(place).is_some_and(Wait::needs_a_person)
    };
    let steers = observed.drain_policy(run.meta.cluster(), &run.meta.spec).steer_pods
        && run.state() == RunState::Running
        && run.operations.iter().any(|op| op.is_disrupted())
        && run.operations.iter().enumerate().any(is_moving);
    let is_to_come = |op: &&NodeOperation| {
        op.action.is_selected()
            && op.method() != Method::Add
            && !op.is_finished()
            && op.lease.is_none()
    };
    run.operations.iter().take_while(move |_| steers).filter(is_to_come).map(|op| &op.host)
}

fn kept_up_to_date(machine: &Machine, registry: &PoolRegistry) -> Option<PoolMetadata> {
    let pool = &registry.pools.get(machine.pool.as_ref()?)?.spec;
    let template = registry.templates.get(&pool.template)?;
    (pool.update_existing && machine.template == pool.template)
        .then(|| PoolMetadata::of(&template.spec, Some(pool)))
}
