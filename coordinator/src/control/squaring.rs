//! What a coordinator that is restored from a backup makes of its agents' journals.

use anyhow::{Result, bail};
use noderoll_engine::HostId;
use noderoll_engine::pools::Actor;
use noderoll_engine::rollout::{self, Recollection, Rollout};
use noderoll_proto::v1::{answer::Answer, question::About};

use super::commands::by;
use super::{Control, views};
use crate::store::Write;

/// In place of the id of the data directory in which a hook began, where the backup is too old to have it.
const LOST_DIRECTORY: &str = "lost";

impl Control {
    pub async fn square(&self, host: &HostId) -> Result<()> {
        let state = self.state.lock().await;
        let is_on = |run: &&Rollout| {
            state.fleet.hosts.contains_key(host)
                && run
                    .turns
                    .iter()
                    .any(|turn| turn.host == *host && turn.unsquared && !turn.confirmed_off)
        };
        let asked: Vec<_> =
            state.rollouts.iter().filter(is_on).map(|run| run.header.id()).collect();
        drop(state);
        let mut recollection = Recollection::new();
        for id in asked {
            let Answer::Memos(kept) =
                self.hub.ask(host, About::Memos(format!("{id}.{host}"))).await?
            else {
                bail!("its agent said nothing of its journal");
            };
            let last =
                kept.memos.into_iter().rev().find_map(|memo| self.vault.recall(&id, host, memo));
            recollection.extend(last.map(|turn| (id, turn)));
        }

        // If they were saved after the backup they are lost, and the host borrows a peer's.
        let are_saved = self.store.saved_settings(host.clone()).await?.is_some();
        recollection.values_mut().for_each(|turn| turn.memory.settings_saved &= are_saved);

        let mut state = self.state.lock().await;
        let unsure = state.rollouts.iter().enumerate().filter(|(_, run)| run.is_unsure_of(host));
        let (places, mut runs): (Vec<_>, Vec<_>) =
            unsure.map(|(place, run)| (place, run.clone())).unzip();
        let begun_hooks = state.fleet.look(|world| {
            runs.iter().try_for_each(|run| world.cluster(run.header.cluster()).map(drop))?;
            anyhow::Ok(rollout::square(&mut runs, host, &recollection, world))
        })?;
        let deeds = runs.iter().flat_map(|run| {
            run.turns.iter().filter(|turn| turn.host == *host).map(|turn| {
                let message = format!("squared with its agent's journal: {}", views::phase(turn));
                by(&Actor::default(), run.header.name.as_str(), turn.origin.name.as_str(), message)
            })
        });
        let mut writes: Vec<_> = deeds.collect();
        for step in begun_hooks {
            let began_here = self.paths.of_step(&step).try_exists()?;
            if !began_here && self.store.directory_of(&step).await?.is_none() {
                writes.push(Write::LocalStep(step, LOST_DIRECTORY.into()));
            }
        }
        self.adopt(&mut state, places.into_iter().zip(runs).collect(), writes).await?;
        self.wake.notify_one();
        Ok(())
    }
}
