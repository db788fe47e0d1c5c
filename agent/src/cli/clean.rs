//! `scan` and `clean`: the cleaner, run by hand.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use noderoll_proto::Exit;
use noderoll_proto::terminal::{confirm, say, say_json};
use serde_json::json;

use super::{Format, Output};
use crate::cleanup::{self, Leftover};
use crate::distribution::leave;
use crate::journal::Log;

#[derive(Args)]
pub struct Clean {
    /// Only list it
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// A node-local volume to leave, if it lies in one of Kubernetes' own directories
    #[arg(long, value_name = "PATH")]
    keep: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn scan(output: Output) -> Result<()> {
    list(&cleanup::scan(&scope(Vec::new()).await?).await?, &output)
}

impl Clean {
    pub async fn run(self) -> Result<()> {
        let Self { dry_run, yes, keep, output } = self;
        let scope = scope(keep).await?;
        leave::require_kubelet_stopped().await?;
        let found = cleanup::scan(&scope).await?;
        list(&found, &output)?;
        if !dry_run && !found.is_empty() {
            if !yes && !confirm("Remove all of this?")? {
                return Err(Exit::Refused.because("nothing was removed; answer yes, or pass --yes"));
            }
            cleanup::clean(&scope, &Log::default()).await?;
        }
        Ok(())
    }
}

async fn scope(keep: Vec<PathBuf>) -> Result<cleanup::CleanupScope> {
    if !nix::unistd::geteuid().is_root() {
        return Err(
            Exit::Refused.because("only root can see all that is on the host; run this as root")
        );
    }
    Ok(cleanup::CleanupScope { keep, ..leave::scope().await? })
}

fn list(found: &[Leftover], output: &Output) -> Result<()> {
    match output.output {
        Format::Json => {
            let item = |leftover: &Leftover| json!({"kind": leftover.kind, "name": leftover.name});
            say_json(&found.iter().map(item).collect::<Vec<_>>())?
        }
        Format::Text if found.is_empty() => say("Nothing of Kubernetes' is left on this host."),
        Format::Text => found.iter().for_each(|leftover| say(leftover.to_string())),
    }
    Ok(())
}
