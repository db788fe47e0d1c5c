//! Admission: which queued operations may start now, and what each of the others waits for.
//!
//! The rules here depend on the runs themselves. What they need to know of hosts and clusters they ask of
//! [`Conditions`], so that `plan` can run the same rules on a cluster in which nothing goes wrong.

mod budget;
mod census;
mod concurrency;
mod conditions;
mod order;
mod work_ahead;

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;

pub use budget::NodeBudget;
pub(crate) use census::{Census, rank};
pub(crate) use concurrency::Concurrency;
pub(crate) use conditions::{Conditions, Holder, check_takeover};
use order::Order;

use crate::contention::Outgoing;
use crate::host::{Distribution, Mark};
use crate::kube::Node;
use crate::lifecycle::{Control, Direction, NodeLease, NodeOperation, Task};
use crate::run::{OperationIndex, Run};
use crate::spec::Method;
use crate::{Cause, ClusterName, HostId, Observed, Outage, Wait};

/// In one pass, this many nodes may be passed over for a later one that contends with none that is out.
const MOST_PASSED_OVER: usize = 64;

#[derive(Debug)]
pub(crate) struct Admission {
    /// `None` if it prepares ahead of its turn.
    pub wave: Option<u32>,
    /// `None` while the operation has only to prepare.
    pub lease: Option<NodeLease>,
    /// The finished operation that has held this host's lease until now.
    pub predecessor: Option<OperationIndex>,
}

pub(crate) type Decision = (OperationIndex, Result<Admission, Wait>);

/// An operation that is active, or holds a lease.
#[derive(Clone, Copy)]
struct Claim<'a> {
    index: OperationIndex,
    run: &'a Run,
    op: &'a NodeOperation,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    PreparingAhead,
    Preparing,
    Leased,
    /// It has finished, and keeps its lease.
    LeftOut,
}

pub(crate) struct Scheduler<'a> {
    runs: &'a [Run],
    /// One for each run.
    censuses: &'a [Census],
    observed: &'a Observed<'a>,
    conditions: &'a dyn Conditions,
    budgets: BTreeMap<ClusterName, NodeBudget>,
    claims: BTreeMap<&'a HostId, Claim<'a>>,
    /// The claims with a server's lease. Another operation may have a claim on the same host, to prepare it.
    servers_out: Vec<Claim<'a>>,
    /// The clusters in which a restored run does not know yet which hosts are out.
    resyncing: Vec<&'a ClusterName>,
    /// Once this many more have been admitted, the rest keep their places.
    starts_left: usize,
}

/// What holds for one run while its queue is gone through.
struct Round<'a> {
    run: &'a Run,
    is_halted: bool,
    closed_window: Option<Wait>,
    /// A node that is to go has yet to get its retiring taint.
    lacks_taints: bool,
    concurrency: Concurrency,
    order: Order<'a>,
    /// Its paced operations that have a claim.
    out: Vec<&'a NodeOperation>,
    /// The nodes of any run that are out, once that has been asked.
    outgoing: Option<Outgoing<'a>>,
    /// A node that contends with one that is out is passed over.
    avoids_contention: bool,
    /// How many may prepare ahead of their turn, once that has been asked.
    room_ahead: Option<usize>,
    /// Each of these takes from that room. The next pass counts afresh.
    started: usize,
}

/// Decides on every queued operation, in a fair order, and admits at most `most`.
pub(crate) fn admit(runs: &[Run], observed: &Observed<'_>, most: usize) -> Vec<Decision> {
    let (censuses, mut decisions) = (Vec::from_iter(runs.iter().map(Census::of)), Vec::new());
    let mut scheduler = Scheduler::new(runs, &censuses, observed, observed);
    scheduler.starts_left = most;
    for index in in_fair_order(runs) {
        scheduler.go_through(index, |decision, _| {
            decisions.push(decision);
            true
        });
    }
    decisions
}

/// The places of the runs that have a queue. Rollouts go the oldest first. A host's request goes before those that
/// have had a node out since it asked, so that neither kind starves the other.
fn in_fair_order(runs: &[Run]) -> impl Iterator<Item = usize> {
    let (mut last_served, mut queue) = (Timestamp::MIN, Vec::new());
    for (index, run) in runs.iter().enumerate() {
        if !run.operations.iter().any(|op| op.is_queued()) {
            continue;
        }
        let moves = run.operations.iter().flat_map(|op| [op.started_at(), op.finished_at()]);
        let mut since = moves.flatten().fold(run.meta.applied_at, Timestamp::max);
        if run.meta.request().is_none() {
            last_served = last_served.max(since);
            since = last_served;
        }
        queue.push((since, index));
    }
    queue.sort_unstable();
    queue.into_iter().map(|(_, index)| index)
}

impl<'a> Scheduler<'a> {
    pub fn new(
        runs: &'a [Run],
        censuses: &'a [Census],
        observed: &'a Observed<'a>,
        conditions: &'a dyn Conditions,
    ) -> Self {
        let mut scheduler = Self {
            runs,
            censuses,
            observed,
            conditions,
            budgets: BTreeMap::new(),
            claims: BTreeMap::new(),
            servers_out: Vec::new(),
            resyncing: Vec::new(),
            starts_left: usize::MAX,
        };
        for (index, (run, census)) in runs.iter().zip(censuses).enumerate() {
            for (place, op) in census.notable(run) {
                if op.is_active() || op.lease.is_some() {
                    let stage = match op.is_finished() {
                        true => Stage::LeftOut,
                        false => Stage::of(op.wave, op.lease.as_ref()),
                    };
                    scheduler.add(Claim { index: (index, place), run, op, stage });
                }
                if op.needs_resync && !scheduler.resyncing.contains(&run.meta.cluster()) {
                    scheduler.resyncing.push(run.meta.cluster());
                }
            }
        }
        scheduler
    }

    /// Gives `decided` each decision on the queue of one run, and whether the run would start a further paced
    /// operation. It stops when that returns false.
    pub fn go_through(&mut self, index: usize, mut decided: impl FnMut(Decision, bool) -> bool) {
        let Some((run, census)) = self.runs.get(index).zip(self.censuses.get(index)) else {
            return;
        };
        let order = Order::of(run, census);
        let (mut begun, mut out, mut lacks_taints) = (Vec::new(), Vec::new(), false);
        for (place, op) in census.notable(run) {
            if op.is_queued() && op.wave.is_some() {
                begun.push((place, op));
            }
            if op.action.is_paced() && (op.is_active() && op.wave.is_some() || op.lease.is_some()) {
                out.push(op);
            }
            lacks_taints |= order.capacity.retiring_taint(op).is_some()
                && !self.claims.contains_key(&op.host)
                && self.conditions.lacks_retiring_taint(op);
        }
        let has_failures = census.notable(run).any(|(_, op)| op.has_failed());
        let mut round = Round {
            run,
            is_halted: has_failures && run.is_halted() && !run.is_aborted(),
            closed_window: self.conditions.closed_window(&run.meta),
            lacks_taints,
            concurrency: Concurrency::of(run, census, self.observed.now),
            order,
            out,
            outgoing: None,
            avoids_contention: true,
            room_ahead: None,
            started: 0,
        };
        // Those that have begun go first. A NotReady node would make a poor canary, but the budget admits it
        // out of order when it holds the last slot.
        let mut queue = begun.into_iter().chain(census.fresh(run));
        // Under a fixed number they get a second look, so that no slot stays empty.
        let (mut passed_over, mut contending) = (VecDeque::new(), 0);
        loop {
            let next =
                if passed_over.is_empty() || round.avoids_contention { queue.next() } else { None };
            round.avoids_contention &= next.is_some();
            let Some((place, op)) = next.or_else(|| passed_over.pop_front()) else { return };
            if op.is_preparing_ahead() {
                // It keeps its place in the order, unless it would be passed over.
                round.concurrency.take(usize::from(!self.observed.is_marked(&op.host, Mark::Held)));
                continue;
            }
            let decision = self.decide(&mut round, (index, place), op);
            if let Err(Wait::Contention(_)) = decision {
                contending += 1;
                if !run.meta.spec.paces_itself() {
                    passed_over.push_back((place, op));
                    round.avoids_contention = contending < MOST_PASSED_OVER;
                    continue;
                } else if contending == MOST_PASSED_OVER {
                    round.concurrency.take(usize::MAX);
                }
            }
            let decision = decision.or_else(|wait| self.prepare_ahead(&mut round, op).ok_or(wait));
            match &decision {
                Ok(admission) => {
                    let stage = Stage::of(admission.wave, admission.lease.as_ref());
                    round.note_start(op, stage);
                    self.starts_left -= 1;
                    self.add(Claim { index: (index, place), run, op, stage });
                }
                // No later node goes in the place of one whose agent may be about to reconnect.
                Err(Wait::AgentReturning { .. }) => round.concurrency.take(usize::MAX),
                Err(_) => {}
            }
            let is_open = matches!(round.concurrency, Concurrency::Open { .. });
            if !decided(((index, place), decision), is_open) {
                return;
            }
        }
    }

    fn add(&mut self, claim: Claim<'a>) {
        self.claims.insert(&claim.op.host, claim);
        if claim.has_lease() && claim.op.roles.is_server() {
            self.servers_out.push(claim);
        }
    }

    fn decide(
        &mut self,
        round: &mut Round<'a>,
        index: OperationIndex,
        op: &'a NodeOperation,
    ) -> Result<Admission, Wait> {
        let meta = &round.run.meta;
        if self.resyncing.contains(&meta.cluster()) {
            return Err(Wait::Resync);
        }
        let wave = round.wave_of(op)?;
        if self.starts_left == 0 {
            return Err(Wait::Queue);
        }
        let claim = self.claims.get(&op.host).copied();
        // What has begun finishes outside the window too, and so does the rollback after a failed gate.
        let has_begun = claim.is_some()
            || op.action.removes_surge()
            || op.action.cleans_revoked()
            // A node that is down already is not left so until the next window.
            || meta.is_repair()
            || meta.direction == Direction::Back { automatic: true };
        if let (Some(wait), false) = (&round.closed_window, has_begun) {
            return Err(wait.clone());
        }
        let node = self.observed.node_of(&op.host);
        round.order.allows(op, wave, node.is_some_and(|(_, node)| !node.is_serving()))?;
        round.require_same_domain(op)?;
        if round.lacks_taints && op.method() == Method::Remove {
            return Err(Wait::For("the nodes that will be removed to be tainted".into()));
        }
        let other = claim.filter(|claim| claim.index != index);
        if let Some(Claim { run, .. }) = other.filter(|it| it.stage != Stage::LeftOut) {
            return Err(Wait::Taken { by: run.meta.name.clone() });
        }
        let lease = self.conditions.lease_for(meta, op, other.map(|it| (&it.run.meta, it.op)))?;
        self.require_rke_idle(index, op, &lease)?;
        self.require_no_shared_loss(op)?;

        let wants_lease = op.task() == Some(Task::AcquireLease);
        let guarded = if wants_lease { self.guard(round.run, op) } else { Ok(()) };
        // The budget comes before a wait for a probe, so that nothing is probed for a server that could not start anyway.
        if guarded != Err(Wait::Probe) {
            guarded.clone()?;
        }
        self.fit_budget(round, op, &lease, false)?;
        guarded?;
        self.require_no_contention(round, op)?;
        self.fit_budget(round, op, &lease, wants_lease)?;
        if !wants_lease {
            return Ok(Admission { wave: Some(wave), lease: None, predecessor: None });
        }
        Ok(Admission {
            wave: Some(wave),
            lease: Some(lease),
            predecessor: other.map(|it| it.index),
        })
    }

    fn prepare_ahead(&self, round: &mut Round<'_>, op: &NodeOperation) -> Option<Admission> {
        let (run, meta) = (round.run, &round.run.meta);
        let room = || work_ahead::room(run, self.observed);
        let may_prepare = work_ahead::can_prepare(op)
            && self.starts_left > 0
            && round.started < *round.room_ahead.get_or_insert_with(room)
            && !self.claims.contains_key(&op.host)
            && !self.resyncing.contains(&meta.cluster())
            && self.conditions.lease_for(meta, op, None).is_ok();
        may_prepare.then_some(Admission { wave: None, lease: None, predecessor: None })
    }

    fn fit_budget(
        &mut self,
        round: &Round<'_>,
        op: &NodeOperation,
        lease: &NodeLease,
        takes_slot: bool,
    ) -> Result<(), Wait> {
        if lease.is_extra {
            return Ok(());
        }
        let budget = self.budgets.entry(lease.cluster.clone());
        let budget = budget.or_insert_with(|| self.conditions.budget(&lease.cluster, self.runs));
        let has_no_own_limit = op.action.is_requested() && budget.has_cluster_limit();
        let own_limit = if has_no_own_limit { usize::MAX } else { round.order.capacity.limit() };
        budget.allows(&op.host, own_limit)?;
        if takes_slot {
            let cause = Cause::Taken(round.run.meta.name.clone());
            budget.take(&op.host, Outage { node: op.from.name.clone(), cause });
        }
        Ok(())
    }

    /// The first node goes whatever it costs. A fixed number only chooses, and keeps any order that was given.
    fn require_no_contention(
        &self,
        round: &mut Round<'a>,
        op: &'a NodeOperation,
    ) -> Result<(), Wait> {
        let (meta, observed) = (&round.run.meta, self.observed);
        let may_choose = || {
            let is_in_order =
                meta.spec.nodes.names.is_some() || meta.direction != Direction::Forward;
            op.wave.is_none() && op.action.is_selected() && !op.roles.is_server() && !is_in_order
        };
        let applies = round.avoids_contention
            && op.action.is_paced()
            && op.lease.is_none()
            && round.out.iter().any(|other| !other.is_finished())
            && (meta.spec.paces_itself() || may_choose());
        let found = observed.node_of(&op.host).filter(|(_, node)| applies && node.is_serving());
        let Some((cluster, node)) = found else { return Ok(()) };
        let Some(view) = observed.clusters.get(cluster) else { return Ok(()) };
        let outgoing = round.outgoing.get_or_insert_with(|| {
            let policy = observed.drain_policy(cluster, &meta.spec);
            let mut outgoing =
                Outgoing::new(view.snapshot, policy, observed.now, meta.spec.paces_itself());
            for Claim { op, .. } in self.claims.values().filter(|it| it.has_its_turn()) {
                // A node that is back in service only waits for its workloads.
                let found = observed.node_of(&op.host).filter(|(its, _)| *its == cluster);
                if !found.is_some_and(|(_, node)| op.has_changed_host && node.is_serving())
                    && op.from.cluster == *cluster
                {
                    outgoing.add(op.current_name().1, op.saved.baseline.as_ref());
                }
            }
            outgoing
        });
        outgoing.admit(&node.name).map_err(Wait::Contention)
    }

    /// One server goes at a time, and only while the rest of the control plane can do without it.
    fn guard(&self, run: &Run, op: &NodeOperation) -> Result<(), Wait> {
        if !op.roles.is_server() || op.action.cleans_revoked() {
            return Ok(());
        }
        let is_another =
            |it: &&Claim<'_>| it.op.from.cluster == op.from.cluster && it.op.host != op.host;
        if let Some(other) = self.servers_out.iter().find(is_another) {
            let (node, by) = (other.op.from.name.clone(), other.run.meta.name.clone());
            return Err(Wait::OtherServer { node, by, failed: other.stage == Stage::LeftOut });
        }
        // A server that is out already is counted, and each of its tasks asks the guard for itself.
        if self.claims.get(&op.host).is_some_and(Claim::has_lease) {
            return Ok(());
        }
        self.conditions.guard(run, op)
    }

    /// A pod that comes back to its cordoned node looks healthy to its budget until the host goes down under it,
    /// so the budget cannot keep two such nodes apart.
    fn require_no_shared_loss(&self, op: &NodeOperation) -> Result<(), Wait> {
        let found = self.observed.node_of(&op.host).filter(|_| op.lease.is_none());
        let Some((cluster, node)) = found else { return Ok(()) };
        let Some(snapshot) = self.observed.clusters.get(cluster).map(|it| it.snapshot) else {
            return Ok(());
        };
        let is_at_work = |other: &&Node| {
            let claim = self.claims.get(&self.observed.host_of(cluster, other));
            other.name != node.name && claim.is_some_and(|it| it.stage == Stage::Leased)
        };
        let pods = snapshot
            .pods
            .on(&node.name)
            .filter(|it| !it.is_daemon() && snapshot.ignores_cordon(it));
        let guarded = pods.filter(|pod| !snapshot.budgets.covering(pod).is_empty());
        for owner in guarded.filter_map(|pod| snapshot.workload_of(pod)) {
            let mut nodes =
                snapshot.live_pods(owner).filter_map(|it| snapshot.nodes.get(it.node.as_ref()?));
            if let Some(other) = nodes.find(is_at_work) {
                return Err(Wait::For(format!(
                    "its turn: {owner} ignores cordons, and has a pod on {} too",
                    other.name
                )));
            }
        }
        Ok(())
    }

    /// `rke up` uncordons every Ready node and fails on a stopped one, so it must find no other host half done.
    fn require_rke_idle(
        &self,
        index: OperationIndex,
        op: &NodeOperation,
        lease: &NodeLease,
    ) -> Result<(), Wait> {
        for cluster in [&lease.cluster, &op.to.cluster] {
            let is_rke =
                self.observed.clusters.get(cluster).is_some_and(|it| it.spec.rke.is_some());
            let clashes = |other: &Claim<'_>| {
                let is_here = [&other.op.from.cluster, &other.op.to.cluster].contains(&cluster);
                let runs_rke =
                    op.method() != Method::InPlace || other.op.method() != Method::InPlace;
                let is_at_work = matches!(other.stage, Stage::Preparing | Stage::Leased);
                is_here && runs_rke && is_at_work && other.index != index
            };
            if is_rke && self.claims.values().any(clashes) {
                let rke = Distribution::Rke;
                return Err(Wait::For(format!("its turn: {rke} takes one host at a time")));
            }
        }
        Ok(())
    }
}

impl Claim<'_> {
    fn has_lease(&self) -> bool {
        matches!(self.stage, Stage::Leased | Stage::LeftOut)
    }

    fn has_its_turn(&self) -> bool {
        self.stage != Stage::PreparingAhead
    }
}

impl Stage {
    fn of(wave: Option<u32>, lease: Option<&NodeLease>) -> Self {
        match (wave, lease) {
            (_, Some(_)) => Self::Leased,
            (Some(_), None) => Self::Preparing,
            (None, None) => Self::PreparingAhead,
        }
    }
}

impl<'a> Round<'a> {
    fn wave_of(&self, op: &NodeOperation) -> Result<u32, Wait> {
        // A node that is out of service gets back only by finishing, so neither a pause nor a halt holds it.
        let is_out = op.lease.is_some();
        match (&self.concurrency, op.wave) {
            _ if self.run.meta.control == Control::Paused && !is_out => Err(Wait::Paused),
            _ if self.is_halted && !is_out && !op.is_retried_by_name => Err(Wait::Halted),
            _ if !op.action.is_paced() => Ok(0),
            (_, Some(wave)) | (&Concurrency::Open { wave, .. }, None) => Ok(wave),
            (Concurrency::Closed(wait), None) => Err(wait.clone()),
        }
    }

    fn require_same_domain(&self, op: &NodeOperation) -> Result<(), Wait> {
        // A node without the label could be in any domain, so it goes alone.
        let goes_alone = op.domain.is_none() && self.run.meta.spec.one_at_a_time_by.is_some();
        let is_apart = |other: &NodeOperation| {
            other.domain != op.domain || goes_alone && other.host != op.host
        };
        match self.out.iter().find(|other| is_apart(other)) {
            Some(other) if op.action.is_paced() && op.lease.is_none() => {
                Err(Wait::Domain(other.domain.clone().unwrap_or_else(|| "no domain".to_owned())))
            }
            _ => Ok(()),
        }
    }

    fn note_start(&mut self, op: &'a NodeOperation, stage: Stage) {
        self.started += 1;
        if stage == Stage::PreparingAhead {
            return;
        }
        self.order.note_start(op);
        if op.action.is_paced() {
            self.concurrency.take(usize::from(op.wave.is_none()));
            self.out.push(op);
        }
    }
}
