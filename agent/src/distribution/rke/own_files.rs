//! `rke up` empties two directories in which operators keep files of their own, so those are copied and put back.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host::command::Command;
use crate::host::files::{entries, file_name, unless_absent};
use crate::host::{state, writeback};
use crate::journal::Log;

const COPIES: &str = "rke-own-files";
/// rke writes these in `/etc/kubernetes`, and they may hold the cluster's secrets.
const WRITTEN_BY_RKE: [&str; 6] = [
    ".tmp",
    "admission.yaml",
    "audit-policy.yaml",
    "cloud-config",
    "kube-api-authn-webhook.yaml",
    "ssl",
];

/// A second attempt adds to the copies of the first, since rke may have run in between.
pub async fn save(prefix: &Path) -> Result<()> {
    for (directory, copies) in places(prefix) {
        state::make_directory(&copies)?;
        for path in entries(&directory)? {
            let name = file_name(&path);
            if !WRITTEN_BY_RKE.contains(&name) && !name.ends_with(".rkestate") {
                copy(&path, &copies).await?;
            }
        }
    }
    writeback::flush().await
}

pub async fn put_back(prefix: &Path, log: &Log) -> Result<()> {
    for (directory, copies) in places(prefix) {
        for path in entries(&copies)? {
            log.say(format!("keeping {}", directory.join(file_name(&path)).display()));
            fs::create_dir_all(&directory)
                .with_context(|| format!("cannot make {}", directory.display()))?;
            copy(&path, &directory).await?;
        }
    }
    writeback::flush().await?;
    let copies = state::path(COPIES);
    unless_absent(fs::remove_dir_all(&copies), &copies).map(drop)
}

/// Lists each directory with the place of its copies.
fn places(prefix: &Path) -> [(PathBuf, PathBuf); 2] {
    [(prefix.join("etc/kubernetes"), "kubernetes"), ("/opt/cni".into(), "cni")]
        .map(|(directory, name)| (directory, state::path(COPIES).join(name)))
}

/// A program that is still running cannot be written to, and so is replaced.
async fn copy(path: &Path, directory: &Path) -> Result<()> {
    let options = ["--archive", "--remove-destination", "--target-directory"];
    Command::new("cp").args(options).args([directory, path]).run().await.map(drop)
}
