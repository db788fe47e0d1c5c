//! What an edit means for the nodes that have stopped short.

use super::{hosts, warning};
use crate::World;
use crate::checks::Finding;
use crate::rollout::{Rollout, Task};

/// `run` has the edit already. The answer comes from retrying each node on a copy.
pub fn after_an_edit(run: &Rollout, world: &World<'_>) -> Vec<Finding> {
    let (name, mut copy, mut findings) = (&run.header.name, run.clone(), Vec::new());
    for (place, stopped) in run.turns.iter().enumerate() {
        if run.may_retry(stopped).is_err() || !stopped.part.is_paced() {
            continue;
        }
        copy.requeue(place, world.now);
        let (node, retried) = (&stopped.origin.name, &copy.turns[place]);
        if retried.revision != run.header.earlier.len() {
            findings.push(warning(
                "retry",
                node,
                format!("{node} keeps the file that it began with, since the edit changes `method`, `moveTo`, `uninstall` or `reinstall`"),
                "put those back as they were, if the edit is to reach it",
            ));
            continue;
        }
        let from = match retried.todo.iter().find_map(Task::step) {
            _ if !stopped.memory.changed => "from the start".to_owned(),
            Some(index) => format!("from step {} on", index + 1),
            None => "and runs no step again".to_owned(),
        };
        findings.push(warning(
            "retry",
            node,
            format!("once it is retried, {node} follows the edited file, {from}"),
            format!("noderoll retry {name} {node}"),
        ));
        if let Some(host) = world.hosts.get(&stopped.host).filter(|host| host.connected) {
            findings.extend(hosts::programs(host, retried, &run.header.spec, world));
        }
    }
    findings
}
