//! How a pool stands, in a word and with the reason.

use std::fmt;

use super::{Need, need};
use crate::registry::{Machine, Pool};
use crate::run::{Run, RunState};
use crate::{Observed, PoolName, node_patch, some_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    Changing,
    Degraded,
    Deleting,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ready => "Ready",
            Self::Changing => "Changing",
            Self::Degraded => "Degraded",
            Self::Deleting => "Deleting",
        })
    }
}

pub fn health(
    name: &PoolName,
    pool: &Pool,
    runs: &[Run],
    observed: &Observed<'_>,
) -> (Health, String) {
    let last = Run::latest(runs, &name.rollout()).map(|(_, last)| last);
    let see = format!("see `noderoll status {name}`");
    let fault = |(host, machine): (_, &Machine)| match observed.node_of(host) {
        Some((_, node)) if node_patch::is_quarantined(node) => {
            Some(format!("{} is quarantined", node.name))
        }
        Some((_, node)) if node.ready => None,
        _ => Some(format!("{} is not Ready", machine.name)),
    };
    let faults: Vec<_> = observed.registry.machines_of(name).filter_map(fault).collect();
    match need(name, pool, runs, observed) {
        Need::Person(RunState::Aborted) => (
            Health::Degraded,
            format!("its last change was aborted, so it is left alone until the next; {see}"),
        ),
        Need::Person(_) => (Health::Degraded, format!("its last change halted; {see}")),
        _ if pool.deleting => (Health::Deleting, see),
        _ if last.is_some_and(Run::is_unfinished) => (Health::Changing, see),
        Need::Lacks(finding) => {
            (Health::Degraded, format!("{}; {}", finding.message, finding.remedy))
        }
        _ if faults.is_empty() => (Health::Ready, String::new()),
        _ => (Health::Degraded, some_of(&faults)),
    }
}
