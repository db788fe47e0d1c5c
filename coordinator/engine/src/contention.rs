//! Which nodes can be out together: their pods fit on the rest, and they contend for no budget and no workload.

use std::fmt;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use crate::NodeName;
use crate::drain::{PodAction, Policy, budget, pod_action};
use crate::fit::Room;
use crate::kube::{ObjectName, Owner, Pod, Snapshot};
use crate::readiness::Baseline;

/// The scheduler does not pack as tightly as we can, and workloads grow meanwhile.
const SPARE_PERCENT: i128 = 10;

/// Why a node should not be out beside those that are.
#[derive(Clone, Debug, PartialEq)]
pub enum Contention {
    Budget { budget: ObjectName, with: NodeName },
    LastReplica(Owner),
    NoRoom(ObjectName),
}

/// The nodes that are out, and what they ask of the rest.
pub(crate) struct Outgoing<'a> {
    snapshot: &'a Snapshot,
    policy: Policy,
    now: Timestamp,
    nodes: HashSet<&'a NodeName>,
    /// For each budget that one of them is using: which, and how many evictions they have yet to ask of it.
    budgets: HashMap<&'a ObjectName, (&'a NodeName, usize)>,
    /// `None` if room is not to be reckoned.
    room: Option<Room<'a>>,
    /// A pod of theirs that is short of room already.
    unplaced: Option<&'a Pod>,
}

impl<'a> Outgoing<'a> {
    pub fn new(snapshot: &'a Snapshot, policy: Policy, now: Timestamp, reckons_room: bool) -> Self {
        // Nodes mostly go in the order of their names, so the last are the least likely to follow.
        let serving = snapshot.nodes.values().rev().filter(|node| node.is_serving());
        let room = reckons_room.then(|| Room::of(snapshot, serving).sparing(SPARE_PERCENT));
        let (nodes, budgets) = Default::default();
        Self { snapshot, policy, now, nodes, budgets, room, unplaced: None }
    }

    /// Adds a node whatever it contends for. `displaced` is what its drain has begun to move.
    pub fn add(&mut self, node: &'a NodeName, displaced: Option<&'a Baseline>) {
        let snapshot = self.snapshot;
        let mut pods = self.leaving(node);
        for (owner, before) in displaced.iter().flat_map(|it| &it.ready) {
            if snapshot.ready_pods(owner) < *before {
                // This takes a look at every replica, which is worth it only to reckon room.
                if self.room.is_some() {
                    let unready = snapshot.live_pods(owner).filter(|pod| !pod.ready);
                    pods.extend(unready.filter(|pod| pod.node.is_none()));
                    pods.extend(yet_to_be_made(snapshot, owner, *before, node));
                }
                let siblings = snapshot.live_pods(owner).take(1);
                for (name, _) in siblings.flat_map(|pod| snapshot.budgets.covering(pod)) {
                    self.budgets.entry(name).or_insert((node, 0));
                }
            }
        }
        let unplaced = self.room.as_mut().and_then(|room| room.take_out_too(node, &pods).err());
        self.unplaced = self.unplaced.or(unplaced);
        self.note(node, &pods);
    }

    /// Adds a node, unless it contends with those that are out.
    pub fn admit(&mut self, node: &'a NodeName) -> Result<(), Contention> {
        let (snapshot, pods) = (self.snapshot, self.leaving(node));
        let mut evictions: HashMap<_, usize> = HashMap::default();
        for (name, budget) in
            pods.iter().filter(|pod| pod.ready).flat_map(|pod| budget::guarding(snapshot, pod))
        {
            let own = evictions.entry(name).or_default();
            *own += 1;
            if let Some((with, _)) =
                self.budgets.get(name).filter(|(_, theirs)| *own + theirs > budget.allowed)
            {
                return Err(Contention::Budget { budget: name.clone(), with: (*with).clone() });
            }
        }
        for owner in pods
            .iter()
            .filter(|pod| pod.ready && !pod.runs_once)
            .filter_map(|pod| snapshot.workload_of(pod))
        {
            let others = || snapshot.live_pods(owner).filter(|pod| pod.node.as_ref() != Some(node));
            let is_out = |pod: &Pod| pod.node.as_ref().is_none_or(|on| self.nodes.contains(on));
            // A workload with all of its pods on this node is down for a moment, whichever others are out.
            if others().next().is_some() && !others().any(|pod| pod.ready && !is_out(pod)) {
                return Err(Contention::LastReplica(owner.clone()));
            }
        }
        if let Some(room) = &mut self.room
            && let Some(pod) = self.unplaced.or_else(|| room.take_out_too(node, &pods).err())
        {
            return Err(Contention::NoRoom(pod.name.clone()));
        }
        self.note(node, &pods);
        Ok(())
    }

    fn note(&mut self, node: &'a NodeName, pods: &[&'a Pod]) {
        self.nodes.insert(node);
        let snapshot = self.snapshot;
        for (name, _) in
            pods.iter().filter(|pod| pod.ready).flat_map(|pod| budget::guarding(snapshot, pod))
        {
            self.budgets.entry(name).or_insert((node, 0)).1 += 1;
        }
    }

    fn leaving(&self, node: &NodeName) -> Vec<&'a Pod> {
        let stays = |pod| {
            matches!(
                pod_action(self.snapshot, pod, &self.policy, self.now),
                PodAction::Stays | PodAction::Completes
            )
        };
        self.snapshot.pods.on(node).filter(|pod| pod.is_live() && !stays(pod)).collect()
    }
}

/// A pod like them for each that has been evicted, and whose replacement does not exist yet.
fn yet_to_be_made<'a>(
    snapshot: &'a Snapshot,
    owner: &'a Owner,
    before: usize,
    node: &NodeName,
) -> impl Iterator<Item = &'a Pod> {
    let wanted = snapshot.active_workload(owner).map_or(before, |it| it.replicas.min(before));
    let missing = wanted.saturating_sub(snapshot.live_pods(owner).count());
    let evicted = || snapshot.pods.on(node).find(|pod| snapshot.workload_of(pod) == Some(owner));
    std::iter::repeat_n(snapshot.live_pods(owner).next().or_else(evicted), missing).flatten()
}

/// Completes "waits, since ...".
impl fmt::Display for Contention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Budget { budget, with } => {
                write!(f, "it would contend with {with} for budget {budget}")
            }
            Self::LastReplica(owner) => write!(f, "it has the last ready pod of {owner}"),
            Self::NoRoom(pod) => {
                write!(f, "the other nodes would have no room to spare for pod {pod}")
            }
        }
    }
}
