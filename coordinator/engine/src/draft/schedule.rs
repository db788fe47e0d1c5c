//! A Rollout document with a `schedule` is stored, and starts a run only with `--again`.

use super::{Difference, Draft, DraftRefusal, Proposal, nodes};
use crate::finding::refusal;
use crate::lifecycle::Direction;
use crate::registry::Schedule;
use crate::spec::RolloutSpec;
use crate::{Observed, RolloutName, scheduled};

impl Draft {
    pub(super) fn scheduled_rollout(
        &mut self,
        name: &RolloutName,
        spec: &RolloutSpec,
        observed: &Observed<'_>,
    ) -> Result<Proposal, DraftRefusal> {
        let before = self.registry.schedules.get(name);
        let difference = Difference::between(before.map(|it| &it.spec), spec);
        if let Some(schedule) =
            before.filter(|_| difference == Difference::Unchanged && !self.again)
        {
            return Ok(Proposal {
                summary: format!(
                    "{} has scheduled it; --again starts a run now",
                    schedule.author.name
                ),
                starts: schedule.next_starts(observed),
                ..Proposal::new("Rollout", name, difference)
            });
        }
        self.require_references(spec)?;
        let schedule = self.declared(before, spec, observed);

        let edits_a_run = self.latest(name).is_some_and(|(_, run)| {
            run.is_unfinished()
                && run.meta.direction == Direction::Forward
                && run.meta.spec != *spec
        });
        let mut proposal = if self.again || edits_a_run {
            self.start_or_edit(name, spec, observed)?
        } else {
            let observed = observed.with(&self.registry);
            let (trial, mut plan) = scheduled::trial(name, &schedule, &self.runs, &observed)?;
            // These say what would delay a run that started now.
            plan.findings.retain(|finding| !["window", "budget"].contains(&finding.check.as_str()));
            let selected = nodes(plan.operations.iter().filter(|op| op.action.is_paced()).count());
            let summary = format!(
                "{} on a schedule, in cluster {}; each start selects afresh, and today that is {selected}",
                spec.method, spec.cluster
            );
            Proposal {
                summary,
                plan,
                trial: Some(trial),
                ..Proposal::new("Rollout", name, difference)
            }
        };

        proposal.starts = schedule.next_starts(observed);
        if proposal.starts.is_empty() {
            let message = "every start falls on a date under `except`";
            proposal.plan.findings.push(refusal("schedule", name, message, "take a date out"));
        }
        self.registry.schedules.insert(name.clone(), schedule);
        Ok(proposal)
    }

    /// An edit keeps a pause, and a start that is due or being retried under the same `schedule`.
    fn declared(
        &self,
        before: Option<&Schedule>,
        spec: &RolloutSpec,
        observed: &Observed<'_>,
    ) -> Schedule {
        let same_times = before.filter(|it| it.spec.schedule == spec.schedule && !self.again);
        let missed = same_times.and_then(|it| it.missed.clone());
        Schedule {
            spec: spec.clone(),
            author: self.actor.clone(),
            paused: before.is_some_and(|it| it.paused),
            handled_until: same_times.map_or(observed.now, |it| it.handled_until),
            resumed_after: before.map_or(0, |it| it.resumed_after),
            missed: missed.filter(|it| it.retry_at.is_some()),
        }
    }
}
