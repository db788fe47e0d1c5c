//! rpm, which is beneath dnf and zypper.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use noderoll_proto::terminal::say;

use super::manager::{Versions, versions};
use crate::host::command::Command;

pub async fn installed() -> Result<Versions> {
    let query = Command::new("rpm").args([
        "--query",
        "--all",
        "--queryformat=%{NAME} %{VERSION}-%{RELEASE}\n",
    ]);
    Ok(versions(query.run().await?.lines().filter(|line| !line.starts_with("gpg-pubkey "))))
}

pub async fn owner(path: &Path) -> Result<Option<String>> {
    let query =
        Command::new("rpm").args(["--query", "--queryformat=%{NAME}\n", "--file"]).arg(path);
    let found = query.output().await?;
    Ok(found.stdout.lines().next().filter(|_| found.status.success()).map(str::to_owned))
}

/// rpm may exit with 0 although it could not open its database.
pub async fn check() -> Result<()> {
    let output = Command::new("rpm").args(["--query", "--all"]).output().await?;
    let error = output.stderr.lines().find(|line| line.starts_with("error:"));
    ensure!(
        output.status.success() && error.is_none(),
        "its package database is broken: rpm says {}; run `rpm --rebuilddb` on the host",
        error.unwrap_or(output.stderr.trim())
    );
    Ok(())
}

/// Runs an installation, and puts back each edited file that rpm has moved aside, as it does unless it is `noreplace`.
pub async fn keeping_configuration(install: impl Future<Output = Result<()>>) -> Result<()> {
    let began = Timestamp::now().as_second();
    let installed = install.await;
    let configuration =
        Command::new("rpm").args(["--query", "--all", "--configfiles"]).run().await?;
    for path in configuration.lines().filter(|line| line.starts_with('/')) {
        let [saved, new] = ["rpmsave", "rpmnew"].map(|end| PathBuf::from(format!("{path}.{end}")));
        // The kernel stamps files by a coarser clock, which may lag into the second before.
        if fs::symlink_metadata(&saved).is_ok_and(|file| file.ctime() + 1 >= began) {
            fs::rename(path, &new)?;
            fs::rename(&saved, path)?;
            say(format!("kept the host's own {path}; the package's is {}", new.display()));
        }
    }
    installed
}
