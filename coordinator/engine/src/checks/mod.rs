//! What would go wrong if these nodes were drained. `plan` and `doctor` both ask here.

mod amiss;
mod evictions;
mod found;
mod moves;
mod others;
mod volumes;

use foldhash::HashMap;
use jiff::Timestamp;

pub use volumes::{LocalVolume, local_volumes};
pub(crate) use volumes::{is_system_directory, local_volumes_of};

use self::found::Found;
use crate::NodeName;
use crate::drain::{self, PodAction, Policy};
use crate::finding::{Check, Finding, Severity};
use crate::fit::Room;
use crate::kube::{Pod, Snapshot};

pub struct Scope<'a> {
    /// The nodes of each are out together.
    pub waves: Vec<Vec<&'a NodeName>>,
    pub policy: &'a Policy,
    pub fate: Fate,
    pub has_gate: bool,
    pub now: Timestamp,
}

/// What becomes of the nodes once they are drained.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Return,
    /// Other hosts get their labels and taints, but not their volumes.
    AreReplaced,
    Leave,
}

impl<'a> Scope<'a> {
    /// Each node by itself, with no more said than for a plain drain.
    pub fn one_at_a_time(nodes: &'a [NodeName], policy: &'a Policy, now: Timestamp) -> Self {
        let waves = nodes.iter().map(|node| vec![node]).collect();
        Self { waves, policy, fate: Fate::Return, has_gate: false, now }
    }

    fn nodes(&self) -> impl Iterator<Item = &'a NodeName> {
        self.waves.iter().flatten().copied()
    }
}

/// One finding for each check and object, blockers first, without those that are waived.
pub fn findings<'a>(snapshot: &'a Snapshot, scope: &Scope<'a>) -> Vec<Finding> {
    let mut found = Found::among(scope.nodes());
    let mut leaving: HashMap<_, _> = scope.nodes().map(|node| (node, Vec::new())).collect();
    // In the order of their names, replicas come together, and what they share is still in the processor's cache.
    for pod in snapshot.pods.all().filter(|pod| pod.is_live()) {
        if let Some(node) = &pod.node
            && let Some(of_its_node) = leaving.get_mut(node)
            && check_pod(snapshot, pod, node, scope, &mut found)
        {
            of_its_node.push((node, pod));
        }
    }
    // Nodes that do not come back all end up out together.
    let (all, mut room) = ([scope.nodes().collect()], Room::in_service(snapshot));
    for wave in if scope.fate == Fate::Leave { &all } else { &scope.waves[..] } {
        let mut moving: Vec<_> =
            wave.iter().filter_map(|it| leaving.remove(it)).flatten().collect();
        // A pod that follows others can only be placed after them.
        moving.sort_by_key(|(_, pod)| !pod.placement.pod_affinity.is_empty());
        room.take_out(wave.iter().copied(), scope.fate == Fate::Leave);
        for pod in moving {
            moves::check(snapshot, pod, wave, scope, &mut room, &mut found);
        }
    }
    for node in scope.nodes().filter_map(|name| snapshot.nodes.get(name)) {
        amiss::on_node(snapshot, node, scope, &mut found);
        others::on_node(snapshot, node, scope, &mut found);
        let node = &node.name;
        for volume in local_volumes(snapshot, node).into_iter().filter(|volume| volume.in_use) {
            let message = format!(
                "volume {} is at {} on {node}, and no drain moves it",
                volume.name, volume.path
            );
            found.add(Severity::Warning, Check::LocalData, &volume.name, node, || (message, "its pod is without that data until the node is back; replicate it if that matters".into()));
        }
    }
    if let Some(first) = scope.nodes().next() {
        amiss::in_rules(snapshot, first, scope, &mut found);
        others::in_cluster(snapshot, first, &mut found);
    }
    found.without(&scope.policy.waived)
}

/// Says whether the pod would have to leave its node.
fn check_pod(
    snapshot: &Snapshot,
    pod: &Pod,
    node: &NodeName,
    scope: &Scope<'_>,
    found: &mut Found,
) -> bool {
    match drain::pod_action(snapshot, pod, scope.policy, scope.now) {
        PodAction::Stays | PodAction::Completes => return false,
        PodAction::Refused(blocker) => {
            let check = blocker.check.unwrap_or(Check::UnmanagedPod);
            found.add(Severity::Blocker, check, snapshot.subject(pod), node, || {
                (blocker.to_string(), blocker.remedy.clone())
            });
        }
        PodAction::Evicted => evictions::guard(snapshot, pod, node, scope.policy, found),
        PodAction::Deleted => {}
    }
    evictions::downtime(snapshot, pod, node, scope.policy, found);
    evictions::lost_work(snapshot, pod, node, found);
    evictions::lost_turn(snapshot, pod, node, found);
    true
}
