//! Which nodes would be out together: the real admission, run on a copy in which every node succeeds at once.

use std::slice;

use crate::lifecycle::{
    Action, Event, IllegalTransition, NodeLease, NodeOperation, Removal, RunMeta, Task,
};
use crate::run::{Capacity, Run};
use crate::schedule::{Admission, Census, Conditions, Holder, NodeBudget, Scheduler};
use crate::spec::WavePause;
use crate::{Cause, ClusterName, HumanDuration, NodeName, Observed, Wait};

/// Every window is open and every host is ready. Only the budget is as it is now.
struct Forecast(NodeBudget);

impl Conditions for Forecast {
    fn closed_window(&self, _: &RunMeta) -> Option<Wait> {
        None
    }

    fn lacks_retiring_taint(&self, _: &NodeOperation) -> bool {
        false
    }

    fn lease_for(&self, _: &RunMeta, op: &NodeOperation, _: Holder<'_>) -> Result<NodeLease, Wait> {
        Ok(op.lease_in(&op.from.cluster))
    }

    /// etcd takes no new member while another is down.
    fn guard(&self, run: &Run, op: &NodeOperation) -> Result<(), Wait> {
        let is_down = |it: &NodeOperation| {
            it.action == Action::Remove(Removal::Unreachable) && it.is_queued()
        };
        let must_wait = op.action.provisions() && run.operations.iter().any(is_down);
        if must_wait { Err(Wait::Queue) } else { Ok(()) }
    }

    fn budget(&self, _: &ClusterName, _: &[Run]) -> NodeBudget {
        self.0.clone()
    }
}

/// Also says, for each wave of a rollout that paces itself, why it is no larger.
pub(super) fn of(
    draft: &Run,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<(Vec<Vec<NodeName>>, Vec<String>), IllegalTransition> {
    let ready_to_start = |op: &NodeOperation| {
        if op.is_queued() { op.clone().with_tasks([Task::AcquireLease].into()) } else { op.clone() }
    };
    let queued = draft.operations.iter().map(ready_to_start);
    let mut run = Run { meta: draft.meta.clone(), operations: queued.collect() };
    let spec = &mut run.meta.spec;
    spec.canary.soak = HumanDuration::ZERO;
    spec.canary.approve = false;
    spec.batches = spec.batches.map(|_| WavePause::default());

    // The draft takes the place of an earlier run of its name. A limit of 0 lasts only until a surge node serves.
    let is_binding =
        |other: &Run| other.meta.name != run.meta.name && Capacity::of(other).limit() > 0;
    let mut budget = NodeBudget::limited_by(&run.meta.spec.cluster, runs, is_binding, observed);
    budget.retain_outages(|_, outage| !matches!(outage.cause, Cause::Taken(_)));
    let (mut census, mut waves, mut limits) = (Census::of(&run), Vec::new(), Vec::new());
    loop {
        let has_outages = budget.outages().next().is_some();
        let (mut admitted, mut held_back) = (Vec::new(), None);
        let (capacity, mut forecast) = (census.capacity(&run), Forecast(budget.clone()));
        if budget.has_cluster_limit() {
            forecast.0.impose(&capacity);
        }
        let mut scheduler =
            Scheduler::new(slice::from_ref(&run), slice::from_ref(&census), observed, &forecast);
        scheduler.go_through(0, |((_, place), decision), is_open| {
            // Only a node that is counted already could get past a full budget.
            let is_full = matches!(decision, Err(Wait::Budget { .. })) && !has_outages;
            if let (Err(wait), None) = (&decision, &held_back) {
                held_back = (*wait != Wait::Queue).then(|| (place, wait.clone()));
            }
            admitted.extend(decision.map(|admission| (place, admission)));
            !is_full && (is_open || !run.operations[place].action.is_paced())
        });
        if admitted.is_empty() && !has_outages {
            return Ok((waves, limits));
        } else if admitted.is_empty() {
            // The plan warns that the run will wait for these nodes, and shows how it goes on once they are back.
            budget.retain_outages(|_, _| false);
            continue;
        }
        if run.meta.spec.paces_itself() {
            limits.push(match held_back {
                Some((place, Wait::Contention(cause))) => {
                    format!("{} waits, since {cause}", run.operations[place].from.name)
                }
                Some((place, wait)) => {
                    format!("{} waits for {wait}", run.operations[place].from.name)
                }
                None if admitted.iter().any(|(_, it)| it.wave == Some(0)) => "the canary".into(),
                None if admitted.len() == capacity.window() => "never more than half".into(),
                None => String::new(),
            });
        }
        let mut names = Vec::new();
        for (place, Admission { wave, lease, .. }) in admitted {
            census.update(&mut run, place, |op| {
                budget.retain_outages(|host, _| *host != op.host);
                names.push(op.from.name.clone());
                let (before, after) = Default::default();
                op.apply(Event::Admitted { wave, lease, before }, observed.now)?;
                op.apply(Event::Finished { keeps_lease: false, after }, observed.now)
            })?;
        }
        waves.push(names);
    }
}
