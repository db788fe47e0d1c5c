//! `serve`: the running agent.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::connection::Connection;
use crate::host::state;
use crate::identity::HostIdentity;
use crate::lease::{self, Lease};
use crate::steps::Steps;
use crate::{journal, local_api, session};

pub async fn run() -> Result<Infallible> {
    let identity = HostIdentity::required()?;
    // The coordinator would take a second agent for a clone of the host.
    let _lock = state::lock("agent.lock")?
        .context("another agent is running; see `systemctl status noderoll-agent`")?;
    state::write_format()?;
    let lease = Lease::after_epoch(state::read(lease::EPOCH_FILE)?.unwrap_or(0));
    let connection = Arc::new(Connection::new(identity, lease));
    let steps = Arc::new(Steps::load(connection.clone())?);
    journal::prune().unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
    let listener = local_api::bind()?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    tokio::select! {
        never = session::stay_connected(&connection, &steps) => Ok(never),
        never = steps.reverts.watch(&connection) => Ok(never),
        failed = feed_watchdog() => failed,
        failed = local_api::serve(listener, connection.clone()) => failed,
    }
}

async fn feed_watchdog() -> Result<Infallible> {
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        sd_notify::notify(&[sd_notify::NotifyState::Watchdog])?;
        tokio::time::sleep(limit / 4).await;
    }
}
