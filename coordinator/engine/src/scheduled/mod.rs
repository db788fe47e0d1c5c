//! Rollouts that start by themselves.
//!
//! The yes at `apply` covers the file: its steps, on whichever nodes of that cluster it selects at each start. It
//! covers no removal and no deletion of data, so `spec` refuses those beside a `schedule`. Each start is planned
//! afresh, with the checks of `plan`, and makes an ordinary run.

mod controller;
mod start;

use std::fmt;

use jiff::Timestamp;

pub use self::controller::Notice;
pub(crate) use self::controller::{Need, need};
pub(crate) use self::start::trial;
use crate::commands::RunRefusal;
use crate::lifecycle::Direction;
use crate::registry::Schedule;
use crate::run::{Run, RunState};
use crate::spec::Windows;
use crate::{NodeName, Observed, RolloutName};

/// How many starts `plan` and `status` show.
const STARTS_SHOWN: usize = 3;
/// The search for a start that is not excepted ends after this many, which is years even for a daily one.
const MOST_EXCEPTED: usize = 2000;

/// Why the last run keeps the next from starting.
#[derive(Clone, Debug, PartialEq)]
pub enum Hindrance {
    Running(u32),
    Paused(u32),
    Halted(u32),
    /// The next run would make the same change again.
    RolledBack(u32),
    /// The next run would put this node back in service, which only a person may.
    NodeOut(u32, NodeName),
}

impl Hindrance {
    /// The command that ends it. `None` if it ends by itself.
    pub fn remedy(&self, name: &RolloutName) -> Option<String> {
        match self {
            Self::Running(_) => None,
            Self::Paused(_) | Self::RolledBack(_) => Some(format!("noderoll resume {name}")),
            Self::Halted(_) => Some(format!("noderoll status {name}")),
            Self::NodeOut(_, node) => Some(format!("noderoll retry {name} {node}")),
        }
    }
}

impl fmt::Display for Hindrance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running(run) => write!(f, "run {run} is still running"),
            Self::Paused(run) => write!(f, "run {run} is paused"),
            Self::Halted(run) => write!(f, "run {run} has halted"),
            Self::RolledBack(run) => write!(f, "run {run} rolled the change back"),
            Self::NodeOut(run, node) => write!(f, "{node} is still out of service after run {run}"),
        }
    }
}

/// Why a schedule needs a person, and the command to start from.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub reason: String,
    pub remedy: String,
}

impl Schedule {
    pub fn hindrance(&self, name: &RolloutName, runs: &[Run]) -> Option<Hindrance> {
        let (_, last) = Run::latest(runs, name)?;
        let number = last.meta.run;
        let own = || runs.iter().rev().filter(|run| run.meta.name == *name);
        let node_out = || {
            own().find_map(|run| {
                let op = run.operations.iter().find(|op| op.lease.is_some())?;
                Some(Hindrance::NodeOut(run.meta.run, op.from.name.clone()))
            })
        };
        let is_rolled_back = last.meta.direction != Direction::Forward;
        match (last.state(), own().find(|run| run.has_work())) {
            (RunState::Halted, _) => Some(Hindrance::Halted(number)),
            (RunState::Paused, _) => Some(Hindrance::Paused(number)),
            // An aborted run still finishes the node that it has half changed.
            (_, Some(working)) => Some(Hindrance::Running(working.meta.run)),
            _ if is_rolled_back && self.resumed_after < number => {
                node_out().or(Some(Hindrance::RolledBack(number)))
            }
            _ => node_out(),
        }
    }

    pub fn trouble(&self, name: &RolloutName, runs: &[Run]) -> Option<Trouble> {
        if let Some(hindrance) = self.hindrance(name, runs)
            && let Some(remedy) = hindrance.remedy(name)
            && !self.paused
        {
            return Some(Trouble { reason: format!("no run starts, because {hindrance}"), remedy });
        }
        let missed = self.missed.as_ref()?;
        let due = self.spec.schedule.as_ref()?.show(missed.due);
        let verdict = if missed.retry_at.is_some() { "is being retried" } else { "was missed" };
        Some(Trouble {
            reason: format!("the start of {due} {verdict}: {}", missed.reason),
            remedy: format!("noderoll get rollout {name} -o yaml | noderoll plan --again -f -"),
        })
    }

    /// The next few starts, without those on excepted dates.
    pub fn next_starts(&self, observed: &Observed<'_>) -> Vec<Timestamp> {
        let mut starts = Vec::new();
        let mut after = observed.now.max(self.handled_until);
        for _ in 0..MOST_EXCEPTED {
            let Some(start) = self.spec.schedule.as_ref().and_then(|it| it.first_after(after))
            else {
                break;
            };
            after = start;
            match self.excepted_until(start, observed) {
                // A start at the very end of the exception counts.
                Some(end) => after = after.max(end - jiff::SignedDuration::from_secs(1)),
                None => starts.push(start),
            }
            if starts.len() == STARTS_SHOWN {
                break;
            }
        }
        starts
    }

    /// No run starts, and the one that is going is paused.
    pub fn pause(&mut self, last: Option<&mut Run>) -> Result<(), RunRefusal> {
        self.paused = true;
        last.filter(|run| run.is_unfinished()).map_or(Ok(()), Run::pause)
    }

    /// The starts that fell in the pause are not made up.
    pub fn resume(&mut self, last: Option<&mut Run>, now: Timestamp) -> Result<(), RunRefusal> {
        if let Some(run) = last {
            run.require_resynced()?;
            if run.is_unfinished() {
                // To let a rollback go on is no yes to making the change again.
                run.resume(now)?;
            } else {
                self.resumed_after = run.meta.run;
            }
        }
        if self.paused {
            self.forgo_starts_until(now);
        }
        self.paused = false;
        self.missed = None;
        Ok(())
    }

    pub fn forgo_starts_until(&mut self, time: Timestamp) {
        self.handled_until = self.handled_until.max(time);
        if let Some(missed) = &mut self.missed {
            missed.retry_at = None;
        }
    }

    fn windows<'a>(&'a self, observed: &Observed<'a>) -> [Windows<'a>; 2] {
        let cluster = observed.clusters.get(&self.spec.cluster).map(|view| view.spec);
        Windows::of(cluster, &self.spec)
    }

    fn excepted_until(&self, start: Timestamp, observed: &Observed<'_>) -> Option<Timestamp> {
        self.windows(observed).iter().filter_map(|windows| windows.excepted_until(start)).max()
    }
}
