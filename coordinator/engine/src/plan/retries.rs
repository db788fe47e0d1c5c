//! What an edit means for the nodes that have failed or were left out.

use super::hosts;
use crate::Observed;
use crate::finding::{Finding, warning};
use crate::lifecycle::{IllegalTransition, Task};
use crate::run::Run;

/// `run` has the edit already. The answer comes from retrying each node on a copy.
pub fn after_an_edit(
    run: &Run,
    observed: &Observed<'_>,
) -> Result<Vec<Finding>, IllegalTransition> {
    let (name, mut copy, mut findings) = (&run.meta.name, run.clone(), Vec::new());
    for (place, stopped) in run.operations.iter().enumerate() {
        if run.may_retry(stopped).is_err() || !stopped.action.is_paced() {
            continue;
        }
        copy.requeue(place, true, observed.now)?;
        let (node, retried) = (&stopped.from.name, &copy.operations[place]);
        if retried.revision != run.meta.earlier.len() {
            findings.push(warning(
                "retry",
                node,
                format!("{node} keeps the version of the file that it started with, since the edit changes `method`, `moveTo`, `uninstall` or `reinstall`"),
                "put those back as they were, if the edit should apply to it",
            ));
            continue;
        }
        let from = match retried.tasks().iter().find_map(Task::step) {
            _ if !stopped.has_changed_host => "from the start".to_owned(),
            Some(index) => format!("from step {} on", index + 1),
            None => "and runs no step again".to_owned(),
        };
        findings.push(warning(
            "retry",
            node,
            format!("once it is retried, {node} follows the edited file, {from}"),
            format!("noderoll retry {name} {node}"),
        ));
        if let Some(host) = observed.hosts.get(&stopped.host).filter(|host| host.connected) {
            findings.extend(hosts::programs(host, retried, &run.meta.spec, observed));
        }
    }
    Ok(findings)
}
