//! One pass over all runs: advance and admit until nothing moves. The coordinator and the simulation both call this.

mod context;
mod follow_up;
mod standing;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

pub use follow_up::{Touched, follow_up};
pub use standing::Standing;

use self::context::for_each_active;
use crate::host::Mark;
use crate::job::{Job, Reports, Work};
use crate::lifecycle::{
    Advance, Event, Failure, IllegalTransition, NodeOperation, OutcomeKind, Provisioning, advance,
    locate,
};
use crate::observed::HealthySince;
use crate::pools::{self, Need};
use crate::registry::Schedule;
use crate::run::{OperationIndex, Run, all_operations};
use crate::schedule::{Admission, admit};
use crate::scheduled::{self, Notice};
use crate::spec::OnGateFailure;
use crate::{
    HostId, LeaseId, NodeName, Observed, RolloutName, Wait, countdown, idle_nodes, node_patch,
    repair, requests,
};

/// Who a rollback is recorded as applied by, when a failing gate starts it.
const GATE: &str = "a failing gate";

/// Hundreds of nodes that started together would flood the API server, and keep all others waiting. The next pass goes on.
const STARTS_IN_A_PASS: usize = 32;

/// What the caller must do: first store what has changed, and only then run the jobs and grant `leases`.
#[derive(Debug, Default)]
pub struct Effects {
    pub changed: BTreeSet<OperationIndex>,
    /// The runs that are new, or changed as a whole.
    pub rewritten: BTreeSet<usize>,
    /// The schedules that have changed. They must be stored in one transaction with the runs.
    pub schedules: BTreeMap<RolloutName, Schedule>,
    pub notices: Vec<Notice>,
    pub standing: Standing,
    /// The hosts whose agents may start a step.
    pub leases: BTreeMap<HostId, LeaseId>,
    /// Written-off hosts that are back in service, and count again from now on.
    pub returned: Vec<HostId>,
    /// For the next pass to observe.
    pub healthy_since: HealthySince,
    /// When to reconcile again, if no event comes first.
    pub wake_at: Option<Timestamp>,
    /// Each is a bug. Its operation stays as it is, and the others go on.
    pub errors: Vec<IllegalTransition>,
}

struct Pass<'a> {
    runs: &'a mut Vec<Run>,
    observed: &'a Observed<'a>,
    effects: Effects,
    starts_left: usize,
}

pub fn reconcile(runs: &mut Vec<Run>, observed: &Observed<'_>, reports: &Reports) -> Effects {
    // This moves operations to other places, so it comes before any is noted.
    let pruned =
        runs.iter_mut().enumerate().filter_map(|(i, run)| run.drop_replaced().then_some(i));
    let effects = Effects {
        rewritten: pruned.collect(),
        healthy_since: countdown::healthy_since(observed),
        returned: returned_hosts(observed),
        ..Effects::default()
    };
    let mut pass = Pass { runs, observed, effects, starts_left: STARTS_IN_A_PASS };
    loop {
        if pass.withdraw_repairs()
            || pass.advance_all(reports)
            || pass.start_rollback()
            || pass.start_repair()
            || pass.keep_pools()
            || pass.keep_schedules(reports)
        {
            // Any of these may bear on operations that have been advanced already.
            pass.effects.standing = Standing::default();
        } else if !pass.admit() {
            break;
        }
    }
    pass.note_waits();
    pass.effects.wake_by((pass.starts_left == 0).then_some(observed.now));

    let (mut effects, mut wants_probe) = (pass.effects, false);
    for (run, op) in all_operations(runs).filter(|(_, op)| op.is_active()) {
        wants_probe |= op.roles.is_server();
        if op.lease.is_some() {
            effects.leases.insert(op.host.clone(), run.meta.lease_id(op));
        }
    }
    let Standing { waits, other_jobs, .. } = &mut effects.standing;
    other_jobs.extend(idle_nodes::patches(runs, waits, observed));
    if wants_probe || waits.values().any(|it| matches!(it, Wait::Probe | Wait::Guard(_))) {
        other_jobs.push(Job { id: "probe".into(), host: HostId::default(), work: Work::Probe });
    }
    effects
}

impl Effects {
    fn wake_by(&mut self, time: Option<Timestamp>) {
        self.wake_at = self.wake_at.into_iter().chain(time).min();
    }
}

/// Each method that returns true has changed something that calls for another round.
impl Pass<'_> {
    fn operation(&self, (run, place): OperationIndex) -> Option<&NodeOperation> {
        self.runs.get(run)?.operations.get(place)
    }

    fn apply(&mut self, (run, place): OperationIndex, event: Event) -> bool {
        let op = self.runs.get_mut(run).and_then(|run| run.operations.get_mut(place));
        let Some(op) = op else { return false };
        match op.apply(event, self.observed.now) {
            Ok(()) => _ = self.effects.changed.insert((run, place)),
            Err(error) => {
                self.effects.errors.push(error);
                return false;
            }
        }
        true
    }

    /// After an admission, only the new operations are advanced, since the others have a decision that stands.
    fn advance_all(&mut self, reports: &Reports) -> bool {
        self.effects.standing.other_jobs.clear();
        let mut has_soak_changed = false;
        let wrong_entry = repair::wrong_entry(self.runs, self.observed).cloned();
        for index in 0..self.runs.len() {
            if self.runs[index].needs_resync() {
                self.ask_journals(index);
                continue;
            }
            match requests::expire(&mut self.runs[index], self.observed) {
                Ok(true) => _ = self.effects.rewritten.insert(index),
                expired => self.effects.errors.extend(expired.err()),
            }
            let soak = self.runs[index].blue_green_wait();
            self.advance_run(index, wrong_entry.as_ref(), reports);
            has_soak_changed |= self.runs[index].blue_green_wait() != soak;
            self.cancel_needless_removals(index);
        }
        self.free_recovered_hosts();
        has_soak_changed
    }

    fn ask_journals(&mut self, index: usize) {
        for (place, op) in self.runs[index].operations.iter().enumerate() {
            if op.is_active() {
                self.effects.standing.waits.insert((index, place), Wait::Resync);
            }
            if op.needs_resync {
                let (id, host) = (format!("resync.{}", op.host).into(), op.host.clone());
                self.effects.standing.other_jobs.push(Job { id, host, work: Work::ReadJournal });
            }
        }
    }

    fn advance_run(&mut self, index: usize, wrong_entry: Option<&NodeName>, reports: &Reports) {
        let (run, effects) = (&mut self.runs[index], &mut self.effects);
        for_each_active(run, self.observed, reports, wrong_entry, |place, op, context| {
            if effects.standing.jobs_of.contains_key(&(index, place)) {
                return;
            }
            let advanced = advance(op, context).unwrap_or_else(|error| {
                let wait = Some(Wait::For(format!("a person: {error}")));
                effects.errors.push(error);
                Advance { has_changed: true, wait, ..Advance::default() }
            });
            effects.changed.extend(advanced.has_changed.then_some((index, place)));
            effects.wake_by(advanced.timeout.or(advanced.wake_at));
            effects.standing.note((index, place), advanced);
        });
    }

    /// A surge node that never came, and will not be tried again, need not be removed.
    fn cancel_needless_removals(&mut self, index: usize) {
        let run = &self.runs[index];
        let never_came = |op: &NodeOperation| {
            op.is_finished()
                && op.provisioning == Provisioning::NotBegun
                && (run.is_aborted() || !op.has_failed())
        };
        let is_needless = |(_, op): &(usize, &NodeOperation)| {
            let is_its_addition =
                |it: &&NodeOperation| it.host == op.host && it.action.provisions();
            op.action.removes_surge()
                && op.is_queued()
                && !op.has_changed_host
                && run.operations.iter().find(is_its_addition).is_some_and(never_came)
        };
        let needless = run.operations.iter().enumerate().filter(is_needless);
        for place in needless.map(|(place, _)| place).collect::<Vec<_>>() {
            let event = Event::Cancelled(OutcomeKind::Unneeded, "it was never added".into());
            self.apply((index, place), event);
        }
    }

    /// A host that no operation will come back to gives up its lease once a person has it Ready and uncordoned.
    fn free_recovered_hosts(&mut self) {
        let observed = self.observed;
        let serves = |host: &HostId| {
            observed.node_of(host).is_some_and(|(cluster, node)| {
                observed.cluster(cluster).is_ok()
                    && node.is_serving()
                    && !node_patch::is_joining(node)
            })
        };
        let mut recovered = Vec::new();
        for (index, run) in self.runs.iter().enumerate() {
            let is_left_to_people =
                run.is_aborted() || run.meta.request().is_some() || run.meta.is_repair();
            for (place, op) in run.operations.iter().enumerate() {
                let awaits_retry = op.has_failed() && !is_left_to_people;
                if op.is_finished() && op.lease.is_some() && !awaits_retry && serves(&op.host) {
                    recovered.push((index, place));
                }
            }
        }
        for index in recovered {
            self.apply(index, Event::Recovered);
        }
    }

    fn start_rollback(&mut self) -> bool {
        let broke_a_gate = |op: &NodeOperation| {
            op.is_finished() && op.outcome_kind() == Some(OutcomeKind::Failed(Failure::Gate))
        };
        for (index, run) in self.runs.iter_mut().enumerate() {
            // A refusal, as when no node was changed yet, leaves the run halted.
            if run.meta.spec.on_gate_failure == OnGateFailure::Rollback
                && !run.is_aborted()
                && run.operations.iter().any(broke_a_gate)
                && let Ok(rollback) = run.roll_back(true, GATE, self.observed.now)
            {
                self.effects.rewritten.insert(index);
                return self.start(rollback);
            }
        }
        false
    }

    fn start(&mut self, run: Run) -> bool {
        self.effects.rewritten.insert(self.runs.len());
        self.runs.push(run);
        true
    }

    fn withdraw_repairs(&mut self) -> bool {
        let withdrawn = repair::withdraw(self.runs, self.observed);
        let withdrawn = withdrawn.map_err(|error| self.effects.errors.push(error));
        self.effects.rewritten.extend(withdrawn.iter().flatten());
        withdrawn.is_ok_and(|places| !places.is_empty())
    }

    fn start_repair(&mut self) -> bool {
        match repair::need(self.runs, self.observed) {
            Ok(repair::Need::Run(run)) => return self.start(*run),
            Ok(repair::Need::At(time)) => self.effects.wake_by(Some(time)),
            Ok(repair::Need::Nothing) => {}
            Err(error) => self.effects.errors.push(error),
        }
        false
    }

    /// Starts or retries one run that no person has asked for.
    fn keep_pools(&mut self) -> bool {
        let observed = self.observed;
        let mut run = pools::clean_revoked_host(self.runs, observed);
        for (name, pool) in &observed.registry.pools {
            match pools::need(name, pool, self.runs, observed) {
                Need::Run(needed) => run = run.or(Some(*needed)),
                Need::Retry(index, node) if self.runs[index].retry(&node, observed.now).is_ok() => {
                    self.effects.rewritten.insert(index);
                    return true;
                }
                Need::At(time) => self.effects.wake_by(Some(time)),
                _ => {}
            }
        }
        run.is_some_and(|run| self.start(run))
    }

    fn keep_schedules(&mut self, reports: &Reports) -> bool {
        let observed = self.observed;
        for (name, stored) in &observed.registry.schedules {
            let schedule = self.effects.schedules.get(name).unwrap_or(stored);
            match scheduled::need(name, schedule, self.runs, observed, reports) {
                Ok(scheduled::Need::Nothing) => {}
                Ok(scheduled::Need::At(time)) => self.effects.wake_by(Some(time)),
                Ok(scheduled::Need::Job(job)) => self.effects.standing.other_jobs.push(*job),
                Ok(scheduled::Need::Store(decision)) => {
                    self.effects.schedules.insert(name.clone(), decision.schedule);
                    self.effects.notices.extend(decision.notice);
                    return decision.run.is_none_or(|run| self.start(run));
                }
                Err(error) => self.effects.errors.push(error),
            }
        }
        false
    }

    fn admit(&mut self) -> bool {
        let (mut has_admitted, mut waits) = (false, Vec::new());
        for (index, decision) in admit(self.runs, self.observed, self.starts_left) {
            match decision {
                Ok(admission) => {
                    has_admitted |= self.grant(index, admission);
                    self.starts_left -= 1;
                }
                Err(wait) => waits.push((index, wait)),
            }
        }
        if !has_admitted {
            self.effects.standing.waits.extend(waits);
        }
        has_admitted
    }

    /// A lease is taken from its last holder and given to the next in one go, so a host never has two.
    fn grant(&mut self, index: OperationIndex, admission: Admission) -> bool {
        let Admission { wave, lease, predecessor } = admission;
        let Some(op) = self.operation(index) else { return false };
        let (before, is_server) = (self.observed.host_snapshot(&op.host), op.roles.is_server());
        if lease.is_some() {
            let located = locate(op, predecessor.and_then(|it| self.operation(it)), self.observed);
            if !predecessor.is_none_or(|it| self.apply(it, Event::LeaseTakenOver)) {
                return false;
            }
            self.apply(index, located);
        }
        let is_admitted = self.apply(index, Event::Admitted { wave, lease, before });
        // Tasks know which servers are still to come, and nothing else of the queue.
        if is_admitted && is_server {
            self.effects.standing = Standing::default();
        }
        is_admitted
    }

    fn note_waits(&mut self) {
        let waits = std::mem::take(&mut self.effects.standing.waits);
        for (&index, wait) in &waits {
            self.effects.wake_by(wait.until());
            if let Some(summary) = wait.summary()
                && self.operation(index).is_some_and(|op| op.timeline.would_note(&summary))
            {
                self.apply(index, Event::Waited(summary.into_owned()));
            }
        }
        self.effects.standing.waits = waits;
    }
}

fn returned_hosts(observed: &Observed<'_>) -> Vec<HostId> {
    let mut returned = Vec::new();
    if observed.marks.iter().any(|(_, mark)| *mark == Mark::WrittenOff) {
        for (cluster, view) in observed.clusters.iter().filter(|(_, view)| view.error.is_none()) {
            let serving = view.snapshot.nodes.values().filter(|node| node.is_serving());
            let hosts = serving.map(|node| observed.host_of(cluster, node));
            let written_off = hosts.filter(|host| observed.is_marked(host, Mark::WrittenOff));
            returned.extend(written_off.flat_map(|host| observed.aliases(&host)));
        }
    }
    returned
}
