//! How the running agent's stream stands, kept in a file for `noderoll-agent status`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::state;
use crate::system::{self, Process};

const FILE: &str = "contact.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    process: u32,
    pub connected: bool,
    pub lease: String,
    pub trouble: String,
}

impl Contact {
    /// `None` unless the agent runs.
    pub fn load() -> Result<Option<Self>> {
        let is_alive = |contact: &Self| {
            let is_it = |process: &Process| {
                process.id.cast_unsigned() == contact.process
                    && process.name.starts_with("noderoll")
            };
            system::processes().is_ok_and(|all| all.iter().any(is_it))
        };
        Ok(state::read(FILE)?.filter(is_alive))
    }

    pub fn note(&mut self, connected: bool, lease: String, trouble: String) {
        let now = Self { process: std::process::id(), connected, lease, trouble };
        if *self != now {
            if !connected {
                tracing::warn!("not connected: {}", now.trouble);
            } else if !self.connected {
                tracing::info!("connected");
            }
            state::write(FILE, &now).unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
            *self = now;
        }
    }
}
