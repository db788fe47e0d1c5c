//! `noderoll uncordon`: starts the verification of a node, and waits for its result.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use noderoll_engine::commands::uncordon;
use noderoll_engine::lifecycle::Event;
use noderoll_engine::registry::Actor;
use noderoll_engine::{RunId, node_patch};
use tokio::time::timeout;

use super::reason::Reason;
use super::{Coordinator, names, refused};
use crate::state::Cache;
use crate::store::{Write, audit};

/// The CLI waits longer than this for an answer. A gate or a hook may take longer still.
const PATIENCE: Duration = Duration::from_secs(8 * 60);

impl Coordinator {
    pub(super) async fn uncordon(
        &self,
        actor: &Actor,
        name: &str,
        reason: &Reason,
    ) -> Result<String> {
        let mut cache = self.state.lock().await;
        let ((_, place), mut run) = cache.infra.observe(|observed| {
            let host = names::host(&cache.runs, observed, name)?;
            uncordon(&host, name, actor.name.as_str(), &cache.runs, observed).map_err(refused)
        })?;
        run.operations[place].apply(Event::Explained(reason.signed(actor)), cache.infra.now())?;
        let id = run.meta.id();
        let entry = audit(actor, run.meta.name.as_str(), name, reason.after("asked to uncordon"));
        let mut reconciled = self.reconciler.reconciled.subscribe();
        cache.commit(vec![entry, Write::run(run)]).await?;
        drop(cache);

        let ended = async {
            loop {
                reconciled.changed().await?;
                if let Some(message) = result(&*self.state.lock().await, &id, place, name)? {
                    return Ok(message);
                }
            }
        };
        timeout(PATIENCE, ended).await.ok().with_context(|| {
            format!("{name} is still being verified, and is uncordoned if it passes; see `noderoll why {name}`")
        })?
    }
}

/// Returns `None` while the node is being verified.
fn result(cache: &Cache, id: &RunId, place: usize, name: &str) -> Result<Option<String>> {
    let run = cache.runs.iter().find(|run| run.meta.id() == *id);
    let op = run.and_then(|run| run.operations.get(place)).context("its rollout was deleted")?;
    let Some(outcome) = op.outcome().filter(|_| op.is_finished()) else { return Ok(None) };
    let node = cache.infra.observe(|observed| observed.node_of(&op.host).map(|(_, it)| it.clone()));
    let is_left_out = |node| node_patch::is_quarantined(node) || node_patch::has_own_cordon(node);
    if op.has_failed() || op.lease.is_some() || node.as_ref().is_some_and(is_left_out) {
        let cause = outcome.reason.rsplit("; then ").next().unwrap_or_default();
        bail!("{name} did not pass, and stays out of service: {cause}; see `noderoll why {name}`");
    }
    Ok(Some(match node {
        Some(node) if node.unschedulable => format!(
            "{name} is verified, but someone else's cordon remains; to lift it, run `kubectl uncordon {}`",
            node.name
        ),
        _ => format!("{name} is verified, and back in service"),
    }))
}
