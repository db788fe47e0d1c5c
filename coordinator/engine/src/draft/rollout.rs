//! A Rollout document starts a run, edits the unfinished one, or changes nothing.

use super::{Action, Draft, Proposal, Refusal, applied_already, nodes};
use crate::pools::keeper::CLEANING;
use crate::rollout::{Direction, Rollout};
use crate::spec::RolloutSpec;
use crate::{RolloutName, World, plan};

impl Draft {
    pub(super) fn rollout(
        &mut self,
        name: &RolloutName,
        spec: &RolloutSpec,
        world: &World<'_>,
    ) -> Result<Proposal, Refusal> {
        let latest = self.latest(name);
        let is_a_pools = self.estate.pools.contains_key(name.as_str())
            || latest.is_some_and(|(_, run)| run.header.pool.is_some());
        if is_a_pools || name.as_str() == CLEANING {
            return Err(Refusal::NameTaken(name.clone()));
        }
        let proposal = |action, summary, plan, run| Proposal {
            summary,
            plan,
            run: Some(run),
            ..Proposal::new("Rollout", name, action)
        };
        if let Some((place, run)) =
            latest.filter(|(_, run)| !self.again && run.header.spec == *spec)
        {
            return Ok(proposal(
                Action::Unchanged,
                applied_already(run),
                plan::Plan::default(),
                place,
            ));
        }
        spec.surge_template
            .iter()
            .try_for_each(|template| self.estate.template(&self.actor, template).map(drop))?;
        spec.nodes.pool.iter().try_for_each(|pool| self.estate.pool(pool).map(drop))?;

        let edited = latest.filter(|(_, run)| {
            !self.again && run.is_unfinished() && run.header.direction == Direction::Forward
        });
        let mut plan = plan::plan(
            name,
            spec,
            edited.map(|(_, run)| run),
            &self.rollouts,
            &world.with(&self.estate),
        );
        let nodes = nodes(plan.turns.iter().filter(|turn| turn.part.is_paced()).count());
        let last = latest.map_or(0, |(_, run)| run.header.run);
        if let Some((place, _)) = edited {
            self.rollouts[place].edit(spec.clone(), plan.turns.clone())?;
            self.changed.insert(place);
            plan.findings.extend(plan::after_an_edit(&self.rollouts[place], world));
            return Ok(proposal(
                Action::Update,
                format!("the edit reaches the {nodes} that run {last} has not begun"),
                plan,
                place,
            ));
        }

        self.make_way(name, world)?;
        let run = Rollout::new(
            name.clone(),
            last + 1,
            spec.clone(),
            plan.turns.clone(),
            self.actor.name.as_str(),
            world.now,
        );
        let summary =
            format!("run {}, {} of {nodes} in cluster {}", last + 1, spec.method, spec.cluster);
        Ok(proposal(Action::Create, summary, plan, self.start(run)))
    }
}
