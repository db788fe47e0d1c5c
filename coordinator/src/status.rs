//! How runs and their nodes are described, in `status`, in events and in metrics alike.

use jiff::Timestamp;
use noderoll_engine::lifecycle::{Direction, NodeOperation, OutcomeKind, Phase, State};
use noderoll_engine::registry::Schedule;
use noderoll_engine::run::{Run, RunState};
use noderoll_engine::{HostId, Observed, RolloutName, Wait};
use noderoll_proto::{Exit, v1};

use crate::state::Cache;

/// Pairs each operation of the run at `index` with what it waits for.
pub fn operations(
    cache: &Cache,
    index: usize,
) -> impl Iterator<Item = (&NodeOperation, Option<&Wait>)> {
    let operations = cache.runs[index].operations.iter().enumerate();
    operations.map(move |(place, op)| (op, cache.waits.get(&(index, place))))
}

pub fn rollout_status(cache: &Cache, index: usize) -> v1::RolloutStatus {
    let run = &cache.runs[index];
    let meta = &run.meta;
    let operations = || operations(cache, index);
    let slots = operations().find_map(|(_, wait)| match wait? {
        Wait::Budget { limit, .. } => Some(*limit),
        _ => None,
    });
    let exit = exit(run, operations());
    let left = if exit.is_none() { run.time_left(slots, cache.infra.now()) } else { None };
    v1::RolloutStatus {
        name: meta.name.to_string(),
        run: meta.run,
        state: run.state().to_string(),
        method: meta.spec.method.to_string(),
        cluster: meta.cluster().to_string(),
        applied_at: time(meta.applied_at),
        applied_by: meta.applied_by.clone(),
        rollback: meta.direction != Direction::Forward,
        exit: exit.map(|exit| exit as u32),
        seconds_left: left.map(|it| it.duration().as_secs()),
        nodes: operations().map(|(op, wait)| node_status(run, op, wait)).collect(),
        schedule: None,
    }
}

/// Describes the run at `index` with the rollout's schedule, or the schedule alone if it has no run
/// yet.
pub fn with_schedule(cache: &Cache, name: &RolloutName, index: Option<usize>) -> v1::RolloutStatus {
    let mut shown = index.map(|index| rollout_status(cache, index)).unwrap_or_default();
    let Some(schedule) = cache.infra.registry.schedules.get(name) else { return shown };
    let starts = cache.infra.observe(|observed| schedule.next_starts(observed));
    shown.schedule = schedule_status(name, schedule, &starts, &cache.runs);
    if index.is_some() {
        return shown;
    }
    let needs_a_person =
        schedule.paused || schedule.missed.as_ref().is_some_and(|it| it.retry_at.is_none());
    v1::RolloutStatus {
        name: name.to_string(),
        state: "Scheduled".into(),
        method: schedule.spec.method.to_string(),
        cluster: schedule.spec.cluster.to_string(),
        applied_by: schedule.author.name.to_string(),
        exit: needs_a_person.then_some(Exit::Waiting as u32),
        ..shown
    }
}

pub fn schedule_status(
    name: &RolloutName,
    schedule: &Schedule,
    starts: &[Timestamp],
    runs: &[Run],
) -> Option<v1::ScheduleStatus> {
    let times = schedule.spec.schedule.as_ref()?;
    let (trouble, remedy) = schedule.trouble(name, runs).map(|it| (it.reason, it.remedy)).unzip();
    let resume = schedule.paused.then(|| format!("noderoll resume {name}"));
    Some(v1::ScheduleStatus {
        cron: times.cron().to_owned(),
        time_zone: times.time_zone(),
        paused: schedule.paused,
        next_starts: starts.iter().copied().map(time).collect(),
        trouble,
        next_command: resume.or(remedy).unwrap_or_default(),
    })
}

/// Returns the name of a host's Node, or without one its hostname.
pub fn name_of(host: &HostId, observed: &Observed<'_>) -> String {
    match (observed.node_of(host), observed.hosts.get(host)) {
        (Some((_, node)), _) => node.name.to_string(),
        (None, Some(known)) => known.facts.hostname.clone(),
        (None, None) => host.to_string(),
    }
}

/// Returns `None` while anything in the rollout can still move by itself.
pub fn exit<'a>(
    run: &Run,
    operations: impl Iterator<Item = (&'a NodeOperation, Option<&'a Wait>)>,
) -> Option<Exit> {
    let mut for_a_person = false;
    let mut for_events = false;
    for (op, wait) in operations.filter(|(op, _)| !op.is_finished()) {
        match wait {
            Some(wait) if wait.needs_a_person() => for_a_person = true,
            // This node moves only when the other old nodes do.
            Some(Wait::BlueGreenSoak { until: None }) => {}
            _ if op.is_active() => return None,
            Some(Wait::Queue | Wait::Domain(_) | Wait::Capacity { .. }) => {}
            // Its slot may be held by a node of this rollout that waits for a person.
            Some(Wait::Budget { .. }) if run.active_operations().next().is_some() => {}
            _ => for_events = true,
        }
    }
    match run.state() {
        RunState::Succeeded => Some(Exit::Done),
        RunState::RolledBack if run.meta.direction == (Direction::Back { automatic: false }) => {
            Some(Exit::Done)
        }
        RunState::Incomplete => Some(Exit::Incomplete),
        RunState::RolledBack | RunState::Aborted | RunState::Halted => Some(Exit::Failed),
        RunState::Running | RunState::Paused => {
            (for_a_person && !for_events).then_some(Exit::Waiting)
        }
    }
}

pub fn phase(op: &NodeOperation) -> String {
    let coming = || op.tasks().iter().find_map(|task| task.phase());
    match &op.state {
        State::Queued(_) => Phase::Queued.to_string(),
        State::Running(_) | State::CleaningUp(..) => {
            coming().or(op.timeline.phase()).map_or("Ending".into(), |phase| phase.to_string())
        }
        State::Finished(outcome, _) => outcome.kind.to_string(),
    }
}

pub fn node_status(run: &Run, op: &NodeOperation, wait: Option<&Wait>) -> v1::NodeStatus {
    let name = &run.meta.name;
    let node = &op.from.name;
    let (detail, next_command) = match (op.outcome(), wait) {
        (_, Some(wait)) => (format!("waits for {wait}"), wait.remedy(name, node)),
        (Some(outcome), None) => {
            let left_out = matches!(
                outcome.kind,
                OutcomeKind::Failed(_) | OutcomeKind::Quarantined | OutcomeKind::Skipped
            );
            let can_be_retried = left_out && run.may_retry(op).is_ok();
            (
                outcome.reason.clone(),
                can_be_retried.then(|| format!("noderoll retry {name} {node}")),
            )
        }
        (None, None) => (String::new(), None),
    };
    v1::NodeStatus {
        node: node.to_string(),
        host: op.host.to_string(),
        phase: phase(op),
        detail,
        next_command: next_command.unwrap_or_default(),
        started_at: op.started_at().map(time),
        ended_at: op.finished_at().map(time),
    }
}

pub fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}
