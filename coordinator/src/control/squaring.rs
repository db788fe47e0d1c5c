//! What agents' journals keep for a coordinator that is restored from a backup, and what that one makes of it.

use anyhow::{Context, Result, bail};
use noderoll_engine::pools::Actor;
use noderoll_engine::{HostId, RunId, StepId};
use noderoll_proto::v1::{answer::Answer, question::About};

use super::commands::by;
use super::{Control, views};

impl Control {
    /// Empty for a step that serves another host's turn.
    pub async fn memo(&self, step: &StepId, host: &HostId) -> Result<Vec<u8>> {
        let state = self.state.lock().await;
        for run in state.rollouts.iter().rev() {
            if let Some(turn) = run
                .active_turns()
                .find(|turn| turn.host == *host && run.header.step_id(turn) == *step)
            {
                return self.vault.memo(&run.header.id(), turn);
            }
        }
        Ok(Vec::new())
    }

    pub async fn square(&self, id: &RunId, host: &HostId) -> Result<()> {
        let state = self.state.lock().await;
        let turns =
            state.rollouts.iter().filter(|run| run.header.id() == *id).flat_map(|run| &run.turns);
        let has_a_journal = state.fleet.hosts.contains_key(host)
            && turns.into_iter().any(|turn| turn.host == *host && !turn.confirmed_off);
        drop(state);
        let mut recalled = None;
        if has_a_journal {
            let Answer::Memos(kept) =
                self.hub.ask(host, About::Memos(format!("{id}.{host}"))).await?
            else {
                bail!("its agent said nothing of its journal");
            };
            recalled =
                kept.memos.into_iter().rev().find_map(|memo| self.vault.recall(id, host, memo));
        }

        let mut state = self.state.lock().await;
        let place = state
            .rollouts
            .iter()
            .position(|run| run.header.id() == *id)
            .context("its rollout is gone")?;
        let mut run = state.rollouts[place].clone();
        state.fleet.look(|world| {
            world.cluster(run.header.cluster())?;
            run.square(host, recalled.as_ref(), world);
            anyhow::Ok(())
        })?;
        let deed = run.turns.iter().find(|turn| turn.host == *host).map(|turn| {
            let message = format!("squared with its agent's journal: {}", views::phase(turn));
            by(&Actor::default(), run.header.name.as_str(), turn.origin.name.as_str(), message)
        });
        self.adopt(&mut state, vec![(place, run)], deed.into_iter().collect()).await
    }
}
