//! SELinux.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::command::Command;

/// This file exists wherever SELinux is on, also if it is permissive.
pub const SELINUX_ENFORCES: &str = "/sys/fs/selinux/enforce";

/// A new file inherits its directory's label, which may keep systemd or the service from using it.
pub async fn relabel(paths: impl Iterator<Item = PathBuf>) -> Result<()> {
    if !Path::new(SELINUX_ENFORCES).exists() {
        return Ok(());
    }
    // The directories above them may be new too.
    let mut all: Vec<_> =
        paths.flat_map(|path| path.ancestors().map(Path::to_owned).collect::<Vec<_>>()).collect();
    all.sort();
    all.dedup();
    if !all.is_empty() {
        Command::new("restorecon").arg("-i").args(all).run().await?;
    }
    Ok(())
}
