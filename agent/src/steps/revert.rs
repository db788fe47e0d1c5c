//! Reverts: a change that cuts the host off undoes itself, with no coordinator and across a reboot.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use noderoll_proto::v1::Command;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::program::{self, Launch, Program};
use crate::journal::Entry;
use crate::link::Agent;
use crate::{state, system};

const FILE: &str = "reverts.json";
const PAUSE: Duration = Duration::from_secs(1);

pub struct Reverts(watch::Sender<State>);

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    /// The lease under which the changes were made.
    lease: String,
    armed: Vec<Armed>,
    stage: Stage,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Stage {
    #[default]
    Armed,
    /// Once begun it finishes, even if the coordinator is heard again.
    Reverting,
    Reverted(String),
}

#[derive(Clone, Serialize, Deserialize)]
struct Armed {
    step: String,
    program: Program,
    env: BTreeMap<String, String>,
    timeout: Duration,
    within: Duration,
}

impl Reverts {
    pub fn load() -> Result<Self> {
        Ok(Self(watch::Sender::new(state::read(FILE)?.unwrap_or_default())))
    }

    pub fn arm(&self, command: &Command, program: Program, within: Duration) -> Result<()> {
        let mut state = Some(self.0.borrow().clone())
            .filter(|state| state.stage == Stage::Armed)
            .unwrap_or_default();
        state.lease.clone_from(&command.lease);
        state.armed.retain(|armed| armed.step != command.step);
        let timeout = Duration::from_secs(command.timeout_seconds);
        state.armed.push(Armed {
            step: command.step.clone(),
            program,
            env: command.env.clone(),
            timeout,
            within,
        });
        self.save(state)
    }

    pub fn disarm(&self) -> Result<()> {
        let is_armed = self.0.borrow().stage == Stage::Armed && !self.0.borrow().armed.is_empty();
        if is_armed { self.save(State::default()) } else { Ok(()) }
    }

    /// What became of the reverts, if the changes made under `lease` were undone.
    pub async fn undid(&self, lease: &str) -> Option<String> {
        let state = self
            .0
            .subscribe()
            .wait_for(|state| state.stage != Stage::Reverting)
            .await
            .ok()?
            .clone();
        let Stage::Reverted(message) = state.stage else { return None };
        (state.lease == lease && !lease.is_empty()).then_some(message)
    }

    pub async fn stand_guard(&self, agent: &Agent) -> Infallible {
        loop {
            if let Err(cause) = self.guard_once(agent).await {
                tracing::error!("cannot revert: {cause:#}");
                sleep(PAUSE).await;
            }
        }
    }

    async fn guard_once(&self, agent: &Agent) -> Result<()> {
        let (mut states, mut connected) = (self.0.subscribe(), agent.connected.subscribe());
        if self.0.borrow().stage != Stage::Reverting {
            connected.wait_for(|connected| !connected).await.map(drop)?;
            let armed = states.borrow_and_update().armed.clone();
            let Some(within) = armed.iter().map(|armed| armed.within).min() else {
                return Ok(states.changed().await?);
            };
            // The clock starts when the change has ended: it may well take the network down on its way.
            for armed in &armed {
                while system::unit_is_busy(&program::unit(&Entry::of(&armed.step))).await? {
                    sleep(PAUSE).await;
                }
            }
            if timeout(within, async { connected.wait_for(|connected| *connected).await.is_ok() })
                .await
                .is_ok()
                || states.has_changed()?
            {
                return Ok(());
            }
            let state = self.0.borrow().clone();
            self.save(State { stage: Stage::Reverting, ..state })?;
        }
        let (state, mut notes) = (self.0.borrow().clone(), Vec::new());
        for Armed { step, program, env, timeout, within } in state.armed.into_iter().rev() {
            tracing::warn!(step, "no coordinator for {within:?}; reverting");
            let entry = Entry::of(&format!("{step}.revert"));
            entry.begin(&[])?;
            let ending = Launch { entry: entry.clone(), program, env, timeout, rerunnable: true }
                .run()
                .await?;
            entry.end(ending.clone())?;
            Entry::of(&step).log().say(format!(
                "reverting:\n{}",
                String::from_utf8_lossy(&entry.output(0)?).trim_end()
            ));
            notes.push(ending.into_result().map_or_else(
                |cause| format!("a revert FAILED: {cause}"),
                |()| format!("it was not reconnected within {within:?}"),
            ));
        }
        notes.dedup();
        self.save(State {
            lease: state.lease,
            armed: Vec::new(),
            stage: Stage::Reverted(notes.join("; ")),
        })
    }

    fn save(&self, state: State) -> Result<()> {
        state::write(FILE, &state)?;
        self.0.send_replace(state);
        Ok(())
    }
}
