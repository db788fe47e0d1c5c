//! Who held or wrote off each host, and why. No decision reads these.

use anyhow::Result;
use noderoll_engine::host::{Mark, Marks};
use noderoll_engine::{HostId, Observed};
use serde::{Deserialize, Serialize};

use crate::store::{Setting, Store, Write};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MarkNotes(Vec<(HostId, Mark, String)>);

impl MarkNotes {
    pub async fn load(store: &Store) -> Result<Self> {
        let stored = store.setting(Setting::MarkNotes).await?;
        Ok(stored.map(|json| serde_json::from_str(&json)).transpose()?.unwrap_or_default())
    }

    /// Returns the note of a mark that the host has now.
    pub fn of(&self, host: &HostId, mark: Mark, observed: &Observed<'_>) -> Option<String> {
        if !observed.is_marked(host, mark) {
            return None;
        }
        let aliases = observed.aliases(host);
        let found = self.0.iter().rfind(|(id, its, _)| *its == mark && aliases.contains(id));
        found.map(|(.., note)| note.clone())
    }

    /// Returns the note of a host that is known to be held.
    pub fn of_hold(&self, host: &HostId) -> Option<&str> {
        let found = self.0.iter().find(|(id, mark, _)| id == host && *mark == Mark::Held);
        found.map(|(.., note)| note.as_str())
    }

    /// Adds a note, and drops those whose marks are gone.
    pub fn with(&self, host: &HostId, mark: Mark, note: String, marks: &Marks) -> Self {
        let mut notes = self.0.clone();
        notes.retain(|(id, its, _)| {
            (id, *its) != (host, mark) && marks.contains(&(id.clone(), *its))
        });
        notes.push((host.clone(), mark, note));
        Self(notes)
    }

    pub fn write(&self) -> Result<Write> {
        Ok(Write::Setting(Setting::MarkNotes, serde_json::to_string(self)?))
    }
}
