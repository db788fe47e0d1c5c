//! Which hosts to admit: the first of the engine's two decisions.

pub mod budget;
pub mod order;
pub mod pace;
mod queue;
pub(crate) mod takeover;

use std::collections::BTreeMap;

use budget::{Budget, Cause, Outage};
use order::Order;
use pace::Pace;

use crate::host::{Distribution, Mark};
use crate::rollout::{Control, Direction, Lease, Part, Rollout, Seat, Stage, Task, Turn};
use crate::servers::{Allowances, Move, Plane};
use crate::spec::{Method, Window};
use crate::{ClusterName, HostId, Span, Wait, World, imprint, requests};

/// An older survey admits no server.
const SURVEY_HOLDS_FOR: Span = Span::seconds(10);
/// Agents pause between attempts, and are slow to leave a frozen leader, so they come back in any order.
pub(crate) const AGENTS_RETURN_WITHIN: Span = Span::seconds(15);

/// A turn's place: its rollout's index, and its own.
pub type Slot = (usize, usize);

#[derive(Debug, Default)]
pub struct Admissions {
    pub admitted: Vec<Admission>,
    pub waiting: Vec<(Slot, Wait)>,
}

#[derive(Debug)]
pub struct Admission {
    pub slot: Slot,
    pub wave: u32,
    /// `None` while the turn has only to prepare.
    pub lease: Option<Lease>,
    /// The turn that stopped short with this host's lease, and now hands it over.
    pub from: Option<Slot>,
}

/// Looks at every queued turn, in a fair order, and admits it or says what it waits for.
pub fn admit(rollouts: &[Rollout], world: &World<'_>) -> Admissions {
    let mut desk = Desk {
        rollouts,
        world,
        budgets: BTreeMap::new(),
        claims: BTreeMap::new(),
        servers_out: Vec::new(),
        unsquared: rollouts
            .iter()
            .filter(|run| run.is_unsquared())
            .map(|run| run.header.cluster())
            .collect(),
        result: Admissions::default(),
    };
    for (index, rollout) in rollouts.iter().enumerate() {
        let claimed = rollout
            .turns
            .iter()
            .enumerate()
            .filter(|(_, turn)| turn.stage == Stage::Active || turn.lease.is_some());
        for (place, turn) in claimed {
            desk.note(
                turn,
                Claim {
                    slot: (index, place),
                    at_work: turn.stage != Stage::Ended,
                    leased: turn.lease.is_some(),
                },
            );
        }
    }
    for (index, rollout) in queue::in_order(rollouts) {
        desk.serve(index, rollout);
    }
    desk.result
}

#[derive(Clone, Copy)]
struct Claim {
    slot: Slot,
    at_work: bool,
    leased: bool,
}

struct Desk<'a> {
    rollouts: &'a [Rollout],
    world: &'a World<'a>,
    budgets: BTreeMap<ClusterName, Budget>,
    claims: BTreeMap<&'a HostId, Claim>,
    /// The turns that hold a server's lease. Another turn may have a claim on the same host, to prepare it.
    servers_out: Vec<Claim>,
    /// Where it is unknown which hosts are out.
    unsquared: Vec<&'a ClusterName>,
    result: Admissions,
}

impl<'a> Desk<'a> {
    fn serve(&mut self, index: usize, rollout: &'a Rollout) {
        let mut queue: Vec<_> = rollout
            .turns
            .iter()
            .enumerate()
            .filter(|(_, turn)| turn.stage == Stage::Queued)
            .collect();
        if queue.is_empty() {
            return;
        }
        // Those already begun go first. A NotReady node would make a poor canary, but the budget admits it
        // out of order when it holds the last slot.
        queue.sort_by_key(|(_, turn)| turn.wave.is_none());
        let halted = rollout.is_halted();
        let is_aborted = rollout.header.control == Control::Aborted;
        let window = closed_window(rollout, self.world);
        let (mut pace, mut order) = (pace::of(rollout, self.world.now), Order::of(rollout));
        let is_out = |turn: &&Turn| {
            turn.part.is_paced() && (turn.stage == Stage::Active || turn.lease.is_some())
        };
        let mut out: Vec<&Turn> = rollout.turns.iter().filter(is_out).collect();
        let lacks_its_fence = |turn: &Turn| {
            order.capacity.fence(turn).is_some()
                && !self.claims.contains_key(&turn.host)
                && self.world.node_of(&turn.host).is_some_and(|(_, node)| !imprint::is_fenced(node))
        };
        let is_unfenced = rollout.turns.iter().any(lacks_its_fence);

        for (place, turn) in queue {
            // A node that is out of service is under way, and gets back only by finishing.
            let is_out = turn.lease.is_some();
            let wave = match (&pace, turn.wave) {
                _ if self.unsquared.contains(&rollout.header.cluster()) => Err(Wait::Squaring),
                _ if rollout.header.control == Control::Paused && !is_out => Err(Wait::Paused),
                _ if halted && !is_out && !turn.named && !is_aborted => Err(Wait::Halted),
                _ if !turn.part.is_paced() => Ok(0),
                (_, Some(wave)) | (&Pace::Open { wave, .. }, None) => Ok(wave),
                (Pace::Closed(wait), None) => Err(wait.clone()),
            };
            let admission = wave.and_then(|wave| {
                // What has begun finishes, and so does the rollback of a node that failed.
                let begun = self.claims.contains_key(&turn.host)
                    || matches!(turn.part, Part::Unsurge | Part::Banish)
                    || rollout.header.direction == Direction::Back { automatic: true };
                window.clone().filter(|_| !begun).map_or(Ok(()), Err)?;
                let ailing =
                    self.world.node_of(&turn.host).is_some_and(|(_, node)| !node.is_serving());
                order.allows(turn, wave, ailing)?;
                if turn.part.is_paced() {
                    same_domain(turn, &out)?;
                }
                if is_unfenced && turn.method == Method::Remove {
                    return Err(Wait::For("the nodes that are to go to be fenced".into()));
                }
                self.consider((index, place), rollout, turn, wave, order.capacity.limit())
            });
            match admission {
                Ok(admission) => {
                    if let (Pace::Open { wave, room }, None, true) =
                        (&pace, turn.wave, turn.part.is_paced())
                    {
                        pace = if *room > 1 {
                            Pace::Open { wave: *wave, room: room - 1 }
                        } else {
                            Pace::Closed(Wait::Turn)
                        };
                    }
                    out.extend(Some(turn).filter(|_| turn.part.is_paced()));
                    order.note_start(turn);
                    let leased = admission.lease.is_some();
                    self.note(turn, Claim { slot: admission.slot, at_work: true, leased });
                    self.result.admitted.push(admission);
                }
                Err(wait) => {
                    if matches!((&wait, &pace), (Wait::AgentReturning { .. }, Pace::Open { .. })) {
                        pace = Pace::Closed(Wait::Turn);
                    }
                    self.result.waiting.push(((index, place), wait));
                }
            }
        }
    }

    fn note(&mut self, turn: &'a Turn, claim: Claim) {
        self.claims.insert(&turn.host, claim);
        self.servers_out.extend(Some(claim).filter(|_| claim.leased && turn.roles.is_server()));
    }

    fn consider(
        &mut self,
        slot: Slot,
        rollout: &Rollout,
        turn: &Turn,
        wave: u32,
        limit: usize,
    ) -> Result<Admission, Wait> {
        let world = self.world;
        let from = match self.claims.get(&turn.host).filter(|claim| claim.slot != slot) {
            Some(claim) if claim.at_work => return Err(self.taken_by(claim.slot)),
            claim => claim.map(|claim| claim.slot),
        };
        let holder =
            from.and_then(|slot| Some((&self.rollouts.get(slot.0)?.header, self.turn(slot)?)));
        takeover::check(&rollout.header, turn, holder, world)?;
        if let Some(until) = requests::abandoned_at(&rollout.header, turn, world) {
            return Err(Wait::Caller { until });
        }
        if world.estate.is_revoked(&turn.host) && !matches!(turn.part, Part::Banish | Part::Scrap) {
            return Err(Wait::Unbound);
        }
        if world.is_marked(&turn.host, Mark::Held) {
            return Err(Wait::Held);
        }
        if !turn.needs_no_agent() && !world.is_connected(&turn.host) {
            let until = AGENTS_RETURN_WITHIN.after(world.awake_since);
            return Err(if world.now < until {
                Wait::AgentReturning { until }
            } else {
                Wait::AgentAway
            });
        }
        let lease = self.lease_for(turn, from.and_then(|slot| self.turn(slot)))?;
        for cluster in [&lease.cluster, &turn.goal.cluster] {
            world.cluster(cluster).map_err(|trouble| Wait::Cluster(cluster.clone(), trouble))?;
        }
        self.one_rke_host_at_a_time(slot, turn, &lease)?;

        let wants_lease = turn.task() == Some(Task::Lease);
        let guarded = if wants_lease && turn.roles.is_server() && turn.part != Part::Banish {
            self.guard(rollout, turn)
        } else {
            Ok(())
        };
        // Nothing is surveyed for a server that the budget keeps waiting anyway.
        guarded.clone().or_else(|wait| if wait == Wait::Survey { Ok(()) } else { Err(wait) })?;
        if !lease.extra {
            let rollouts = self.rollouts;
            let budget = self
                .budgets
                .entry(lease.cluster.clone())
                .or_insert_with(|| Budget::of(&lease.cluster, rollouts, world));
            let cluster_has_a_limit = world
                .clusters
                .get(&lease.cluster)
                .is_some_and(|view| view.spec.max_unavailable.is_some());
            let own_limit = if turn.requested && cluster_has_a_limit { usize::MAX } else { limit };
            budget.allows(&turn.host, own_limit)?;
            if wants_lease && guarded.is_ok() {
                budget.take(
                    &turn.host,
                    Outage {
                        node: turn.origin.name.clone(),
                        cause: Cause::Taken(rollout.header.name.clone()),
                    },
                );
            }
        }
        guarded?;
        Ok(Admission {
            slot,
            wave,
            lease: wants_lease.then_some(lease),
            from: from.filter(|_| wants_lease),
        })
    }

    /// One server at a time, and only while the rest of the control plane can do without it.
    fn guard(&self, rollout: &Rollout, turn: &Turn) -> Result<(), Wait> {
        let cluster = &turn.origin.cluster;
        for claim in &self.servers_out {
            let Some((by, other)) = self.rollouts.get(claim.slot.0).zip(self.turn(claim.slot))
            else {
                continue;
            };
            if other.origin.cluster == *cluster && other.host != turn.host {
                let (node, by) = (other.origin.name.clone(), by.header.name.clone());
                return Err(Wait::OtherServer { node, by, failed: !claim.at_work });
            }
        }
        // It is counted already, and each of its tasks asks the guard for itself.
        if self.claims.get(&turn.host).is_some_and(|claim| claim.leased) {
            return Ok(());
        }
        if SURVEY_HOLDS_FOR.after(self.world.survey.began_at) < self.world.now {
            return Err(Wait::Survey);
        }
        let allowed = Allowances::of(turn, rollout.header.spec_of(turn));
        Plane::of(cluster, self.world).permits(turn, Move::of(turn), allowed).map_err(Wait::Guard)
    }

    /// The lease that the turn would get, provided that we know where its host is.
    fn lease_for(&self, turn: &Turn, predecessor: Option<&Turn>) -> Result<Lease, Wait> {
        let method = turn.method;
        let seat = seat_of(turn, self.world);
        if !turn.roles.is_server()
            && self.world.is_server(
                &turn.host,
                seat.as_ref().and_then(|seat| self.world.node(&seat.cluster, &seat.node)),
            )
        {
            return Err(Wait::Server);
        }
        let in_origin = |cluster: &ClusterName| Lease {
            cluster: cluster.clone(),
            extra: method == Method::Add
                || turn.part == Part::Banish
                || turn.machine.is_some() && turn.nodeless,
        };
        let half_done = [Some(turn), predecessor]
            .into_iter()
            .flatten()
            .find(|turn| turn.memory.changed && turn.lease.is_some());
        match (seat, half_done) {
            (_, Some(earlier))
                if method != Method::InPlace
                    && (earlier.memory.out || std::ptr::eq(earlier, turn)) =>
            {
                earlier.lease.clone().ok_or(Wait::Unbound)
            }
            _ if turn.memory.out || turn.nodeless => Ok(in_origin(&turn.origin.cluster)),
            (None, _) if method == Method::Add => Ok(in_origin(&turn.origin.cluster)),
            (Some(seat), _) if method != Method::Add || turn.memory.changed => {
                let expected = [&turn.origin.cluster, &turn.goal.cluster].contains(&&seat.cluster);
                if expected { Ok(in_origin(&seat.cluster)) } else { Err(Wait::Unbound) }
            }
            _ => Err(match self.world.cluster(&turn.origin.cluster) {
                Ok(_) => Wait::Unbound,
                Err(trouble) => Wait::Cluster(turn.origin.cluster.clone(), trouble),
            }),
        }
    }

    /// `rke up` uncordons every Ready node and fails on a stopped one, so it must find no other host half done.
    fn one_rke_host_at_a_time(&self, slot: Slot, turn: &Turn, lease: &Lease) -> Result<(), Wait> {
        let runs_rke = |turn: &Turn| turn.method != Method::InPlace;
        for cluster in [&lease.cluster, &turn.goal.cluster] {
            let is_rke =
                self.world.clusters.get(cluster).is_some_and(|view| view.spec.rke.is_some());
            let clashes = |claim: &&Claim| {
                self.turn(claim.slot).is_some_and(|other| {
                    let here = [&other.origin.cluster, &other.goal.cluster].contains(&cluster);
                    here && claim.at_work
                        && claim.slot != slot
                        && (runs_rke(turn) || runs_rke(other))
                })
            };
            if is_rke && self.claims.values().any(|claim| clashes(&claim)) {
                return Err(Wait::For(format!(
                    "its turn: {} takes one host at a time",
                    Distribution::Rke
                )));
            }
        }
        Ok(())
    }

    fn turn(&self, (rollout, turn): Slot) -> Option<&'a Turn> {
        self.rollouts.get(rollout)?.turns.get(turn)
    }

    fn taken_by(&self, (rollout, _): Slot) -> Wait {
        self.rollouts
            .get(rollout)
            .map_or(Wait::Turn, |rollout| Wait::Taken { by: rollout.header.name.clone() })
    }
}

/// A node starts only inside both its cluster's maintenance windows and its rollout's.
pub(crate) fn closed_window(rollout: &Rollout, world: &World<'_>) -> Option<Wait> {
    let of_the_cluster =
        world.clusters.get(rollout.header.cluster()).map(|view| &view.spec.windows);
    let windows = of_the_cluster.into_iter().chain([&rollout.header.spec.windows]);
    windows
        .filter_map(|windows| Window::next_opening(windows, world.now))
        .max()
        .map(|opens| Wait::Window { opens })
}

fn same_domain(turn: &Turn, out: &[&Turn]) -> Result<(), Wait> {
    let elsewhere =
        out.iter().find(|other| other.domain != turn.domain).filter(|_| turn.lease.is_none());
    elsewhere.map_or(Ok(()), |other| {
        Err(Wait::Domain(other.domain.clone().unwrap_or_else(|| "no domain".to_owned())))
    })
}

/// The host's Node as things stand. A host that is off has no agent to vouch for it, and goes by its name.
pub(crate) fn seat_of(turn: &Turn, world: &World<'_>) -> Option<Seat> {
    let by_name = || {
        let node =
            world.node(&turn.origin.cluster, &turn.origin.name).filter(|_| turn.confirmed_off)?;
        (world.host_of(&turn.origin.cluster, node) == turn.host)
            .then_some((&turn.origin.cluster, node))
    };
    let (cluster, node) = world.node_of(&turn.host).or_else(by_name)?;
    Some(Seat::of(cluster, node))
}
