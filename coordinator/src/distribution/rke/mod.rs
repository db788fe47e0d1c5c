//! RKE: a node leaves and joins by an edit of `cluster.yml` and a run of `rke up`.

mod cordons;
mod drift;
mod dry_run;
mod entry;
mod file;
mod program;
mod workspace;

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use async_trait::async_trait;
use kube::api::PostParams;
use noderoll_engine::HostId;
use noderoll_proto::v1::{Invitation, RkeInvitation, invitation};
use serde_json::json;

use self::entry::Entry;
use self::file::{ClusterFile, NodeEntryText};
use self::workspace::Workspace;
use super::{Adapter, Context, JoinParams, LeaveParams, delete_node, nodes};
use crate::json_file;

pub struct Rke;

#[async_trait]
impl Adapter for Rke {
    async fn check(&self, context: &Context<'_>) -> Result<()> {
        Workspace::open(context).await?.check(None).await
    }

    async fn check_join(&self, context: &Context<'_>, params: &JoinParams) -> Result<()> {
        // A host gets a new address only in the rollout's steps, so nothing answers there yet.
        if params.address_changed {
            return Ok(());
        }
        let workspace = Workspace::open(context).await?;
        let (entry_text, entry) = entry_for(context, &workspace, params)?;
        // `check` has tried a listed host, which may be this one under the name that it has now.
        let is_listed = |listed: Entry| {
            listed.name == entry.name || listed.node_address() == entry.node_address()
        };
        if workspace.file.entries().any(is_listed) {
            return Ok(());
        }
        with_entry(&workspace, &entry_text, &entry).await.map(drop)
    }

    async fn deregister(&self, context: &Context<'_>, params: &LeaveParams) -> Result<()> {
        let mut workspace = Workspace::open(context).await?;
        let name = params.node.as_str();
        let host_directory = host_directory(context, &params.host);
        let listed = workspace.file.entries().any(|entry| entry.name == name);
        let address = match json_file::read::<NodeEntryText>(&host_directory.join(ENTRY))? {
            Some(entry_text) if !listed && entry_text.entry.name == name => {
                entry_text.entry.address
            }
            _ => {
                workspace.check(Some(name)).await?;
                let (rest, entry_text) = (workspace.file.take_out(name))
                    .with_context(|| format!("cannot edit {}", workspace.config()))?;
                json_file::write(&host_directory.join(ENTRY), &entry_text)?;
                workspace.save(rest, &host_directory.join("before-leaving"))?;
                entry_text.entry.address
            }
        };
        // rke forgets a host only after it has dealt with it, so there is nothing to do a second
        // time.
        if workspace.has_applied(&address) {
            cordons::keeping(context, workspace.up(&address, true)).await?;
            ensure!(!workspace.has_applied(&address), "`rke up` left {name} in its state");
        } else {
            cordons::restore(context).await?;
        }
        // rke looks for the Node by a label, and only warns if none has it.
        delete_node(context, params).await
    }

    async fn invite(&self, context: &Context<'_>, params: &JoinParams) -> Result<Invitation> {
        let (_, entry) = entry_for(context, &Workspace::open(context).await?, params)?;
        let rke = RkeInvitation { address: entry.node_address().to_owned() };
        Ok(Invitation { invitation: Some(invitation::Invitation::Rke(rke)) })
    }

    async fn register(&self, context: &Context<'_>, params: &JoinParams) -> Result<()> {
        let mut workspace = Workspace::open(context).await?;
        let (entry_text, entry) = entry_for(context, &workspace, params)?;
        if !workspace.file.entries().any(|listed| listed == entry) {
            workspace.check(None).await?;
            let edited = with_entry(&workspace, &entry_text, &entry).await?;
            workspace
                .save(edited, &host_directory(context, &params.host).join("before-joining"))?;
        }
        if !workspace.kubelets_must_create_nodes() {
            create_held_node(context, params).await?;
        }
        // rke records a host before it starts its kubelet, and `--update-only` skips a recorded
        // one.
        let update_only = !workspace.has_applied(&entry.address);
        cordons::keeping(context, workspace.up(&entry.address, update_only)).await
    }
}

/// This file has the entry that the host had when it last left.
const ENTRY: &str = "entry.json";

fn host_directory(context: &Context<'_>, host: &HostId) -> PathBuf {
    context.directory.join("rke").join(host.as_str())
}

/// Returns the lines to put into the file, and the name and addresses that they must then have.
fn entry_for(
    context: &Context<'_>,
    workspace: &Workspace<'_>,
    params: &JoinParams,
) -> Result<(NodeEntryText, Entry)> {
    let name = params.node.as_str();
    let entry_text = match json_file::read(&host_directory(context, &params.host).join(ENTRY))? {
        Some(entry_text) => entry_text,
        None => {
            let peer = params.peer.as_ref().map(|peer| peer.as_str());
            (workspace.file.new_entry(peer, name, &params.address))
                .with_context(|| format!("cannot add {name} to {}", workspace.config()))?
        }
    };
    let mut entry = Entry { name: name.to_owned(), ..entry_text.entry.clone() };
    if params.address_changed {
        entry = entry.with_node_address(&params.address);
    }
    Ok((entry_text, entry))
}

/// Returns the file with the entry added, once rke has accepted it and reached the host.
async fn with_entry(
    workspace: &Workspace<'_>,
    entry_text: &NodeEntryText,
    entry: &Entry,
) -> Result<ClusterFile> {
    let edited = (workspace.file.put_in(entry_text, entry))
        .with_context(|| format!("cannot add {} to {}", entry.name, workspace.config()))?;
    workspace.check_addition(&edited, &entry.address).await?;
    Ok(edited)
}

/// Lists the first `most` items, and says how many more there are.
fn some_of(items: &[String], most: usize) -> String {
    match items.split_at_checked(most) {
        Some((named, rest)) if !rest.is_empty() => {
            format!("{} and {} more", named.join(", "), rest.len())
        }
        _ => items.join(", "),
    }
}

/// rke applies an entry's taints only long after the kubelet has registered. A kubelet adopts a
/// Node that bears its name, so this one is held from its first moment, and the taint is in no
/// file.
async fn create_held_node(context: &Context<'_>, params: &JoinParams) -> Result<()> {
    let (key, effect) = params.holding_taint.split_once(':').context("the taint has no effect")?;
    let node = serde_json::from_value(json!({
        "metadata": {"name": params.node},
        "spec": {"taints": [{"key": key, "effect": effect}]},
    }))?;
    match nodes(context).create(&PostParams::default(), &node).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        result => result.map(drop).with_context(|| format!("cannot create Node {}", params.node)),
    }
}
