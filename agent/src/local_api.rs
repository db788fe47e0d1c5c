//! The Unix socket through which root asks for this host to be drained, and the last known status of each such change.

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

use crate::connection::{Connection, ConnectionStatus};
use crate::health;
use crate::host::files::{self, entries};
use crate::host::state;

pub const SOCKET: &str = "agent.sock";
const CHANGES: &str = "changes";
/// An agent that has only just started gets this long to connect.
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);

/// Passes each call on to the coordinator, under the host's certificate.
struct Relay(Arc<Connection>);

pub fn bind() -> Result<UnixListener> {
    let path = state::path(SOCKET);
    files::remove_file(&path)?;
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
    Ok(listener)
}

pub async fn serve(listener: UnixListener, connection: Arc<Connection>) -> Result<Infallible> {
    let callers = UnixListenerStream::new(listener);
    Server::builder().serve_with_incoming(LocalServer::new(Relay(connection)), callers).await?;
    bail!("its socket has closed")
}

#[tonic::async_trait]
impl Local for Relay {
    type ChangeStream = BoxStream<'static, Result<ChangeStatus, Status>>;

    async fn change(
        &self,
        request: Request<ChangeRequest>,
    ) -> Result<Response<Self::ChangeStream>, Status> {
        let caller = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
        let allowed = [0, nix::unistd::geteuid().as_raw()];
        if !caller.is_some_and(|caller| allowed.contains(&caller.uid())) {
            return Err(Status::permission_denied("only root may make requests for this host"));
        }
        // The coordinator detects clones only when a session starts, so no request is relayed without a session.
        let mut connected = self.0.connected.subscribe();
        let is_connected = async { connected.wait_for(|it| *it).await.is_ok() };
        if timeout(CONNECT_DEADLINE, is_connected).await != Ok(true) {
            let error = ConnectionStatus::load().ok().flatten().unwrap_or_default().error;
            return Err(Status::unavailable(format!("the agent is not connected: {error}")));
        }
        let (mut client, _) =
            self.0.dial().await.map_err(|cause| Status::unavailable(format!("{cause:#}")))?;
        let statuses = client.change(request.into_inner()).await?.into_inner();
        let statuses = statuses.inspect_ok(|status| {
            save_status(status).unwrap_or_else(|cause| tracing::warn!("{cause:#}"))
        });
        // The caller makes its own change, so no step comes first at which to look at the host.
        let statuses = statuses.and_then(|status| async {
            health::remember_before(&status.lease).await;
            Ok(status)
        });
        Ok(Response::new(statuses.boxed()))
    }
}

/// Returns a path relative to the state directory.
pub fn file_of(change: &str, extension: &str) -> PathBuf {
    Path::new(CHANGES).join(format!("{:.24}.{extension}", sha256(change.as_bytes())))
}

fn save_status(status: &ChangeStatus) -> Result<()> {
    let file = file_of(&status.change, "json");
    if status.state == "Unknown" { state::remove(file) } else { state::write(file, status) }
}

pub fn saved_statuses() -> Result<Vec<ChangeStatus>> {
    let files = entries(state::path(CHANGES))?.into_iter();
    let records = files.filter(|path| path.extension().is_some_and(|it| it == "json"));
    let mut changes: Vec<ChangeStatus> =
        records.filter_map(|path| state::read(path).transpose()).collect::<Result<_>>()?;
    changes.sort_by(|one, other| one.change.cmp(&other.change));
    Ok(changes)
}
