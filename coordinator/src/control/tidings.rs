//! What is new since the last tick, for the events and the webhook.

use std::collections::BTreeMap;

use noderoll_engine::admit::Slot;
use noderoll_engine::rollout::{Part, Rollout, Stage, State, Turn};
use noderoll_engine::{HostId, RunId, Wait};
use noderoll_proto::Exit;

use super::views;
use crate::store::Happening;

#[derive(Default)]
pub(super) struct Tidings {
    /// What the last event said of each turn that has begun. A surge node has a second turn, in which it goes.
    of_turns: BTreeMap<(RunId, HostId, bool), String>,
    /// Each run's state, and whether it waits for a person. `None` until the first tick.
    of_runs: Option<BTreeMap<RunId, (State, bool)>>,
}

impl Tidings {
    pub fn at(rollouts: &[Rollout]) -> Self {
        let mut tidings = Self::default();
        rollouts.iter().for_each(|rollout| {
            rollout.turns.iter().for_each(|turn| drop(tidings.of_turn(rollout, turn)))
        });
        tidings
    }

    pub fn of_turn(&mut self, rollout: &Rollout, turn: &Turn) -> Option<Happening> {
        let reason = turn
            .ending
            .as_ref()
            .filter(|ending| turn.stage == Stage::Ended && !ending.reason.is_empty());
        let message = views::phase(turn)
            + &reason.map(|ending| format!(": {}", ending.reason)).unwrap_or_default();
        let key = (rollout.header.id(), turn.host.clone(), turn.part == Part::Unsurge);
        let is_news = turn.stage != Stage::Queued
            && self.of_turns.insert(key, message.clone()).as_ref() != Some(&message);
        is_news.then(|| Happening {
            rollout: rollout.header.name.to_string(),
            node: turn.origin.name.to_string(),
            message,
            ..Default::default()
        })
    }

    /// A host's own request is told of only when it needs a person.
    pub fn of_runs(&mut self, rollouts: &[Rollout], waits: &BTreeMap<Slot, Wait>) -> Vec<String> {
        let (mut now, mut news) = (BTreeMap::new(), Vec::new());
        for (index, run) in rollouts.iter().enumerate() {
            let turns = || {
                run.turns.iter().enumerate().map(|(place, turn)| (turn, waits.get(&(index, place))))
            };
            let (id, state) = (run.header.id(), run.state());
            let is_waiting =
                state == State::Running && views::exit(run, turns()) == Some(Exit::Waiting);
            let is_new = self
                .of_runs
                .as_ref()
                .is_some_and(|before| before.get(&id) != Some(&(state, is_waiting)));
            if is_new && (run.header.request.is_none() || is_waiting || state == State::Halted) {
                let is_the_cause = |(turn, wait): &(&Turn, Option<&Wait>)| {
                    if is_waiting {
                        wait.is_some_and(Wait::needs_a_person)
                    } else {
                        state == State::Halted && turn.has_failed()
                    }
                };
                let cause = turns()
                    .find(is_the_cause)
                    .map(|(turn, wait)| views::node_status(run, turn, wait.filter(|_| is_waiting)));
                let cause =
                    cause.map(|it| format!(". {}: {}", it.node, it.detail)).unwrap_or_default();
                news.push(format!(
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
        news
    }
}
