//! What the coordinator does for pools by itself: it fills them up, gives up dead nodes, and cleans those that return.

use jiff::Timestamp;

use super::change::{Reach, change, run};
use crate::finding::Finding;
use crate::lifecycle::{Action, NodeOperation, Origin, Provisioning, Removal};
use crate::registry::{MachineStatus, Pool};
use crate::run::{CONTROLLER, Run, RunState, all_operations};
use crate::spec::{Method, RolloutSpec};
use crate::supply::removal;
use crate::{HumanDuration, Observed, PoolName, repair};

/// The rollout whose runs clean revoked hosts.
pub const REVOKED_HOSTS: &str = "revoked-hosts";
/// The pause after the first failed attempt. It doubles with each further one.
const BACKOFF_SECONDS: u64 = 15;

pub enum Need {
    Nothing,
    Run(Box<Run>),
    /// Another attempt at this host's operation, in the run at this place.
    Retry(usize, String),
    At(Timestamp),
    Lacks(Box<Finding>),
    /// The pool's last change halted or was aborted, so a person must act.
    Person(RunState),
}

pub fn need(name: &PoolName, pool: &Pool, runs: &[Run], observed: &Observed<'_>) -> Need {
    let (spec, last) = (&pool.spec, Run::latest(runs, &name.rollout()));
    match last.map(|(index, last)| (index, last, last.state())) {
        Some((index, last, RunState::Halted)) => {
            return another_attempt(index, last, spec.auto_replace.max_attempts, observed.now);
        }
        Some((_, _, RunState::Aborted)) => return Need::Person(RunState::Aborted),
        Some((_, last, _)) if last.has_work() => return Need::Nothing,
        _ if pool.deleting || observed.cluster(&spec.cluster).is_err() => return Need::Nothing,
        _ => {}
    }
    let automatic = |mut run: Run| {
        run.meta.origin = Origin::Pool { blue_green: None, automatic: true };
        run.meta.spec.canary.approve = false;
        run.meta.spec.canary.soak = HumanDuration::ZERO;
        run.meta.spec.batches = None;
        Need::Run(Box::new(run))
    };
    let filling = change(name, spec, &Reach::TopUp, CONTROLLER, runs, observed);
    if !filling.run.operations.is_empty() {
        return automatic(filling.run);
    }
    let due = observed.registry.machines_of(name).filter_map(|(host, machine)| {
        Some((repair::replacement(host, spec, runs, observed)?.ok()?, host, machine))
    });
    match (due.min_by_key(|(at, ..)| *at), filling.shortage) {
        // No more nodes are given up while none could be replaced, since they may yet come back.
        (_, Some(shortage)) => Need::Lacks(Box::new(shortage)),
        (Some((at, ..)), None) if at > observed.now => Need::At(at),
        (Some((_, host, machine)), None) => {
            let mut op = removal(host, machine, spec, observed);
            op.action = Action::Remove(Removal::Unreachable);
            automatic(run(name, spec, vec![op], CONTROLLER, runs, observed))
        }
        (None, None) => Need::Nothing,
    }
}

/// A machine is tried again by itself only if no person asked for it, and nothing is left of the last attempt.
fn another_attempt(index: usize, run: &Run, most: usize, now: Timestamp) -> Need {
    if let Some(op) = run.operations.iter().find(|op| op.has_failed())
        && let Some(failed_at) = op.finished_at()
        && run.meta.is_automatic()
        && op.action.provisions()
        && op.provisioning == Provisioning::NotBegun
        && (op.attempt as usize) + 1 < most
    {
        let at = HumanDuration::seconds(BACKOFF_SECONDS << op.attempt.min(8)).after(failed_at);
        return if at > now { Need::At(at) } else { Need::Retry(index, op.host.to_string()) };
    }
    Need::Person(RunState::Halted)
}

/// A run for the first revoked host that has come back, and has none yet.
pub fn clean_revoked_host(runs: &[Run], observed: &Observed<'_>) -> Option<Run> {
    let (host, machine) = observed.registry.machines.iter().find(|(host, machine)| {
        let deals_with_it = |(_, op): (_, &NodeOperation)| {
            op.host == **host && (op.action.cleans_revoked() || !op.is_finished())
        };
        machine.status == MachineStatus::Revoked
            && observed.is_connected(host)
            && !all_operations(runs).any(deals_with_it)
    })?;
    let action = Action::Remove(Removal::Revoked);
    let mut op = NodeOperation::new(host.clone(), action, &machine.cluster, &machine.name);
    op.roles = observed.roles(host, None);
    op.nodeless = true;
    op.machine = Some(Box::new(machine.clone()));
    let spec = RolloutSpec {
        cluster: machine.cluster.clone(),
        method: Method::Remove,
        ..RolloutSpec::default()
    };
    Some(Run::next(&REVOKED_HOSTS.into(), spec, vec![op], CONTROLLER, runs, observed.now))
}
