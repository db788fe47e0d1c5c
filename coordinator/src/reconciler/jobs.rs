//! Keeps the jobs that run the same as those that the engine asks for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use noderoll_engine::StepId;
use noderoll_engine::job::Report;
use tokio_util::task::AbortOnDropHandle;

use crate::jobs::Executor;
use crate::state::Cache;

#[derive(Default)]
pub(super) struct RunningJobs(HashMap<StepId, AbortOnDropHandle<()>>);

impl RunningJobs {
    /// Starts each job once, and cancels those that the engine no longer names.
    pub fn sync(&mut self, Cache { standing, runs, .. }: &Cache, executor: &Arc<Executor>) {
        let named: HashSet<_> = standing.jobs().map(|job| &job.id).collect();
        let active = runs.iter().flat_map(|run| run.active_operations().map(|op| (&run.meta, op)));
        let current: HashMap<_, _> =
            active.map(|(meta, op)| (meta.step_id(op), (meta, op))).collect();
        self.0.retain(|id, _| named.contains(id));
        // A task may wait on the cluster after its job has ended, and will read the job's result
        // again.
        executor.reports.lock().retain(|id, report| {
            named.contains(id) || current.contains_key(id) && !matches!(report, Report::Pending(_))
        });
        for job in standing.jobs() {
            self.0.entry(job.id.clone()).or_insert_with(|| {
                let op = current.get(&job.id).map(|&(meta, op)| (meta.id(), op.clone()));
                AbortOnDropHandle::new(tokio::spawn(Arc::clone(executor).run(job.clone(), op)))
            });
        }
    }
}
