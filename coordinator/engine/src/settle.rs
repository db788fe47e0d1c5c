//! Whether the workloads that a node displaced have recovered, as far as they can and still want to.

use crate::NodeName;
use crate::finding::Check;
use crate::fit::Room;
use crate::kube::{Kind, Node, Owner, Pod, Snapshot};
use crate::node_patch::has_own_cordon;
use crate::readiness::Baseline;
use crate::spec::RolloutSpec;

#[derive(Clone, Copy)]
pub struct Settling<'a> {
    pub snapshot: &'a Snapshot,
    pub baseline: &'a Baseline,
    pub spec: &'a RolloutSpec,
    pub node: Option<&'a NodeName>,
    pub is_leaving: bool,
    /// Operators have had their time to make new pods. What a custom kind wants cannot be read, only seen.
    pub operators_have_acted: bool,
}

impl<'a> Settling<'a> {
    /// The workloads that have fewer ready pods than before, and are yet to get them.
    pub fn lagging(&self) -> impl Iterator<Item = String> {
        self.short().filter_map(|(owner, ready, before, replicas)| {
            let wanted = before.min(replicas.saturating_sub(self.stranded(owner)));
            (ready < wanted).then(|| format!("{owner} has {ready} of {wanted} ready"))
        })
    }

    /// The workloads that are short of pods, once none is lagging.
    pub fn staying_down(&self) -> Vec<String> {
        let words = |(owner, ready, before, _)| {
            format!("{owner} stays down to {ready} of {before} ready pods")
        };
        self.short().map(words).collect()
    }

    /// Each with the number of its ready pods now, that of before, and that of the pods which it wants.
    fn short(&self) -> impl Iterator<Item = (&'a Owner, usize, usize, usize)> {
        let displaced = self.baseline.ready.iter().filter(|(it, _)| it.kind != Kind::DaemonSet);
        displaced.filter_map(|(owner, before)| {
            let ready = self.snapshot.ready_pods(owner);
            if ready >= *before || self.spec.waives(Check::FitsNowhere, &owner.name.to_string()) {
                return None;
            }
            let replicas = self.replicas(owner, *before);
            (ready < replicas).then_some((owner, ready, *before, replicas))
        })
    }

    fn replicas(&self, owner: &Owner, before: usize) -> usize {
        let workloads = &self.snapshot.workloads;
        let of = |owner| self.snapshot.active_workload(owner).map_or(0, |it| it.replicas);
        if !matches!(owner.kind, Kind::Other(_)) {
            return of(owner);
        }
        let made = self.snapshot.live_pods(owner).count();
        let by_replica_sets = workloads.replica_sets_of(owner).map(of).reduce(|a, b| a + b);
        by_replica_sets.unwrap_or(if self.operators_have_acted { made } else { made.max(before) })
    }

    /// How many of the workload's pods are Pending for a cause that this node's wait cannot end.
    fn stranded(&self, owner: &Owner) -> usize {
        let snapshot = self.snapshot;
        let pending: Vec<&Pod> = snapshot.unschedulable_pods(owner).collect();
        // A person's cordon on this very node is no fault of its change either.
        let is_taken = |node: &&Node| {
            has_own_cordon(node) || node.unschedulable && self.node == Some(&node.name)
        };
        let taken = || snapshot.nodes.values().filter(is_taken);
        if pending.is_empty() {
            0
        } else if self.is_leaving {
            // An empty Node counts towards a topology spread, and holds such pods back until it is deleted.
            let spread: Vec<_> =
                pending.into_iter().filter(|it| !it.placement.spread.is_empty()).collect();
            if spread.is_empty() {
                return 0;
            }
            let mut room = Room::in_service(snapshot);
            room.take_out(taken().map(|node| &node.name).chain(self.node), true);
            spread.into_iter().filter(|pod| room.place(pod).is_ok()).count()
        } else {
            // The scheduler may not have looked again since this node came back, so it is offered first.
            let own =
                self.node.and_then(|name| snapshot.nodes.get(name)).filter(|it| it.is_serving());
            let taken: Vec<_> = taken().map(as_if_back).collect();
            let mut room = Room::of(snapshot, own.into_iter().chain(&taken));
            let waits_for_another = |node: &Node| own.is_none_or(|own| own.name != node.name);
            pending.into_iter().filter(|pod| room.place(pod).is_ok_and(waits_for_another)).count()
        }
    }
}

fn as_if_back(node: &Node) -> Node {
    let mut node = node.clone();
    node.taints.retain(|taint| !taint.is_automatic());
    node
}
