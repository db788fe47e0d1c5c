//! The agent's one stream to the coordinator, which is opened again whenever it is lost.
//!
//! A session owns the tasks that send on its stream: heartbeats, facts, answers and the output of steps. They end
//! with it. The steps themselves go on, and the coordinator follows them again in the next session.

mod command;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use noderoll_proto::v1::{self, answer::Answer, from_agent::Message, question::About, to_agent};
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use crate::connection::{Connection, ConnectionStatus};
use crate::host::state;
use crate::steps::Steps;
use crate::{facts, lease, queries};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
/// Facts are also sent after each step, and when a plan asks.
const FACTS_INTERVAL: Duration = Duration::from_secs(15);
/// Jitter may double this. It is short because a standby that has taken over waits for the agents.
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const BACKLOG: usize = 16;

#[derive(Clone)]
struct Session {
    connection: Arc<Connection>,
    steps: Arc<Steps>,
    outbox: mpsc::Sender<v1::FromAgent>,
    /// The lock is held while facts are gathered and sent, so that older ones never follow newer ones.
    last_facts: Arc<Mutex<v1::Facts>>,
}

pub async fn stay_connected(connection: &Arc<Connection>, steps: &Arc<Steps>) -> Infallible {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(MAX_BACKOFF)
        .with_jitter()
        .without_max_times();
    let mut delays = backoff.build();
    let mut status = ConnectionStatus::default();
    loop {
        let token = CancellationToken::new();
        *connection.session.lock() = token.clone();
        let session = run_session(connection, steps, &mut status);
        let error = match token.run_until_cancelled(session).await {
            Some(Err(cause)) => format!("{cause:#}{}", connection.identity.lock().hint()),
            None => "it disconnected on purpose, to test that it can reconnect".into(),
        };
        connection.connected.send_replace(false);
        if status.connected {
            delays = backoff.build();
        }
        status.update(false, status.lease.clone(), error);
        sleep(delays.next().unwrap_or(MAX_BACKOFF)).await;
    }
}

async fn run_session(
    connection: &Arc<Connection>,
    steps: &Arc<Steps>,
    status: &mut ConnectionStatus,
) -> Result<Infallible> {
    let (mut client, address) = connection.dial().await?;
    let (outbox, outgoing) = mpsc::channel(BACKLOG);
    let facts = facts::gather(connection).await;
    let last_facts = Arc::new(Mutex::new(facts.clone()));
    let session =
        Session { connection: connection.clone(), steps: steps.clone(), outbox, last_facts };
    let epoch = connection.lease.borrow().epoch;
    session.send(Message::Hello(v1::Hello { facts: Some(facts), epoch })).await?;
    let attached = timeout(SILENCE_TIMEOUT, client.attach(ReceiverStream::new(outgoing)))
        .await
        .context("the coordinator does not answer")?;
    if attached.as_ref().is_err_and(|status| status.code() == tonic::Code::AlreadyExists) {
        connection.update_identity(|identity| identity.is_clone = true)?;
    }
    let error = |status: tonic::Status| anyhow!("{address}: {}", status.message());
    let mut incoming = attached.map_err(error)?.into_inner();

    let mut tasks = JoinSet::new();
    tasks.spawn(session.clone().send_heartbeats());
    tasks.spawn(session.clone().keep_facts_fresh());
    let mut heard_at = Instant::now();
    loop {
        let message = tokio::select! {
            message = incoming.message() => {
                message.map_err(error)?.context("the coordinator closed the connection")?
            }
            Some(ended) = tasks.join_next() => {
                ended??;
                continue;
            }
            () = sleep_until(heard_at + SILENCE_TIMEOUT) => anyhow::bail!("{address} has stopped answering"),
        };
        heard_at = Instant::now();
        match message.message {
            Some(to_agent::Message::Renewal(renewal)) => {
                session.handle_renewal(&renewal, &address)?;
                status.update(true, renewal.lease, String::new());
            }
            Some(to_agent::Message::Command(command)) => {
                tasks.spawn(session.clone().handle_command(command));
            }
            Some(to_agent::Message::Question(question)) => {
                tasks.spawn(session.clone().handle_query(question));
            }
            Some(to_agent::Message::Redirect(to)) => session.handle_redirect(to, &address)?,
            Some(to_agent::Message::CertificatePem(pem)) => {
                connection.update_identity(|identity| identity.certificate = pem)?
            }
            Some(to_agent::Message::AuthorityPem(pem)) => {
                connection.update_identity(|identity| identity.trust(pem))?;
                let session = session.clone();
                tasks.spawn(async move { session.send_facts().await });
            }
            None => {}
        }
    }
}

impl Session {
    fn handle_renewal(&self, renewal: &v1::Renewal, from: &str) -> Result<()> {
        let connection = &self.connection;
        let newest = connection.lease.borrow().epoch;
        ensure!(
            renewal.epoch >= newest,
            "{from} is an older coordinator than one that this host was connected to"
        );
        if renewal.epoch > newest {
            state::write(lease::EPOCH_FILE, &renewal.epoch)?;
        }
        connection.lease.send_modify(|lease| lease.renew(renewal));
        connection.connected.send_if_modified(|connected| !std::mem::replace(connected, true));
        if renewal.lease.is_empty() && self.steps.is_idle() {
            self.steps.reverts.disarm()?;
        }
        let known = connection.identity.lock().clone();
        if !known.former_coordinators.is_empty() && known.coordinators.iter().any(|it| it == from) {
            connection.update_identity(|identity| identity.former_coordinators.clear())?;
        }
        Ok(())
    }

    /// The address in use is kept until a new one has answered.
    fn handle_redirect(&self, to: v1::Redirect, from: &str) -> Result<()> {
        let is_current = to.epoch >= self.connection.lease.borrow().epoch;
        let is_new = self.connection.identity.lock().coordinators != to.addresses;
        if is_current && is_new && !to.addresses.is_empty() {
            self.connection.update_identity(|identity| {
                identity.coordinators = to.addresses;
                identity.former_coordinators = vec![from.to_owned()];
            })?;
            self.connection.reconnect();
        }
        Ok(())
    }

    async fn handle_query(self, v1::Question { id, about }: v1::Question) -> Result<()> {
        let answer = match about {
            Some(About::Facts(_)) => Some(self.send_facts().await.map(|()| queries::YES)),
            Some(about) => Some(queries::answer(about).await),
            None => None,
        };
        let answer =
            answer.map(|it| it.unwrap_or_else(|cause| Answer::Error(format!("{cause:#}"))));
        self.send(Message::Answer(v1::Answer { id, answer })).await
    }

    async fn send(&self, message: Message) -> Result<()> {
        let message = v1::FromAgent { message: Some(message) };
        self.outbox.send(message).await.ok().context("the stream has closed")
    }

    async fn send_heartbeat(&self) -> Result<()> {
        let now = lease::now()?;
        let mut sequence = 0;
        self.connection.lease.send_modify(|lease| sequence = lease.heartbeat(now));
        self.send(Message::Heartbeat(v1::Heartbeat { sequence })).await
    }

    async fn send_heartbeats(self) -> Result<()> {
        let mut ticks = interval(HEARTBEAT_INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.send_heartbeat().await?;
        }
    }

    /// Sends nothing unless the facts have changed.
    async fn send_facts(&self) -> Result<()> {
        let mut last = self.last_facts.lock().await;
        let facts = facts::gather(&self.connection).await;
        if *last != facts {
            last.clone_from(&facts);
            self.send(Message::Facts(facts)).await?;
        }
        Ok(())
    }

    async fn keep_facts_fresh(self) -> Result<()> {
        loop {
            sleep(FACTS_INTERVAL).await;
            self.send_facts().await?;
        }
    }
}
