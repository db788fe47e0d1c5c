//! Reverts: a change that cuts the host off undoes itself, with no coordinator and across a reboot.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use noderoll_proto::v1;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::program::{self, Launch, Program};
use crate::connection::Connection;
use crate::host::{state, systemd};
use crate::journal::{Entry, StepOutcome};

const FILE: &str = "reverts.json";
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reverts(watch::Sender<State>);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    /// The lease under which the changes were made.
    #[serde(rename = "lease")]
    lease: String,
    #[serde(rename = "armed")]
    armed: Vec<Armed>,
    #[serde(rename = "stage")]
    stage: Stage,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Stage {
    #[default]
    #[serde(rename = "Armed")]
    Armed,
    /// Once reverting has begun it runs to the end, even if the agent reconnects.
    #[serde(rename = "Reverting")]
    Reverting,
    #[serde(rename = "Reverted")]
    Reverted(String),
}

#[derive(Clone, Serialize, Deserialize)]
struct Armed {
    #[serde(rename = "step")]
    step: String,
    #[serde(rename = "program")]
    program: Program,
    #[serde(rename = "env")]
    env: BTreeMap<String, String>,
    #[serde(rename = "timeout")]
    timeout: Duration,
    #[serde(rename = "within")]
    within: Duration,
}

impl Reverts {
    pub fn load() -> Result<Self> {
        Ok(Self(watch::Sender::new(state::read(FILE)?.unwrap_or_default())))
    }

    pub fn arm(&self, command: &v1::Command, program: Program, within: Duration) -> Result<()> {
        let mut state = self.0.borrow().clone();
        if state.stage != Stage::Armed {
            state = State::default();
        }
        state.lease.clone_from(&command.lease);
        state.armed.retain(|armed| armed.step != command.step);
        state.armed.push(Armed {
            step: command.step.clone(),
            env: program.environment(&command.env),
            program,
            timeout: Duration::from_secs(command.timeout_seconds),
            within,
        });
        self.save(state)
    }

    pub fn disarm(&self) -> Result<()> {
        let is_armed = self.0.borrow().stage == Stage::Armed && !self.0.borrow().armed.is_empty();
        if is_armed { self.save(State::default()) } else { Ok(()) }
    }

    /// Waits for any revert in progress, and returns its message if the changes made under `lease` were reverted.
    pub async fn reverted(&self, lease: &str) -> Option<String> {
        let mut states = self.0.subscribe();
        let state = states.wait_for(|state| state.stage != Stage::Reverting).await.ok()?.clone();
        let Stage::Reverted(message) = state.stage else { return None };
        (state.lease == lease && !lease.is_empty()).then_some(message)
    }

    /// Runs the armed reverts whenever the agent has been disconnected for too long.
    pub async fn watch(&self, connection: &Connection) -> Infallible {
        loop {
            if let Err(cause) = self.watch_once(connection).await {
                tracing::error!("cannot revert: {cause:#}");
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    async fn watch_once(&self, connection: &Connection) -> Result<()> {
        let mut states = self.0.subscribe();
        let mut connected = connection.connected.subscribe();
        if self.0.borrow().stage != Stage::Reverting {
            connected.wait_for(|connected| !connected).await.map(drop)?;
            let armed = states.borrow_and_update().armed.clone();
            let Some(within) = armed.iter().map(|armed| armed.within).min() else {
                return Ok(states.changed().await?);
            };
            // The timer starts only when the step has ended, since the step may take the network down while it runs.
            for armed in &armed {
                while systemd::unit_is_busy(&program::unit(&Entry::of(&armed.step))).await? {
                    sleep(POLL_INTERVAL).await;
                }
            }
            let reconnected = async { connected.wait_for(|connected| *connected).await.is_ok() };
            if timeout(within, reconnected).await.is_ok() || states.has_changed()? {
                return Ok(());
            }
            let state = self.0.borrow().clone();
            self.save(State { stage: Stage::Reverting, ..state })?;
        }
        let state = self.0.borrow().clone();
        let mut notes = Vec::new();
        for Armed { step, program, env, timeout, within } in state.armed.into_iter().rev() {
            tracing::warn!(step, "no coordinator for {within:?}; reverting");
            let entry = Entry::of(&format!("{step}.revert"));
            entry.begin(&[])?;
            let launch = Launch {
                entry: entry.clone(),
                program,
                env,
                timeout,
                rerunnable: true,
                is_probe: false,
            };
            let outcome = launch.run().await?;
            entry.end(outcome.clone())?;
            let output = String::from_utf8_lossy(&entry.output(0)?).into_owned();
            Entry::of(&step).log().say(format!("reverting:\n{}", output.trim_end()));
            notes.push(match outcome {
                StepOutcome::Succeeded => format!("it was not reconnected within {within:?}"),
                failure => format!("a revert FAILED: {failure}"),
            });
        }
        notes.dedup();
        let stage = Stage::Reverted(notes.join("; "));
        self.save(State { lease: state.lease, armed: Vec::new(), stage })
    }

    fn save(&self, state: State) -> Result<()> {
        state::write(FILE, &state)?;
        self.0.send_replace(state);
        Ok(())
    }
}
