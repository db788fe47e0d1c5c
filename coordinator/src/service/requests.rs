//! A host's own `begin`, `finish` and `fail`.

use std::time::Duration;

use anyhow::Result;
use noderoll_engine::registry::Actor;
use noderoll_engine::requests::{self, BeginRequest, Decision, RequestRefusal, RequestState};
use noderoll_engine::run::Run;
use noderoll_engine::spec::Method;
use noderoll_engine::{ChangeName, HostId, HumanDuration, Observed, RunId};
use noderoll_proto::Exit;
use noderoll_proto::v1::{ChangeRequest, ChangeStatus, change_request::Verb};
use tokio::sync::mpsc::Sender;
use tokio::time::sleep;

use super::{Coordinator, refusals};
use crate::pki::KeyFingerprint;
use crate::state::{Cache, Change};
use crate::status;
use crate::store::{Write, audit};

const LONGEST_NAME: usize = 63;
const LONGEST_REVISION: usize = 256;
const LONGEST_REASON: usize = 1000;
const LONGEST_HOLD: u64 = 366 * 24 * 3600;
const REFRESH: Duration = Duration::from_millis(100);

/// Says which run a call follows.
#[derive(Default)]
struct Followed {
    run: Option<RunId>,
    /// `run` is an earlier request's, and this one is made again once that has ended.
    is_behind: bool,
    changed: bool,
    /// The request had been refused, and so has no run.
    is_withdrawn: bool,
}

impl Coordinator {
    /// Sends the change's status, and again whenever it changes, until the caller has gone.
    pub async fn change(
        &self,
        host: &HostId,
        key: &KeyFingerprint,
        request: &ChangeRequest,
        caller: &Sender<Result<ChangeStatus>>,
    ) -> Result<()> {
        check(request).map_err(|cause| Exit::BadInput.because(cause))?;
        let change = ChangeName::from(&request.change);
        let mut reconciled = self.reconciler.reconciled.subscribe();
        let open_calls = self.state.lock().await.infra.open_calls.clone();
        let _call = (request.verb() != Verb::Show)
            .then(|| open_calls.enter((host.clone(), change.clone()), &self.state.wake));
        let mut followed = self.decide(host, key, request).await?;
        let mut sent = None;
        loop {
            let cache = self.state.lock().await;
            cache.infra.authenticate(host, key)?;
            let (state, mut status) = change_status(&cache, host, &change, &followed);
            drop(cache);
            if followed.is_behind {
                if state != Some(RequestState::Finishing) {
                    followed = self.decide(host, key, request).await?;
                    continue;
                }
                status.state = RequestState::Queued.to_string();
                status.rollout.clear();
            }
            let is_new = sent.replace(status.clone()).as_ref() != Some(&status);
            if is_new && caller.send(Ok(status)).await.is_err() || request.verb() == Verb::Show {
                return Ok(());
            }
            tokio::select! {
                () = caller.closed() => return Ok(()),
                _ = async { sleep(REFRESH).await; reconciled.changed().await } => {}
            }
        }
    }

    async fn decide(
        &self,
        host: &HostId,
        key: &KeyFingerprint,
        request: &ChangeRequest,
    ) -> Result<Followed> {
        if request.verb() == Verb::Begin {
            self.check_key(host, key).await?;
            self.state.synced_clusters().await;
            let is_server = |observed: &Observed<'_>| {
                observed.is_server(host, observed.node_of(host).map(|(_, node)| node))
            };
            if self.state.lock().await.infra.observe(is_server) {
                self.executor.probe(&self.state.clusters()).await;
            }
        }
        let mut cache = self.state.lock().await;
        let actor = Actor {
            name: format!("host {}", cache.infra.authenticate(host, key)?.facts.hostname).into(),
            is_admin: false,
        };
        let is_open = |change: &ChangeName| {
            requests::runs_of(&cache.runs, host, change).any(|(_, run)| run.has_work())
        };
        cache.infra.open_calls.prune(host, is_open);

        let change = ChangeName::from(&request.change);
        let asked = (host, &change);
        let is_in_the_queue = is_open(&change);
        let decided = decision(&cache, host, request);
        match (request.verb(), &decided) {
            // A request that has a run shows as that run.
            (Verb::Begin, Err(refusal)) if !is_in_the_queue => {
                self.note_refusal(&mut cache, &actor, asked, refusal).await?
            }
            (Verb::Begin, Ok(_)) => {
                if let Some(registry) = cache.infra.registry.without_refusal(host, &change) {
                    cache.commit(Change::of_registry(registry, Vec::new())).await?;
                }
            }
            (Verb::Fail, _) if refusals::withdraw(&mut cache, &actor, asked).await? => {
                return Ok(Followed { changed: true, is_withdrawn: true, ..Followed::default() });
            }
            _ => {}
        }
        let (decision, message) = decided.map_err(|refusal| Exit::Refused.because(refusal))?;
        let mut followed = Followed::default();
        match decision {
            None => {}
            Some(Decision::Follow(run)) => followed.run = Some(run),
            Some(Decision::Await(run)) => {
                followed.run = Some(run);
                followed.is_behind = true;
            }
            Some(Decision::Store(runs)) => {
                let mut writes = Vec::new();
                if let Some((_, own)) = runs.last() {
                    let node = own.operations.first().map_or("", |op| op.from.name.as_str());
                    writes.push(audit(&actor, own.meta.name.as_str(), node, message));
                    followed.run = Some(own.meta.id());
                }
                writes.extend(runs.into_iter().map(|(_, run)| Write::run(run)));
                cache.commit(writes).await?;
                followed.changed = true;
            }
        }
        if request.verb() != Verb::Show {
            self.reconciler.reconcile_now(&mut cache).await;
        }
        Ok(followed)
    }
}

fn check(request: &ChangeRequest) -> Result<(), String> {
    let name = &request.change;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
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

/// Returns what the request amounts to, and the message for the audit log.
fn decision(
    cache: &Cache,
    host: &HostId,
    request: &ChangeRequest,
) -> Result<(Option<Decision>, String), RequestRefusal> {
    let change = ChangeName::from(&request.change);
    let newest = requests::runs_of(&cache.runs, host, &change).next();
    let amend = |with: &dyn Fn(&mut Run) -> Result<(), RequestRefusal>| {
        let (place, before) = newest.ok_or_else(|| RequestRefusal::NotHeld(change.clone()))?;
        let mut run = before.clone();
        with(&mut run)?;
        Ok::<_, RequestRefusal>(Some(if run == *before {
            Decision::Follow(run.meta.id())
        } else {
            Decision::Store(vec![(place, run)])
        }))
    };
    let now = cache.infra.now();
    Ok(match request.verb() {
        Verb::Begin => {
            let method = if request.rejoin { Method::Rejoin } else { Method::InPlace };
            let revision = request.revision.clone();
            let hold = HumanDuration::seconds(request.hold_seconds);
            let message = match &revision {
                Some(revision) => format!("asked to begin: {method}, revision {revision}"),
                None => format!("asked to begin: {method}"),
            };
            let begin =
                BeginRequest { host: host.clone(), change: change.clone(), revision, method, hold };
            let begun =
                cache.infra.observe(|observed| requests::begin(&begin, &cache.runs, observed));
            (Some(begun?), message)
        }
        Verb::Finish => {
            let message =
                if request.reboot { "asked to reboot and finish" } else { "asked to finish" };
            (amend(&|run| requests::finish(run, request.reboot, now))?, message.into())
        }
        Verb::Fail => {
            let reason = format!("{:.LONGEST_REASON$}", request.reason);
            (amend(&|run| requests::fail(run, &reason, now))?, format!("gave up: {reason}"))
        }
        Verb::Follow | Verb::Show | Verb::Unspecified => {
            (newest.map(|(_, run)| Decision::Follow(run.meta.id())), String::new())
        }
    })
}

fn change_status(
    cache: &Cache,
    host: &HostId,
    change: &ChangeName,
    followed: &Followed,
) -> (Option<RequestState>, ChangeStatus) {
    let revision = |run: &Run| run.meta.request()?.revision.clone();
    let finished = cache
        .infra
        .observe(|observed| requests::last_finished(&cache.runs, host, change, observed));
    let unknown = ChangeStatus {
        change: change.to_string(),
        state: if followed.is_withdrawn {
            RequestState::Withdrawn.to_string()
        } else {
            "Unknown".into()
        },
        changed: followed.changed,
        finished_revision: finished.map(|run| revision(run).unwrap_or_default()),
        ..Default::default()
    };
    let found = requests::runs_of(&cache.runs, host, change)
        .find(|(_, run)| Some(run.meta.id()) == followed.run);
    let Some(((place, run), op)) = found.zip(found.and_then(|(_, run)| run.operations.first()))
    else {
        return (None, unknown);
    };
    let wait = cache.standing.waits.get(&(place, 0));
    let state = requests::state(run, wait);
    let node = status::node_status(run, op, wait);
    let (detail, next_command) = match state {
        RequestState::Held => (
            format!("{} is drained", node.node),
            format!("noderoll-agent finish --change {change}"),
        ),
        RequestState::Failed => {
            (format!("{}; fix the cause, and begin the change again", node.detail), String::new())
        }
        _ if node.next_command.is_empty() && !node.fix.is_empty() => {
            (format!("{}; {}", node.detail, node.fix), String::new())
        }
        _ => (node.detail, node.next_command),
    };
    let status = ChangeStatus {
        revision: revision(run),
        state: state.to_string(),
        node: node.node,
        rollout: run.meta.name.to_string(),
        lease: op.lease.as_ref().map(|_| run.meta.lease_id(op).to_string()).unwrap_or_default(),
        detail,
        next_command,
        needs_a_person: wait.is_some_and(|wait| wait.needs_a_person()),
        ..unknown
    };
    (Some(state), status)
}
