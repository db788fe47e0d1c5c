//! `status`: where the host stands, with or without a coordinator.

use anyhow::Result;
use clap::Args;
use noderoll_proto::Exit;
use noderoll_proto::terminal::{say, say_json};
use noderoll_proto::v1::ChangeStatus;
use serde_json::json;

use super::change::{describe, print};
use super::{Format, Output, relay};
use crate::connection::ConnectionStatus;
use crate::identity::HostIdentity;
use crate::{distribution, journal, local_api};

#[derive(Args)]
pub struct Status {
    /// Show only this change, and exit 1 unless it has finished
    #[arg(long, value_name = "NAME")]
    change: Option<String>,
    /// Exit 1 unless it has finished with this revision
    #[arg(long, requires = "change")]
    revision: Option<String>,
    #[command(flatten)]
    output: Output,
}

impl Status {
    pub async fn run(self) -> Result<Exit> {
        relay::require_root()?;
        let connection = ConnectionStatus::load()?;
        let is_connected = connection.as_ref().is_some_and(|connection| connection.connected);
        let mut changes = local_api::saved_statuses()?;
        let Some(name) = &self.change else {
            changes.retain(|it| !matches!(it.state.as_str(), "Finished" | "Withdrawn"));
            let fresh = changes.into_iter().map(|change| refreshed(change, is_connected));
            let changes = futures::future::join_all(fresh).await;
            return self.show_host(connection, &changes).await.map(|()| Exit::Done);
        };
        let unknown =
            ChangeStatus { change: name.clone(), state: "Unknown".into(), ..Default::default() };
        let saved = changes.into_iter().find(|it| it.change == *name).unwrap_or(unknown);
        let change = refreshed(saved, is_connected).await;
        print(&change, self.output)?;
        let finished = change
            .finished_revision
            .filter(|it| self.revision.as_ref().is_none_or(|wanted| it == wanted));
        Ok(if finished.is_some() { Exit::Done } else { Exit::Failed })
    }

    async fn show_host(
        &self,
        connection: Option<ConnectionStatus>,
        changes: &[ChangeStatus],
    ) -> Result<()> {
        let identity = HostIdentity::load()?;
        let installation = distribution::detect().await?;
        let last = journal::records()?.pop();
        let outcome = last.as_ref().map(|record| {
            record.outcome.as_ref().map_or("has not ended".into(), ToString::to_string)
        });
        let mut status = json!({
            "enrolled": identity.is_some(),
            "id": identity.as_ref().map(|identity| &identity.host),
            "coordinator": identity.as_ref().map(|identity| identity.coordinators.join(",")),
            "allowScripts": identity.as_ref().map(|identity| identity.allow_scripts),
            "running": connection.is_some(),
            "connected": connection.as_ref().is_some_and(|connection| connection.connected),
            "trouble": connection.as_ref().map(|connection| &connection.error),
            "lease": connection.as_ref().map(|connection| &connection.lease),
            "distribution": installation.as_ref().map(|installed| distribution::name(installed.distribution())),
            "node": installation.as_ref().map(|installed| &installed.node_name),
            "lastStep": last.map(|record| record.step),
            "lastOutcome": outcome,
        });
        if self.output.output == Format::Json {
            status["changes"] = json!(changes);
            return Ok(say_json(&status)?);
        }
        for (key, value) in status.as_object().into_iter().flatten() {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            if !value.is_null() && !text.is_empty() {
                say(format!("{key:13} {text}"));
            }
        }
        changes.iter().for_each(|change| say(format!("\n{}", describe(change))));
        Ok(())
    }
}

/// Asks the coordinator for the status. Failing that, it returns the last known one, with advice on finishing by hand.
async fn refreshed(last: ChangeStatus, is_connected: bool) -> ChangeStatus {
    if is_connected && let Some(fresh) = relay::show(&last.change).await {
        return fresh;
    }
    let ChangeStatus { change, node, .. } = &last;
    let next_command = if last.lease.is_empty() {
        String::new()
    } else {
        format!(
            "`noderoll-agent finish --change {change}` once the coordinator is back. By hand: have the host join its cluster if it has left, wait until `kubectl get node {node}` is Ready, and `kubectl uncordon {node}`"
        )
    };
    ChangeStatus {
        detail: "as last heard, since the coordinator cannot be asked".into(),
        next_command,
        changed: false,
        ..last
    }
}
