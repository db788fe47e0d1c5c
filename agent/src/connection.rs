//! The state of the agent's connection to the coordinator, which outlasts any one session.

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use noderoll_proto::LARGEST_MESSAGE;
use noderoll_proto::v1::FetchArtifactRequest;
use noderoll_proto::v1::agents_client::AgentsClient;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use crate::distribution::ArtifactSource;
use crate::host::process::{self, Process};
use crate::host::state;
use crate::identity::HostIdentity;
use crate::lease::Lease;

const STATUS_FILE: &str = "contact.json";

pub struct Connection {
    pub identity: Mutex<HostIdentity>,
    pub lease: watch::Sender<Lease>,
    /// True once the coordinator has answered a heartbeat of the current session.
    pub connected: watch::Sender<bool>,
    /// Cancelling this ends the current session.
    pub session: Mutex<CancellationToken>,
}

impl Connection {
    pub fn new(identity: HostIdentity, lease: Lease) -> Self {
        Self {
            identity: Mutex::new(identity),
            lease: watch::Sender::new(lease),
            connected: watch::Sender::new(false),
            session: Mutex::default(),
        }
    }

    /// Ends the session, so that the next one proves that the coordinator can still be reached.
    pub fn reconnect(&self) {
        self.connected.send_replace(false);
        self.session.lock().cancel();
    }

    /// Also returns the address that answered.
    pub async fn dial(&self) -> Result<(AgentsClient<Channel>, String)> {
        let identity = HostIdentity::required()?;
        self.identity.lock().clone_from(&identity);
        let (channel, address) = identity.connect().await?;
        Ok((AgentsClient::new(channel).max_decoding_message_size(LARGEST_MESSAGE), address))
    }

    pub fn update_identity(&self, change: impl FnOnce(&mut HostIdentity)) -> Result<()> {
        HostIdentity::update(change).map(|identity| *self.identity.lock() = identity)
    }

    pub fn allows_scripts(&self) -> bool {
        self.identity.lock().allow_scripts
    }
}

#[async_trait]
impl ArtifactSource for Connection {
    async fn fetch(&self, path: &str) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        fetch(self.dial().await?.0, FetchArtifactRequest { path: path.into(), of_release: false })
            .await
    }
}

pub async fn fetch(
    mut client: AgentsClient<Channel>,
    request: FetchArtifactRequest,
) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
    let error = |status: tonic::Status| anyhow!("{}", status.message());
    let response = client.fetch_artifact(request).await;
    Ok(response.map_err(error)?.into_inner().map_ok(|chunk| chunk.data).map_err(error).boxed())
}

/// The running agent keeps this in a file, for `noderoll-agent status`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ConnectionStatus {
    #[serde(rename = "process")]
    process: u32,
    #[serde(rename = "connected")]
    pub connected: bool,
    #[serde(rename = "lease")]
    pub lease: String,
    #[serde(rename = "trouble")]
    pub error: String,
}

impl ConnectionStatus {
    /// Returns `None` unless the agent that wrote the file is still running.
    pub fn load() -> Result<Option<Self>> {
        let Some(status) = state::read::<Self>(STATUS_FILE)? else { return Ok(None) };
        let is_agent = |process: &Process| {
            process.id.cast_unsigned() == status.process && process.name.starts_with("noderoll")
        };
        Ok(process::all().is_ok_and(|all| all.iter().any(is_agent)).then_some(status))
    }

    pub fn update(&mut self, connected: bool, lease: String, error: String) {
        let now = Self { process: std::process::id(), connected, lease, error };
        if *self != now {
            if !connected {
                tracing::warn!("not connected: {}", now.error);
            } else if !self.connected {
                tracing::info!("connected");
            }
            state::write(STATUS_FILE, &now).unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
            *self = now;
        }
    }
}
