//! The socket through which root asks for this host to be taken out, and what was last heard of each change.

use std::convert::Infallible;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use noderoll_proto::sha256;
use noderoll_proto::v1::local_server::{Local, LocalServer};
use noderoll_proto::v1::{ChangeRequest, ChangeStatus};
use tokio::net::UnixListener;
use tokio::time::timeout;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use crate::contact::Contact;
use crate::link::Agent;
use crate::{state, system};

pub const SOCKET: &str = "agent.sock";
const CHANGES: &str = "changes";
/// For an agent that has only just started.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Socket {
    listener: UnixListener,
    relay: Relay,
}

struct Relay(Arc<Agent>);

impl Socket {
    pub fn bind(agent: &Arc<Agent>) -> Result<Self> {
        let path = state::path(SOCKET);
        system::remove_file(&path)?;
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        Ok(Self { listener, relay: Relay(Arc::clone(agent)) })
    }

    pub async fn serve(self) -> Result<Infallible> {
        let callers = UnixListenerStream::new(self.listener);
        Server::builder().serve_with_incoming(LocalServer::new(self.relay), callers).await?;
        bail!("its socket has closed")
    }
}

#[tonic::async_trait]
impl Local for Relay {
    type ChangeStream = BoxStream<'static, Result<ChangeStatus, Status>>;

    async fn change(
        &self,
        request: Request<ChangeRequest>,
    ) -> Result<Response<Self::ChangeStream>, Status> {
        let caller = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
        if !caller
            .is_some_and(|caller| [0, nix::unistd::geteuid().as_raw()].contains(&caller.uid()))
        {
            return Err(Status::permission_denied("only root may ask for this host"));
        }
        // Only an agent with a stream has been told from a copy of its host.
        let mut connected = self.0.connected.subscribe();
        if timeout(CONNECT_PATIENCE, async { connected.wait_for(|it| *it).await.is_ok() }).await
            != Ok(true)
        {
            let trouble = Contact::load().ok().flatten().unwrap_or_default().trouble;
            return Err(Status::unavailable(format!("the agent is not connected: {trouble}")));
        }
        let (mut client, _) =
            self.0.dial().await.map_err(|cause| Status::unavailable(format!("{cause:#}")))?;
        let statuses = client.change(request.into_inner()).await?.into_inner();
        Ok(Response::new(
            statuses
                .inspect_ok(|status| {
                    remember(status).unwrap_or_else(|cause| tracing::warn!("{cause:#}"))
                })
                .boxed(),
        ))
    }
}

/// Under the state directory.
pub fn file_of(change: &str, extension: &str) -> PathBuf {
    Path::new(CHANGES).join(format!("{:.24}.{extension}", sha256(change.as_bytes())))
}

fn remember(status: &ChangeStatus) -> Result<()> {
    let file = file_of(&status.change, "json");
    if status.state == "Unknown" { state::remove(file) } else { state::write(file, status) }
}

pub fn remembered() -> Result<Vec<ChangeStatus>> {
    let files = system::entries(state::path(CHANGES))?.into_iter();
    let records = files.filter(|path| path.extension().is_some_and(|it| it == "json"));
    let mut changes: Vec<ChangeStatus> =
        records.filter_map(|path| state::read(path).transpose()).collect::<Result<_>>()?;
    changes.sort_by(|one, other| one.change.cmp(&other.change));
    Ok(changes)
}
