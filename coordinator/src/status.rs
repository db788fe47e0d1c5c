//! How runs and their nodes are described, in `status`, in events and in metrics alike.

use jiff::Timestamp;
use noderoll_engine::Wait;
use noderoll_engine::rollout::{self, Direction, Rollout, Stage, Turn, Verdict};
use noderoll_proto::{Exit, v1};

use crate::state::Cache;

/// Pairs each turn of the run at `index` with what it waits for.
pub fn turns(cache: &Cache, index: usize) -> impl Iterator<Item = (&Turn, Option<&Wait>)> {
    let turns = cache.rollouts[index].turns.iter().enumerate();
    turns.map(move |(place, turn)| (turn, cache.waits.get(&(index, place))))
}

pub fn rollout_status(cache: &Cache, index: usize) -> v1::RolloutStatus {
    let rollout = &cache.rollouts[index];
    let header = &rollout.header;
    let turns = || turns(cache, index);
    let slots = turns().find_map(|(_, wait)| match wait? {
        Wait::Budget { limit, .. } => Some(*limit),
        _ => None,
    });
    let exit = exit(rollout, turns());
    let left = if exit.is_none() { rollout.time_left(slots, cache.infra.now()) } else { None };
    v1::RolloutStatus {
        name: header.name.to_string(),
        run: header.run,
        state: rollout.state().to_string(),
        method: header.spec.method.to_string(),
        cluster: header.cluster().to_string(),
        applied_at: time(header.applied_at),
        applied_by: header.applied_by.clone(),
        rollback: header.direction != Direction::Forward,
        exit: exit.map(|exit| exit as u32),
        seconds_left: left.map(|it| it.duration().as_secs()),
        nodes: turns().map(|(turn, wait)| node_status(rollout, turn, wait)).collect(),
    }
}

/// Returns `None` while anything in the rollout can still move by itself.
pub fn exit<'a>(
    rollout: &Rollout,
    turns: impl Iterator<Item = (&'a Turn, Option<&'a Wait>)>,
) -> Option<Exit> {
    let mut for_a_person = false;
    let mut for_events = false;
    for (turn, wait) in turns.filter(|(turn, _)| turn.stage != Stage::Ended) {
        match wait {
            Some(wait) if wait.needs_a_person() => for_a_person = true,
            // This node moves only when the other old nodes do.
            Some(Wait::Standby { until: None }) => {}
            _ if turn.stage == Stage::Active => return None,
            Some(Wait::Turn | Wait::Domain(_) | Wait::Capacity { .. }) => {}
            // Its slot may be held by a node of this rollout that waits for a person.
            Some(Wait::Budget { .. }) if rollout.active_turns().next().is_some() => {}
            _ => for_events = true,
        }
    }
    match rollout.state() {
        rollout::State::Succeeded => Some(Exit::Done),
        rollout::State::RolledBack
            if rollout.header.direction == (Direction::Back { automatic: false }) =>
        {
            Some(Exit::Done)
        }
        rollout::State::Incomplete => Some(Exit::Incomplete),
        rollout::State::RolledBack | rollout::State::Aborted | rollout::State::Halted => {
            Some(Exit::Failed)
        }
        rollout::State::Running | rollout::State::Paused => {
            (for_a_person && !for_events).then_some(Exit::Waiting)
        }
    }
}

pub fn phase(turn: &Turn) -> String {
    let coming = || turn.todo.iter().find_map(|task| task.phase());
    match (turn.stage, turn.verdict()) {
        (Stage::Ended, Some(verdict)) => verdict.to_string(),
        (Stage::Active, _) => {
            coming().or(turn.timeline.phase()).map_or("Ending".into(), |phase| phase.to_string())
        }
        _ => "Queued".into(),
    }
}

pub fn node_status(rollout: &Rollout, turn: &Turn, wait: Option<&Wait>) -> v1::NodeStatus {
    let name = &rollout.header.name;
    let node = &turn.origin.name;
    let (detail, next_command) = match (&turn.ending, wait) {
        (_, Some(wait)) => (format!("waits for {wait}"), wait.remedy(name, node)),
        (Some(ending), None) => {
            let left_out = matches!(
                ending.verdict,
                Verdict::Failed(_) | Verdict::Quarantined | Verdict::Skipped
            );
            let can_be_retried = left_out && rollout.may_retry(turn).is_ok();
            (ending.reason.clone(), can_be_retried.then(|| format!("noderoll retry {name} {node}")))
        }
        (None, None) => (String::new(), None),
    };
    v1::NodeStatus {
        node: node.to_string(),
        host: turn.host.to_string(),
        phase: phase(turn),
        detail,
        next_command: next_command.unwrap_or_default(),
        started_at: turn.started_at().map(time),
        ended_at: turn.ended_at.map(time),
    }
}

pub fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}
