//! The tasks that act on the Node and its pods: cordon, drain, verify, uncordon and settle.

use super::{Context, Progress, servers, volumes};
use crate::cluster::Node;
use crate::drain::{self, Undrainable};
use crate::imprint::{self, NodePatch};
use crate::job::{Job, Report, Work};
use crate::recovery::{self, Baseline};
use crate::rollout::{Failure, Seat, Task, Turn, Verdict};
use crate::spec::NewAddress;
use crate::wait::{first_of, some_of};
use crate::{Wait, binding};

/// Pods that keep coming back to a cordoned node are put there by something that a drain cannot outlast.
const MOST_REDRAINS: u32 = 3;

/// While one of these stands, DaemonSets that do not tolerate it have not even been given their pods.
const NOT_YET_USABLE: [&str; 3] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/network-unavailable",
];

fn gone(seat: &Seat) -> Progress {
    Progress::Failed(format!(
        "Node {} was deleted or replaced by someone else; check the host, then retry",
        seat.node
    ))
}

/// The seat, unless the host is out of its cluster and there is no Node to work on.
fn seat_in_service(turn: &Turn) -> Option<Seat> {
    turn.memory.seat.clone().filter(|_| !turn.memory.out)
}

/// Notes what the drain is about to disturb.
pub(super) fn remember(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = seat_in_service(turn).filter(|_| turn.memory.baseline.is_none()) else {
        return Progress::Done;
    };
    cx.observe(&seat, |snapshot, node| {
        turn.memory.kubelet_minor = node.and_then(Node::minor_version);
        let volumes = volumes(cx.spec(turn), snapshot, &seat.node);
        (turn.memory.keep, turn.memory.discard) = (volumes.keep, volumes.discard);
        turn.memory.baseline =
            Some(Baseline::of(snapshot, &seat.node, &cx.spec(turn).drain_policy()));
        Progress::Done
    })
}

pub(super) fn cordon(turn: &Turn, task: Task, cx: &Context<'_>) -> Progress {
    let Some(seat) = seat_in_service(turn) else { return Progress::Done };
    cx.observe(&seat, |_, node| match node {
        Some(node) => patch(turn, &seat, imprint::cordon(node, cx.header.name.as_str()), cx),
        None if task == Task::Fence => Progress::Done,
        None => gone(&seat),
    })
}

/// Brings the Node, if there is one, to where `change` has nothing left to do.
pub(super) fn imprint(
    turn: &Turn,
    change: fn(&Node) -> Option<NodePatch>,
    cx: &Context<'_>,
) -> Progress {
    let Some(seat) = &turn.memory.seat else { return Progress::Done };
    cx.observe(seat, |_, node| patch(turn, seat, node.and_then(change), cx))
}

/// A patch is done when the cluster shows it. It holds for one version of the Node, so each version is a new job.
pub(super) fn patch(
    turn: &Turn,
    seat: &Seat,
    patch: Option<NodePatch>,
    cx: &Context<'_>,
) -> Progress {
    let Some(patch) = patch else { return Progress::Done };
    let id = format!("{}.patch.{}", cx.header.step_id(turn), patch.resource_version).into();
    let wait = match cx.reports.get(&id) {
        Some(Report::Pending(wait)) => wait.clone(),
        _ => Wait::For(format!("a change to Node {}", seat.node)),
    };
    Progress::Pending(
        wait,
        vec![Job { id, host: turn.host.clone(), work: Work::Patch(seat.cluster.clone(), patch) }],
    )
}

pub(super) fn drain(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = seat_in_service(turn) else { return Progress::Done };
    let policy = cx.spec(turn).drain_policy();
    let (behavior, most_quarantined) = (policy.undrainable_node_behavior, policy.max_quarantined);
    let reason = match cx.run(turn, Work::Drain(seat, policy), "its pods to leave") {
        Progress::Failed(reason) if !turn.memory.changed => reason,
        other => return other,
    };
    let now = cx.world.now;
    let mut way_back = turn.way_back().to_vec();
    match behavior {
        Undrainable::Skip => {
            // The rollout goes on, so the pods that did leave must recover before the slot is released.
            way_back.insert(way_back.len() - 1, Task::Settle);
            turn.stop_short(Verdict::Skipped, reason, &way_back, now);
        }
        Undrainable::Cordon if cx.quarantined < most_quarantined => {
            turn.stop_short(
                Verdict::Quarantined,
                reason,
                &[Task::PutBack, Task::Settle, Task::Quarantine, Task::Release],
                now,
            );
        }
        Undrainable::Cordon => {
            let reason = format!(
                "{reason}; it was not quarantined, since `maxQuarantined` is {most_quarantined}"
            );
            turn.stop_short(Verdict::Failed(Failure::Drain), reason, &way_back, now);
        }
        Undrainable::Schedule => {
            turn.stop_short(Verdict::Failed(Failure::Drain), reason, &way_back, now)
        }
    }
    Progress::Moved
}

pub(super) fn put_back(turn: &Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = turn.memory.seat.clone() else { return Progress::Done };
    cx.run(turn, Work::PutBack(seat), "scaled-up workloads to be put back")
}

/// Just before a step: the node is still cordoned, and no pod has arrived since the drain.
pub(super) fn still_drained(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = seat_in_service(turn) else { return Progress::Done };
    // The API may be away because of this very host, which must not be left half changed for that.
    if turn.memory.changed && cx.world.cluster(&seat.cluster).is_err() {
        return Progress::Done;
    }
    cx.observe(&seat, |snapshot, node| {
        let Some(node) = node else { return gone(&seat) };
        if !node.unschedulable {
            return Progress::Failed(format!(
                "someone uncordoned {} while it was being changed; `retry` drains it again",
                seat.node
            ));
        }
        let pods =
            drain::remaining(snapshot, &seat.node, &cx.spec(turn).drain_policy(), cx.world.now);
        if pods.is_empty() {
            return Progress::Done;
        }
        if turn.memory.redrains >= MOST_REDRAINS {
            return Progress::Failed(format!(
                "pods keep arriving after the drain ({}); stop what puts them there",
                some_of(&pods)
            ));
        }
        turn.memory.redrains += 1;
        turn.detour(Task::Drain, cx.world.now);
        Progress::Moved
    })
}

pub(super) fn heartbeat(turn: &Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = turn.memory.seat.clone() else {
        return Progress::Failed("the host has no Node to verify".into());
    };
    cx.run(turn, Work::Heartbeat(seat), "a fresh heartbeat from its kubelet")
}

pub(super) fn verify(turn: &Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = &turn.memory.seat else {
        return Progress::Failed("the host has no Node to verify".into());
    };
    let Some(host) = cx.host(turn).filter(|host| host.connected) else {
        return cx.agent_is_there(turn);
    };
    cx.observe(seat, |snapshot, node| {
        let Some(node) = node else { return gone(seat) };
        // After a quick reboot, Ready is what the kubelet said before it.
        if node.boot_id.is_empty()
            || node.boot_id != host.facts.boot_id
            || !binding::same_machine(host, node)
        {
            return Progress::waiting("its Node to report this boot of the host");
        }
        if !node.ready
            || node.taints.iter().any(|taint| NOT_YET_USABLE.contains(&taint.key.as_str()))
        {
            return Progress::waiting("its Node to be Ready");
        }
        if let Some(NewAddress::Fixed(address)) = turn.heading().address
            && !node.addresses.iter().any(|shown| shown.parse() == Ok(address))
        {
            return Progress::waiting(format!(
                "its Node to show the address {address}, and not only {}",
                node.addresses.join(", ")
            ));
        }
        match &recovery::unready_daemons(snapshot, node, turn.memory.baseline.as_ref())[..] {
            [] => servers::within_skew(turn, node, cx),
            daemons => {
                Progress::waiting(format!("DaemonSet pods to be ready: {}", some_of(daemons)))
            }
        }
    })
}

pub(super) fn settle(turn: &Turn, cx: &Context<'_>) -> Progress {
    let (Some(baseline), Some(lease)) = (&turn.memory.baseline, &turn.lease) else {
        return Progress::Done;
    };
    match cx.world.cluster(&lease.cluster).map(|view| first_of(baseline.lagging(view.snapshot))) {
        Ok(None) => Progress::Done,
        Ok(Some(lagging)) => {
            Progress::waiting(format!("displaced workloads to recover: {lagging}"))
        }
        Err(trouble) => {
            Progress::Pending(Wait::Cluster(lease.cluster.clone(), trouble), Vec::new())
        }
    }
}
