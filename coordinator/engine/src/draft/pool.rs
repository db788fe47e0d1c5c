//! A NodePool document, or a command about a pool, changes the registry and starts the run that follows from it.

use super::{Difference, Draft, DraftRefusal, Proposal, applied_already, nodes};
use crate::commands::RunRefusal;
use crate::lifecycle::Direction;
use crate::pools::{self, PoolChange, REVOKED_HOSTS, Reach};
use crate::run::{Run, RunState};
use crate::spec::{PoolSpec, Waiver};
use crate::{HostId, Observed, PoolName, plan};

#[derive(Clone, Debug)]
pub enum PoolCommand {
    Declare(Box<PoolSpec>),
    Scale(usize),
    /// Replaces the outdated machines.
    Refresh,
    /// The machines go by their own names, their Nodes' or their hosts' ids.
    DeleteMachines(Vec<String>, Vec<Waiver>),
    Delete,
    RollBack,
}

impl Draft {
    pub(super) fn pool(
        &mut self,
        name: &PoolName,
        command: &PoolCommand,
        observed: &Observed<'_>,
    ) -> Result<Proposal, DraftRefusal> {
        let (mut reach, mut difference) = (Reach::Whole, Difference::Update);
        let mut waivers = Vec::new();
        match command {
            PoolCommand::Declare(spec) => return self.declare_pool(name, spec, observed),
            PoolCommand::Scale(count) => self.registry.scale(name, *count)?,
            PoolCommand::Refresh => self.registry.refresh(name)?,
            PoolCommand::DeleteMachines(names, given) => {
                waivers.clone_from(given);
                let hosts = names.iter().map(|machine| {
                    pools::machine_named(name, machine, &observed.with(&self.registry))
                });
                let hosts: Vec<HostId> = hosts.collect::<Result<_, _>>()?;
                hosts.iter().for_each(|host| self.registry.retire(host));
                reach = Reach::Only(hosts);
            }
            PoolCommand::Delete => {
                self.registry.delete_pool(name)?;
                difference = Difference::Delete;
            }
            PoolCommand::RollBack => {
                // The old settings come back, but a person can add a waiver only to the present ones.
                waivers.clone_from(&self.registry.pool(name)?.spec.rollout.waive);
                let nothing = RunRefusal::NothingChanged(name.rollout());
                let (place, _) = self.latest(&name.rollout()).ok_or(nothing)?;
                reach = Reach::Only(pools::roll_back(&mut self.registry, name, &self.runs[place])?);
                self.runs[place].abort(observed.now)?;
                self.changed.insert(place);
            }
        }
        self.make_way(&name.rollout(), observed)?;
        let mut spec = self.registry.pool(name)?.spec.clone();
        waivers.retain(|waiver| !spec.rollout.waive.contains(waiver));
        spec.rollout.waive.extend(waivers);
        if let PoolCommand::DeleteMachines(..) = command {
            spec.blue_green = None;
        }
        let proposal = self.bring_about(name, &spec, &reach, difference, observed)?;
        if let (PoolCommand::RollBack, Some(place)) = (command, proposal.run) {
            self.runs[place].meta.direction = Direction::Back { automatic: false };
        }
        self.registry.drop_deleted_pools();
        Ok(proposal)
    }

    fn declare_pool(
        &mut self,
        name: &PoolName,
        spec: &PoolSpec,
        observed: &Observed<'_>,
    ) -> Result<Proposal, DraftRefusal> {
        let latest = self.latest(&name.rollout());
        if latest.is_some_and(|(_, run)| !run.meta.is_pool_change())
            || self.registry.schedules.contains_key(name.as_str())
            || name.as_str() == REVOKED_HOSTS
        {
            return Err(DraftRefusal::NameTaken(name.rollout()));
        }
        let before =
            self.registry.pools.get(name).filter(|pool| !pool.deleting).map(|pool| &pool.spec);
        let in_format_1 = PoolSpec { rollout: spec.rollout.as_in_format_1(), ..spec.clone() };
        let difference =
            Difference::between(before.map(|it| if *it == in_format_1 { spec } else { it }), spec);
        let unsettled = latest.filter(|(_, run)| {
            !self.again && !matches!(run.state(), RunState::Succeeded | RunState::RolledBack)
        });
        if let (Some((place, run)), Difference::Unchanged) = (unsettled, difference) {
            return Ok(Proposal {
                summary: applied_already(run),
                run: Some(place),
                ..Proposal::new("NodePool", name, difference)
            });
        }

        let replaced = spec.replaces.as_ref().filter(|old| self.registry.pools.contains_key(*old));
        let same_nodes = replaced.is_none()
            && before.is_some_and(|it| {
                (it.count, &it.template, &it.adopt) == (spec.count, &spec.template, &spec.adopt)
            });
        let lets_it_run =
            same_nodes && unsettled.is_some_and(|(_, run)| run.state() == RunState::Running);
        self.registry.declare_pool(&self.actor, name, spec.clone())?;
        if lets_it_run {
            let summary = "the current run keeps its own settings".to_owned();
            return Ok(Proposal { summary, ..Proposal::new("NodePool", name, difference) });
        }
        [name]
            .into_iter()
            .chain(replaced)
            .try_for_each(|pool| self.make_way(&pool.rollout(), observed))?;

        let adopted = pools::adopt(name, &observed.with(&self.registry))?;
        let hosts: Vec<_> = adopted.iter().map(|(host, _)| host.clone()).collect();
        let difference = if hosts.is_empty() { difference } else { difference.at_least_update() };
        self.registry.machines.extend(adopted);
        let mut proposal = self.bring_about(name, spec, &Reach::Whole, difference, observed)?;
        if !hosts.is_empty() {
            proposal.summary = format!("adopts {}; {}", nodes(hosts.len()), proposal.summary);
        }
        proposal.adopted = hosts;
        Ok(proposal)
    }

    fn bring_about(
        &mut self,
        name: &PoolName,
        spec: &PoolSpec,
        reach: &Reach,
        difference: Difference,
        observed: &Observed<'_>,
    ) -> Result<Proposal, DraftRefusal> {
        let observed = &observed.with(&self.registry);
        let PoolChange { run, shortage } =
            pools::change(name, spec, reach, self.actor.name.as_str(), &self.runs, observed);
        let mut plan = plan::of_run(run.clone(), &self.runs, observed)?;
        plan.findings.extend(shortage);
        if difference != Difference::Delete {
            plan.findings.extend(pools::advice(name, observed));
        }

        let added = run.operations.iter().filter(|op| op.action.provisions()).count();
        let mut proposal = Proposal {
            summary: "no node is added or removed".into(),
            ..Proposal::new("NodePool", name, difference)
        };
        // A pool is left alone after an aborted run, so even a run with nothing to do is started, to end that.
        let was_given_up =
            self.latest(&name.rollout()).is_some_and(|(_, last)| last.state() == RunState::Aborted);
        if !run.operations.is_empty() || was_given_up {
            proposal.summary = format!(
                "run {} adds {} and removes {}",
                run.meta.run,
                nodes(added),
                run.operations.len() - added
            );
            proposal.run = Some(self.start(Run { operations: plan.operations.clone(), ..run }));
            proposal.difference = difference.at_least_update();
        }
        Ok(Proposal { plan, ..proposal })
    }
}

impl Difference {
    fn at_least_update(self) -> Self {
        if self == Self::Unchanged { Self::Update } else { self }
    }
}
