//! How a pool stands, in a word and with the reason.

use std::fmt;

use super::Pool;
use super::keeper::{Need, need};
use crate::rollout::{Rollout, State};
use crate::{PoolName, World, imprint, some_of};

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
    rollouts: &[Rollout],
    world: &World<'_>,
) -> (Health, String) {
    let last = Rollout::latest(rollouts, &name.rollout()).map(|(_, last)| last);
    let see = format!("see `noderoll status {name}`");
    let trouble = |(host, machine): (_, &super::Machine)| match world.node_of(host) {
        Some((_, node)) if imprint::is_quarantined(node) => {
            Some(format!("{} is quarantined", node.name))
        }
        Some((_, node)) if node.ready => None,
        _ => Some(format!("{} is not Ready", machine.name)),
    };
    let troubles: Vec<_> = world.estate.machines_of(name).filter_map(trouble).collect();
    match need(name, pool, rollouts, world) {
        Need::Person(State::Aborted) => (
            Health::Degraded,
            format!("its last change was aborted, so it is left alone until the next; {see}"),
        ),
        Need::Person(_) => (Health::Degraded, format!("its last change halted; {see}")),
        _ if pool.deleting => (Health::Deleting, see),
        _ if last.is_some_and(Rollout::is_unfinished) => (Health::Changing, see),
        Need::Lacks(finding) => {
            (Health::Degraded, format!("{}; {}", finding.message, finding.remedy))
        }
        _ if troubles.is_empty() => (Health::Ready, String::new()),
        _ => (Health::Degraded, some_of(&troubles)),
    }
}
