//! A Rollout document starts a run, edits the unfinished one, or changes nothing.

use super::{Difference, Draft, DraftRefusal, Proposal, applied_already, nodes};
use crate::lifecycle::Direction;
use crate::pools::REVOKED_HOSTS;
use crate::run::Run;
use crate::spec::RolloutSpec;
use crate::{Observed, RolloutName, plan};

impl Draft {
    pub(super) fn rollout(
        &mut self,
        name: &RolloutName,
        spec: &RolloutSpec,
        observed: &Observed<'_>,
    ) -> Result<Proposal, DraftRefusal> {
        let latest = self.latest(name);
        let is_a_pools = self.registry.pools.contains_key(name.as_str())
            || latest.is_some_and(|(_, run)| run.meta.is_pool_change());
        if is_a_pools || name.as_str() == REVOKED_HOSTS {
            return Err(DraftRefusal::NameTaken(name.clone()));
        }
        if spec.schedule.is_some() {
            return self.scheduled_rollout(name, spec, observed);
        }
        let mut proposal = self.start_or_edit(name, spec, observed)?;
        if self.registry.schedules.remove(name).is_some() {
            proposal.summary = format!("its schedule ends; {}", proposal.summary);
            if proposal.difference == Difference::Unchanged {
                proposal.difference = Difference::Update;
            }
        }
        Ok(proposal)
    }

    pub(super) fn require_references(&self, spec: &RolloutSpec) -> Result<(), DraftRefusal> {
        spec.surge_template
            .iter()
            .try_for_each(|template| self.registry.template(&self.actor, template).map(drop))?;
        Ok(spec.nodes.pool.iter().try_for_each(|pool| self.registry.pool(pool).map(drop))?)
    }

    pub(super) fn start_or_edit(
        &mut self,
        name: &RolloutName,
        spec: &RolloutSpec,
        observed: &Observed<'_>,
    ) -> Result<Proposal, DraftRefusal> {
        let latest = self.latest(name);
        let proposal = |difference, summary, plan, run| Proposal {
            summary,
            plan,
            run: Some(run),
            ..Proposal::new("Rollout", name, difference)
        };
        let is_the_same = |stored: &RolloutSpec| stored == spec || *stored == spec.as_in_format_1();
        if let Some((place, run)) =
            latest.filter(|(_, run)| !self.again && is_the_same(&run.meta.spec))
        {
            return Ok(proposal(
                Difference::Unchanged,
                applied_already(run),
                plan::Plan::default(),
                place,
            ));
        }
        self.require_references(spec)?;

        let edited = latest.filter(|(_, run)| {
            !self.again && run.is_unfinished() && run.meta.direction == Direction::Forward
        });
        let mut plan = plan::plan(
            name,
            spec,
            edited.map(|(_, run)| run),
            &self.runs,
            &observed.with(&self.registry),
        )?;
        let nodes = nodes(plan.operations.iter().filter(|op| op.action.is_paced()).count());
        let last = latest.map_or(0, |(_, run)| run.meta.run);
        if let Some((place, _)) = edited {
            self.runs[place].edit(spec.clone(), plan.operations.clone(), observed.now)?;
            self.runs[place].meta.author = Some(self.actor.name.clone());
            self.changed.insert(place);
            plan.findings.extend(plan::after_an_edit(&self.runs[place], observed)?);
            return Ok(proposal(
                Difference::Update,
                format!("the edit applies to the {nodes} that run {last} has not started"),
                plan,
                place,
            ));
        }

        self.make_way(name, observed)?;
        let mut run = Run::new(
            name.clone(),
            last + 1,
            spec.clone(),
            plan.operations.clone(),
            self.actor.name.as_str(),
            observed.now,
        );
        run.meta.author = Some(self.actor.name.clone());
        let summary =
            format!("run {}, {} of {nodes} in cluster {}", last + 1, spec.method, spec.cluster);
        Ok(proposal(Difference::Create, summary, plan, self.start(run)))
    }
}
