//! After a restore from a backup, brings a host's runs up to date from its agent's journal.

use anyhow::{Result, bail};
use noderoll_engine::HostId;
use noderoll_engine::pools::Actor;
use noderoll_engine::rollout::{self, Recollection, Turn};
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
        let is_due = |turn: &Turn| turn.host == *host && turn.unsquared && !turn.confirmed_off;
        let due = cache.rollouts.iter().filter(|run| is_enrolled && run.turns.iter().any(is_due));
        let asked: Vec<_> = due.map(|run| run.header.id()).collect();
        drop(cache);
        let mut checkpoints = Recollection::new();
        for id in asked {
            let Answer::Memos(kept) =
                self.agents.ask(host, About::Memos(format!("{id}.{host}"))).await?
            else {
                bail!("its agent said nothing of its journal");
            };
            let unseal = |memo| self.sealer.unseal_checkpoint(&id, host, memo);
            if let Some(turn) = kept.memos.into_iter().rev().find_map(unseal) {
                checkpoints.insert(id, turn);
            }
        }

        // Settings that were saved after the backup are lost, so the host borrows a peer's.
        let are_saved = self.store.saved_settings(host.clone()).await?.is_some();
        checkpoints.values_mut().for_each(|turn| turn.memory.settings_saved &= are_saved);

        let mut cache = self.state.lock().await;
        let mut runs: Vec<_> =
            cache.rollouts.iter().filter(|run| run.is_unsure_of(host)).cloned().collect();
        let begun_hooks = cache.infra.observe(|world| {
            runs.iter().try_for_each(|run| world.cluster(run.header.cluster()).map(drop))?;
            anyhow::Ok(rollout::square(&mut runs, host, &checkpoints, world))
        })?;
        let mut writes = Vec::new();
        for run in &runs {
            for turn in run.turns.iter().filter(|turn| turn.host == *host) {
                let message = format!("squared with its agent's journal: {}", status::phase(turn));
                let node = turn.origin.name.as_str();
                writes.push(audit(&Actor::default(), run.header.name.as_str(), node, message));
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
