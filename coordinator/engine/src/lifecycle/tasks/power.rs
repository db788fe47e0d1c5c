//! The tasks that read a host's power, cut it and restore it.
//!
//! Unlike a step, a cut has no journal that says whether it has happened. So no leader cuts the power, or vouches
//! to Kubernetes that it is off, on what another leader saw: it reads the power again, and decides afresh.

use std::collections::BTreeSet;

use super::steps::on_host;
use super::timeouts::BUILT_IN;
use super::{
    Context, NotDone, TaskResult, control_plane, emit, fail, machines, node, repair, wait_for,
};
use crate::job::{AgentWork, Job, Report, Work};
use crate::kube::{Node, NodeRef, Pod, PodPhase, Snapshot, Taint};
use crate::lifecycle::{Action, Event, Failure, OutcomeKind, Removal, Stop, Task};
use crate::power::{PowerAction, Reading, Switch};
use crate::spec::{Reboot, StepKind};
use crate::text::some_of;
use crate::{HumanDuration, Wait, node_patch};

/// Kubernetes takes under a minute to notice that a kubelet has gone silent.
const NOT_READY_WITHIN: HumanDuration = HumanDuration::minutes(2);

pub fn switch(cx: &Context<'_>) -> Option<Switch> {
    cx.observed.switch(&cx.op.from.cluster, &cx.op.host, &cx.op.from.name)
}

fn require_switch(cx: &Context<'_>) -> TaskResult<Switch> {
    switch(cx).map_or_else(|| fail("it has no entry under the cluster's `power.hosts`"), Ok)
}

/// A removal uses the power only where there is one.
fn skip_removal_without_power(cx: &Context<'_>) -> TaskResult {
    let is_removal = cx.op.action.is_confirmed_off();
    if is_removal && switch(cx).is_none() { emit(Event::TaskDone) } else { Ok(()) }
}

/// Gives whether the machine is off afterwards.
fn call(cx: &Context<'_>, action: PowerAction) -> TaskResult<bool> {
    let (name, switch) = (&cx.op.from.name, require_switch(cx)?);
    let (what, failure) = match action {
        PowerAction::Status => ("its power to be read", "its power cannot be read"),
        PowerAction::Off => ("its power to go off", "it does not count as off"),
        PowerAction::On => ("its power to come on", "it could not be powered on"),
    };
    match cx.report() {
        Some(Report::Power(Reading::On)) => Ok(false),
        Some(Report::Power(Reading::Off)) => Ok(true),
        Some(Report::Power(Reading::Unknown(cause))) => {
            fail(format!("{failure}: {cause}; see `noderoll logs {name}`"))
        }
        Some(Report::Power(Reading::OffButSpeaking)) if cx.op.saved.power.is_cut => {
            wrong_entry(cx, "its agent still answers after its power was cut")
        }
        Some(Report::Power(Reading::OffButSpeaking)) => {
            wrong_entry(cx, "its power reads as off while its agent answers")
        }
        Some(Report::Power(Reading::SilencedOthers(others))) => {
            wrong_entry(cx, &format!("{} went silent when its power was cut", some_of(others)))
        }
        _ => cx.run(Work::Power(Box::new(switch), action), what).and(wait_for(what)),
    }
}

/// Whatever machine was cut is powered on again.
fn wrong_entry<T>(cx: &Context<'_>, evidence: &str) -> TaskResult<T> {
    let reason = format!(
        "{evidence}, so the entry of {} under `power.hosts` seems to lead to another machine; all repair has stopped until you correct it, and retry or skip the node",
        cx.op.from.name
    );
    let cleanup: &[_] = if cx.op.saved.power.is_cut { &[Task::PowerOn] } else { &[] };
    let stop = Stop::new(OutcomeKind::Failed(Failure::WrongPowerEntry), reason, cleanup);
    emit(Event::Stopped(stop))
}

/// A reading is compared with the agent, which may not have found a new leader yet.
pub fn before_reading(cx: &Context<'_>) -> TaskResult {
    skip_removal_without_power(cx)?;
    cx.await_returning_agent()
}

pub fn confirm_off(cx: &Context<'_>) -> TaskResult {
    if call(cx, PowerAction::Status)? {
        return Ok(());
    }
    fail("it is under `confirmedOff`, but its power is on; power it off, then retry")
}

pub fn check(cx: &Context<'_>) -> TaskResult {
    let is_off = call(cx, PowerAction::Status)?;
    cx.save(|saved| {
        let power = &mut saved.power;
        power.is_off = is_off;
        power.read_by = Some(cx.observed.leader_since);
    })
}

fn require_own_reading(cx: &Context<'_>) -> TaskResult {
    if cx.op.saved.power.read_by == Some(cx.observed.leader_since) {
        return Ok(());
    }
    emit(Event::PowerUnknown)
}

/// Whether its agent has spoken from another boot than the one that was cut.
fn has_booted(cx: &Context<'_>) -> bool {
    let now = cx.observed.hosts.get(&cx.op.host).map(|host| &host.facts.boot_id);
    now.zip(cx.op.saved.power.boot_id.as_ref()).is_some_and(|(now, before)| now != before)
}

/// The agent's session was closed when it fell silent, so a new one from the same boot shows that nothing stopped it.
fn require_no_survivor(cx: &Context<'_>) -> TaskResult {
    if cx.op.saved.power.is_off && cx.observed.is_connected(&cx.op.host) && !has_booted(cx) {
        return wrong_entry(cx, "its agent has connected again with no boot since the cut");
    }
    Ok(())
}

pub fn before_off(cx: &Context<'_>) -> TaskResult {
    skip_removal_without_power(cx)?;
    require_own_reading(cx)?;
    let (op, power) = (cx.op, &cx.op.saved.power);
    let is_removal = op.action == Action::Remove(Removal::Unreachable);
    if power.is_cut && power.is_off {
        return emit(Event::TaskDone);
    }
    // An earlier leader began the cut. A host that has come back since is not cut a second time.
    if power.is_cut && (has_booted(cx) || is_down_to_begin_with(cx) && repair::is_ready(cx)?) {
        return if is_removal { fail("it has come back") } else { emit(Event::TaskDone) };
    }
    match op.action {
        Action::Repair => repair::before_cut(cx)?,
        Action::Remove(Removal::Unreachable) => machines::before_delete(cx)?,
        Action::InPlace(_) if !cx.spec.allow_control_plane_downtime => {
            node::require_drained(cx)?;
            control_plane::guard(cx)?;
        }
        _ => node::require_drained(cx)?,
    }
    if let Some(node) = cx.run.wrong_entry {
        return fail(format!("no power is cut while the entry of {node} is wrong"));
    }
    let host = cx.observed.hosts.get(&op.host);
    if host.is_some_and(|host| host.hosts_coordinator) {
        return fail("the coordinator runs on it, and could not power it on again");
    }
    cx.save(|saved| saved.power.boot_id = host.map(|host| host.facts.boot_id.clone()))
}

/// The node of a step may be Ready up to its cut. Any other is cut only for being down.
fn is_down_to_begin_with(cx: &Context<'_>) -> bool {
    matches!(cx.op.action, Action::Repair | Action::Remove(Removal::Unreachable))
}

pub fn off(cx: &Context<'_>) -> TaskResult {
    require_own_reading(cx)?;
    if !call(cx, PowerAction::Off)? {
        return fail("the fence agent reported success, and the power is still on");
    }
    cx.save(|saved| saved.power.is_off = true)
}

/// Tells Kubernetes that the host is off, which lets it start the host's pods elsewhere and detach their volumes.
pub fn move_pods(cx: &Context<'_>) -> TaskResult {
    require_own_reading(cx)?;
    require_no_survivor(cx)?;
    let is_off = cx.op.saved.power.is_off && !has_booted(cx);
    let Some(of) = cx.op.saved.node.as_ref().filter(|_| is_off) else { return Ok(()) };
    let Some(node) = cx.node(of)? else { return Ok(()) };
    if node.ready {
        // The kubelet may have reported just before the cut, or a person may have powered the host on.
        let until = NOT_READY_WITHIN.after(cx.op.reached_at.max(cx.observed.leader_since));
        if cx.op.saved.power.boot_id.as_ref() != Some(&node.boot_id) {
            return Ok(());
        } else if until <= cx.observed.now {
            return wrong_entry(cx, "its kubelet still reports after its power was cut");
        }
        return Err(NotDone::WaitingUntil(Wait::For("its Node to be NotReady".into()), until));
    }
    node::patch(cx, of, node_patch::put_out_of_service(node))?;
    await_departures(cx, of, cx.snapshot(&of.cluster)?, node)
}

/// Kubernetes marks the pods that do not tolerate the taint as terminating. Its collector would delete them
/// within 20 seconds, and we do the same at once.
fn await_departures(
    cx: &Context<'_>,
    of: &NodeRef,
    snapshot: &Snapshot,
    node: &Node,
) -> TaskResult {
    let (taint, mut jobs, mut left) = (Taint::of_out_of_service(), Vec::new(), Vec::new());
    let stays = |pod: &Pod| {
        pod.mirror || pod.due_to_end.is_none() && pod.placement.has_toleration_for(&taint)
    };
    let mut kept_claims = BTreeSet::new();
    for pod in snapshot.pods.on(&node.name).filter(|pod| pod.phase != PodPhase::Finished) {
        if stays(pod) {
            kept_claims.extend(pod.claims.iter().map(|claim| pod.name.sibling(claim)));
            continue;
        }
        let id = cx.part_id(&pod.uid);
        // A finalizer is its owner's business, and no reason to keep the host off.
        if pod.finalizers.is_empty() || cx.run.reports.get(&id) != Some(&Report::Succeeded) {
            left.push(format!("pod {}", pod.name));
        }
        if pod.due_to_end.is_some() {
            let work = Work::DeletePod(of.cluster.clone(), pod.name.clone(), pod.uid.clone());
            jobs.push(Job { id, host: cx.op.host.clone(), work });
        }
    }
    for (_, volume) in snapshot.attachments.values().filter(|(on, _)| *on == node.name) {
        let claim = snapshot.volumes.get(volume).and_then(|volume| volume.claim.as_ref());
        if !claim.is_some_and(|claim| kept_claims.contains(claim)) {
            left.push(format!("the attachment of volume {volume}"));
        }
    }
    if left.is_empty() {
        return Ok(());
    }
    Err(NotDone::Waiting(Wait::For(format!("these to go: {}", some_of(&left))), jobs))
}

/// The fence agent of an earlier leader may still be running, and would cut the host again as it boots.
pub fn before_on(cx: &Context<'_>) -> TaskResult {
    let until = require_switch(cx)?.longest_call().after(cx.observed.leader_since);
    if cx.op.saved.power.has_stray_cut && cx.observed.now < until {
        let what = "any power-off by an earlier coordinator to have taken effect";
        return Err(NotDone::WaitingUntil(Wait::For(what.into()), until));
    }
    Ok(())
}

pub fn on(cx: &Context<'_>) -> TaskResult {
    if call(cx, PowerAction::On)? {
        return fail("the fence agent reported success, and the power is still off");
    }
    Ok(())
}

pub fn await_boot(cx: &Context<'_>) -> TaskResult {
    require_no_survivor(cx)?;
    if cx.observed.is_connected(&cx.op.host) {
        return Ok(());
    }
    wait_for("its agent to connect after the power cycle")
}

pub fn lift_taint(cx: &Context<'_>) -> TaskResult {
    let Some(of) = &cx.op.saved.node else { return Ok(()) };
    node::patch(cx, of, cx.node(of)?.and_then(node_patch::put_in_service))
}

pub fn check_mounts(cx: &Context<'_>) -> TaskResult {
    on_host(cx, AgentWork::CheckMounts, BUILT_IN, "the check of its mounts")
}

/// A step that needs a power cycle has the tasks of one put before it, and is then reached a second time.
pub fn cycle_step(cx: &Context<'_>) -> TaskResult {
    if cx.op.saved.power.has_cycled {
        return check_mounts(cx);
    }
    require_switch(cx)?;
    on_host(cx, AgentWork::PrepareForCut, BUILT_IN, "the flush of its disks")?;
    emit(Event::PowerCycleDue)
}

pub fn reboot_step(cx: &Context<'_>, when: Reboot, timeout: HumanDuration) -> TaskResult {
    if cx.op.saved.power.has_cycled {
        return check_mounts(cx);
    }
    on_host(cx, AgentWork::Reboot(when), timeout, "the reboot")
}

/// Whether a task whose time is up is a reboot that has not come back, and has a power cycle left to try.
pub fn can_rescue(cx: &Context<'_>) -> bool {
    let step = cx.op.running_step(cx.spec);
    step.is_some_and(|step| matches!(step.kind, StepKind::Reboot(_)))
        && !cx.op.saved.power.has_cycled
        && !cx.observed.is_connected(&cx.op.host)
        && switch(cx).is_some()
}
