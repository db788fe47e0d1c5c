//! What a file or a command would make of the estate and the rollouts. `plan` shows a draft, and `apply` stores it.

mod pool;
mod rollout;

use std::collections::BTreeSet;

pub use self::pool::Order;
use crate::plan::{Plan, warning};
use crate::pools::{self, Actor, Estate};
use crate::rollout::{Rollout, State};
use crate::spec::{DriverSpec, RolloutSpec, TemplateSpec};
use crate::{DriverName, PoolName, RolloutName, TemplateName, World};

#[derive(Clone, Debug)]
pub enum Intent {
    Driver(DriverName, Box<DriverSpec>),
    Template(TemplateName, Box<TemplateSpec>),
    Pool(PoolName, Order),
    Rollout(RolloutName, Box<RolloutSpec>),
}

pub struct Draft {
    pub estate: Estate,
    pub rollouts: Vec<Rollout>,
    /// The places of the runs that are new or changed.
    pub changed: BTreeSet<usize>,
    actor: Actor,
    /// Starts a run even for an unchanged document.
    again: bool,
}

/// What one intent amounts to.
#[derive(Debug)]
pub struct Proposal {
    pub kind: &'static str,
    pub name: String,
    pub action: Action,
    pub summary: String,
    pub plan: Plan,
    /// The place of the run that it starts, edits or stands for.
    pub run: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Create,
    Update,
    Delete,
    Unchanged,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Estate(#[from] pools::Refusal),
    #[error(transparent)]
    Rollout(#[from] crate::rollout::Refusal),
    #[error("run {1} of {0} is still going; wait for it, or `noderoll abort {0}`")]
    StillGoing(RolloutName, u32),
    #[error("a pool's changes are the rollout of its name, and {0} is taken; choose another name")]
    NameTaken(RolloutName),
}

impl Action {
    pub fn between<T: PartialEq>(before: Option<&T>, after: &T) -> Self {
        before.map_or(
            Self::Create,
            |before| if before == after { Self::Unchanged } else { Self::Update },
        )
    }
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Unchanged => "unchanged",
        })
    }
}

impl Proposal {
    fn new(kind: &'static str, name: impl ToString, action: Action) -> Self {
        Self {
            kind,
            name: name.to_string(),
            action,
            summary: String::new(),
            plan: Plan::default(),
            run: None,
        }
    }
}

impl Draft {
    pub fn new(estate: &Estate, rollouts: &[Rollout], actor: &Actor, again: bool) -> Self {
        Self {
            estate: estate.clone(),
            rollouts: rollouts.to_vec(),
            changed: BTreeSet::new(),
            actor: actor.clone(),
            again,
        }
    }

    /// Each intent sees what those before it did. After a refusal, the draft is of no use.
    pub fn propose(&mut self, intent: &Intent, world: &World<'_>) -> Result<Proposal, Refusal> {
        match intent {
            Intent::Driver(name, spec) => {
                let action =
                    Action::between(self.estate.drivers.get(name).map(|driver| &driver.spec), spec);
                if action != Action::Unchanged {
                    self.estate.declare_driver(&self.actor, name, (**spec).clone())?;
                }
                Ok(Proposal::new("NodeDriver", name, action))
            }
            Intent::Template(name, spec) => self.template(name, spec),
            Intent::Pool(name, order) => self.pool(name, order, world),
            Intent::Rollout(name, spec) => self.rollout(name, spec, world),
        }
    }

    fn template(&mut self, name: &TemplateName, spec: &TemplateSpec) -> Result<Proposal, Refusal> {
        let action =
            Action::between(self.estate.templates.get(name).map(|template| &template.spec), spec);
        self.estate.declare_template(&self.actor, name, spec.clone())?;
        let mut proposal = Proposal::new("NodeTemplate", name, action);
        for pool in self.estate.pools.keys() {
            let outdated = self
                .estate
                .machines_of(pool)
                .filter(|(_, it)| it.template == *name && self.estate.is_outdated(it));
            let outdated = outdated.count();
            let message = format!(
                "{} of pool {pool} came from other parameters, and stay for now",
                nodes(outdated)
            );
            proposal.plan.findings.extend(
                (outdated > 0).then(|| {
                    warning("outdated", pool, message, format!("noderoll refresh {pool}"))
                }),
            );
        }
        Ok(proposal)
    }

    fn latest(&self, name: &RolloutName) -> Option<(usize, &Rollout)> {
        Rollout::latest(&self.rollouts, name)
    }

    /// Aborts a run that is paused or halted, since another is about to take its place.
    fn make_way(&mut self, name: &RolloutName, world: &World<'_>) -> Result<(), Refusal> {
        let Some((place, run)) = self.latest(name).filter(|(_, run)| run.is_unfinished()) else {
            return Ok(());
        };
        if run.state() == State::Running || run.active_turns().next().is_some() {
            return Err(Refusal::StillGoing(name.clone(), run.header.run));
        }
        self.changed.insert(place);
        Ok(self.rollouts[place].abort(world.now)?)
    }

    fn start(&mut self, run: Rollout) -> usize {
        self.changed.insert(self.rollouts.len());
        self.rollouts.push(run);
        self.rollouts.len() - 1
    }
}

fn applied_already(run: &Rollout) -> String {
    let (header, state) = (&run.header, run.state());
    format!(
        "run {} was applied at {:.0} by {}, and is {state}; --again starts another",
        header.run, header.applied_at, header.applied_by
    )
}

fn nodes(count: usize) -> String {
    if count == 1 { "1 node".to_owned() } else { format!("{count} nodes") }
}
