//! `status`: where the host stands, with or without a coordinator.

use anyhow::Result;
use clap::Args;
use noderoll_proto::Exit;
use noderoll_proto::terminal::{say, say_json};
use noderoll_proto::v1::ChangeStatus;
use serde_json::json;

use super::change::in_words;
use super::{Format, Output, relay};
use crate::contact::Contact;
use crate::enrolment::Identity;
use crate::{distribution, journal, requests};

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
        let contact = Contact::load()?;
        let is_connected = contact.as_ref().is_some_and(|contact| contact.connected);
        let mut changes = requests::remembered()?;
        let Some(name) = &self.change else {
            changes.retain(|it| !matches!(it.state.as_str(), "Finished" | "Withdrawn"));
            let fresh = changes.into_iter().map(|change| refreshed(change, is_connected));
            let changes = futures::future::join_all(fresh).await;
            return self.of_the_host(contact, &changes).await.map(|()| Exit::Done);
        };
        let unknown =
            ChangeStatus { change: name.clone(), state: "Unknown".into(), ..Default::default() };
        let change = refreshed(
            changes.into_iter().find(|it| it.change == *name).unwrap_or(unknown),
            is_connected,
        )
        .await;
        match self.output.output {
            Format::Json => say_json(&change)?,
            Format::Text => say(in_words(&change)),
        }
        let finished = change
            .finished_revision
            .filter(|it| self.revision.as_ref().is_none_or(|wanted| it == wanted));
        Ok(if finished.is_some() { Exit::Done } else { Exit::Failed })
    }

    async fn of_the_host(&self, contact: Option<Contact>, changes: &[ChangeStatus]) -> Result<()> {
        let (identity, installation) = (Identity::load()?, distribution::detect().await?);
        let last = journal::records()?.pop();
        let ending = last.as_ref().map(|record| {
            record.ending.clone().map_or("has not ended".into(), |ending| {
                ending.into_result().map_or_else(|cause| cause.to_string(), |()| "succeeded".into())
            })
        });
        let mut status = json!({
            "enrolled": identity.is_some(),
            "id": identity.as_ref().map(|identity| &identity.host),
            "coordinator": identity.as_ref().map(|identity| identity.coordinators.join(",")),
            "allowScripts": identity.as_ref().map(|identity| identity.allow_scripts),
            "running": contact.is_some(),
            "connected": contact.as_ref().is_some_and(|contact| contact.connected),
            "trouble": contact.as_ref().map(|contact| &contact.trouble),
            "lease": contact.as_ref().map(|contact| &contact.lease),
            "distribution": installation.as_ref().map(|installed| distribution::name(installed.distribution())),
            "node": installation.as_ref().map(|installed| &installed.node_name),
            "lastStep": last.map(|record| record.step),
            "lastOutcome": ending,
        });
        if self.output.output == Format::Json {
            status["changes"] = json!(changes);
            return Ok(say_json(&status)?);
        }
        for (key, value) in status
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null() && *value != "")
        {
            say(format!(
                "{key:13} {}",
                value.as_str().map_or_else(|| value.to_string(), str::to_owned)
            ));
        }
        changes.iter().for_each(|change| say(format!("\n{}", in_words(change))));
        Ok(())
    }
}

/// As the coordinator has it; or else as it was last heard, with the way to finish by hand.
async fn refreshed(last: ChangeStatus, is_connected: bool) -> ChangeStatus {
    if is_connected && let Some(fresh) = relay::show(&last.change).await {
        return fresh;
    }
    let ChangeStatus { change, node, .. } = &last;
    let next_command = match last.lease.as_str() {
        "" => String::new(),
        _ => format!(
            "`noderoll-agent finish --change {change}` once the coordinator is back. By hand: have the host join its cluster if it has left, wait until `kubectl get node {node}` is Ready, and `kubectl uncordon {node}`"
        ),
    };
    ChangeStatus {
        detail: "as last heard, since the coordinator cannot be asked".into(),
        next_command,
        changed: false,
        ..last
    }
}
