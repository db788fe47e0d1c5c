//! What a file or a command would make of the pool registry and the runs. `plan` shows a draft, and `apply` stores it.

mod footprint;
mod pool;
mod rollout;
mod schedule;

use std::collections::BTreeSet;

use jiff::Timestamp;

pub use self::footprint::Footprint;
pub use self::pool::PoolCommand;
use crate::commands::RunRefusal;
use crate::finding::warning;
use crate::lifecycle::IllegalTransition;
use crate::plan::Plan;
use crate::registry::{Actor, PoolRefusal, PoolRegistry};
use crate::run::{Run, RunState};
use crate::spec::{DriverSpec, Gate, RolloutSpec, TemplateSpec};
use crate::{DriverName, HostId, Observed, PoolName, RolloutName, TemplateName};

#[derive(Clone, Debug)]
pub enum Intent {
    Driver(DriverName, Box<DriverSpec>),
    Template(TemplateName, Box<TemplateSpec>),
    Pool(PoolName, PoolCommand),
    Rollout(RolloutName, Box<RolloutSpec>),
}

pub struct Draft {
    pub registry: PoolRegistry,
    pub runs: Vec<Run>,
    /// The places of the runs that are new or changed.
    pub changed: BTreeSet<usize>,
    actor: Actor,
    /// Starts a run even for an unchanged document.
    again: bool,
}

/// What applying one intent would do.
#[derive(Debug)]
pub struct Proposal {
    pub kind: &'static str,
    pub name: String,
    pub difference: Difference,
    pub summary: String,
    pub plan: Plan,
    /// The place of the run that it starts, edits or stands for.
    pub run: Option<usize>,
    /// The hosts that a pool takes in as they are.
    pub adopted: Vec<HostId>,
    /// For a schedule, the run that it would start now. This is checked, and not stored.
    pub trial: Option<Run>,
    /// A schedule's next starts.
    pub starts: Vec<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    Create,
    Update,
    Delete,
    Unchanged,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DraftRefusal {
    #[error(transparent)]
    Pool(#[from] PoolRefusal),
    #[error(transparent)]
    Rollout(#[from] RunRefusal),
    #[error(transparent)]
    Illegal(#[from] IllegalTransition),
    #[error("run {1} of {0} is still running; wait for it, or `noderoll abort {0}`")]
    StillGoing(RolloutName, u32),
    #[error("a pool's changes are the rollout of its name, and {0} is taken; choose another name")]
    NameTaken(RolloutName),
}

impl Difference {
    pub fn between<T: PartialEq>(before: Option<&T>, after: &T) -> Self {
        before.map_or(
            Self::Create,
            |before| if before == after { Self::Unchanged } else { Self::Update },
        )
    }
}

impl std::fmt::Display for Difference {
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
    fn new(kind: &'static str, name: impl ToString, difference: Difference) -> Self {
        Self {
            kind,
            name: name.to_string(),
            difference,
            summary: String::new(),
            plan: Plan::default(),
            run: None,
            adopted: Vec::new(),
            trial: None,
            starts: Vec::new(),
        }
    }
}

impl Draft {
    pub fn new(registry: &PoolRegistry, runs: &[Run], actor: &Actor, again: bool) -> Self {
        Self {
            registry: registry.clone(),
            runs: runs.to_vec(),
            changed: BTreeSet::new(),
            actor: actor.clone(),
            again,
        }
    }

    /// Each intent sees what those before it did. After a refusal, the draft is of no use.
    pub fn propose(
        &mut self,
        intent: &Intent,
        observed: &Observed<'_>,
    ) -> Result<Proposal, DraftRefusal> {
        match intent {
            Intent::Rollout(_, spec) => self.require_permitted(&spec.gates)?,
            Intent::Pool(_, PoolCommand::Declare(spec)) => {
                self.require_permitted(&spec.rollout.gates)?
            }
            Intent::Driver(..) | Intent::Template(..) | Intent::Pool(..) => {}
        }
        match intent {
            Intent::Driver(name, spec) => {
                let difference = Difference::between(
                    self.registry.drivers.get(name).map(|driver| &driver.spec),
                    spec,
                );
                if difference != Difference::Unchanged {
                    self.registry.declare_driver(&self.actor, name, (**spec).clone())?;
                }
                Ok(Proposal::new("NodeDriver", name, difference))
            }
            Intent::Template(name, spec) => self.template(name, spec),
            Intent::Pool(name, command) => self.pool(name, command, observed),
            Intent::Rollout(name, spec) => self.rollout(name, spec, observed),
        }
    }

    pub fn actor(&self) -> &Actor {
        &self.actor
    }

    /// Anyone may repeat a probe that is on record, so an operator can edit a file that an admin first applied.
    fn require_permitted(&self, gates: &[Gate]) -> Result<(), PoolRefusal> {
        let of_runs = self.runs.iter().flat_map(|run| &run.meta.spec.gates);
        let of_pools = self.registry.pools.values().flat_map(|pool| &pool.spec.rollout.gates);
        let of_schedules = self.registry.schedules.values().flat_map(|it| &it.spec.gates);
        let recorded = of_runs.chain(of_pools).chain(of_schedules);
        for Gate { probe, .. } in gates {
            if let Some(deed) = probe.needs_admin()
                && !recorded.clone().any(|gate| gate.probe == *probe)
            {
                self.actor.require_admin(deed)?;
            }
        }
        Ok(())
    }

    fn template(
        &mut self,
        name: &TemplateName,
        spec: &TemplateSpec,
    ) -> Result<Proposal, DraftRefusal> {
        let difference = Difference::between(
            self.registry.templates.get(name).map(|template| &template.spec),
            spec,
        );
        self.registry.declare_template(&self.actor, name, spec.clone())?;
        let mut proposal = Proposal::new("NodeTemplate", name, difference);
        for pool in self.registry.pools.keys() {
            let outdated = self
                .registry
                .machines_of(pool)
                .filter(|(_, it)| it.template == *name && self.registry.is_outdated(it));
            let outdated = outdated.count();
            if outdated > 0 {
                let message = format!(
                    "{} of pool {pool} were created with other parameters, and are not replaced yet",
                    nodes(outdated)
                );
                let remedy = format!("noderoll refresh {pool}");
                proposal.plan.findings.push(warning("outdated", pool, message, remedy));
            }
        }
        Ok(proposal)
    }

    fn latest(&self, name: &RolloutName) -> Option<(usize, &Run)> {
        Run::latest(&self.runs, name)
    }

    /// Aborts a run that is paused or halted, since another is about to take its place.
    fn make_way(
        &mut self,
        name: &RolloutName,
        observed: &Observed<'_>,
    ) -> Result<(), DraftRefusal> {
        let Some((place, run)) = self.latest(name).filter(|(_, run)| run.is_unfinished()) else {
            return Ok(());
        };
        if run.state() == RunState::Running || run.active_operations().next().is_some() {
            return Err(DraftRefusal::StillGoing(name.clone(), run.meta.run));
        }
        self.changed.insert(place);
        Ok(self.runs[place].abort(observed.now)?)
    }

    fn start(&mut self, run: Run) -> usize {
        self.changed.insert(self.runs.len());
        self.runs.push(run);
        self.runs.len() - 1
    }
}

fn applied_already(run: &Run) -> String {
    let (meta, state) = (&run.meta, run.state());
    format!(
        "run {} was applied at {:.0} by {}, and is {state}; --again starts another",
        meta.run, meta.applied_at, meta.applied_by
    )
}

fn nodes(count: usize) -> String {
    if count == 1 { "1 node".to_owned() } else { format!("{count} nodes") }
}
