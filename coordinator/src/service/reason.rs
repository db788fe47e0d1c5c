//! The words that a person gives with `--reason`.

use anyhow::Result;
use noderoll_engine::registry::Actor;
use noderoll_proto::{Exit, printable};

/// A reason is shown in tables and webhook messages, so it must fit in a few lines.
const LONGEST: usize = 500;

pub(super) struct Reason(String);

impl Reason {
    /// Makes one printable line of the text.
    pub fn new(text: &str) -> Result<Self> {
        if text.chars().count() > LONGEST {
            return Err(Exit::BadInput
                .because(format!("--reason has more than {LONGEST} characters; shorten it")));
        }
        Ok(Self(printable(&text.split_whitespace().collect::<Vec<_>>().join(" "))))
    }

    pub fn is_given(&self) -> bool {
        !self.0.is_empty()
    }

    /// Gives the person's name, followed by their reason if there is one.
    pub fn signed(&self, actor: &Actor) -> String {
        if self.is_given() { format!("{}: {}", actor.name, self.0) } else { actor.name.to_string() }
    }

    /// Gives the entry for the audit log.
    pub fn after(&self, message: &str) -> String {
        if self.is_given() { format!("{message} (reason: {})", self.0) } else { message.to_owned() }
    }
}
