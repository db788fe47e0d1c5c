//! What a report tells of a turn: its phases, what each waited for, and the host before and after.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Phase;
use crate::{HostId, World};

/// A drain that is held up names one pod after another.
const WAITS_KEPT: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Timeline {
    /// What it waited for before its first phase.
    pub queued_for: Vec<String>,
    /// Each lasts until the next.
    pub stints: Vec<Stint>,
    pub before: Portrait,
    pub after: Portrait,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stint {
    pub phase: Phase,
    pub since: Timestamp,
    pub waited_for: Vec<String>,
}

pub type Portrait = BTreeMap<String, String>;

impl Timeline {
    pub fn phase(&self) -> Option<Phase> {
        self.stints.last().map(|stint| stint.phase)
    }

    pub(crate) fn enter(&mut self, phase: Phase, since: Timestamp) {
        let is_first_wait = phase == Phase::Queued && self.stints.is_empty();
        if self.phase() != Some(phase) && !is_first_wait {
            self.stints.push(Stint { phase, since, waited_for: Vec::new() });
        }
    }

    /// Says whether that was news.
    pub(crate) fn note(&mut self, wait: &str) -> bool {
        let noted =
            self.stints.last_mut().map_or(&mut self.queued_for, |stint| &mut stint.waited_for);
        let is_news = noted.len() < WAITS_KEPT && !noted.iter().any(|known| known == wait);
        noted.extend(is_news.then(|| wait.to_owned()));
        is_news
    }

    pub(crate) fn portray(host: &HostId, world: &World<'_>) -> Portrait {
        let of_host = world.hosts.get(host).into_iter().flat_map(|host| {
            let facts = host.facts.clone();
            let address = facts.addresses.into_iter().next().unwrap_or_default();
            [
                ("hostname", facts.hostname),
                ("address", address),
                ("os", facts.os),
                ("kernel", facts.kernel),
                ("bootId", facts.boot_id),
            ]
        });
        let of_node = world.node_of(host).into_iter().flat_map(|(cluster, node)| {
            [
                ("cluster", cluster.to_string()),
                ("node", node.name.to_string()),
                ("nodeUid", node.uid.to_string()),
                ("kubelet", node.kubelet_version.clone()),
            ]
        });
        let known = of_host.chain(of_node).filter(|(_, value)| !value.is_empty());
        known.map(|(fact, value)| (fact.to_owned(), value)).collect()
    }
}
