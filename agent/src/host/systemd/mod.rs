//! Calling systemd, and reading and editing its unit files.

pub mod inhibitors;
pub mod syntax;
pub mod unit;

use anyhow::Result;

use crate::host::command::Command;

/// Returns what it printed.
pub async fn systemctl<const N: usize>(arguments: [&str; N]) -> Result<String> {
    Command::new("systemctl").args(arguments).run().await
}

pub async fn reload() -> Result<()> {
    systemctl(["daemon-reload"]).await.map(drop)
}

pub async fn restart(unit: &str) -> Result<()> {
    // A unit that has reached its start limit refuses to start.
    if unit_state(unit).await? == "failed" {
        systemctl(["reset-failed", unit]).await?;
    }
    systemctl(["restart", unit]).await.map(drop)
}

/// Returns `active`, `activating`, `inactive` and so on.
pub async fn unit_state(unit: &str) -> Result<String> {
    let state = systemctl(["show", "--property=ActiveState", unit]).await?;
    Ok(state.trim().trim_start_matches("ActiveState=").to_owned())
}

pub async fn unit_is_busy(unit: &str) -> Result<bool> {
    Ok(!matches!(unit_state(unit).await?.as_str(), "inactive" | "failed"))
}
