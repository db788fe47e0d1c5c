//! After a restore from a backup, brings a host's runs up to date from its agent's journal.

use anyhow::{Result, bail};
use noderoll_engine::HostId;
use noderoll_engine::lifecycle::{Action, NodeOperation, Status};
use noderoll_engine::registry::Actor;
use noderoll_engine::restore::{self, Checkpoints};
use noderoll_proto::v1::{answer::Answer, question::About};

use super::Executor;
use crate::status;
use crate::store::{Write, audit};

/// This stands in for the id of the data directory in which a hook began, if the backup predates
/// the hook.
const LOST_DIRECTORY: &str = "lost";

impl Executor {
    pub(super) async fn resync(&self, host: &HostId) -> Result<()> {
        let cache = self.state.lock().await;
        let is_enrolled = cache.infra.hosts.contains_key(host);
        let is_due = |op: &NodeOperation| {
            // The agent of a host that is off or under repair may never answer.
            let is_down = op.action.is_confirmed_off() || op.action == Action::Repair;
            op.host == *host && op.needs_resync && !is_down
        };
        let due = cache.runs.iter().filter(|run| is_enrolled && run.operations.iter().any(is_due));
        let asked: Vec<_> = due.map(|run| run.meta.id()).collect();
        drop(cache);
        let has_settings = self.store.saved_settings(host.clone()).await?.is_some();
        let mut checkpoints = Checkpoints::new();
        for id in asked {
            let Answer::Memos(kept) =
                self.agents.ask(host, About::Memos(format!("{id}.{host}"))).await?
            else {
                bail!("its agent did not send its journal");
            };
            let unseal = |memo| self.sealer.unseal_checkpoint(&id, host, memo).transpose();
            if let Some(op) = kept.memos.into_iter().rev().find_map(unseal).transpose()? {
                // Settings that were saved after the backup are lost, so the host borrows a peer's.
                let mut status = Status::clone(&op);
                status.saved.has_settings &= has_settings;
                checkpoints.insert(id, op.with_status(status));
            }
        }

        let mut cache = self.state.lock().await;
        let mut runs: Vec<_> =
            cache.runs.iter().filter(|run| run.needs_resync_of(host)).cloned().collect();
        let begun_hooks = cache.infra.observe(|observed| {
            runs.iter().try_for_each(|run| observed.cluster(run.meta.cluster()).map(drop))?;
            anyhow::Ok(restore::resync(&mut runs, host, &checkpoints, observed)?)
        })?;
        let mut writes = Vec::new();
        for run in &runs {
            for op in run.operations.iter().filter(|op| op.host == *host) {
                let message = format!("resynced with its agent's journal: {}", status::phase(op));
                let node = op.from.name.as_str();
                writes.push(audit(&Actor::default(), run.meta.name.as_str(), node, message));
            }
        }
        for step in begun_hooks {
            let began_here = self.paths.of_step(&step).try_exists()?;
            if !began_here && self.store.directory_of(&step).await?.is_none() {
                writes.push(Write::LocalStep(step, LOST_DIRECTORY.into()));
            }
        }
        writes.extend(runs.into_iter().map(Write::run));
        cache.commit(writes).await
    }
}
