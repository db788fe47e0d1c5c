//! Keeps the jobs that run the same as those that the engine asks for.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use noderoll_engine::StepId;
use noderoll_engine::job::Report;
use noderoll_engine::run::all_operations;
use tokio_util::task::AbortOnDropHandle;

use crate::jobs::Executor;
use crate::state::Cache;

#[derive(Default)]
pub(super) struct RunningJobs(HashMap<StepId, AbortOnDropHandle<()>>);

impl RunningJobs {
    /// Starts each job once, and cancels those that the engine no longer names.
    pub fn sync(&mut self, Cache { standing, runs, .. }: &Cache, executor: &Arc<Executor>) {
        let named: HashSet<_> = standing.jobs().map(|job| &job.id).collect();
        self.0.retain(|id, _| named.contains(id));
        for (asker, job) in standing.jobs_by_asker() {
            if self.0.contains_key(&job.id) {
                continue;
            }
            let op = asker.and_then(|(run, place)| {
                let (meta, op) = (&runs.get(run)?.meta, runs.get(run)?.operations.get(place)?);
                (meta.step_id(op) == job.id).then(|| (meta.id(), op.clone()))
            });
            let task = tokio::spawn(Arc::clone(executor).run(job.clone(), op));
            self.0.insert(job.id.clone(), AbortOnDropHandle::new(task));
        }
    }

    /// A task may wait on the cluster after its job has ended, and will read the job's result again.
    pub fn forget_old_reports(&self, cache: &Cache, executor: &Executor) {
        let active = all_operations(&cache.runs).filter(|(_, op)| op.is_active());
        let current: HashSet<_> = active.map(|(run, op)| run.meta.step_id(op)).collect();
        executor.reports.lock().retain(|id, report| {
            self.0.contains_key(id) || current.contains(id) && !matches!(report, Report::Pending(_))
        });
    }
}
