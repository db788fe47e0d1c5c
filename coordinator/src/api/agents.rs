//! What hosts may call. An agent speaks only for the host in its certificate.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use noderoll_engine::HostId;
use noderoll_proto::v1::{self, agents_server::Agents, from_agent::Message};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, chunks, identity, status};
use crate::agents::{Progress, Session};
use crate::pki::{KeyFingerprint, PeerIdentity, PeerKind};
use crate::service::Coordinator;
use crate::wire;

/// A stream that is silent for this long, which is several heartbeats, is closed.
const SILENCE: Duration = Duration::from_secs(20);

fn agent<T>(request: &Request<T>) -> Result<(HostId, KeyFingerprint), Status> {
    identity(request, PeerKind::Agent).map(|it| (it.name.into(), it.key.fingerprint()))
}

#[tonic::async_trait]
impl Agents for Api {
    type AttachStream = BoxStream<'static, Result<v1::ToAgent, Status>>;
    type ChangeStream = BoxStream<'static, Result<v1::ChangeStatus, Status>>;
    type FetchArtifactStream = BoxStream<'static, Result<v1::Chunk, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<v1::FromAgent>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let coordinator = Arc::clone(&self.0);
        let (host, key) = agent(&request)?;
        let api = self.clone();
        let identity = identity(&request, PeerKind::Agent)?;
        let mut incoming = request.into_inner();
        let Some(Message::Hello(hello)) = next(&mut incoming).await else {
            return Err(Status::invalid_argument("a stream starts with Hello"));
        };
        if hello.epoch > coordinator.store.epoch {
            return Err(Status::failed_precondition(
                "this host has heard from a newer coordinator",
            ));
        }
        self.complete(async move {
            let (session, outgoing) = coordinator
                .attach(&host, &key, wire::facts(hello.facts.unwrap_or_default()))
                .await?;
            let closed = session.closed.clone().cancelled_owned();
            api.spawn(async move {
                let listening = Box::pin(listen(&coordinator, identity, &session, incoming));
                if let Some(Err(cause)) = session.closed.run_until_cancelled(listening).await {
                    tracing::warn!(%host, "{cause:#}");
                }
                session.closed.cancel();
                coordinator.executor.detach(&host, &session).await;
            });
            let wrap = |message: Box<_>| Ok(v1::ToAgent { message: Some(*message) });
            Ok(ReceiverStream::new(outgoing).map(wrap).take_until(closed).boxed())
        })
        .await
    }

    async fn fetch_artifact(
        &self,
        request: Request<v1::FetchArtifactRequest>,
    ) -> Result<Response<Self::FetchArtifactStream>, Status> {
        let coordinator = &self.0;
        let (host, key) = agent(&request)?;
        coordinator.check_key(&host, &key).await.map_err(status)?;
        let (executor, wanted) = (&coordinator.executor, request.get_ref());
        let cached = if wanted.of_release {
            executor.releases.offered(&host, &wanted.path).await
        } else {
            executor.artifacts.offered(&host, &wanted.path).await
        };
        Ok(Response::new(chunks(tokio::fs::File::open(cached.map_err(status)?).await?).boxed()))
    }

    async fn change(
        &self,
        request: Request<v1::ChangeRequest>,
    ) -> Result<Response<Self::ChangeStream>, Status> {
        let coordinator = Arc::clone(&self.0);
        let (host, key) = agent(&request)?;
        let (caller, statuses) = mpsc::channel(1);
        self.spawn(async move {
            if let Err(cause) = coordinator.change(&host, &key, request.get_ref(), &caller).await {
                let _ = caller.send(Err(cause)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(statuses).map_err(status).boxed()))
    }
}

/// Returns `None` when the stream has ended, failed or gone silent.
async fn next(incoming: &mut Streaming<v1::FromAgent>) -> Option<Message> {
    loop {
        // A newer agent may send a message that we do not know, which is skipped.
        if let Some(message) = timeout(SILENCE, incoming.message()).await.ok()?.ok()??.message {
            return Some(message);
        }
    }
}

/// Handles one message at a time, so that a step's facts and output are stored before its outcome
/// is acted on.
async fn listen(
    coordinator: &Coordinator,
    mut identity: PeerIdentity,
    session: &Session,
    mut incoming: Streaming<v1::FromAgent>,
) -> Result<()> {
    let host = &HostId::from(&identity.name);
    let key = &identity.key.fingerprint();
    let authority = &coordinator.authority;
    let mut told = None;
    while let Some(message) = next(&mut incoming).await {
        match message {
            Message::Heartbeat(heartbeat) => {
                session.send(coordinator.agents.renewal(
                    host,
                    heartbeat.sequence,
                    coordinator.store.epoch,
                ));
                // The CA is read first and sent last, so a host that trusts it has a certificate from it.
                let (fingerprint, root) = (authority.fingerprint(), authority.certificate());
                if let Some(certificate) = authority.renew(&mut identity)? {
                    session.send(v1::to_agent::Message::CertificatePem(certificate));
                }
                if authority.is_ahead_of(told.as_deref()) {
                    session.send(v1::to_agent::Message::AuthorityPem(root));
                    told = Some(fingerprint);
                }
            }
            // This is rare, and its future is larger than all the rest.
            Message::Facts(facts) => {
                Box::pin(coordinator.update_facts(host, key, wire::facts(facts))).await?
            }
            Message::Output(output) => {
                session.deliver(&output.step.clone(), Progress::Output(output)).await
            }
            Message::Outcome(outcome) => {
                session.deliver(&outcome.step.clone(), Progress::Ended(outcome)).await
            }
            Message::Answer(answer) => session.answered(answer),
            Message::Hello(_) => {}
        }
    }
    Ok(())
}
