//! Stand-ins for agents. Each has its own key and connection, and the real one's timing; a hook only takes time.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, TryStreamExt};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use noderoll_proto::v1::agents_client::AgentsClient;
use noderoll_proto::v1::enrolment_client::EnrolmentClient;
use noderoll_proto::v1::{self, from_agent::Message, to_agent};
use noderoll_proto::{Address, Token, tls};
use noderoll_tests::{Installation, PATIENCE, wait_for};
use parking_lot::Mutex;
use rcgen::{CertificateParams, KeyPair};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::time::{interval, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};

use super::objects::node_name;

const HEARTBEAT: Duration = Duration::from_secs(5);
const HOOK_MILLISECONDS: std::ops::Range<u64> = 500..3000;
const ENROLLING_AT_ONCE: usize = 16;

pub struct Agents {
    records: Vec<Arc<Mutex<Record>>>,
    _runtime: Runtime,
}

#[derive(Default)]
struct Record {
    /// When its newest stream was first answered.
    connected_at: Option<Instant>,
    /// From the outcome of each hook to the command for the next.
    gaps: Vec<Duration>,
}

impl Agents {
    pub fn start(installation: &Installation, count: usize) -> Result<Self> {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let runtime = Runtime::new()?;
        let (address, token): (Address, Token) =
            (installation.address()?.parse()?, installation.token("")?.parse()?);
        let endpoints: Vec<_> = runtime.block_on(async {
            let door = tls::pinned_endpoint(&address, &token.authority)?.connect().await?;
            futures::stream::iter(0..count)
                .map(|number| enrol(door.clone(), &address, &token, number))
                .buffered(ENROLLING_AT_ONCE)
                .try_collect()
                .await
        })?;
        let start = |(number, endpoint)| {
            let record = Arc::default();
            runtime.spawn(stay_connected(endpoint, facts(number), Arc::clone(&record)));
            record
        };
        let records = endpoints.into_iter().enumerate().map(start).collect();
        Ok(Self { records, _runtime: runtime })
    }

    /// Gives the moment at which the last one did.
    pub fn wait_connected_since(&self, since: Option<Instant>) -> Result<Instant> {
        wait_for("every agent to connect", PATIENCE, || {
            let times = self.records.iter().map(|record| record.lock().connected_at);
            let away = times.clone().filter(|at| *at <= since).count();
            ensure!(away == 0, "{away} are away");
            times.max().flatten().context("there are none")
        })
    }

    /// Fails unless each ran exactly two hooks.
    pub fn gaps(&self) -> Result<Vec<Duration>> {
        let only = |record: &Arc<Mutex<Record>>| match record.lock().gaps[..] {
            [gap] => Ok(gap),
            _ => bail!("a host did not run each of its two hooks once"),
        };
        self.records.iter().map(only).collect()
    }
}

async fn enrol(door: Channel, address: &Address, token: &Token, number: usize) -> Result<Endpoint> {
    let key = KeyPair::generate()?;
    let request = v1::EnrolRequest {
        secret: token.secret.clone(),
        csr_pem: CertificateParams::default().serialize_request(&key)?.pem()?,
        hostname: node_name(number),
        ..Default::default()
    };
    let answer = EnrolmentClient::new(door).enrol(request).await?.into_inner();
    Ok(tls::endpoint(
        address,
        &answer.authority_pem,
        &answer.certificate_pem,
        &key.serialize_pem(),
    )?)
}

fn facts(number: usize) -> v1::Facts {
    let name = node_name(number);
    let installation = v1::Installation {
        distribution: v1::Distribution::Kubeadm.into(),
        running: true,
        node_name: name.clone(),
        ..Default::default()
    };
    v1::Facts {
        machine_id: format!("machine-{name}"),
        boot_id: format!("boot-{name}"),
        hostname: name,
        hooks: vec!["first".into(), "second".into()],
        installation: Some(installation),
        ..Default::default()
    }
}

async fn stay_connected(endpoint: Endpoint, facts: v1::Facts, record: Arc<Mutex<Record>>) {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(2))
        .with_jitter()
        .without_max_times();
    let mut pauses = backoff.build();
    loop {
        let before = record.lock().connected_at;
        let Err(_) = converse(&endpoint, &facts, &record).await;
        if record.lock().connected_at != before {
            pauses = backoff.build();
        }
        sleep(pauses.next().unwrap_or_default()).await;
    }
}

async fn converse(
    endpoint: &Endpoint,
    facts: &v1::Facts,
    record: &Mutex<Record>,
) -> Result<Infallible> {
    let (outbox, outgoing) = mpsc::unbounded_channel();
    let send = |message| {
        outbox.send(v1::FromAgent { message: Some(message) }).ok().context("the stream has closed")
    };
    send(Message::Hello(v1::Hello { facts: Some(facts.clone()), epoch: 0 }))?;
    let mut client = AgentsClient::new(endpoint.connect().await?);
    let mut incoming = client.attach(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    let (mut beats, mut sequence) = (interval(HEARTBEAT), 0);
    let (mut running, mut ends_at, mut last_outcome) = (None, Instant::now(), None::<Instant>);
    loop {
        let message = tokio::select! {
            message = incoming.message() => message?.context("the coordinator closed the connection")?.message,
            _ = beats.tick() => {
                sequence += 1;
                send(Message::Heartbeat(v1::Heartbeat { sequence }))?;
                continue;
            }
            () = sleep_until(ends_at.into()), if running.is_some() => {
                last_outcome = Some(Instant::now());
                send(success(running.take().unwrap_or_default()))?;
                continue;
            }
        };
        match message {
            Some(to_agent::Message::Renewal(v1::Renewal { sequence: 1, .. })) => {
                record.lock().connected_at = Some(Instant::now())
            }
            Some(to_agent::Message::Question(v1::Question { id, .. })) => {
                let answer = Some(v1::answer::Answer::Yes(v1::Nothing {}));
                send(Message::Answer(v1::Answer { id, answer }))?
            }
            Some(to_agent::Message::Command(v1::Command {
                step,
                action: Some(v1::command::Action::Note(_)),
                ..
            })) => send(success(step))?,
            Some(to_agent::Message::Command(command)) => {
                record.lock().gaps.extend(last_outcome.map(|at| at.elapsed()));
                running = Some(command.step);
                ends_at = Instant::now() + Duration::from_millis(fastrand::u64(HOOK_MILLISECONDS));
            }
            _ => {}
        }
    }
}

fn success(step: String) -> Message {
    let status = v1::outcome::Status::Succeeded.into();
    Message::Outcome(v1::Outcome { step, status, ..Default::default() })
}
