//! Where an evicted pod would go: to another node, back to the cordoned one, or nowhere.

use super::{Check, Fate, Found, Scope, Severity, local_volumes};
use crate::NodeName;
use crate::fit::Room;
use crate::kube::{Owner, Pod, Snapshot, Taint};
use crate::text::some_of;

/// `wave` is the nodes that are out together, the pod's own among them.
pub(super) fn check<'a>(
    snapshot: &'a Snapshot,
    (node, pod): (&NodeName, &'a Pod),
    wave: &[&NodeName],
    scope: &Scope<'_>,
    room: &mut Room<'a>,
    found: &mut Found,
) {
    let is_made_again = |owner| !(pod.is_daemon() || pod.runs_once && Owner::is_custom(owner));
    let Some(owner) = snapshot.workload_of(pod).filter(|owner| is_made_again(owner)) else {
        return;
    };
    let (placed, ignores_cordon) = (room.place(pod), snapshot.ignores_cordon(pod));
    if placed.is_ok() && !ignores_cordon {
        return;
    }
    let subject = snapshot.subject(pod);
    if ignores_cordon {
        let how = match snapshot.pinned_node(pod) {
            Some(_) => "has a `nodeName`",
            None if pod.placement.has_toleration_for(&Taint::of_drain()) => {
                "tolerates every taint, a cordon's too"
            }
            None => "tolerates the NoSchedule taint of a cordon",
        };
        let serves_elsewhere = snapshot.live_pods(owner).any(|it| it.ready && it.node != pod.node);
        // Whether an operator would put its pod back is not written anywhere.
        let harms = placed.is_err()
            && pod.ready
            && !serves_elsewhere
            && !pod.runs_once
            && !owner.is_custom();
        let is_refused = harms && !scope.policy.says(snapshot, pod, |rule| rule.allow_downtime);
        let severity = if is_refused { Severity::Blocker } else { Severity::Warning };
        found.add(severity, Check::ToleratesCordon, subject, node, || {
            let fate = match &placed {
                Ok(_) => "may be scheduled again on the node that it is evicted from; it is then left there".into(),
                Err(misfits) => format!("fits on no other node ({misfits}), so it would be scheduled there again and go down with {node}"),
            };
            let remedy = format!("let the cordon keep it off, or leave it in place with `drain.workloads: [{{name: {subject}, skip: true}}]`");
            (format!("{owner} {how}, and {fate}"), remedy)
        });
    }
    let Err(misfits) = placed else { return };
    let is_for_good = match scope.fate {
        Fate::Return => false,
        Fate::AreReplaced => {
            let local = local_volumes(snapshot, node);
            snapshot.volumes_of(pod).any(|(name, _)| local.iter().any(|it| it.name == *name))
        }
        Fate::Leave => true,
    };
    let is_certain = misfits.are_final() && is_for_good;
    let severity = if is_certain { Severity::Blocker } else { Severity::Warning };
    found.add(severity, Check::FitsNowhere, subject, node, || {
        let others: Vec<_> = wave.iter().filter(|other| **other != node).collect();
        let company = if others.is_empty() { String::new() } else { format!(" with {} out too", some_of(&others)) };
        let until = if is_for_good { "for good" } else { "until its node is back" };
        let message = format!("pod {} of {owner} fits on no other node{company} ({misfits}), and would be Pending {until}", pod.name);
        (message, format!("add a node that suits it, or accept that with `waive: [{{check: {}, object: {subject}}}]`", Check::FitsNowhere))
    });
}
