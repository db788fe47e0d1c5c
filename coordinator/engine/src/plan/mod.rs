//! What a rollout would do, and every reason why it should not. It changes nothing.

mod domains;
mod drains;
mod hosts;
mod identity;
mod power;
mod previews;
mod retries;
mod select;
mod servers;
mod variables;
mod waves;

pub use power::{PowerEntry, power_advice, power_entries};
pub use previews::StepPreview;
pub(crate) use retries::after_an_edit;
pub use servers::QuorumStep;
pub use variables::{Programs, check_variables, programs};

use std::collections::HashMap;

use crate::finding::{Finding, Severity, refusal, warning};
use crate::host::Mark;
use crate::job::Preflight;
use crate::lifecycle::{self, Event, IllegalTransition, NodeOperation, OutcomeKind};
use crate::run::{Capacity, Run, all_operations};
use crate::schedule::{Conditions, NodeBudget, check_takeover};
use crate::spec::{Amount, Method, Pace, RolloutSpec};
use crate::{ClusterName, HostId, NodeName, Observed, RolloutName, Wait, node_patch, supply};

#[derive(Debug, Default)]
pub struct Plan {
    /// In the order in which they would start. For an edit, only those that have not begun.
    pub operations: Vec<NodeOperation>,
    /// Which nodes would be out together, if every node took equally long.
    pub waves: Vec<Vec<NodeName>>,
    /// Under `maxUnavailable: Auto`, what keeps each wave from being larger.
    pub wave_limits: Vec<String>,
    pub quorum: Vec<QuorumStep>,
    pub findings: Vec<Finding>,
    pub volumes: Vec<PlannedVolume>,
    /// What the coordinator must still ask the cluster and each host.
    pub preflights: Vec<(HostId, NodeName, Preflight)>,
    pub previews: Vec<StepPreview>,
}

#[derive(Debug)]
pub struct PlannedVolume {
    pub host: HostId,
    pub node: NodeName,
    pub name: String,
    pub path: String,
    pub discarded: bool,
}

impl Plan {
    pub fn is_refused(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Blocker)
    }
}

/// `edited` is the unfinished run that this file would change, if there is one.
pub fn plan(
    name: &RolloutName,
    spec: &RolloutSpec,
    edited: Option<&Run>,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Plan, IllegalTransition> {
    plan_without(&|_| None, name, spec, edited, runs, observed)
}

/// The plan of a run that no person watches. It skips the nodes that only a person can free, since it would
/// otherwise wait for them, and keep the next run from starting.
pub(crate) fn unattended(
    name: &RolloutName,
    spec: &RolloutSpec,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Plan, IllegalTransition> {
    let failed = all_operations(runs).filter(|(_, op)| op.is_finished() && op.lease.is_some());
    let failed_in: HashMap<_, _> = failed.map(|(run, op)| (&op.host, &run.meta.name)).collect();
    let cause_to_skip = |host: &HostId| match observed.node_of(host) {
        _ if observed.is_marked(host, Mark::Held) => Some("it was held".into()),
        Some((_, node)) if node_patch::is_quarantined(node) && node.unschedulable => {
            Some("it was quarantined".into())
        }
        _ => failed_in.get(host).map(|rollout| format!("it had failed in rollout {rollout}")),
    };
    plan_without(&cause_to_skip, name, spec, None, runs, observed)
}

fn plan_without(
    cause_to_skip: &dyn Fn(&HostId) -> Option<String>,
    name: &RolloutName,
    spec: &RolloutSpec,
    edited: Option<&Run>,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Plan, IllegalTransition> {
    let mut plan = Plan { findings: out_of_reach(name, spec, observed), ..Plan::default() };
    if plan.is_refused() {
        return Ok(plan);
    }
    let mut operations =
        select::operations(spec, edited, &taken_out(name, runs), observed, &mut plan.findings);
    if edited.is_none() {
        match supply::with_surge(&operations, name, spec, runs, observed) {
            Ok(with_surge) => operations = with_surge.unwrap_or(operations),
            Err(finding) => plan.findings.push(*finding),
        }
    }
    let mut draft = Run::next(name, spec.clone(), operations, "", runs, observed.now);
    for op in &mut draft.operations {
        if let Some(cause) = cause_to_skip(&op.host) {
            op.apply(Event::Cancelled(OutcomeKind::Skipped, cause), observed.now)?;
        }
    }
    if edited.is_some() && !spec.max_surge.is_zero() {
        // Its surge nodes are in the run already.
        draft.meta.spec.max_unavailable =
            Some(Pace::Fixed(Amount::Nodes(Capacity::of(&draft).window())));
    }
    examine(plan, draft, edited.is_some(), runs, observed)
}

/// The plan of a pool's change.
pub fn of_run(run: Run, runs: &[Run], observed: &Observed<'_>) -> Result<Plan, IllegalTransition> {
    let plan = Plan {
        findings: out_of_reach(&run.meta.name, &run.meta.spec, observed),
        ..Plan::default()
    };
    if plan.is_refused() { Ok(plan) } else { examine(plan, run, true, runs, observed) }
}

/// The operations that have taken a host out of its cluster, and whose saved view of it rollout `name` may rely on.
/// That is so for its own, and for any that brings the host back under the same name.
fn taken_out<'a>(name: &RolloutName, runs: &'a [Run]) -> Vec<&'a NodeOperation> {
    let comes_back_the_same =
        |op: &NodeOperation| (&op.to.cluster, &op.to.name) == (&op.from.cluster, &op.from.name);
    let out = all_operations(runs).filter(|(_, op)| op.lease.is_some() && op.is_detached());
    out.filter(|(run, op)| run.meta.name == *name || comes_back_the_same(op))
        .map(|(_, op)| op)
        .collect()
}

fn out_of_reach(name: &RolloutName, spec: &RolloutSpec, observed: &Observed<'_>) -> Vec<Finding> {
    let clusters =
        [&spec.cluster].into_iter().chain(spec.move_to.iter().map(|target| &target.cluster));
    let finding = |cluster: &ClusterName| {
        let wait = Wait::Cluster(cluster.clone(), observed.cluster(cluster).err()?);
        Some(refusal(
            "cluster",
            cluster,
            wait.to_string(),
            wait.advice(name, cluster, &NodeName::default()).to_string(),
        ))
    };
    clusters.filter_map(finding).collect()
}

/// With `is_partial`, the file may name volumes of nodes that are not in the draft.
fn examine(
    mut plan: Plan,
    mut draft: Run,
    is_partial: bool,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<Plan, IllegalTransition> {
    let spec = &draft.meta.spec;
    // A machine that has yet to be made, and a surge node at its end, cannot be looked at now.
    let is_there = |op: &NodeOperation| {
        !(op.action.removes_surge() || op.action.provisions() && op.has_driver())
    };
    let is_replaced = |run: &Run, op| run.meta.name == draft.meta.name && run.edit_reaches(op);
    let taken = all_operations(runs).filter(|(run, op)| op.is_active() && !is_replaced(run, op));
    let taken: HashMap<_, _> = taken.map(|(run, op)| (&op.host, &run.meta.name)).collect();
    let taken_out = taken_out(&draft.meta.name, runs);
    for op in draft.operations.iter_mut().filter(|op| op.is_queued() && is_there(op)) {
        // It may be rebooting, or down since it failed. Its operation waits, and the others need not.
        if !observed.is_connected(&op.host) && taken_out.iter().any(|other| other.host == op.host) {
            continue;
        }
        let taken_by = taken.get(&op.host).copied();
        hosts::check(op, spec, taken_by, observed, &mut plan.findings)?;
    }

    // The checks see each host as it will be found when it gets its lease.
    let mut going: Vec<NodeOperation> = draft
        .operations
        .iter()
        .filter(|op| op.is_queued() && !op.action.removes_surge())
        .cloned()
        .collect();
    for op in &mut going {
        let predecessor = taken_out.iter().copied().find(|other| other.host == op.host);
        op.apply(lifecycle::locate(op, predecessor, observed), observed.now)?;
    }
    plan.volumes = identity::check(&going, spec, is_partial, observed, &mut plan.findings);
    plan.findings.extend(going.iter().filter_map(|op| power::check(op, spec, observed)));
    plan.findings.extend(domains::check(&going, spec, is_partial, observed));
    let (waves, wave_limits) = waves::of(&draft, runs, observed)?;
    let numbered = waves.iter().enumerate().rev();
    let wave_of: HashMap<_, _> =
        numbered.flat_map(|(number, wave)| wave.iter().map(move |node| (node, number))).collect();
    going.sort_by_cached_key(|op| wave_of.get(&op.from.name).copied().unwrap_or(usize::MAX));
    plan.quorum = servers::check(&going, spec, observed, &mut plan.findings);
    plan.findings.extend(delays(&draft, &NodeBudget::of(&spec.cluster, runs, observed), observed));
    plan.findings.extend(left_out_of_service(&going, &draft, runs, observed));
    plan.findings.extend(drains::check(&going, &waves, &draft, runs, observed));
    if draft.meta.blue_green().is_some()
        && observed.clusters.get(&spec.cluster).is_some_and(|view| view.spec.rke.is_some())
    {
        plan.findings.push(refusal(
            "blue-green",
            &draft.meta.name,
            "`rke up` would uncordon the drained nodes",
            "leave `blueGreen` out",
        ));
    }
    for op in going.iter().filter(|op| op.method() != Method::InPlace && !op.nodeless) {
        let host = observed.hosts.get(&op.host).filter(|host| host.connected);
        plan.preflights.extend(host.map(|host| {
            (host.id.clone(), op.from.name.clone(), lifecycle::preflight(op, spec, host, observed))
        }));
    }
    plan.previews = previews::of(&going, spec, observed);
    Ok(Plan { waves, wave_limits, operations: draft.operations, ..plan })
}

/// What would keep the rollout from starting right away.
fn delays(run: &Run, budget: &NodeBudget, observed: &Observed<'_>) -> Vec<Finding> {
    let meta = &run.meta;
    let closed = observed.closed_window(meta).map(|wait| ("window", wait));
    let mut queued =
        run.operations.iter().filter(|op| op.is_queued() && op.method() != Method::Add);
    let window = Capacity::of(run).window();
    let full =
        queued.find_map(|op| budget.allows(&op.host, window).err()).map(|wait| ("budget", wait));
    let finding = |(check, wait): (&str, Wait)| {
        let mut remedy = wait.advice(&meta.name, meta.cluster(), &NodeName::default()).to_string();
        if remedy.is_empty() {
            remedy = "nothing; it continues by itself".into();
        }
        warning(check, meta.cluster(), format!("the rollout will wait for {wait}"), remedy)
    };
    closed.into_iter().chain(full).map(finding).collect()
}

/// The selected hosts that the rollout will not take until a person has dealt with them.
fn left_out_of_service(
    going: &[NodeOperation],
    draft: &Run,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Vec<Finding> {
    let holders = all_operations(runs).filter(|(_, op)| op.is_finished() && op.lease.is_some());
    let holders: HashMap<_, _> = holders.map(|(run, op)| (&op.host, (&run.meta, op))).collect();
    let finding = |op: &NodeOperation| {
        let (node, holder) = (&op.from.name, holders.get(&op.host).copied());
        let wait = check_takeover(&draft.meta, op, holder, observed).err()?;
        let remedy = wait.advice(&draft.meta.name, &op.from.cluster, node).to_string();
        Some(warning("out-of-service", node, format!("{node} will wait for {wait}"), remedy))
    };
    going.iter().filter_map(finding).collect()
}
