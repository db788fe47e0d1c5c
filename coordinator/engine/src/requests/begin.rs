//! What `begin` comes to: nothing, the run that is open, another attempt at one that failed, or a new one.

use super::{Refusal, Request, Standing, last_finished, runs, standing};
use crate::checks::{Finding, Severity};
use crate::rollout::{Control, Direction, Rollout, Stage, Task, itinerary};
use crate::spec::{Canary, Method, Nodes, RolloutSpec};
use crate::{ChangeName, ClusterName, HostId, RolloutName, RunId, Span, World, imprint, plan};

/// These pass once the server that is out is back.
const OF_THE_CONTROL_PLANE: [&str; 3] = ["quorum", "last-api-server", "datastore"];

const MOST_OPEN: usize = 32;

#[derive(Clone, Debug)]
pub struct Asking {
    pub host: HostId,
    pub change: ChangeName,
    pub revision: Option<String>,
    pub method: Method,
    pub hold: Span,
}

#[derive(Debug)]
pub enum Decision {
    /// This run stands for the request as it is.
    Follow(RunId),
    /// This run must end first; then ask again.
    Await(RunId),
    /// Runs to store, each at its place. The last stands for the request.
    Store(Vec<(usize, Rollout)>),
}

pub fn begin(
    asking: &Asking,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Result<Decision, Refusal> {
    let Asking { host, change, revision, method, .. } = asking;
    let has_this_revision = |run: &&Rollout| {
        revision.is_some() && run.header.request.as_ref().is_some_and(|it| it.revision == *revision)
    };
    if let Some(run) = last_finished(rollouts, host, change, world).filter(has_this_revision) {
        return Ok(Decision::Follow(run.header.id()));
    }
    let Some((place, run)) = runs(rollouts, host, change).next() else {
        return Ok(Decision::Store(vec![(rollouts.len(), start(asking, rollouts, world)?)]));
    };
    let is_counted = run.turns.iter().any(|turn| turn.lease.is_some());
    let mut changed = run.clone();
    match standing(run, None) {
        Standing::Finishing => return Ok(Decision::Await(run.header.id())),
        Standing::Queued | Standing::Draining | Standing::Held => {}
        Standing::Failed if is_counted && run.is_unfinished() => {
            try_again(&mut changed, asking, world)
        }
        _ => {
            if run.is_unfinished() {
                changed.header.control = Control::Aborted;
            }
            let next = start(asking, rollouts, world)?;
            return Ok(Decision::Store(vec![(place, changed), (rollouts.len(), next)]));
        }
    }
    if run.header.spec.method != *method {
        return Err(Refusal::OtherMethod(change.clone(), run.header.spec.method));
    }
    changed.header.request = Some(request(asking));
    Ok(if changed == *run {
        Decision::Follow(run.header.id())
    } else {
        Decision::Store(vec![(place, changed)])
    })
}

fn request(asking: &Asking) -> Request {
    let Asking { host, change, revision, hold, .. } = asking.clone();
    Request { host, change, revision, hold, finished: false }
}

fn spec(asking: &Asking, cluster: &ClusterName, world: &World<'_>) -> RolloutSpec {
    let settings = world.clusters.get(cluster).map(|view| view.spec.host_requests.clone());
    RolloutSpec {
        cluster: cluster.clone(),
        nodes: Nodes { names: Some(vec![asking.host.as_str().into()]), ..Nodes::default() },
        method: asking.method,
        canary: Canary { count: 0, ..Canary::default() },
        ..settings.unwrap_or_default()
    }
}

fn start(asking: &Asking, rollouts: &[Rollout], world: &World<'_>) -> Result<Rollout, Refusal> {
    let Asking { host, change, method, .. } = asking;
    let is_open = |run: &&Rollout| {
        run.has_work() && run.header.request.as_ref().is_some_and(|it| it.host == *host)
    };
    if rollouts.iter().filter(is_open).count() >= MOST_OPEN {
        return Err(Refusal::TooMany(MOST_OPEN));
    }
    let holders = || {
        let turns = rollouts.iter().flat_map(|run| run.turns.iter().map(move |turn| (run, turn)));
        turns.filter(|(_, turn)| turn.lease.is_some())
    };
    let failed_elsewhere = holders().find(|(run, turn)| {
        turn.host == *host && turn.stage == Stage::Ended && !run.header.is_request_for(change)
    });
    if let Some((run, _)) = failed_elsewhere {
        return Err(Refusal::FailedElsewhere(run.header.name.clone()));
    }
    let (cluster, node) = world.node_of(host).ok_or(Refusal::Unbound)?;
    if imprint::is_quarantined(node) {
        return Err(Refusal::Quarantined(node.name.clone()));
    }
    if *method != Method::InPlace && world.is_server(host, Some(node)) {
        return Err(Refusal::Server);
    }
    let name = RolloutName::from(match cluster.as_str() {
        "default" => format!("{change}@{}", node.name),
        _ => format!("{change}@{cluster}/{}", node.name),
    });
    let spec = spec(asking, cluster, world);
    let mut plan = plan::plan(&name, &spec, None, rollouts, world);
    let a_server_is_out =
        holders().any(|(_, turn)| turn.roles.is_server() && turn.origin.cluster == *cluster);
    let lasts = |finding: &&Finding| {
        finding.severity == Severity::Blocker
            && !(a_server_is_out && OF_THE_CONTROL_PLANE.contains(&finding.check.as_str()))
    };
    if let Some(Finding { message, remedy, .. }) = plan.findings.iter().find(lasts) {
        return Err(Refusal::Blocked(format!("{message}; {remedy}")));
    }
    for turn in &mut plan.turns {
        turn.requested = true;
        turn.todo = itinerary(&spec, Direction::Forward, turn);
    }
    let number = Rollout::next_number(rollouts, &name);
    let mut run =
        Rollout::new(name, number, spec, plan.turns, &format!("host {}", node.name), world.now);
    run.header.request = Some(request(asking));
    Ok(run)
}

/// Under the cluster's present settings, and from early enough to hand the host over again.
fn try_again(run: &mut Rollout, asking: &Asking, world: &World<'_>) {
    run.header.spec = spec(asking, &run.header.spec.cluster, world);
    for turn in &mut run.turns {
        let whole = itinerary(&run.header.spec, Direction::Forward, turn);
        let failed_at =
            turn.unfinished.front().filter(|_| turn.unfinished.contains(&Task::HandOver));
        let first = failed_at.filter(|task| whole.contains(task)).copied().unwrap_or(Task::Drain);
        turn.unfinished = whole.into_iter().skip_while(|task| *task != first).collect();
    }
    run.requeue(0, world.now);
}
