//! The agent's one stream to the coordinator, opened again whenever it is lost.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use noderoll_proto::LARGEST_MESSAGE;
use noderoll_proto::v1::agents_client::AgentsClient;
use noderoll_proto::v1::{self, from_agent::Message, to_agent};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use crate::contact::Contact;
use crate::enrolment::Identity;
use crate::lease::{self, Lease};
use crate::steps::Steps;
use crate::{facts, journal, questions, requests, state};

const HEARTBEAT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(15);
/// Facts are also sent after each step, and when a plan asks.
const FACTS_PAUSE: Duration = Duration::from_secs(15);
/// With jitter, twice this. A standby that has taken over waits for it.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const BACKLOG: usize = 16;

pub struct Agent {
    pub identity: Mutex<Identity>,
    pub lease: watch::Sender<Lease>,
    /// Whether the stream that is open has been answered.
    pub connected: watch::Sender<bool>,
    pub steps: Steps,
    hang_up: Mutex<CancellationToken>,
}

/// The way to the coordinator, for as long as one stream lasts.
#[derive(Clone)]
pub struct Uplink {
    pub agent: Arc<Agent>,
    outbox: mpsc::Sender<v1::FromAgent>,
    /// Locked while they are gathered and sent, so that older facts never follow newer ones.
    last_facts: Arc<tokio::sync::Mutex<v1::Facts>>,
}

pub async fn serve() -> Result<Infallible> {
    let identity = Identity::required()?;
    // A second one would pass for a copy of the host.
    let _only_one = state::lock("agent.lock")?
        .context("another agent is running; see `systemctl status noderoll-agent`")?;
    state::stamp()?;
    let agent = Arc::new(Agent {
        identity: Mutex::new(identity),
        lease: watch::Sender::new(Lease::after_epoch(state::read(lease::EPOCH)?.unwrap_or(0))),
        connected: watch::Sender::new(false),
        steps: Steps::load()?,
        hang_up: Mutex::default(),
    });
    journal::prune().unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
    let socket = requests::Socket::bind(&agent)?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    tokio::select! {
        never = agent.stay_connected() => Ok(never),
        never = agent.steps.reverts.stand_guard(&agent) => Ok(never),
        failed = feed_watchdog() => failed,
        failed = socket.serve() => failed,
    }
}

async fn feed_watchdog() -> Result<Infallible> {
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        sd_notify::notify(&[sd_notify::NotifyState::Watchdog])?;
        sleep(limit / 4).await;
    }
}

impl Agent {
    /// Drops the stream, so that the next one proves that the coordinator can still be reached.
    pub fn hang_up(&self) {
        self.connected.send_replace(false);
        self.hang_up.lock().cancel();
    }

    /// Gives the address that answered.
    pub async fn dial(&self) -> Result<(AgentsClient<Channel>, String)> {
        let identity = Identity::required()?;
        self.identity.lock().clone_from(&identity);
        let (channel, address) = identity.connect().await?;
        Ok((AgentsClient::new(channel).max_decoding_message_size(LARGEST_MESSAGE), address))
    }

    async fn stay_connected(self: &Arc<Self>) -> Infallible {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(LONGEST_PAUSE)
            .with_jitter()
            .without_max_times();
        let (mut pauses, mut contact) = (backoff.build(), Contact::default());
        loop {
            let hang_up = CancellationToken::new();
            *self.hang_up.lock() = hang_up.clone();
            let trouble = match hang_up.run_until_cancelled(self.converse(&mut contact)).await {
                Some(Err(cause)) => format!("{cause:#}{}", self.identity.lock().hint()),
                None => "it hung up, to test the way back".into(),
            };
            self.connected.send_replace(false);
            if contact.connected {
                pauses = backoff.build();
            }
            let lease = contact.lease.clone();
            contact.note(false, lease, trouble);
            sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    async fn converse(self: &Arc<Self>, contact: &mut Contact) -> Result<Infallible> {
        let (mut client, address) = self.dial().await?;
        let (outbox, outgoing) = mpsc::channel(BACKLOG);
        let facts = self.facts().await;
        let uplink =
            Uplink { agent: Arc::clone(self), outbox, last_facts: Arc::new(facts.clone().into()) };
        let epoch = self.lease.borrow().epoch;
        uplink.send(Message::Hello(v1::Hello { facts: Some(facts), epoch })).await?;
        let attached = timeout(SILENCE, client.attach(ReceiverStream::new(outgoing)))
            .await
            .context("the coordinator does not answer")?;
        if attached.as_ref().is_err_and(|status| status.code() == tonic::Code::AlreadyExists) {
            self.amend(|identity| identity.is_a_copy = true)?;
        }
        let said = |status: tonic::Status| anyhow!("{address}: {}", status.message());
        let mut incoming = attached.map_err(said)?.into_inner();

        let mut tasks = JoinSet::new();
        tasks.spawn(uplink.clone().beat());
        tasks.spawn(uplink.clone().keep_facts_fresh());
        let mut heard = Instant::now();
        loop {
            let message = tokio::select! {
                message = incoming.message() => {
                    message.map_err(said)?.context("the coordinator hung up")?
                }
                Some(ended) = tasks.join_next() => {
                    ended??;
                    continue;
                }
                () = sleep_until(heard + SILENCE) => anyhow::bail!("{address} has gone silent"),
            };
            heard = Instant::now();
            match message.message {
                Some(to_agent::Message::Renewal(renewal)) => {
                    self.renew(&renewal, &address)?;
                    contact.note(true, renewal.lease, String::new());
                }
                Some(to_agent::Message::Command(command)) => {
                    drop(tasks.spawn(crate::steps::obey(uplink.clone(), command)))
                }
                Some(to_agent::Message::Question(question)) => {
                    drop(tasks.spawn(questions::answer(uplink.clone(), question)))
                }
                Some(to_agent::Message::Redirect(redirect))
                    if redirect.epoch >= self.lease.borrow().epoch =>
                {
                    self.redirect(redirect.addresses, &address)?
                }
                Some(to_agent::Message::CertificatePem(pem)) => {
                    self.amend(|identity| identity.certificate = pem)?
                }
                Some(to_agent::Message::Redirect(_)) | None => {}
            }
        }
    }

    fn renew(&self, renewal: &v1::Renewal, from: &str) -> Result<()> {
        let newest = self.lease.borrow().epoch;
        ensure!(
            renewal.epoch >= newest,
            "{from} is an older coordinator than one that this host has heard"
        );
        if renewal.epoch > newest {
            state::write(lease::EPOCH, &renewal.epoch)?;
        }
        self.lease.send_modify(|lease| lease.renew(renewal));
        self.connected.send_if_modified(|connected| !std::mem::replace(connected, true));
        if renewal.lease.is_empty() && self.steps.is_idle() {
            self.steps.reverts.disarm()?;
        }
        let Identity { coordinators, former_coordinators, .. } = self.identity.lock().clone();
        if !former_coordinators.is_empty() && coordinators.iter().any(|address| address == from) {
            self.amend(|identity| identity.former_coordinators.clear())?;
        }
        Ok(())
    }

    /// The address in use is kept until a new one has answered.
    fn redirect(&self, to: Vec<String>, from: &str) -> Result<()> {
        if self.identity.lock().coordinators != to && !to.is_empty() {
            self.amend(|identity| {
                (identity.coordinators, identity.former_coordinators) = (to, vec![from.to_owned()])
            })?;
            self.hang_up();
        }
        Ok(())
    }

    fn amend(&self, change: impl FnOnce(&mut Identity)) -> Result<()> {
        Identity::amend(change).map(|identity| *self.identity.lock() = identity)
    }

    async fn facts(&self) -> v1::Facts {
        let allow_scripts = self.identity.lock().allow_scripts;
        facts::gather(allow_scripts).await
    }
}

impl Uplink {
    pub async fn send(&self, message: Message) -> Result<()> {
        self.outbox
            .send(v1::FromAgent { message: Some(message) })
            .await
            .ok()
            .context("the stream has closed")
    }

    pub async fn heartbeat(&self) -> Result<()> {
        let (now, mut sequence) = (lease::now()?, 0);
        self.agent.lease.send_modify(|lease| sequence = lease.heartbeat(now));
        self.send(Message::Heartbeat(v1::Heartbeat { sequence })).await
    }

    /// Sends them if they have changed.
    pub async fn send_facts(&self) -> Result<()> {
        let mut last = self.last_facts.lock().await;
        let facts = self.agent.facts().await;
        if *last != facts {
            last.clone_from(&facts);
            self.send(Message::Facts(facts)).await?;
        }
        Ok(())
    }

    async fn beat(self) -> Result<()> {
        let mut beats = interval(HEARTBEAT);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            beats.tick().await;
            self.heartbeat().await?;
        }
    }

    async fn keep_facts_fresh(self) -> Result<()> {
        loop {
            sleep(FACTS_PAUSE).await;
            self.send_facts().await?;
        }
    }
}
