//! What a report tells of an operation: its phases, what each waited for, and the host before and after.

use jiff::Timestamp;

use super::Phase;
use crate::observed::HostSnapshot;

/// A drain that is held up names one pod after another, so a phase keeps only its first few waits.
const WAITS_KEPT: usize = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    /// What the operation waited for before its first phase.
    pub queued_for: Vec<String>,
    /// Each lasts until the next one begins.
    pub spans: Vec<PhaseSpan>,
    pub before: HostSnapshot,
    pub after: HostSnapshot,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PhaseSpan {
    pub phase: Phase,
    pub since: Timestamp,
    pub waited_for: Vec<String>,
}

impl Timeline {
    pub fn phase(&self) -> Option<Phase> {
        self.spans.last().map(|span| span.phase)
    }

    pub(crate) fn would_note(&self, wait: &str) -> bool {
        let noted = self.spans.last().map_or(&self.queued_for, |span| &span.waited_for);
        noted.len() < WAITS_KEPT && !noted.iter().any(|known| known == wait)
    }

    pub(super) fn note(&mut self, wait: String) {
        if self.would_note(&wait) {
            self.spans.last_mut().map_or(&mut self.queued_for, |it| &mut it.waited_for).push(wait);
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, since: Timestamp) {
        let is_first_wait = phase == Phase::Queued && self.spans.is_empty();
        if self.phase() != Some(phase) && !is_first_wait {
            self.spans.push(PhaseSpan { phase, since, waited_for: Vec::new() });
        }
    }
}
