//! What the host can tell of why its node does not work, and how it was before its last change.
//!
//! This only observes; the engine draws the conclusions. A broken host is the usual case here, so each look has a
//! deadline, and one that fails leaves its own part empty and no other.

mod firewall;
mod runtime;
mod services;
mod system;

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use noderoll_proto::v1::{HealthRequest, HostHealth, HostState};
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::host::{self, state};
use crate::{distribution, lease};

const BEFORE_FILE: &str = "before-change.json";
const DEADLINE: Duration = Duration::from_secs(4);

#[derive(Serialize, Deserialize)]
struct Before {
    #[serde(rename = "operation")]
    operation: String,
    /// An encoded `HostState`, in hex.
    #[serde(rename = "state")]
    state: String,
}

/// Records the host's state once for each operation, so that a retry is still compared with the host as it first was.
pub async fn remember_before(lease: &str) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let Some((operation, _attempt)) = lease.rsplit_once('.') else { return };
    let _alone = ONE_AT_A_TIME.lock().await;
    if load().ok().flatten().is_none_or(|(known, _)| known != operation) {
        let state = hex::encode(observe().await.encode_to_vec());
        // The step may be the very one that frees a full disk, so it does not depend on this.
        if let Err(cause) =
            state::write(BEFORE_FILE, &Before { operation: operation.into(), state })
        {
            tracing::warn!("{cause:#}");
        }
    }
}

fn load() -> Result<Option<(String, HostState)>> {
    let Some(Before { operation, state }) = state::read(BEFORE_FILE)? else { return Ok(None) };
    Ok(Some((operation, HostState::decode(&*hex::decode(state)?)?)))
}

pub async fn report(request: HealthRequest) -> HostHealth {
    let now = observe().await;
    let mut journals = Vec::new();
    if request.with_journals {
        let runtime = now.runtime.as_ref().filter(|_| now.runtime_error.is_some());
        for service in runtime.into_iter().chain(&now.kubelet) {
            journals.extend(within_deadline(services::journal(&service.unit)).await);
        }
    }
    let (operation, before) = load().ok().flatten().unzip();
    HostHealth {
        now: Some(now),
        before,
        operation: operation.unwrap_or_default(),
        clock: Timestamp::now().as_second(),
        journals,
    }
}

async fn observe() -> HostState {
    let detected = within_deadline(distribution::detect()).await;
    let is_readable = detected.is_some();
    let installation = detected.flatten().unwrap_or_default();
    let api_server = address_of(&installation.server).unwrap_or_default();
    let for_files = installation.clone();
    let (system, failed_units, services, firewall_rules, runtime, api_server_error) = tokio::join!(
        within_deadline(async { Ok(spawn_blocking(move || system::observe(&for_files)).await?) }),
        within_deadline(services::failed()),
        within_deadline(services::of_node(installation.distribution())),
        firewall::blocking_rules(),
        runtime::errors(&installation),
        connection_error(&api_server),
    );
    let (kubelet, runtime_service) = services.unwrap_or_default();
    let mut system = system.unwrap_or_default();
    if !is_readable {
        system.facts.insert("Kubernetes installation".into(), "unreadable".into());
    }
    let uptime = lease::now().unwrap_or_default().as_secs().cast_signed();
    HostState {
        failed_units: failed_units.unwrap_or_default(),
        firewall_rules,
        kubelet,
        runtime: runtime_service,
        runtime_error: runtime.runtime,
        network_error: runtime.network,
        api_server,
        api_server_error,
        boot_id: host::boot_id().unwrap_or_default(),
        booted_at: Timestamp::now().as_second() - uptime,
        ..system
    }
}

async fn within_deadline<T>(look: impl Future<Output = Result<T>>) -> Option<T> {
    timeout(DEADLINE, look).await.ok()?.ok()
}

fn address_of(server: &str) -> Option<String> {
    let url = reqwest::Url::parse(server).ok()?;
    Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))
}

async fn connection_error(address: &str) -> Option<String> {
    if address.is_empty() {
        return None;
    }
    match timeout(DEADLINE, TcpStream::connect(address)).await {
        Ok(connected) => connected.err().map(|cause| cause.to_string()),
        Err(_) => Some("the connection timed out".into()),
    }
}
