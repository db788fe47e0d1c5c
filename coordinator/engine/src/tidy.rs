//! What the Nodes that no turn is at work on should bear: their pool's marks, and nothing left over.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::admit::Slot;
use crate::job::{Job, Work};
use crate::pools::{Endowment, Estate, Machine};
use crate::rollout::{Capacity, Part, Rollout, Stage, State, Turn};
use crate::spec::Method;
use crate::{HostId, Wait, World, imprint};

/// In each cluster. A rollout that starts has a patch for every Node.
const PATCHES_AT_ONCE: usize = 32;

pub fn patches(rollouts: &[Rollout], waits: &BTreeMap<Slot, Wait>, world: &World<'_>) -> Vec<Job> {
    let (mut leased, mut fences, mut upcoming) = (HashMap::new(), HashMap::new(), HashSet::new());
    for (index, rollout) in rollouts.iter().enumerate() {
        for turn in rollout.turns.iter().filter(|turn| turn.lease.is_some()) {
            leased.extend(turn.memory.seat.iter().map(|seat| (&seat.uid, turn.stage)));
        }
        if rollout.has_work() {
            let capacity = Capacity::of(rollout);
            fences.extend(
                rollout.turns.iter().filter_map(|turn| Some((&turn.host, capacity.fence(turn)?))),
            );
            upcoming.extend(hosts_to_shun(rollout, |place| waits.get(&(index, place))));
        }
    }
    // What a Node shows is evidence for as long as a restored run is unsure of its hosts.
    let is_sure =
        |cluster| !rollouts.iter().any(|run| run.header.cluster() == cluster && run.is_unsquared());
    let mut jobs = Vec::new();
    for (cluster, view) in
        world.clusters.iter().filter(|(cluster, view)| view.trouble.is_none() && is_sure(*cluster))
    {
        let patches = view.snapshot.nodes.values().filter_map(|node| {
            let stage = leased.get(&node.uid);
            if stage == Some(&Stage::Active) {
                return None;
            }
            let host = world.host_of(cluster, node);
            let machine = world.estate.machines.get(&host);
            let rest = imprint::Rest {
                leased: stage.is_some(),
                fence: fences.get(&host).copied(),
                upcoming: upcoming.contains(&host),
                pool: machine.and_then(|machine| machine.pool.as_ref()),
                given: machine.and_then(|machine| kept_up_to_date(machine, world.estate)),
            };
            let work = Work::Patch(cluster.clone(), imprint::tidy(node, rest)?);
            Some(Job {
                id: format!("tidy.{}.{}", node.uid, node.resource_version).into(),
                host,
                work,
            })
        });
        jobs.extend(patches.take(PATCHES_AT_ONCE));
    }
    jobs
}

/// A pod that lands on one of these moves twice. While a rollout stands still none is shunned, or every new
/// pod would go to the few nodes whose change is not yet trusted.
fn hosts_to_shun<'a>(
    rollout: &'a Rollout,
    wait_of: impl Fn(usize) -> Option<&'a Wait>,
) -> impl Iterator<Item = &'a HostId> {
    let is_moving = |(place, turn): (usize, &Turn)| {
        turn.stage == Stage::Active && !wait_of(place).is_some_and(Wait::needs_a_person)
    };
    let steers = rollout.header.spec.drain.steer_pods
        && rollout.state() == State::Running
        && rollout.turns.iter().any(|turn| turn.memory.disrupted)
        && rollout.turns.iter().enumerate().any(is_moving);
    let is_to_come = |turn: &&Turn| {
        turn.part == Part::Selected
            && turn.method != Method::Add
            && turn.stage != Stage::Ended
            && turn.lease.is_none()
    };
    rollout.turns.iter().take_while(move |_| steers).filter(is_to_come).map(|turn| &turn.host)
}

fn kept_up_to_date(machine: &Machine, estate: &Estate) -> Option<Endowment> {
    let pool = &estate.pools.get(machine.pool.as_ref()?)?.spec;
    let template = estate.templates.get(&pool.template)?;
    (pool.update_existing && machine.template == pool.template)
        .then(|| Endowment::of(&template.spec, Some(pool)))
}
