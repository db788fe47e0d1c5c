//! How runs and their nodes are described, in `status`, in events and in metrics alike.

use jiff::Timestamp;
use noderoll_engine::lifecycle::{Direction, NodeOperation, Phase, State};
use noderoll_engine::registry::Schedule;
use noderoll_engine::run::{OperationIndex, Run, RunState};
use noderoll_engine::{Advice, HostId, Observed, RolloutName, Wait};
use noderoll_proto::{Exit, v1};

use crate::state::Cache;

/// Pairs each operation of the run at `index` with what it waits for.
pub fn operations(
    cache: &Cache,
    index: usize,
) -> impl Iterator<Item = (&NodeOperation, Option<&Wait>)> {
    let operations = cache.runs[index].operations.iter().enumerate();
    operations.map(move |(place, op)| (op, cache.standing.waits.get(&(index, place))))
}

/// Commands reach only the newest run of a name.
pub fn is_newest(runs: &[Run], index: usize) -> bool {
    Run::latest(runs, &runs[index].meta.name).is_some_and(|(newest, _)| newest == index)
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
        nodes: (0..run.operations.len()).map(|place| timed_status(cache, (index, place))).collect(),
        aborted_by: meta.aborted_by.clone(),
        workloads_down: workloads_down(cache, run),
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

/// Lists them only while the run is halted.
pub fn workloads_down(cache: &Cache, run: &Run) -> Vec<String> {
    let is_stopped = run.state() == RunState::Halted || run.is_aborted() && run.has_lease();
    let Some(registered) = cache.infra.clusters.get(run.meta.cluster()).filter(|_| is_stopped)
    else {
        return Vec::new();
    };
    let view = registered.cluster().view();
    match view.error() {
        Some(error) => vec![format!("unknown, since in cluster {} {error}", run.meta.cluster())],
        None => run.workloads_down(&view.snapshot),
    }
}

/// The same as [`node_status`], with the times of its wait and the reason for its hold.
pub fn timed_status(cache: &Cache, index: OperationIndex) -> v1::NodeStatus {
    let run = &cache.runs[index.0];
    let (op, wait) = (&run.operations[index.1], cache.standing.waits.get(&index));
    let mut status = node_status(run, op, wait);
    if wait.is_some() {
        let timeout = cache.standing.timeouts.get(&index);
        // Without a timeout, the task's own time may start afresh at each pass.
        let in_phase = op.timeline.spans.last().map_or(run.meta.applied_at, |span| span.since);
        status.waiting_since = Some(time(if timeout.is_some() { op.reached_at } else { in_phase }));
        status.times_out_at = timeout.copied().map(time);
    }
    if let (Some(Wait::Held), Some(note)) = (wait, cache.infra.mark_notes.of_hold(&op.host)) {
        status.detail += &format!(" (held by {note})");
    }
    status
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
    let node = &op.from.name;
    let (detail, advice) = match (op.outcome(), wait) {
        (_, Some(wait)) => {
            (format!("waiting for {wait}"), wait.advice(&run.meta.name, &op.from.cluster, node))
        }
        (Some(outcome), None) => (outcome.reason.clone(), run.advice_after(op)),
        (None, None) => (String::new(), Advice::default()),
    };
    let mut commands = advice.commands.into_iter();
    v1::NodeStatus {
        node: node.to_string(),
        host: op.host.to_string(),
        phase: phase(op),
        detail,
        next_command: commands.next().unwrap_or_default(),
        other_commands: commands.collect(),
        fix: advice.fix,
        waiting_since: None,
        times_out_at: None,
        started_at: op.started_at().map(time),
        ended_at: op.finished_at().map(time),
    }
}

pub fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}
