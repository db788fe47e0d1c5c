//! What a pass has decided that holds until the next: the jobs that are to run, and what each operation waits for.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::Wait;
use crate::job::Job;
use crate::lifecycle::Advance;
use crate::run::OperationIndex;

#[derive(Debug, Default)]
pub struct Standing {
    pub waits: BTreeMap<OperationIndex, Wait>,
    /// When each wait of an active operation times out, if it does.
    pub timeouts: BTreeMap<OperationIndex, Timestamp>,
    /// This has an entry for each active operation that has been advanced.
    pub(super) jobs_of: BTreeMap<OperationIndex, Vec<Job>>,
    pub(super) other_jobs: Vec<Job>,
}

impl Standing {
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs_by_asker().map(|(_, job)| job)
    }

    /// Each with the operation that asks for it, if one does.
    pub fn jobs_by_asker(&self) -> impl Iterator<Item = (Option<OperationIndex>, &Job)> {
        let asked = self.jobs_of.iter().map(|(index, jobs)| (Some(*index), jobs));
        let all = asked.chain([(None, &self.other_jobs)]);
        all.flat_map(|(asker, jobs)| jobs.iter().map(move |job| (asker, job)))
    }

    /// Replaces what was decided for this operation.
    pub(super) fn note(&mut self, index: OperationIndex, advance: Advance) {
        // An operation that is no longer active has no wait, and no job.
        let Some(wait) = advance.wait else { return };
        self.waits.insert(index, wait);
        self.jobs_of.insert(index, advance.jobs);
        match advance.timeout {
            Some(at) => self.timeouts.insert(index, at),
            None => self.timeouts.remove(&index),
        };
    }
}
