//! Works out what is new since the last pass, for the event log and the webhook.

use std::collections::BTreeMap;

use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::run::{Run, RunState};
use noderoll_engine::{HostId, RunId, Wait, some_of};
use noderoll_proto::Exit;

use crate::state::Cache;
use crate::status;
use crate::store::Event;

/// Remembers what was last announced, so that nothing is announced twice, even after a restart.
#[derive(Default)]
pub(super) struct EventTracker {
    /// The last message of each operation that has begun. The flag marks the removal of a surge node.
    of_operations: BTreeMap<(RunId, HostId, bool), String>,
    /// Each run's state, and whether it waits for a person. It is `None` until the first pass.
    of_runs: Option<BTreeMap<RunId, (RunState, bool)>>,
}

impl EventTracker {
    pub fn new(runs: &[Run]) -> Self {
        let mut tracker = Self::default();
        for run in runs {
            for op in &run.operations {
                tracker.of_operation(run, op);
            }
        }
        tracker
    }

    pub fn of_operation(&mut self, run: &Run, op: &NodeOperation) -> Option<Event> {
        let message = match op.outcome() {
            Some(outcome) if op.is_finished() && !outcome.reason.is_empty() => {
                format!("{}: {}", status::phase(op), outcome.reason)
            }
            _ => status::phase(op),
        };
        let key = (run.meta.id(), op.host.clone(), op.action.removes_surge());
        let is_news = !op.is_queued()
            && self.of_operations.insert(key, message.clone()).as_ref() != Some(&message);
        is_news.then(|| Event {
            rollout: run.meta.name.to_string(),
            node: op.from.name.to_string(),
            message,
            ..Default::default()
        })
    }

    /// Returns the webhook's messages. A host's own request gets one only when it needs a person.
    pub fn of_runs(&mut self, cache: &Cache) -> Vec<String> {
        let mut now = BTreeMap::new();
        let mut messages = Vec::new();
        for (index, run) in cache.runs.iter().enumerate() {
            let operations = || status::operations(cache, index);
            let id = run.meta.id();
            let state = run.state();
            let is_waiting = state == RunState::Running
                && status::exit(run, operations()) == Some(Exit::Waiting);
            let is_new = self
                .of_runs
                .as_ref()
                .is_some_and(|before| before.get(&id) != Some(&(state, is_waiting)));
            if is_new && (run.meta.request().is_none() || is_waiting || state == RunState::Halted) {
                let cause = if is_waiting {
                    operations().find(|(_, wait)| wait.is_some_and(Wait::needs_a_person))
                } else if state == RunState::Halted {
                    run.operations.iter().find(|op| op.has_failed()).map(|op| (op, None))
                } else {
                    None
                };
                let cause = cause.map(|(op, wait)| status::node_status(run, op, wait));
                let cause =
                    cause.map(|it| format!(". {}: {}", it.node, it.detail)).unwrap_or_default();
                let by =
                    run.meta.aborted_by.as_ref().map(|by| format!(" by {by}")).unwrap_or_default();
                let down = match &status::workloads_down(cache, run)[..] {
                    [] => String::new(),
                    down => format!(". Workloads down: {}", some_of(down)),
                };
                messages.push(format!(
                    "Rollout {}, run {}, in cluster {}: {state}{by}{cause}{down}",
                    run.meta.name,
                    run.meta.run,
                    run.meta.cluster()
                ));
            }
            now.insert(id, (state, is_waiting));
        }
        if self.of_runs.as_ref().is_some_and(|before| before.len() > now.len()) {
            self.of_operations.retain(|(run, ..), _| now.contains_key(run));
        }
        self.of_runs = Some(now);
        messages
    }
}
