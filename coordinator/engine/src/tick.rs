//! One pass of the life cycle: advance and admit until nothing moves. The coordinator and the simulation both call this.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::admit::{Admission, Slot, admit, seat_of};
use crate::advance::{Advance, Context, advance};
use crate::host::Mark;
use crate::job::{Job, Reports, Work};
use crate::pools::auto_replace::{self, CalmSince};
use crate::pools::keeper::{self, Need};
use crate::rollout::{Control, Failure, Memory, Part, Rollout, Stage, Timeline, Turn, Verdict};
use crate::spec::{Method, OnGateFailure};
use crate::{HostId, LeaseId, Wait, World, imprint, requests, tidy};

/// Who a rollback is recorded as applied by, when a failing gate starts it.
const GATE: &str = "a failing gate";

/// What the edge must do: first store what `changed`, and only then run `jobs` and grant `leases`.
#[derive(Debug, Default)]
pub struct Tick {
    pub changed: BTreeSet<Slot>,
    /// Rollouts that are new, or changed as a whole.
    pub rewritten: BTreeSet<usize>,
    pub jobs: Vec<Job>,
    /// The hosts whose agents may start a step.
    pub leases: BTreeMap<HostId, LeaseId>,
    pub waits: BTreeMap<Slot, Wait>,
    /// Written-off hosts that are back in service, and count again from now on.
    pub returned: Vec<HostId>,
    /// For the next tick's world.
    pub calm_since: CalmSince,
    /// When to tick again, if no event comes first.
    pub wake_at: Option<Timestamp>,
}

pub fn tick(rollouts: &mut Vec<Rollout>, world: &World<'_>, reports: &Reports) -> Tick {
    let mut tick = Tick { calm_since: auto_replace::calm_since(world), ..Tick::default() };
    note_returns(world, &mut tick);
    loop {
        tick.jobs.clear();
        tick.waits.clear();
        let mut is_stale = false;
        for (index, rollout) in rollouts.iter_mut().enumerate() {
            if rollout.is_unsquared() {
                recall(index, rollout, &mut tick);
                continue;
            }
            if requests::expire(rollout, world) {
                tick.rewritten.insert(index);
            }
            let standby = rollout.standby();
            advance_turns(index, rollout, world, reports, &mut tick);
            is_stale |= rollout.standby() != standby;
            spare_needless_removals(index, rollout, world, &mut tick);
        }
        free_mended_hosts(rollouts, world, &mut tick);
        if is_stale
            || roll_back_after_a_gate(rollouts, world.now, &mut tick)
            || keep_pools(rollouts, world, &mut tick)
        {
            continue;
        }
        let admissions = admit(rollouts, world);
        if admissions.admitted.is_empty() {
            tick.waits.extend(admissions.waiting);
            break;
        }
        for admission in admissions.admitted {
            tick.changed.extend([admission.slot].into_iter().chain(admission.from));
            grant(rollouts, admission, world);
        }
    }
    tick.wake_at = tick.waits.values().filter_map(Wait::until).chain(tick.wake_at).min();
    for (slot, wait) in &tick.waits {
        if wait
            .gist()
            .zip(turn_at(rollouts, *slot))
            .is_some_and(|(gist, turn)| turn.timeline.note(&gist))
        {
            tick.changed.insert(*slot);
        }
    }
    for rollout in rollouts.iter() {
        let acting =
            rollout.turns.iter().filter(|turn| turn.stage == Stage::Active && turn.lease.is_some());
        tick.leases.extend(acting.map(|turn| (turn.host.clone(), rollout.header.lease_id(turn))));
    }
    tick.jobs.extend(tidy::patches(rollouts, &tick.waits, world));
    let server_is_out =
        rollouts.iter().flat_map(Rollout::active_turns).any(|turn| turn.roles.is_server());
    if server_is_out
        || tick.waits.values().any(|wait| matches!(wait, Wait::Survey | Wait::Guard(_)))
    {
        tick.jobs.push(Job { id: "survey".into(), host: HostId::default(), work: Work::Survey });
    }
    tick
}

fn recall(index: usize, rollout: &Rollout, tick: &mut Tick) {
    for (place, turn) in rollout.turns.iter().enumerate() {
        if turn.stage == Stage::Active {
            tick.waits.insert((index, place), Wait::Squaring);
        }
        if turn.unsquared {
            tick.jobs.push(Job {
                id: format!("recall.{}", turn.host).into(),
                host: turn.host.clone(),
                work: Work::Recall,
            });
        }
    }
}

fn advance_turns(
    index: usize,
    rollout: &mut Rollout,
    world: &World<'_>,
    reports: &Reports,
    tick: &mut Tick,
) {
    let is_quarantined = |turn: &Turn| turn.verdict() == Some(Verdict::Quarantined);
    let to_come = |turn: &&Turn| turn.roles.is_server() && turn.stage == Stage::Queued;
    let servers_to_come: Vec<_> =
        rollout.turns.iter().filter(to_come).map(|turn| turn.host.clone()).collect();
    let standby = rollout.standby();
    let mut quarantined = rollout.turns.iter().filter(|turn| is_quarantined(turn)).count();
    for (place, turn) in
        rollout.turns.iter_mut().enumerate().filter(|(_, turn)| turn.stage == Stage::Active)
    {
        quarantined -= usize::from(is_quarantined(turn));
        let cx = Context {
            header: &rollout.header,
            world,
            reports,
            quarantined,
            servers_to_come: &servers_to_come,
            standby: standby.clone(),
        };
        while turn.stage == Stage::Active {
            match advance(turn, &cx) {
                Advance::Moved => drop(tick.changed.insert((index, place))),
                Advance::Stays(standing) => {
                    tick.jobs.extend(standing.jobs);
                    tick.waits.insert((index, place), standing.wait);
                    tick.wake_at = tick.wake_at.into_iter().chain(standing.deadline).min();
                    break;
                }
            }
        }
        quarantined += usize::from(is_quarantined(turn));
    }
}

/// A surge node that never came, and will not be tried again, need not go.
fn spare_needless_removals(
    index: usize,
    rollout: &mut Rollout,
    world: &World<'_>,
    tick: &mut Tick,
) {
    let is_aborted = rollout.header.control == Control::Aborted;
    let never_came = |turn: &&Turn| {
        turn.part == Part::Supply
            && turn.stage == Stage::Ended
            && !turn.memory.provided
            && (is_aborted || !turn.has_failed())
    };
    let absent: Vec<_> =
        rollout.turns.iter().filter(never_came).map(|turn| turn.host.clone()).collect();
    for (place, turn) in rollout.turns.iter_mut().enumerate() {
        if turn.part == Part::Unsurge && turn.stage == Stage::Queued && absent.contains(&turn.host)
        {
            turn.back_out(Verdict::Unneeded, "it was never added", world.now);
            tick.changed.insert((index, place));
        }
    }
}

/// Starts or retries one run that no person has asked for, and says whether it did.
fn keep_pools(rollouts: &mut Vec<Rollout>, world: &World<'_>, tick: &mut Tick) -> bool {
    let mut run = keeper::cleaning(rollouts, world);
    for (name, pool) in &world.estate.pools {
        match keeper::need(name, pool, rollouts, world) {
            Need::Run(needed) => run = run.or(Some(*needed)),
            Need::Retry(index, node) if rollouts[index].retry(&node, world.now).is_ok() => {
                tick.rewritten.insert(index);
                return true;
            }
            Need::At(at) => tick.wake_at = tick.wake_at.into_iter().chain([at]).min(),
            _ => {}
        }
    }
    let Some(run) = run else { return false };
    tick.rewritten.insert(rollouts.len());
    rollouts.push(run);
    true
}

fn turn_at(rollouts: &mut [Rollout], (rollout, turn): Slot) -> Option<&mut Turn> {
    rollouts.get_mut(rollout)?.turns.get_mut(turn)
}

fn grant(rollouts: &mut [Rollout], admission: Admission, world: &World<'_>) {
    let inherited = admission.from.and_then(|slot| turn_at(rollouts, slot)).and_then(hand_over);
    let Some(turn) = turn_at(rollouts, admission.slot) else { return };
    (turn.stage, turn.wave, turn.reached_at) = (Stage::Active, Some(admission.wave), world.now);
    if turn.timeline.before.is_empty() {
        turn.timeline.before = Timeline::portray(&turn.host, world);
    }
    let Some(lease) = admission.lease else { return };
    if let Some(memory) = inherited {
        turn.memory = Memory {
            changed: turn.memory.changed,
            carried: memory.carried.clone().or(turn.memory.carried.take()),
            ..memory
        };
    }
    let is_taken_over = admission.from.is_some();
    let is_quarantined = world
        .node_of(&turn.host)
        .is_some_and(|(_, node)| imprint::is_quarantined(node) && node.unschedulable);
    turn.memory.found_unfit |= is_taken_over || is_quarantined;
    turn.memory.disrupted |= is_taken_over;
    take_seat(turn, world);
    turn.lease = Some(lease);
    turn.finish_task(world.now);
}

/// Takes the lease from a turn that stopped short. If it left its host out of the cluster, what it knew goes along.
fn hand_over(turn: &mut Turn) -> Option<Memory> {
    turn.lease = None;
    if !turn.memory.out {
        return None;
    }
    turn.unfinished.clear();
    let fresh = Memory { changed: true, carried: turn.memory.carried.clone(), ..Memory::default() };
    Some(std::mem::replace(&mut turn.memory, fresh))
}

/// Notes where the host is and how it is set up, unless it is out of its cluster and only memory can tell.
pub(crate) fn take_seat(turn: &mut Turn, world: &World<'_>) {
    if turn.memory.out {
        return;
    }
    let host = world.hosts.get(&turn.host);
    let seat = seat_of(turn, world).or(turn.memory.seat.take());
    let memory = &mut turn.memory;
    memory.enrolment = host.map_or(0, |host| host.enrolment);
    let without_a_node =
        (turn.nodeless && turn.method != Method::Add).then(|| turn.origin.cluster.clone());
    memory.set_up_for = seat.as_ref().map(|seat| seat.cluster.clone()).or(without_a_node);
    memory.distribution = memory
        .set_up_for
        .as_ref()
        .map(|cluster| world.distribution(cluster, host))
        .unwrap_or_default();
    memory.seat = seat;
}

fn roll_back_after_a_gate(rollouts: &mut Vec<Rollout>, now: Timestamp, tick: &mut Tick) -> bool {
    let broke_a_gate = |turn: &Turn| {
        turn.verdict() == Some(Verdict::Failed(Failure::Gate)) && turn.stage == Stage::Ended
    };
    let rollback = rollouts.iter_mut().enumerate().find_map(|(index, rollout)| {
        let header = &rollout.header;
        let due = header.spec.on_gate_failure == OnGateFailure::Rollback
            && header.control != Control::Aborted;
        // A refusal, as when no node was changed yet, leaves the rollout halted.
        let rollback = (due && rollout.turns.iter().any(broke_a_gate))
            .then(|| rollout.roll_back(true, GATE, now).ok())??;
        Some((index, rollback))
    });
    let Some((index, rollback)) = rollback else { return false };
    tick.rewritten.extend([index, rollouts.len()]);
    rollouts.push(rollback);
    true
}

/// A host that no turn will come back to has settled once a person has it Ready and uncordoned.
fn free_mended_hosts(rollouts: &mut [Rollout], world: &World<'_>, tick: &mut Tick) {
    let serves = |host: &HostId| {
        world.node_of(host).is_some_and(|(cluster, node)| {
            world.cluster(cluster).is_ok() && node.is_serving() && !imprint::is_joining(node)
        })
    };
    for (index, rollout) in rollouts.iter_mut().enumerate() {
        let is_left_to_people =
            rollout.header.control == Control::Aborted || rollout.header.request.is_some();
        for (place, turn) in rollout.turns.iter_mut().enumerate() {
            if turn.stage == Stage::Ended
                && turn.lease.is_some()
                && (is_left_to_people || !turn.has_failed())
                && serves(&turn.host)
            {
                (turn.lease, turn.memory.out) = (None, false);
                turn.unfinished.clear();
                tick.changed.insert((index, place));
            }
        }
    }
}

fn note_returns(world: &World<'_>, tick: &mut Tick) {
    if world.marks.iter().any(|(_, mark)| *mark == Mark::WrittenOff) {
        for (cluster, view) in world.clusters.iter().filter(|(_, view)| view.trouble.is_none()) {
            let serving = view.snapshot.nodes.values().filter(|node| node.is_serving());
            let hosts = serving.map(|node| world.host_of(cluster, node));
            tick.returned.extend(
                hosts
                    .filter(|host| world.is_marked(host, Mark::WrittenOff))
                    .flat_map(|host| world.aliases(&host)),
            );
        }
    }
}
