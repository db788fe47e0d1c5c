//! The agents' open streams, and the node leases that are renewed over them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use noderoll_engine::{HostId, LeaseId};
use noderoll_proto::v1::{self, answer::Answer, question::About, to_agent::Message};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// How long an agent may go on starting steps without hearing from us: six of its heartbeats.
const NODE_LEASE: Duration = Duration::from_secs(30);
/// A host may have to read a program of some hundred megabytes.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
const RIVAL_DEADLINE: Duration = Duration::from_secs(3);
const BACKLOG: usize = 32;

#[derive(Default)]
pub struct Hub {
    sessions: Mutex<HashMap<HostId, Arc<Session>>>,
    arrived: Notify,
    leases: Mutex<BTreeMap<HostId, LeaseId>>,
    last_contact: Mutex<HashMap<HostId, Timestamp>>,
}

pub struct Session {
    /// Which OS of the host this is.
    pub enrolment: u32,
    pub closed: CancellationToken,
    /// Boxed, since a channel reserves room for dozens of them, and there is one for each host.
    outbox: mpsc::Sender<Box<Message>>,
    followers: Mutex<HashMap<String, mpsc::Sender<Progress>>>,
    askers: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
    questions: AtomicU64,
}

pub type Outgoing = mpsc::Receiver<Box<Message>>;

pub enum Progress {
    Output(v1::Output),
    Ended(v1::Outcome),
}

impl Hub {
    /// A host has one stream. A new one ends the old, which may be hanging on a dead link.
    pub fn open(&self, host: &HostId, session: &Arc<Session>) {
        if let Some(old) = self.sessions.lock().insert(host.clone(), Arc::clone(session)) {
            old.closed.cancel();
        }
        self.arrived.notify_waiters();
    }

    /// Ends the host's stream, if it is `only` that one or no other is named.
    pub fn close(&self, host: &HostId, only: Option<&Arc<Session>>) {
        let mut sessions = self.sessions.lock();
        if sessions.get(host).is_some_and(|open| only.is_none_or(|only| Arc::ptr_eq(open, only))) {
            sessions.remove(host).inspect(|session| session.closed.cancel());
        }
    }

    pub fn session(&self, host: &HostId) -> Option<Arc<Session>> {
        self.sessions.lock().get(host).cloned()
    }

    pub fn hosts(&self) -> Vec<HostId> {
        self.sessions.lock().keys().cloned().collect()
    }

    /// The caller sets the deadline.
    pub async fn next_session(&self, host: &HostId) -> Arc<Session> {
        loop {
            let arrived = self.arrived.notified();
            match self.session(host).filter(|session| !session.closed.is_cancelled()) {
                Some(session) => return session,
                None => arrived.await,
            }
        }
    }

    pub async fn ask(&self, host: &HostId, about: About) -> Result<Answer> {
        let asked = async {
            // A question changes nothing, so one that was cut off is asked again.
            loop {
                let session = self.next_session(host).await;
                if let Some(Some(answer)) =
                    session.closed.run_until_cancelled(session.ask(about.clone())).await
                {
                    return answer;
                }
                self.close(host, Some(&session));
            }
        };
        match timeout(ANSWER_DEADLINE, asked).await.context("its agent does not answer")? {
            Answer::Error(message) => bail!(message),
            answer => Ok(answer),
        }
    }

    /// Whether a stream that is open for the host has a live agent at its other end.
    pub async fn answers(&self, host: &HostId) -> bool {
        let Some(session) = self.session(host) else { return false };
        let asked =
            session.closed.run_until_cancelled(session.ask(About::Sizes(v1::Paths::default())));
        matches!(timeout(RIVAL_DEADLINE, asked).await, Ok(Some(Some(_))))
    }

    pub fn grant(&self, leases: BTreeMap<HostId, LeaseId>) {
        *self.leases.lock() = leases;
    }

    pub fn renewal(&self, host: &HostId, sequence: u64, epoch: u64) -> Message {
        self.last_contact.lock().insert(host.clone(), Timestamp::now());
        let lease = self.leases.lock().get(host).map(ToString::to_string).unwrap_or_default();
        Message::Renewal(v1::Renewal {
            sequence,
            epoch,
            lease,
            lease_millis: NODE_LEASE.as_secs() * 1000,
        })
    }

    pub fn last_contact(&self, host: &HostId) -> Option<Timestamp> {
        self.last_contact.lock().get(host).copied()
    }
}

impl Session {
    pub fn new(enrolment: u32) -> (Arc<Self>, Outgoing) {
        let (outbox, outgoing) = mpsc::channel(BACKLOG);
        let (followers, askers, questions) = Default::default();
        (
            Arc::new(Self {
                enrolment,
                closed: CancellationToken::new(),
                outbox,
                followers,
                askers,
                questions,
            }),
            outgoing,
        )
    }

    /// An agent that does not read its stream loses it, and holds up no one.
    pub fn send(&self, message: Message) {
        if self.outbox.try_send(Box::new(message)).is_err() {
            self.closed.cancel();
        }
    }

    pub fn command(&self, command: v1::Command) -> mpsc::Receiver<Progress> {
        let (follower, progress) = mpsc::channel(BACKLOG);
        let mut followers = self.followers.lock();
        followers.retain(|_, follower| !follower.is_closed());
        followers.insert(command.step.clone(), follower);
        self.send(Message::Command(command));
        progress
    }

    pub async fn deliver(&self, step: &str, progress: Progress) {
        let follower = self.followers.lock().get(step).cloned();
        if let Some(follower) = follower {
            // Its job may have been cancelled.
            let _ = follower.send(progress).await;
        }
    }

    async fn ask(&self, about: About) -> Option<Answer> {
        let (id, (asker, answer)) =
            (self.questions.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.askers.lock().insert(id, asker);
        self.send(Message::Question(v1::Question { id, about: Some(about) }));
        answer.await.ok()
    }

    pub fn answered(&self, v1::Answer { id, answer }: v1::Answer) {
        if let Some(asker) = self.askers.lock().remove(&id) {
            let _ = asker.send(answer.unwrap_or_else(|| {
                Answer::Error("its agent is too old for this; upgrade it".into())
            }));
        }
    }
}
