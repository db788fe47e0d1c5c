//! What is done for pools unasked: filling them up, giving up dead nodes, and cleaning those that return.

use jiff::Timestamp;

use super::auto_replace::countdown;
use super::change::{Reach, change, run};
use super::supply::retirement;
use super::{Pool, Standing};
use crate::checks::Finding;
use crate::rollout::{Direction, Part, PoolRun, Rollout, Stage, State, Turn, itinerary};
use crate::spec::{Method, RolloutSpec};
use crate::{PoolName, RolloutName, Span, World};

const KEEPER: &str = "noderoll";
/// The rollout whose runs clean revoked hosts.
pub(crate) const CLEANING: &str = "revoked-hosts";
/// After a first failed attempt. It doubles with each.
const BACKOFF_SECONDS: u64 = 15;

pub enum Need {
    Nothing,
    Run(Box<Rollout>),
    /// Another attempt at this turn of this run.
    Retry(usize, String),
    At(Timestamp),
    Lacks(Box<Finding>),
    /// Its last change stopped short.
    Person(State),
}

pub fn need(name: &PoolName, pool: &Pool, rollouts: &[Rollout], world: &World<'_>) -> Need {
    let (spec, last) = (&pool.spec, Rollout::latest(rollouts, &name.rollout()));
    match last.map(|(index, last)| (index, last, last.state())) {
        Some((index, last, State::Halted)) => {
            return another_attempt(index, last, spec.auto_replace.max_attempts, world.now);
        }
        Some((_, _, State::Aborted)) => return Need::Person(State::Aborted),
        Some((_, last, _)) if last.has_work() => return Need::Nothing,
        _ if pool.deleting || world.cluster(&spec.cluster).is_err() => return Need::Nothing,
        _ => {}
    }
    let automatic = |mut run: Rollout| {
        run.header.pool = Some(PoolRun { blue_green: None, automatic: true });
        (run.header.spec.canary.approve, run.header.spec.canary.soak, run.header.spec.batches) =
            (false, Span::ZERO, None);
        Need::Run(Box::new(run))
    };
    let filling = change(name, spec, &Reach::TopUp, KEEPER, rollouts, world);
    if !filling.run.turns.is_empty() {
        return automatic(filling.run);
    }
    let due = world.estate.machines_of(name).filter_map(|(host, machine)| {
        Some((countdown(host, spec, rollouts, world)?.ok()?, host, machine))
    });
    match (due.min_by_key(|(at, ..)| *at), filling.shortage) {
        // Giving up more nodes would not mend that, and they may yet come back.
        (_, Some(shortage)) => Need::Lacks(Box::new(shortage)),
        (Some((at, ..)), None) if at > world.now => Need::At(at),
        (Some((_, host, machine)), None) => {
            let turn = Turn {
                part: Part::Scrap,
                confirmed_off: true,
                ..retirement(host, machine, spec, world)
            };
            automatic(run(name, spec, vec![turn], KEEPER, rollouts, world))
        }
        (None, None) => Need::Nothing,
    }
}

/// Only for a machine that was asked for by no one, and of which nothing is left.
fn another_attempt(index: usize, run: &Rollout, most: usize, now: Timestamp) -> Need {
    let may_repeat = |turn: &&Turn| {
        turn.part == Part::Supply
            && turn.stage == Stage::Ended
            && !turn.memory.provided
            && (turn.attempt as usize) + 1 < most
    };
    let failed = run.turns.iter().find(|turn| turn.has_failed()).filter(may_repeat);
    match failed.filter(|_| run.header.pool.is_some_and(|pool| pool.automatic)) {
        None => Need::Person(State::Halted),
        Some(turn) => match Span::seconds(BACKOFF_SECONDS << turn.attempt.min(8))
            .after(turn.ended_at.unwrap_or(now))
        {
            at if at > now => Need::At(at),
            _ => Need::Retry(index, turn.host.to_string()),
        },
    }
}

/// A run for the first revoked host that has come back, and has none yet.
pub fn cleaning(rollouts: &[Rollout], world: &World<'_>) -> Option<Rollout> {
    let name = RolloutName::from(CLEANING);
    let is_dealt_with = |host| {
        rollouts.iter().flat_map(|rollout| &rollout.turns).any(|turn| {
            turn.host == host && (turn.part == Part::Banish || turn.stage != Stage::Ended)
        })
    };
    let is_back = |(host, machine): &(&crate::HostId, &super::Machine)| {
        machine.standing == Standing::Revoked
            && world.is_connected(host)
            && !is_dealt_with((*host).clone())
    };
    let (host, machine) = world.estate.machines.iter().find(is_back)?;
    let spec = RolloutSpec {
        cluster: machine.cluster.clone(),
        method: Method::Remove,
        ..RolloutSpec::default()
    };
    let identity = crate::rollout::Identity {
        cluster: machine.cluster.clone(),
        name: machine.name.clone(),
        address: None,
    };
    let mut turn = Turn {
        host: host.clone(),
        method: Method::Remove,
        part: Part::Banish,
        roles: world.roles(host, None),
        nodeless: true,
        machine: Some(machine.clone()),
        origin: identity.clone(),
        goal: identity,
        ..Turn::default()
    };
    turn.todo = itinerary(&spec, Direction::Forward, &turn);
    let number = Rollout::next_number(rollouts, &name);
    Some(Rollout::new(name, number, spec, vec![turn], KEEPER, world.now))
}
