//! Which of a cluster's nodes count as unavailable, whoever took them.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use crate::cluster::Node;
use crate::host::Mark;
use crate::rollout::{Capacity, Part, Rollout, Stage, State, Turn};
use crate::spec::Method;
use crate::{ClusterName, HostId, NodeName, RolloutName, Wait, World, imprint};

#[derive(Clone, Debug, PartialEq)]
pub struct Outage {
    pub node: NodeName,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Taken(RolloutName),
    /// Its turn stopped short, and its lease still counts.
    Failed(RolloutName),
    NotReady,
    Cordoned,
}

impl Cause {
    pub fn needs_a_person(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Cordoned)
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Taken(rollout) => write!(f, "{} is taken by {rollout}", self.node),
            Cause::Failed(rollout) => write!(f, "{} failed in {rollout}", self.node),
            Cause::NotReady => write!(f, "{} is NotReady", self.node),
            Cause::Cordoned => write!(f, "{} is cordoned", self.node),
        }
    }
}

#[derive(Debug)]
pub struct Budget {
    outages: BTreeMap<HostId, Outage>,
    /// The same, for all who wait to share.
    listed: OnceCell<Arc<[Outage]>>,
    /// The lowest of the cluster's limit and those of its running rollouts.
    shared_limit: usize,
}

impl Budget {
    pub fn of(cluster: &ClusterName, rollouts: &[Rollout], world: &World<'_>) -> Self {
        let mut outages = BTreeMap::new();
        // A Node on its way out or in may be bound to no host, and must not count a second time.
        let mut covered = BTreeSet::new();
        let mut absent = 0;
        for rollout in rollouts {
            for (turn, lease) in
                rollout.turns.iter().filter_map(|turn| Some((turn, turn.lease.as_ref()?)))
            {
                covered.extend(names_in(cluster, turn));
                if lease.cluster == *cluster && !lease.extra {
                    let by = rollout.header.name.clone();
                    let cause = if turn.stage == Stage::Ended {
                        Cause::Failed(by)
                    } else {
                        Cause::Taken(by)
                    };
                    outages.insert(
                        turn.host.clone(),
                        Outage { node: turn.origin.name.clone(), cause },
                    );
                    absent += usize::from(
                        names_in(cluster, turn).all(|name| world.node(cluster, name).is_none()),
                    );
                }
            }
        }

        let view = world.clusters.get(cluster);
        let nodes = || view.into_iter().flat_map(|view| view.snapshot.nodes.values());
        for node in nodes()
            .filter(|node| (!node.ready || node.unschedulable) && !covered.contains(&node.name))
        {
            let host = world.host_of(cluster, node);
            if let Some(cause) = unleased_cause(&host, node, world) {
                outages.entry(host).or_insert(Outage { node: node.name.clone(), cause });
            }
        }

        let own_limit = view
            .and_then(|view| view.spec.max_unavailable)
            .map(|amount| amount.of(nodes().count() + absent));
        let running = rollouts
            .iter()
            .filter(|rollout| rollout.header.cluster() == cluster && imposes_its_limit(rollout));
        Self {
            outages,
            listed: OnceCell::new(),
            shared_limit: running
                .clone()
                .map(Rollout::limit)
                .chain(own_limit.map(|limit| limit + running.map(surge_slots).sum::<usize>()))
                .min()
                .unwrap_or(usize::MAX),
        }
    }

    pub fn counts(&self, host: &HostId) -> bool {
        self.outages.contains_key(host)
    }

    /// The limit that a requester with a limit of its own must keep to.
    pub fn limit(&self, requester: usize) -> usize {
        self.shared_limit.min(requester)
    }

    /// A host that is counted already may always be taken.
    pub fn allows(&self, host: &HostId, requester: usize) -> Result<(), Wait> {
        let limit = self.limit(requester);
        if self.counts(host) || self.outages.len() < limit {
            return Ok(());
        }
        let listed = self.listed.get_or_init(|| self.outages.values().cloned().collect());
        Err(Wait::Budget { limit, outages: Arc::clone(listed) })
    }

    pub fn outages(&self) -> impl Iterator<Item = (&HostId, &Outage)> {
        self.outages.iter()
    }

    pub(super) fn take(&mut self, host: &HostId, outage: Outage) {
        self.outages.insert(host.clone(), outage);
        self.listed.take();
    }
}

/// The names that the turn's Node may have in `cluster` right now.
fn names_in<'a>(cluster: &ClusterName, turn: &'a Turn) -> impl Iterator<Item = &'a NodeName> {
    let seat = turn.memory.seat.as_ref().map(|seat| (&seat.cluster, &seat.node));
    let arriving = [&turn.origin, &turn.goal].into_iter().filter(|_| turn.memory.seat.is_none());
    let names =
        seat.into_iter().chain(arriving.map(|identity| (&identity.cluster, &identity.name)));
    names.filter(move |(place, _)| *place == cluster).map(|(_, name)| name)
}

fn unleased_cause(host: &HostId, node: &Node, world: &World<'_>) -> Option<Cause> {
    if world.is_marked(host, Mark::WrittenOff) {
        None
    } else if !node.ready {
        Some(Cause::NotReady)
    } else {
        (!world.is_marked(host, Mark::Held) && !imprint::is_quarantined(node))
            .then_some(Cause::Cordoned)
    }
}

fn surge_slots(rollout: &Rollout) -> usize {
    Capacity::of(rollout).excess().try_into().unwrap_or(0)
}

fn imposes_its_limit(rollout: &Rollout) -> bool {
    let at_work = rollout.turns.iter().any(|turn| turn.stage == Stage::Active);
    // Those take only a node that is counted already, or none.
    let takes_any = rollout
        .turns
        .iter()
        .any(|turn| turn.method != Method::Add && !matches!(turn.part, Part::Scrap | Part::Banish));
    // A host's request must fit its limit, and holds no one else to it.
    takes_any && rollout.header.request.is_none() && (at_work || rollout.state() == State::Running)
}
