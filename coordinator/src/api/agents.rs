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
use crate::control::Control;
use crate::hub::{Progress, Session};
use crate::pki::{Holder, Identity, KeyFingerprint};
use crate::wire;

/// Several of its heartbeats.
const SILENCE: Duration = Duration::from_secs(20);

fn agent<T>(request: &Request<T>) -> Result<(HostId, KeyFingerprint), Status> {
    identity(request, Holder::Agent).map(|it| (it.name.into(), it.key.fingerprint()))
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
        let (control, (host, key)) = (Arc::clone(&self.0), agent(&request)?);
        let (api, identity) = (self.clone(), identity(&request, Holder::Agent)?);
        let mut incoming = request.into_inner();
        let Some(Message::Hello(hello)) = next(&mut incoming).await else {
            return Err(Status::invalid_argument("a stream starts with Hello"));
        };
        if hello.epoch > control.store.epoch {
            return Err(Status::failed_precondition(
                "this host has heard from a newer coordinator",
            ));
        }
        self.whole(async move {
            let (session, outgoing) =
                control.attach(&host, &key, wire::facts(hello.facts.unwrap_or_default())).await?;
            let closed = session.closed.clone().cancelled_owned();
            api.spawn(async move {
                if let Some(Err(cause)) = session
                    .closed
                    .run_until_cancelled(listen(&control, identity, &session, incoming))
                    .await
                {
                    tracing::warn!(%host, "{cause:#}");
                }
                session.closed.cancel();
                control.detach(&host, &session).await;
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
        let (control, (host, key)) = (&self.0, agent(&request)?);
        control.check_key(&host, &key).await.map_err(status)?;
        let cached = control
            .vault
            .offered(&control.hub, &host, &request.get_ref().path)
            .await
            .map_err(status)?;
        Ok(Response::new(chunks(tokio::fs::File::open(cached).await?).boxed()))
    }

    async fn change(
        &self,
        request: Request<v1::ChangeRequest>,
    ) -> Result<Response<Self::ChangeStream>, Status> {
        let (control, (host, key)) = (Arc::clone(&self.0), agent(&request)?);
        let (caller, statuses) = mpsc::channel(1);
        self.spawn(async move {
            if let Err(cause) = control.change(&host, &key, request.get_ref(), &caller).await {
                let _ = caller.send(Err(cause)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(statuses).map_err(status).boxed()))
    }
}

/// `None` when the stream has ended, failed or gone silent.
async fn next(incoming: &mut Streaming<v1::FromAgent>) -> Option<Message> {
    loop {
        // A message of a newer agent that we do not know is passed over.
        if let Some(message) = timeout(SILENCE, incoming.message()).await.ok()?.ok()??.message {
            return Some(message);
        }
    }
}

/// One message at a time, so that a step's facts and output are in place before its outcome is acted on.
async fn listen(
    control: &Control,
    mut identity: Identity,
    session: &Session,
    mut incoming: Streaming<v1::FromAgent>,
) -> Result<()> {
    let (host, key) = (&HostId::from(&identity.name), &identity.key.fingerprint());
    while let Some(message) = next(&mut incoming).await {
        match message {
            Message::Heartbeat(heartbeat) => {
                session.send(control.hub.renewal(host, heartbeat.sequence, control.store.epoch));
                if let Some(certificate) = control.authority.renew(&mut identity)? {
                    session.send(v1::to_agent::Message::CertificatePem(certificate));
                }
            }
            Message::Facts(facts) => control.note_facts(host, key, wire::facts(facts)).await?,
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
