//! The tasks that act on the Node and its pods: cordon, drain, verify and uncordon.

use super::{Context, NotDone, TaskResult, control_plane, emit, fail, membership, wait_for};
use crate::drain::{self, Undrainable};
use crate::host::binding;
use crate::job::{Job, Report, Work};
use crate::kube::{Node, NodeRef};
use crate::lifecycle::{Event, Failure, OutcomeKind, Stop, Task};
use crate::node_patch::{self, NodePatch};
use crate::readiness::{self, Baseline};
use crate::spec::NewAddress;
use crate::text::some_of;
use crate::{HumanDuration, Wait};

/// Pods that keep coming back to a cordoned node are put there by something that a drain cannot outlast.
const MOST_REDRAINS: u32 = 3;
/// Long enough for a restart of the coordinator, and well within the deadline of `Release`.
const CHECKPOINT_PATIENCE: HumanDuration = HumanDuration::minutes(1);

/// While a Node has one of these taints, the DaemonSets that do not tolerate it have no pods there yet.
const NOT_YET_USABLE: [&str; 3] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/network-unavailable",
];

/// `None` while the host is detached, or has no Node.
pub fn attached<'a>(cx: &Context<'a>) -> Option<&'a NodeRef> {
    if cx.op.is_detached() { None } else { cx.op.saved.node.as_ref() }
}

fn require_node<'a>(cx: &Context<'a>, of: &NodeRef) -> TaskResult<&'a Node> {
    cx.node(of)?.ok_or_else(|| {
        NotDone::Failed(format!(
            "Node {} was deleted or replaced by someone else; check the host, then retry",
            of.node
        ))
    })
}

/// Notes what the drain is about to disturb.
pub fn before_cordon(cx: &Context<'_>) -> TaskResult {
    control_plane::require_servers_upgraded(cx)?;
    let is_noted = cx.op.saved.baseline.is_some() && cx.op.is_disrupted();
    let Some(of) = attached(cx).filter(|_| !is_noted) else { return Ok(()) };
    let (snapshot, node) = (cx.snapshot(&of.cluster)?, cx.node(of)?);
    cx.save(|saved| {
        saved.kubelet_minor = node.and_then(Node::minor_version);
        saved.volumes = membership::volumes(cx.spec, snapshot, &of.node);
        let baseline = Baseline::of(snapshot, &of.node, &cx.drain_policy());
        saved.baseline = Some(baseline.with_displaced(saved.baseline.as_ref()));
    })
}

pub fn cordon(cx: &Context<'_>) -> TaskResult {
    let Some(of) = attached(cx) else { return Ok(()) };
    if cx.task == Task::Recordon && cx.node(of)?.is_none() {
        return Ok(());
    }
    patch(cx, of, node_patch::cordon(require_node(cx, of)?, cx.meta.name.as_str()))
}

pub fn uncordon(cx: &Context<'_>) -> TaskResult {
    patch_if_there(cx, node_patch::uncordon)
}

/// The node counts as skipped, and not as done, since its change may be incomplete.
pub fn readmit(cx: &Context<'_>) -> TaskResult {
    let earlier = cx.op.outcome().map_or("", |outcome| &outcome.reason);
    let reason = format!("{earlier}; verified, and back in service");
    emit(Event::Stopped(Stop::new(OutcomeKind::Skipped, reason, &[Task::Release])))
}

pub fn quarantine(cx: &Context<'_>) -> TaskResult {
    patch_if_there(cx, node_patch::quarantine)
}

/// A success is first written to the host's journal. Without that, a restored coordinator could not tell
/// it from a failure that was put back in service.
pub fn release(cx: &Context<'_>) -> TaskResult {
    // The node has succeeded with or without the checkpoint, so it must not fail for the sake of one.
    let is_overdue =
        cx.op.started().is_some_and(|it| CHECKPOINT_PATIENCE.after(it.at) <= cx.observed.now);
    if cx.op.has_passed() && cx.observed.is_connected(&cx.op.host) && !is_overdue {
        cx.run(Work::WriteJournal, "its agent to record the success")?;
    }
    patch_if_there(cx, node_patch::release)
}

fn patch_if_there(cx: &Context<'_>, change: fn(&Node) -> Option<NodePatch>) -> TaskResult {
    let Some(of) = &cx.op.saved.node else { return Ok(()) };
    patch(cx, of, cx.node(of)?.and_then(change))
}

/// A patch is done only when the cluster shows it. It holds for one version of the Node, so each version is a new job.
pub fn patch(cx: &Context<'_>, of: &NodeRef, patch: Option<NodePatch>) -> TaskResult {
    let Some(patch) = patch else { return Ok(()) };
    let id = cx.part_id(format_args!("patch.{}", patch.resource_version));
    let wait = match cx.run.reports.get(&id) {
        Some(Report::Pending(wait)) => wait.clone(),
        _ => Wait::For(match patch.unschedulable {
            Some(true) => format!("Node {} to be cordoned", of.node),
            Some(false) => format!("Node {} to be uncordoned", of.node),
            None => format!("the labels and taints of Node {} to be updated", of.node),
        }),
    };
    let work = Work::Patch(of.cluster.clone(), patch);
    Err(NotDone::Waiting(wait, vec![Job { id, host: cx.op.host.clone(), work }]))
}

pub fn drain(cx: &Context<'_>) -> TaskResult {
    let Some(of) = attached(cx) else { return Ok(()) };
    let policy = cx.drain_policy();
    let (behavior, most) = (policy.undrainable_node_behavior, policy.max_quarantined);
    let reason = match cx.run(Work::Drain(of.clone(), policy), "its pods to be evicted") {
        Err(NotDone::Failed(reason)) if !cx.op.has_changed_host => reason,
        other => return other,
    };
    let failed = OutcomeKind::Failed(Failure::Drain);
    emit(Event::Stopped(match behavior {
        Undrainable::Cordon if cx.run.quarantined < most => {
            let cleanup = [Task::RestoreReplicas, Task::Settle, Task::Quarantine, Task::Release];
            Stop::new(OutcomeKind::Quarantined, reason, &cleanup)
        }
        // It cannot go back in service, so it keeps its slot.
        _ if cx.op.was_unfit => return fail(reason),
        Undrainable::Schedule => Stop::new(failed, reason, cx.op.way_back()),
        Undrainable::Skip => {
            // The rollout goes on, so the pods that did leave must recover before the slot is released.
            let mut stop = Stop::new(OutcomeKind::Skipped, reason, cx.op.way_back());
            stop.cleanup.insert(stop.cleanup.len() - 1, Task::Settle);
            stop
        }
        Undrainable::Cordon => {
            let reason =
                format!("{reason}; it was not quarantined, since `maxQuarantined` is {most}");
            Stop::new(failed, reason, cx.op.way_back())
        }
    }))
}

pub fn restore_replicas(cx: &Context<'_>) -> TaskResult {
    let Some(of) = cx.op.saved.node.clone() else { return Ok(()) };
    cx.run(Work::RestoreReplicas(of), "scaled-up Deployments to be scaled back")
}

/// The node must still be cordoned, and no pod may have arrived since the drain.
pub fn require_drained(cx: &Context<'_>) -> TaskResult {
    let Some(of) = attached(cx) else { return Ok(()) };
    // The API may be down because of this very host, which must not be left half changed for that.
    if cx.op.has_changed_host && cx.observed.cluster(&of.cluster).is_err() {
        return Ok(());
    }
    if !require_node(cx, of)?.unschedulable {
        return fail(format!(
            "someone uncordoned {} while it was being changed; a retry drains it again",
            of.node
        ));
    }
    let (snapshot, policy) = (cx.snapshot(&of.cluster)?, cx.drain_policy());
    match &drain::remaining(snapshot, &of.node, &policy, cx.observed.now)[..] {
        [] => Ok(()),
        _ if cx.op.redrains < MOST_REDRAINS => emit(Event::PodsArrived),
        pods => fail(format!(
            "pods keep arriving after the drain ({}); stop whatever schedules them there",
            some_of(pods)
        )),
    }
}

/// Notes which pods run in this boot, so that their status can be told from that of the next.
pub fn sight_pods(cx: &Context<'_>) -> TaskResult {
    let Some(of) = attached(cx) else { return Ok(()) };
    let (Ok(snapshot), Ok(Some(node))) = (cx.snapshot(&of.cluster), cx.node(of)) else {
        return Ok(());
    };
    if node.boot_id != cx.connected_host()?.facts.boot_id {
        return Ok(());
    }
    cx.save(|saved| readiness::sight_pods(snapshot, node, &mut saved.sightings))
}

fn to_verify<'a>(cx: &Context<'a>) -> TaskResult<&'a NodeRef> {
    cx.op.saved.node.as_ref().map_or_else(|| fail("the host has no Node to verify"), Ok)
}

pub fn heartbeat(cx: &Context<'_>) -> TaskResult {
    cx.run(Work::Heartbeat(to_verify(cx)?.clone()), "the kubelet's heartbeat")
}

pub fn verify(cx: &Context<'_>) -> TaskResult {
    let (of, host) = (to_verify(cx)?, cx.connected_host()?);
    let node = require_node(cx, of)?;
    // After a quick reboot, Ready may still be what the kubelet said before it.
    let is_of_this_boot = !node.boot_id.is_empty() && node.boot_id == host.facts.boot_id;
    if !is_of_this_boot || !binding::same_machine(host, node) {
        return wait_for("the kubelet to report the host's current boot id");
    }
    if !node.ready || node.taints.iter().any(|taint| NOT_YET_USABLE.contains(&taint.key.as_str())) {
        return wait_for("its Node to be Ready");
    }
    if let Some(NewAddress::Fixed(address)) = cx.op.joins_as().address
        && !cx.op.is_being_readmitted()
        && !node.addresses.iter().any(|shown| shown.parse() == Ok(address))
    {
        let shown = node.addresses.join(", ");
        return wait_for(format!("its Node to show the address {address}, and not only {shown}"));
    }
    let (snapshot, saved) = (cx.snapshot(&of.cluster)?, &cx.op.saved);
    if let Some(pod) = readiness::stale_pods(snapshot, node, &saved.sightings).first() {
        return wait_for(format!("its kubelet to report pod {} since the boot", pod.name));
    }
    match &readiness::broken_daemons(snapshot, node, saved.baseline.as_ref())[..] {
        [] => control_plane::require_version_skew(cx, node),
        daemons => wait_for(format!("DaemonSet pods to be ready: {}", some_of(daemons))),
    }
}
