//! Reverts: a change that cuts the host off undoes itself, with no coordinator and across a reboot.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use noderoll_proto::v1;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;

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
    /// The failure of the step that set them off, if it was not the loss of the coordinator.
    #[serde(rename = "cause", default, skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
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

    /// Has the armed reverts run now, whether or not the agent is connected.
    pub fn set_off(&self, cause: &str) -> Result<()> {
        let state = self.0.borrow().clone();
        if state.stage != Stage::Armed {
            return Ok(());
        }
        self.save(State { stage: Stage::Reverting, cause: Some(cause.into()), ..state })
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
            tokio::select! {
                lost = connected.wait_for(|connected| !connected) => drop(lost?),
                changed = states.changed() => return Ok(changed?),
            }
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
            tokio::select! {
                biased;
                changed = states.changed() => return Ok(changed?),
                _ = reconnected => return Ok(()),
                () = sleep(within) => {}
            }
            let state = self.0.borrow().clone();
            self.save(State { stage: Stage::Reverting, ..state })?;
        }
        let state = self.0.borrow().clone();
        let mut notes = Vec::new();
        for Armed { step, program, env, timeout, within } in state.armed.into_iter().rev() {
            let cut_off = format!("it was cut off from the coordinator for {within:?}");
            let cause = state.cause.clone().unwrap_or(cut_off);
            tracing::warn!(step, "reverting: {cause}");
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
                StepOutcome::Succeeded => cause,
                failure => format!("{cause}; a revert FAILED: {failure}"),
            });
        }
        notes.dedup();
        let stage = Stage::Reverted(notes.join("; "));
        self.save(State { lease: state.lease, stage, ..State::default() })?;
        // A stream from an address that the host has given up would hang until it timed out.
        connection.reconnect();
        Ok(())
    }

    fn save(&self, state: State) -> Result<()> {
        state::write(FILE, &state)?;
        self.0.send_replace(state);
        Ok(())
    }
}
