//! The agents' open streams, and the node leases that are renewed over them.

mod artifacts;
mod health;
mod releases;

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

pub use self::artifacts::ArtifactCache;
pub use self::releases::ReleaseCache;

/// An agent may start steps for this long without a renewal. It is six of its heartbeats.
const NODE_LEASE: Duration = Duration::from_secs(30);
/// A host may have to read a program of some hundred megabytes.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
const LIVENESS_DEADLINE: Duration = Duration::from_secs(3);
const BACKLOG: usize = 32;
pub const TOO_OLD: &str = "its agent is too old for this; upgrade it";

/// Holds at most one session for each host. Sessions come and go, so callers look one up for each
/// use.
#[derive(Default)]
pub struct AgentSessions {
    sessions: Mutex<HashMap<HostId, Arc<Session>>>,
    arrived: Notify,
    leases: Mutex<BTreeMap<HostId, LeaseId>>,
    last_contact: Mutex<HashMap<HostId, Timestamp>>,
}

/// One open stream. It routes each reply to the job or the question that waits for it.
pub struct Session {
    /// This counts the host's enrollments, and so tells a reinstalled OS from the old one.
    pub enrollment: u32,
    pub closed: CancellationToken,
    /// Messages are boxed, because each host's channel reserves room for dozens of them.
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

impl AgentSessions {
    /// A host has one stream. A new one ends the old, which may be hanging on a dead link.
    pub fn open(&self, host: &HostId, session: &Arc<Session>) {
        if let Some(old) = self.sessions.lock().insert(host.clone(), Arc::clone(session)) {
            old.closed.cancel();
        }
        self.arrived.notify_waiters();
    }

    /// Closes the host's session. If `only` is given, a newer session is left open.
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
                if let Some(answer) = session.ask(about.clone()).await {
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

    /// Returns whether the host has a session whose agent still answers.
    pub async fn is_alive(&self, host: &HostId) -> bool {
        let Some(session) = self.session(host) else { return false };
        session.answers().await
    }

    pub fn set_leases(&self, leases: BTreeMap<HostId, LeaseId>) {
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
    pub fn new(enrollment: u32) -> (Arc<Self>, Outgoing) {
        let (outbox, outgoing) = mpsc::channel(BACKLOG);
        let (closed, followers, askers, questions) = Default::default();
        (Arc::new(Self { enrollment, closed, outbox, followers, askers, questions }), outgoing)
    }

    /// Never blocks. If the agent has stopped reading its stream, the session is closed.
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

    pub async fn answers(&self) -> bool {
        let asked = self.ask(About::Sizes(v1::Paths::default()));
        matches!(timeout(LIVENESS_DEADLINE, asked).await, Ok(Some(_)))
    }

    /// Returns `None` if the session closes first.
    async fn ask(&self, about: About) -> Option<Answer> {
        if self.closed.is_cancelled() {
            return None;
        }
        let id = self.questions.fetch_add(1, Ordering::Relaxed);
        let (asker, answer) = oneshot::channel();
        // An agent that hangs on a question never answers it.
        self.askers.lock().retain(|_, asker| !asker.is_closed());
        self.askers.lock().insert(id, asker);
        self.send(Message::Question(v1::Question { id, about: Some(about) }));
        self.closed.run_until_cancelled(answer).await?.ok()
    }

    pub fn answered(&self, v1::Answer { id, answer }: v1::Answer) {
        if let Some(asker) = self.askers.lock().remove(&id) {
            let _ = asker.send(answer.unwrap_or_else(|| Answer::Error(TOO_OLD.into())));
        }
    }
}
