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
        spec.surge_template
            .iter()
            .try_for_each(|template| self.registry.template(&self.actor, template).map(drop))?;
        spec.nodes.pool.iter().try_for_each(|pool| self.registry.pool(pool).map(drop))?;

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
            self.runs[place].edit(spec.clone(), plan.operations.clone())?;
            self.changed.insert(place);
            plan.findings.extend(plan::after_an_edit(&self.runs[place], observed)?);
            return Ok(proposal(
                Difference::Update,
                format!("the edit reaches the {nodes} that run {last} has not begun"),
                plan,
                place,
            ));
        }

        self.make_way(name, observed)?;
        let run = Run::new(
            name.clone(),
            last + 1,
            spec.clone(),
            plan.operations.clone(),
            self.actor.name.as_str(),
            observed.now,
        );
        let summary =
            format!("run {}, {} of {nodes} in cluster {}", last + 1, spec.method, spec.cluster);
        Ok(proposal(Difference::Create, summary, plan, self.start(run)))
    }
}
