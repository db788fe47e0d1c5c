//! The `network` step: a new name and address that last, through whichever program manages the link.
//!
//! The whole change is worked out first, and stored with what it replaces. Making it, reverting it and rolling it back
//! are then the same thing: a switch from one side of a [`Record`] to the other.

mod link;
mod neighbor;
mod request;
mod text;

mod names;
mod resolver;

mod change;
mod cloud_init;
mod manager;
mod record;
mod switch;

mod plan;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use noderoll_proto::terminal::say;
use noderoll_proto::v1::{self, network::Stage};

use self::plan::{Plan, require_free};
use self::record::{Record, Slot};
use self::request::Request;
use self::switch::{switch, verify};
use super::{Need, Step};
use crate::host;

/// This allows for DHCP, and for a switch that holds a port back while it looks for loops.
const REVERT_PATIENCE: Duration = Duration::from_secs(60);
const NOTHING: &str = "nothing to change";

/// Files, each with its new text.
type Texts = BTreeMap<PathBuf, String>;

#[async_trait]
impl Step for v1::Network {
    async fn preview(&self) -> Result<String> {
        let Plan { lines, .. } = Plan::make(&self.try_into()?).await?;
        Ok(if lines.is_empty() { NOTHING.into() } else { lines.join("; ") })
    }

    async fn prepare(&self) -> Result<Need> {
        let request = self.try_into()?;
        if self.stage() == Stage::Undo {
            return Ok(Need::when(rollback(&request).await?.is_some()));
        }
        // A rollback of this run must not take back what an earlier one did.
        if Slot::Change.read_own(&request)?.is_none() {
            Slot::Change.remove(&request)?;
        }
        Ok(Need::when(!Plan::make(&request).await?.record.is_empty()))
    }

    async fn apply(&self) -> Result<()> {
        let request = self.try_into()?;
        match self.stage() {
            Stage::Change => change(&request).await,
            Stage::Undo => undo(&request).await,
            Stage::Revert => {
                revert(&request, Slot::Rollback).await?;
                revert(&request, Slot::Change).await
            }
        }
    }
}

async fn change(request: &Request) -> Result<()> {
    match Slot::Change.read_own(request)? {
        Some(begun) if begun.request == *request => return carry_out(begun, Slot::Change).await,
        // The rollout has been edited since, and the new change starts from where the old one did.
        Some(_) => revert(request, Slot::Change).await?,
        None => Slot::Change.remove(request)?,
    }
    let Plan { record, lines } = Plan::make(request).await?;
    lines.iter().for_each(say);
    carry_out(record, Slot::Change).await
}

async fn undo(request: &Request) -> Result<()> {
    let Some(record) = rollback(request).await? else {
        say("nothing to take back");
        return Ok(());
    };
    carry_out(record, Slot::Rollback).await?;
    // The node is about to join with its old address, which DHCP may have given away.
    if let Some(address) = request.address {
        ensure!(
            host::network::addresses().contains(&address),
            "the host did not get {address} back; reserve it on the DHCP server, or write a rollout with `address: auto`"
        );
    }
    Ok(())
}

/// Returns the rollback that has begun, or else works one out.
async fn rollback(request: &Request) -> Result<Option<Record>> {
    if let Some(begun) = Slot::Rollback.read_own(request)? {
        return Ok(Some(begun));
    }
    let Some(change) = Slot::Change.read(request)? else { return Ok(None) };
    let record = change.rollback(request.clone()).await?;
    require_free(&record).await?;
    Ok(Some(record))
}

async fn carry_out(mut record: Record, slot: Slot) -> Result<()> {
    if record.is_empty() {
        say(NOTHING);
        return Ok(());
    }
    slot.write(&record)?;
    switch(&record).await?;
    verify(&record, record.request.patience).await?;
    record.observe().await?;
    slot.write(&record)?;
    report(&record);
    Ok(())
}

async fn revert(request: &Request, slot: Slot) -> Result<()> {
    let Some(mut record) = slot.read_own(request)?.map(Record::reversed) else { return Ok(()) };
    // The old settings are the best that there is, whoever answers.
    record.after.gateway_answers = false;
    record.after.witness = None;
    switch(&record).await?;
    verify(&record, REVERT_PATIENCE).await?;
    report(&record);
    slot.remove(request)
}

fn report(record: &Record) {
    let Record { link, after, .. } = record;
    for path in record.changed_files() {
        say(format!("{} {}", if path.exists() { "wrote" } else { "removed" }, path.display()));
    }
    if let Some(name) = &after.hostname {
        say(format!("the hostname is {name}"));
    }
    if let Some(link) = link {
        let address = after
            .address
            .map_or("an address from DHCP".into(), |(it, length)| format!("{it}/{length}"));
        let gateway = after.gateway.map(|it| format!(", and the gateway {it}")).unwrap_or_default();
        say(format!("{} has {address}{gateway}", link.name));
    }
}
