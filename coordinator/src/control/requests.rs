//! A host's own `begin`, `finish` and `fail`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use noderoll_engine::pools::Actor;
use noderoll_engine::requests::{self, Asking, Decision, Refusal, Standing};
use noderoll_engine::rollout::Rollout;
use noderoll_engine::spec::Method;
use noderoll_engine::{ChangeName, HostId, RunId, Span};
use noderoll_proto::Exit;
use noderoll_proto::v1::{ChangeRequest, ChangeStatus, change_request::Verb};
use tokio::sync::mpsc::Sender;
use tokio::time::sleep;

use super::commands::by;
use super::{Control, State, views};
use crate::pki::KeyFingerprint;

const LONGEST_NAME: usize = 63;
const LONGEST_REVISION: usize = 256;
const LONGEST_REASON: usize = 1000;
const LONGEST_HOLD: u64 = 366 * 24 * 3600;
const REFRESH: Duration = Duration::from_millis(100);

/// What a call has come to.
struct Outcome {
    run: Option<RunId>,
    /// That run is an earlier one, and the request is made again once it has ended.
    is_behind: bool,
    changed: bool,
}

impl Control {
    /// Sends the change's status, and again whenever it changes, until the caller has gone.
    pub async fn change(
        self: &Arc<Self>,
        host: &HostId,
        key: &KeyFingerprint,
        request: &ChangeRequest,
        caller: &Sender<Result<ChangeStatus>>,
    ) -> Result<()> {
        check(request).map_err(|cause| Exit::BadInput.because(cause))?;
        let (change, mut ticked) = (ChangeName::from(&request.change), self.ticked.subscribe());
        let attendance = self.state.lock().await.fleet.attendance.clone();
        let _presence = (request.verb() != Verb::Show)
            .then(|| attendance.enter((host.clone(), change.clone()), &self.wake));
        let (mut outcome, mut sent) = (self.decide(host, key, request).await?, None);
        loop {
            let mut state = self.state.lock().await;
            state.host_with(host, key)?;
            let status = state.change_status(host, &change, &outcome);
            drop(state);
            let status = match status {
                over if outcome.is_behind && over.state != "Finishing" => {
                    outcome = self.decide(host, key, request).await?;
                    continue;
                }
                earlier if outcome.is_behind => {
                    ChangeStatus { state: "Queued".into(), rollout: String::new(), ..earlier }
                }
                status => status,
            };
            if sent.replace(status.clone()).as_ref() != Some(&status)
                && caller.send(Ok(status)).await.is_err()
                || request.verb() == Verb::Show
            {
                return Ok(());
            }
            tokio::select! {
                () = caller.closed() => return Ok(()),
                _ = async { sleep(REFRESH).await; ticked.changed().await } => {}
            }
        }
    }

    async fn decide(
        self: &Arc<Self>,
        host: &HostId,
        key: &KeyFingerprint,
        request: &ChangeRequest,
    ) -> Result<Outcome> {
        if request.verb() == Verb::Begin {
            self.check_key(host, key).await?;
            self.await_clusters().await;
            let is_server = self
                .state
                .lock()
                .await
                .fleet
                .look(|world| world.is_server(host, world.node_of(host).map(|(_, node)| node)));
            if is_server {
                self.survey().await;
            }
        }
        let mut state = self.state.lock().await;
        let actor = Actor {
            name: format!("host {}", state.host_with(host, key)?.facts.hostname).into(),
            is_admin: false,
        };
        let is_open = |change: &ChangeName| {
            requests::runs(&state.rollouts, host, change).any(|(_, run)| run.has_work())
        };
        state.fleet.attendance.tidy(host, is_open);

        let (decision, deed) =
            state.decision(host, request).map_err(|refusal| Exit::Refused.because(refusal))?;
        let outcome = match decision {
            None => Outcome { run: None, is_behind: false, changed: false },
            Some(Decision::Follow(run)) => {
                Outcome { run: Some(run), is_behind: false, changed: false }
            }
            Some(Decision::Await(run)) => {
                Outcome { run: Some(run), is_behind: true, changed: false }
            }
            Some(Decision::Store(runs)) => {
                let own = runs.last().map(|(_, run)| run);
                let node = own
                    .and_then(|run| run.turns.first())
                    .map_or("", |turn| turn.origin.name.as_str());
                let (run, deed) = (
                    own.map(|run| run.header.id()),
                    own.map(|run| by(&actor, run.header.name.as_str(), node, deed)),
                );
                self.adopt(&mut state, runs, deed.into_iter().collect()).await?;
                Outcome { run, is_behind: false, changed: true }
            }
        };
        if request.verb() != Verb::Show {
            self.catch_up(&mut state).await;
        }
        Ok(outcome)
    }
}

fn check(request: &ChangeRequest) -> Result<(), String> {
    let (name, is_plain) =
        (&request.change, |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c));
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || name.len() > LONGEST_NAME
        || !name.chars().all(is_plain)
    {
        return Err(format!(
            "a change's name has up to {LONGEST_NAME} letters, digits, dots, dashes and underscores, and starts with a letter or digit"
        ));
    }
    if request.revision().len() > LONGEST_REVISION {
        return Err(format!("a revision has at most {LONGEST_REVISION} bytes; use a hash of it"));
    }
    match request.verb() {
        Verb::Unspecified => Err("this coordinator does not know that command".into()),
        Verb::Begin if !(1..=LONGEST_HOLD).contains(&request.hold_seconds) => {
            Err("a hold is between 1s and a year".into())
        }
        _ => Ok(()),
    }
}

impl State {
    /// With the words for the audit log.
    fn decision(
        &self,
        host: &HostId,
        request: &ChangeRequest,
    ) -> Result<(Option<Decision>, String), Refusal> {
        let change = ChangeName::from(&request.change);
        let newest = requests::runs(&self.rollouts, host, &change).next();
        let amend = |with: &dyn Fn(&mut Rollout) -> Result<(), Refusal>| {
            let (place, before) = newest.ok_or_else(|| Refusal::NotHeld(change.clone()))?;
            let mut run = before.clone();
            with(&mut run)?;
            Ok(Some(if run == *before {
                Decision::Follow(run.header.id())
            } else {
                Decision::Store(vec![(place, run)])
            }))
        };
        Ok(match request.verb() {
            Verb::Begin => {
                let method = if request.rejoin { Method::Rejoin } else { Method::InPlace };
                let (revision, hold) =
                    (request.revision.clone(), Span::seconds(request.hold_seconds));
                let deed = format!(
                    "asked to begin: {method}{}",
                    revision.as_ref().map(|it| format!(", revision {it}")).unwrap_or_default()
                );
                let asking =
                    Asking { host: host.clone(), change: change.clone(), revision, method, hold };
                (
                    Some(self.fleet.look(|world| requests::begin(&asking, &self.rollouts, world))?),
                    deed,
                )
            }
            Verb::Finish => {
                let deed =
                    if request.reboot { "asked to reboot and finish" } else { "asked to finish" };
                (
                    amend(&|run| requests::finish(run, request.reboot, self.fleet.now()))?,
                    deed.into(),
                )
            }
            Verb::Fail => {
                let reason = format!("{:.LONGEST_REASON$}", request.reason);
                (
                    amend(&|run| requests::fail(run, &reason, self.fleet.now()))?,
                    format!("gave up: {reason}"),
                )
            }
            Verb::Follow | Verb::Show | Verb::Unspecified => {
                (newest.map(|(_, run)| Decision::Follow(run.header.id())), String::new())
            }
        })
    }

    fn change_status(&self, host: &HostId, change: &ChangeName, outcome: &Outcome) -> ChangeStatus {
        let revision = |run: &Rollout| run.header.request.as_ref()?.revision.clone();
        let finished =
            self.fleet.look(|world| requests::last_finished(&self.rollouts, host, change, world));
        let unknown = ChangeStatus {
            change: change.to_string(),
            state: "Unknown".into(),
            changed: outcome.changed,
            finished_revision: finished.map(|run| revision(run).unwrap_or_default()),
            ..Default::default()
        };
        let found = requests::runs(&self.rollouts, host, change)
            .find(|(_, run)| Some(run.header.id()) == outcome.run);
        let Some(((place, run), turn)) = found.zip(found.and_then(|(_, run)| run.turns.first()))
        else {
            return unknown;
        };
        let wait = self.waits.get(&(place, 0));
        let (standing, node) = (requests::standing(run, wait), views::node_status(run, turn, wait));
        let (detail, next_command) = match standing {
            Standing::Held => (
                format!("{} is drained", node.node),
                format!("noderoll-agent finish --change {change}"),
            ),
            Standing::Failed => (
                node.detail,
                format!("mend the cause, and `noderoll-agent begin --change {change}` again"),
            ),
            _ => (node.detail, node.next_command),
        };
        ChangeStatus {
            revision: revision(run),
            state: standing.to_string(),
            node: node.node,
            rollout: run.header.name.to_string(),
            lease: turn
                .lease
                .as_ref()
                .map(|_| run.header.lease_id(turn).to_string())
                .unwrap_or_default(),
            detail,
            next_command,
            needs_a_person: wait.is_some_and(|wait| wait.needs_a_person()),
            ..unknown
        }
    }
}
