//! What apt, dnf and zypper have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, bail};
use async_trait::async_trait;
use noderoll_proto::terminal::remark;

use crate::host::command::Output;
use crate::host::files;

/// This file names the held packages while their holds may be off, so that those are put back after a power cut too.
pub(super) const HELD: &str = "packages-held.json";
/// A failure quotes this many of the program's last lines.
const LINES_QUOTED: usize = 3;

pub type Names = BTreeSet<String>;
/// The version of each package, by its name.
pub type Versions = BTreeMap<String, String>;

pub struct Upgrade {
    pub scope: Scope,
    /// These stay as they are, with whatever cannot be upgraded without them.
    pub kept: Versions,
}

pub enum Scope {
    All,
    Security,
    /// They are upgraded even if they are held, and stay held. `version` is without the package's own revision.
    Named {
        names: Names,
        version: Option<String>,
    },
}

/// No method asks a question, and each waits for the package lock.
#[async_trait]
pub trait Manager: Sync {
    fn is_busy(&self) -> Result<bool>;

    async fn installed(&self) -> Result<Versions>;

    /// The package that has this file, if any has.
    async fn owner(&self, path: &Path) -> Result<Option<String>>;

    /// Fails if the package database is broken.
    async fn check(&self) -> Result<()>;

    /// Mends what an installation that was cut short has left.
    async fn finish_interrupted(&self) -> Result<()> {
        Ok(())
    }

    /// Fetches the lists of packages, and fails if any repository is away.
    async fn refresh(&self) -> Result<()>;

    /// Lists what would be upgraded, by the lists that the host has. It changes nothing.
    async fn pending(&self, upgrade: &Upgrade) -> Result<Names>;

    async fn download(&self, upgrade: &Upgrade) -> Result<()>;

    /// Keeps the configuration files that were edited on this host.
    async fn install(&self, upgrade: &Upgrade) -> Result<()>;
}

/// Reads lines of a name, a space and a version. A kernel is installed in several versions at once.
pub(super) fn versions<'a>(lines: impl Iterator<Item = &'a str>) -> Versions {
    let mut versions = Versions::new();
    for (name, version) in lines.filter_map(|line| line.split_once(' ')).collect::<BTreeSet<_>>() {
        let all = versions.entry(name.to_owned()).or_default();
        *all = if all.is_empty() { version.to_owned() } else { format!("{all}, {version}") };
    }
    versions
}

/// Whether one of these files names a process that runs.
pub(super) fn has_live_pid_file(paths: &[&str]) -> Result<bool> {
    let is_live = |id: String| {
        id.trim().parse::<u32>().is_ok_and(|id| Path::new(&format!("/proc/{id}")).exists())
    };
    let ids = paths.iter().map(files::read_text).collect::<Result<Vec<_>>>()?;
    Ok(ids.into_iter().flatten().any(is_live))
}

/// Turns the output of a failed program into an error that quotes its last words.
pub(super) fn failure<T>(program: &str, output: &Output) -> Result<T> {
    let text = if output.stderr.trim().is_empty() { &output.stdout } else { &output.stderr };
    remark(text.trim_end());
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = &lines[lines.len().saturating_sub(LINES_QUOTED)..];
    bail!("{program} says: {} ({})", last.join(" "), output.status)
}
