//! What a call of `begin` leads to: a run that exists, another attempt at one that failed, or a new run.

use super::{MOST_OPEN, RequestRefusal, RequestState, last_finished, runs_of, state};
use crate::advice::node_name;
use crate::finding::{Finding, Severity};
use crate::lifecycle::{
    Action, Change, Control, Direction, IllegalTransition, NodeOperation, Origin, Request, Task,
    retry, workflow,
};
use crate::run::{Run, all_operations};
use crate::spec::{Canary, Method, Nodes, RolloutSpec};
use crate::{
    ChangeName, ClusterName, HostId, HumanDuration, Observed, RolloutName, RunId, node_patch, plan,
};

/// A request is not refused for these checks while another server is out, since they pass once that is back.
const OF_THE_CONTROL_PLANE: [&str; 3] = ["quorum", "last-api-server", "datastore"];

#[derive(Clone, Debug)]
pub struct BeginRequest {
    pub host: HostId,
    pub change: ChangeName,
    pub revision: Option<String>,
    pub method: Method,
    pub hold: HumanDuration,
}

#[derive(Debug)]
pub enum Decision {
    /// This run already is the request, and nothing changes.
    Follow(RunId),
    /// This run must end first; then ask again.
    Await(RunId),
    /// These runs must be stored, each at its place. The last is the request.
    Store(Vec<(usize, Run)>),
}

pub fn begin(
    begin: &BeginRequest,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Decision, RequestRefusal> {
    let BeginRequest { host, change, revision, method, .. } = begin;
    let has_this_revision = |run: &&Run| {
        revision.is_some() && run.meta.request().is_some_and(|it| it.revision == *revision)
    };
    if let Some(run) = last_finished(runs, host, change, observed).filter(has_this_revision) {
        return Ok(Decision::Follow(run.meta.id()));
    }
    let Some((place, run)) = runs_of(runs, host, change).next() else {
        return Ok(Decision::Store(vec![(runs.len(), start(begin, runs, observed)?)]));
    };
    let mut changed = run.clone();
    match state(run, None) {
        RequestState::Finishing => return Ok(Decision::Await(run.meta.id())),
        RequestState::Queued | RequestState::Draining | RequestState::Held => {}
        RequestState::Failed if run.has_lease() && run.is_unfinished() => {
            try_again(&mut changed, begin, observed)?
        }
        _ => {
            if run.is_unfinished() {
                changed.meta.control = Control::Aborted;
            }
            let next = start(begin, runs, observed)?;
            return Ok(Decision::Store(vec![(place, changed), (runs.len(), next)]));
        }
    }
    if run.meta.spec.method != *method {
        return Err(RequestRefusal::OtherMethod(change.clone(), run.meta.spec.method));
    }
    changed.meta.origin = origin(begin);
    Ok(if changed == *run {
        Decision::Follow(run.meta.id())
    } else {
        Decision::Store(vec![(place, changed)])
    })
}

fn origin(begin: &BeginRequest) -> Origin {
    let BeginRequest { host, change, revision, hold, .. } = begin.clone();
    Origin::Request(Request { host, change, revision, hold, finished: false })
}

fn spec(begin: &BeginRequest, cluster: &ClusterName, observed: &Observed<'_>) -> RolloutSpec {
    let settings = observed.clusters.get(cluster).map(|view| view.spec.host_requests.clone());
    RolloutSpec {
        cluster: cluster.clone(),
        nodes: Nodes { names: Some(vec![begin.host.as_str().into()]), ..Nodes::default() },
        method: begin.method,
        canary: Canary { count: 0, ..Canary::default() },
        ..settings.unwrap_or_default()
    }
}

fn start(
    begin: &BeginRequest,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Run, RequestRefusal> {
    let BeginRequest { host, change, method, .. } = begin;
    let is_open =
        |run: &&Run| run.has_work() && run.meta.request().is_some_and(|it| it.host == *host);
    if runs.iter().filter(is_open).count() >= MOST_OPEN {
        return Err(RequestRefusal::TooMany(MOST_OPEN));
    }
    let holders = || all_operations(runs).filter(|(_, op)| op.lease.is_some());
    let failed_elsewhere = holders()
        .find(|(run, op)| op.host == *host && op.is_finished() && !run.meta.is_request_for(change));
    if let Some((run, _)) = failed_elsewhere {
        return Err(RequestRefusal::FailedElsewhere(run.meta.name.clone()));
    }
    let (cluster, node) = observed.node_of(host).ok_or(RequestRefusal::Unbound)?;
    if node_patch::is_quarantined(node) {
        return Err(RequestRefusal::Quarantined(node.name.clone()));
    }
    if *method != Method::InPlace && observed.is_server(host, Some(node)) {
        return Err(RequestRefusal::Server);
    }
    let name = RolloutName::from(format!("{change}@{}", node_name(cluster, &node.name)));
    let spec = spec(begin, cluster, observed);
    let mut plan = plan::plan(&name, &spec, None, runs, observed)?;
    let a_server_is_out =
        holders().any(|(_, op)| op.roles.is_server() && op.from.cluster == *cluster);
    let lasts = |finding: &&Finding| {
        finding.severity == Severity::Blocker
            && !(a_server_is_out && OF_THE_CONTROL_PLANE.contains(&finding.check.as_str()))
    };
    if let Some(Finding { message, remedy, .. }) = plan.findings.iter().find(lasts) {
        return Err(RequestRefusal::Blocked(format!("{message}; {remedy}")));
    }
    for op in &mut plan.operations {
        op.action = match op.action {
            Action::Rejoin(_) => Action::Rejoin(Change::Caller),
            _ => Action::InPlace(Change::Caller),
        };
    }
    let by = format!("host {}", node.name);
    let mut run = Run::next(&name, spec, plan.operations, &by, runs, observed.now);
    run.meta.origin = origin(begin);
    Ok(run)
}

/// The next attempt has the cluster's present settings, and starts early enough to hand the host over again.
fn try_again(
    run: &mut Run,
    begin: &BeginRequest,
    observed: &Observed<'_>,
) -> Result<(), IllegalTransition> {
    run.meta.spec = spec(begin, &run.meta.spec.cluster, observed);
    let resume = |op: &mut NodeOperation| {
        let whole = workflow(op, &run.meta.spec, Direction::Forward);
        let left =
            op.outcome().map(|it| &it.unfinished).filter(|it| it.contains(&Task::AwaitCaller));
        let failed_at = left.and_then(|left| left.front()).filter(|task| whole.contains(task));
        let first = failed_at.copied().unwrap_or(Task::Drain);
        let unfinished = whole.into_iter().skip_while(|task| *task != first).collect();
        op.apply(retry(op, &unfinished, &run.meta, false), observed.now)
    };
    run.operations.iter_mut().try_for_each(resume)
}
