//! `scan` and `clean`: the cleaner, run by hand.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use noderoll_proto::Exit;
use noderoll_proto::terminal::{confirm, remark, say, say_json};
use serde_json::json;

use super::{Format, Output};
use crate::cleanup::{self, CleanupScope, Leftover};
use crate::distribution::leave;
use crate::journal::Log;

#[derive(Args)]
pub struct Clean {
    /// List what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// A local volume to keep, even though it is in one of Kubernetes' own directories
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
        if dry_run || found.is_empty() {
            return Ok(());
        }
        if !yes {
            require_consent(found, &scope, &output).await?;
        }
        cleanup::clean(&scope, &Log::default()).await
    }
}

/// A yes covers what was listed, and the host may have changed while the question stood.
async fn require_consent(
    mut shown: Vec<Leftover>,
    scope: &CleanupScope,
    output: &Output,
) -> Result<()> {
    while confirm("Remove all of this?")? {
        leave::require_kubelet_stopped().await?;
        let found = cleanup::scan(scope).await?;
        let was_shown =
            |new: &Leftover| shown.iter().any(|it| (it.kind, &it.name) == (new.kind, &new.name));
        if found.iter().all(was_shown) {
            return Ok(());
        }
        remark("There is more to remove by now:");
        list(&found, output)?;
        shown = found;
    }
    Err(Exit::Refused.because("nothing was removed; answer yes, or pass --yes"))
}

async fn scope(keep: Vec<PathBuf>) -> Result<CleanupScope> {
    if !nix::unistd::geteuid().is_root() {
        return Err(
            Exit::Refused.because("only root can see all that is on the host; run this as root")
        );
    }
    Ok(CleanupScope { keep, ..leave::scope().await? })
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
