//! Works out what is new since the last pass, for the event log and the webhook.

use std::collections::BTreeMap;

use noderoll_engine::rollout::{Part, Rollout, Stage, State, Turn};
use noderoll_engine::{HostId, RunId, Wait};
use noderoll_proto::Exit;

use crate::state::Cache;
use crate::status;
use crate::store::Event;

/// Remembers what was last announced, so that nothing is announced twice, even after a restart.
#[derive(Default)]
pub(super) struct EventTracker {
    /// The last message of each turn that has begun. The flag marks the removal of a surge node.
    of_turns: BTreeMap<(RunId, HostId, bool), String>,
    /// Each run's state, and whether it waits for a person. It is `None` until the first pass.
    of_runs: Option<BTreeMap<RunId, (State, bool)>>,
}

impl EventTracker {
    pub fn new(rollouts: &[Rollout]) -> Self {
        let mut tracker = Self::default();
        for rollout in rollouts {
            for turn in &rollout.turns {
                tracker.of_turn(rollout, turn);
            }
        }
        tracker
    }

    pub fn of_turn(&mut self, rollout: &Rollout, turn: &Turn) -> Option<Event> {
        let message = match &turn.ending {
            Some(ending) if turn.stage == Stage::Ended && !ending.reason.is_empty() => {
                format!("{}: {}", status::phase(turn), ending.reason)
            }
            _ => status::phase(turn),
        };
        let key = (rollout.header.id(), turn.host.clone(), turn.part == Part::Unsurge);
        let is_news = turn.stage != Stage::Queued
            && self.of_turns.insert(key, message.clone()).as_ref() != Some(&message);
        is_news.then(|| Event {
            rollout: rollout.header.name.to_string(),
            node: turn.origin.name.to_string(),
            message,
            ..Default::default()
        })
    }

    /// Returns the webhook's messages. A host's own request gets one only when it needs a person.
    pub fn of_runs(&mut self, cache: &Cache) -> Vec<String> {
        let mut now = BTreeMap::new();
        let mut messages = Vec::new();
        for (index, run) in cache.rollouts.iter().enumerate() {
            let turns = || status::turns(cache, index);
            let id = run.header.id();
            let state = run.state();
            let is_waiting =
                state == State::Running && status::exit(run, turns()) == Some(Exit::Waiting);
            let is_new = self
                .of_runs
                .as_ref()
                .is_some_and(|before| before.get(&id) != Some(&(state, is_waiting)));
            if is_new && (run.header.request.is_none() || is_waiting || state == State::Halted) {
                let cause = if is_waiting {
                    turns().find(|(_, wait)| wait.is_some_and(Wait::needs_a_person))
                } else if state == State::Halted {
                    run.turns.iter().find(|turn| turn.has_failed()).map(|turn| (turn, None))
                } else {
                    None
                };
                let cause = cause.map(|(turn, wait)| status::node_status(run, turn, wait));
                let cause =
                    cause.map(|it| format!(". {}: {}", it.node, it.detail)).unwrap_or_default();
                messages.push(format!(
                    "Rollout {}, run {}, in cluster {}: {state}{cause}",
                    run.header.name,
                    run.header.run,
                    run.header.cluster()
                ));
            }
            now.insert(id, (state, is_waiting));
        }
        if self.of_runs.as_ref().is_some_and(|before| before.len() > now.len()) {
            self.of_turns.retain(|(run, ..), _| now.contains_key(run));
        }
        self.of_runs = Some(now);
        messages
    }
}
