//! A NodePool document, or a command about a pool, changes the estate and starts the run that follows from it.

use super::{Action, Draft, Proposal, Refusal, applied_already, nodes};
use crate::plan;
use crate::pools::keeper::CLEANING;
use crate::pools::{self, Change, Reach};
use crate::rollout::{Direction, Part, Rollout, State};
use crate::spec::{PoolSpec, Waiver};
use crate::{HostId, PoolName, World};

#[derive(Clone, Debug)]
pub enum Order {
    Declare(Box<PoolSpec>),
    Scale(usize),
    /// Replaces the outdated machines.
    Refresh,
    /// By any name that a person may know them by.
    DeleteMachines(Vec<String>, Vec<Waiver>),
    Delete,
    RollBack,
}

impl Draft {
    pub(super) fn pool(
        &mut self,
        name: &PoolName,
        order: &Order,
        world: &World<'_>,
    ) -> Result<Proposal, Refusal> {
        let (mut reach, mut action) = (Reach::Whole, Action::Update);
        let mut waivers = Vec::new();
        match order {
            Order::Declare(spec) => return self.declare_pool(name, spec, world),
            Order::Scale(count) => self.estate.scale(name, *count)?,
            Order::Refresh => self.estate.refresh(name)?,
            Order::DeleteMachines(names, given) => {
                waivers.clone_from(given);
                let hosts = names
                    .iter()
                    .map(|machine| pools::machine_named(name, machine, &world.with(&self.estate)));
                let hosts: Vec<HostId> = hosts.collect::<Result<_, _>>()?;
                hosts.iter().for_each(|host| self.estate.retire(host));
                reach = Reach::Only(hosts);
            }
            Order::Delete => {
                self.estate.delete_pool(name)?;
                action = Action::Delete;
            }
            Order::RollBack => {
                // The old settings come back, but a person can add a waiver only to the present ones.
                waivers.clone_from(&self.estate.pool(name)?.spec.rollout.waive);
                let nothing = crate::rollout::Refusal::NothingChanged(name.rollout());
                let (place, _) = self.latest(&name.rollout()).ok_or(nothing)?;
                reach =
                    Reach::Only(pools::roll_back(&mut self.estate, name, &self.rollouts[place])?);
                self.rollouts[place].abort(world.now)?;
                self.changed.insert(place);
            }
        }
        self.make_way(&name.rollout(), world)?;
        let mut spec = self.estate.pool(name)?.spec.clone();
        waivers.retain(|waiver| !spec.rollout.waive.contains(waiver));
        spec.rollout.waive.extend(waivers);
        if let Order::DeleteMachines(..) = order {
            spec.blue_green = None;
        }
        let proposal = self.bring_about(name, &spec, &reach, action, world);
        if let (Order::RollBack, Some(place)) = (order, proposal.run) {
            self.rollouts[place].header.direction = Direction::Back { automatic: false };
        }
        self.estate.drop_deleted_pools();
        Ok(proposal)
    }

    fn declare_pool(
        &mut self,
        name: &PoolName,
        spec: &PoolSpec,
        world: &World<'_>,
    ) -> Result<Proposal, Refusal> {
        let latest = self.latest(&name.rollout());
        if latest.is_some_and(|(_, run)| run.header.pool.is_none()) || name.as_str() == CLEANING {
            return Err(Refusal::NameTaken(name.rollout()));
        }
        let before =
            self.estate.pools.get(name).filter(|pool| !pool.deleting).map(|pool| &pool.spec);
        let action = Action::between(before, spec);
        let unsettled = latest.filter(|(_, run)| {
            !self.again && !matches!(run.state(), State::Succeeded | State::RolledBack)
        });
        if let Some((place, run)) = unsettled.filter(|_| action == Action::Unchanged) {
            return Ok(Proposal {
                summary: applied_already(run),
                run: Some(place),
                ..Proposal::new("NodePool", name, action)
            });
        }

        let replaced = spec.replaces.as_ref().filter(|old| self.estate.pools.contains_key(*old));
        let same_nodes = replaced.is_none()
            && before.is_some_and(|it| {
                (it.count, &it.template, &it.adopt) == (spec.count, &spec.template, &spec.adopt)
            });
        let lets_it_run =
            same_nodes && unsettled.is_some_and(|(_, run)| run.state() == State::Running);
        self.estate.declare_pool(&self.actor, name, spec.clone())?;
        if lets_it_run {
            let summary = "the run that is going keeps its own settings".to_owned();
            return Ok(Proposal { summary, ..Proposal::new("NodePool", name, action) });
        }
        [name]
            .into_iter()
            .chain(replaced)
            .try_for_each(|pool| self.make_way(&pool.rollout(), world))?;

        let adopted = pools::adopt(name, &world.with(&self.estate))?;
        let (taken_in, action) =
            (adopted.len(), if adopted.is_empty() { action } else { action.at_least_update() });
        self.estate.machines.extend(adopted);
        let mut proposal = self.bring_about(name, spec, &Reach::Whole, action, world);
        if taken_in > 0 {
            proposal.summary = format!("adopts {}; {}", nodes(taken_in), proposal.summary);
        }
        Ok(proposal)
    }

    fn bring_about(
        &mut self,
        name: &PoolName,
        spec: &PoolSpec,
        reach: &Reach,
        action: Action,
        world: &World<'_>,
    ) -> Proposal {
        let world = &world.with(&self.estate);
        let Change { run, shortage } =
            pools::change(name, spec, reach, self.actor.name.as_str(), &self.rollouts, world);
        let mut plan = plan::of_run(run.clone(), &self.rollouts, world);
        plan.findings.extend(shortage);
        if action != Action::Delete {
            plan.findings.extend(pools::advice(name, world));
        }

        let added = run.turns.iter().filter(|turn| turn.part == Part::Supply).count();
        let mut proposal = Proposal {
            summary: "no node comes or goes".into(),
            ..Proposal::new("NodePool", name, action)
        };
        // Even a run with nothing to do ends the wait for a person that the last one left behind.
        let was_given_up =
            self.latest(&name.rollout()).is_some_and(|(_, last)| last.state() == State::Aborted);
        if !run.turns.is_empty() || was_given_up {
            proposal.summary = format!(
                "run {} adds {} and removes {}",
                run.header.run,
                nodes(added),
                run.turns.len() - added
            );
            proposal.run = Some(self.start(Rollout { turns: plan.turns.clone(), ..run }));
            proposal.action = action.at_least_update();
        }
        Proposal { plan, ..proposal }
    }
}

impl Action {
    fn at_least_update(self) -> Self {
        if self == Self::Unchanged { Self::Update } else { self }
    }
}
