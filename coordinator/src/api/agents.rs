//! What hosts may call. An agent speaks only for the host in its certificate.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use noderoll_engine::HostId;
use noderoll_proto::v1::{
    self, agents_server::Agents, enrolment_server::Enrolment, from_agent::Message,
};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, identity, status, whole};
use crate::control::Control;
use crate::hub::{Progress, Session};
use crate::pki::{Identity, KeyFingerprint};
use crate::wire;

/// Several of its heartbeats.
const SILENCE: Duration = Duration::from_secs(20);
const CHUNK: usize = 1 << 20;

fn agent<T>(request: &Request<T>) -> Result<(HostId, KeyFingerprint), Status> {
    match identity(request)? {
        Identity::Agent { host, key } => Ok((host, key)),
        Identity::Operator(_) => {
            Err(Status::permission_denied("this call needs an agent's certificate"))
        }
    }
}

#[tonic::async_trait]
impl Enrolment for Api {
    async fn enrol(
        &self,
        request: Request<v1::EnrolRequest>,
    ) -> Result<Response<v1::EnrolResponse>, Status> {
        let control = Arc::clone(&self.0);
        whole(async move { control.enrol(request.into_inner()).await }).await
    }
}

#[tonic::async_trait]
impl Agents for Api {
    type AttachStream = BoxStream<'static, Result<v1::ToAgent, Status>>;
    type FetchArtifactStream = BoxStream<'static, Result<v1::Chunk, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<v1::FromAgent>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let (control, (host, key)) = (Arc::clone(&self.0), agent(&request)?);
        let mut incoming = request.into_inner();
        let Some(Message::Hello(hello)) = next(&mut incoming).await else {
            return Err(Status::invalid_argument("a stream starts with Hello"));
        };
        if hello.epoch > control.store.epoch {
            return Err(Status::failed_precondition(
                "this host has heard from a newer coordinator",
            ));
        }
        whole(async move {
            let (session, outgoing) =
                control.attach(&host, &key, wire::facts(hello.facts.unwrap_or_default())).await?;
            let closed = session.closed.clone().cancelled_owned();
            tokio::spawn(async move {
                if let Some(Err(cause)) = session
                    .closed
                    .run_until_cancelled(listen(&control, &host, &key, &session, incoming))
                    .await
                {
                    tracing::warn!(%host, "{cause:#}");
                }
                session.closed.cancel();
                control.detach(&host, &session).await;
            });
            Ok(ReceiverStream::new(outgoing).take_until(closed).boxed())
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
        let chunks = ReaderStream::with_capacity(tokio::fs::File::open(cached).await?, CHUNK);
        Ok(Response::new(chunks.map_ok(|data| v1::Chunk { data: data.into() }).err_into().boxed()))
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
    host: &HostId,
    key: &KeyFingerprint,
    session: &Session,
    mut incoming: Streaming<v1::FromAgent>,
) -> Result<()> {
    while let Some(message) = next(&mut incoming).await {
        match message {
            Message::Heartbeat(heartbeat) => {
                session.send(control.hub.renewal(host, heartbeat.sequence, control.store.epoch))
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
