//! dnf.

use std::path::Path;

use anyhow::{Result, ensure};
use async_trait::async_trait;

use super::manager::{Manager, Names, Scope, Upgrade, Versions, failure, has_live_pid_file};
use super::rpm;
use crate::host::command::Command;

/// With this dnf goes by the lists that it has, and still fetches packages.
const NO_REFRESH: &str = "--setopt=*.metadata_expire=-1";

pub struct Dnf;

#[async_trait]
impl Manager for Dnf {
    fn is_busy(&self) -> Result<bool> {
        has_live_pid_file(&[
            "/var/lib/dnf/rpmdb_lock.pid",
            "/var/cache/dnf/metadata_lock.pid",
            "/var/cache/dnf/download_lock.pid",
        ])
    }

    async fn installed(&self) -> Result<Versions> {
        rpm::installed().await
    }

    async fn owner(&self, path: &Path) -> Result<Option<String>> {
        rpm::owner(path).await
    }

    /// An upgrade that was cut short leaves both versions of a package.
    async fn check(&self) -> Result<()> {
        rpm::check().await?;
        let output =
            Command::new("dnf").args(["--quiet", "check", "--duplicates"]).output().await?;
        ensure!(
            output.status.success(),
            "its package database is broken: dnf says {}; run `dnf check` on the host",
            output.stdout.lines().chain(output.stderr.lines()).next().unwrap_or_default()
        );
        Ok(())
    }

    async fn refresh(&self) -> Result<()> {
        dnf(["makecache", "--refresh", "--setopt=*.skip_if_unavailable=false"]).await
    }

    async fn pending(&self, upgrade: &Upgrade) -> Result<Names> {
        let Some(arguments) = arguments(upgrade) else { return Ok(Names::new()) };
        let output = Command::new("dnf")
            .args(["--assumeno", "--cacheonly"])
            .args(arguments)
            .output()
            .await?;
        // dnf exits with 1 both when it is told no and when it fails.
        if !output.status.success() && !output.stdout.contains("Transaction Summary") {
            return failure("dnf", &output);
        }
        Ok(incoming(&output.stdout))
    }

    async fn download(&self, upgrade: &Upgrade) -> Result<()> {
        let Some(arguments) = arguments(upgrade) else { return Ok(()) };
        dnf(arguments.iter().map(String::as_str).chain([NO_REFRESH, "--downloadonly"])).await
    }

    async fn install(&self, upgrade: &Upgrade) -> Result<()> {
        let Some(arguments) = arguments(upgrade) else { return Ok(()) };
        rpm::keeping_configuration(dnf(arguments.into_iter().chain([NO_REFRESH.into()]))).await
    }
}

/// `None` if there is nothing to upgrade.
fn arguments(Upgrade { scope, kept }: &Upgrade) -> Option<Vec<String>> {
    let mut arguments = vec!["upgrade".to_owned()];
    match scope {
        // Without `--nobest`, an upgrade that needs a kept package would stop all the others.
        Scope::All => arguments.push("--nobest".into()),
        Scope::Security => arguments.extend(["--nobest".into(), "--security".into()]),
        Scope::Named { names, .. } if names.is_empty() => return None,
        // Kubernetes' own repository holds its packages by excluding them.
        Scope::Named { names, version } => {
            // This setting takes the place of any `--exclude`, so it has the kept packages too.
            let kept = kept.keys().cloned().collect::<Vec<_>>().join(",");
            arguments.push(format!("--setopt=excludepkgs={kept}"));
            let unheld = ["--best", "--setopt=*.excludepkgs=", "--disableplugin=versionlock"];
            arguments.extend(unheld.map(str::to_owned));
            let exact = version.as_ref().map(|it| format!("-{it}")).unwrap_or_default();
            arguments.extend(names.iter().map(|name| format!("{name}{exact}")));
        }
    }
    arguments.extend(kept.keys().map(|name| format!("--exclude={name}")));
    Some(arguments)
}

async fn dnf(arguments: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Result<()> {
    let output = Command::new("dnf").arg("--assumeyes").args(arguments).shown().output().await?;
    if output.status.success() { Ok(()) } else { failure("dnf", &output) }
}

/// Reads the names in a transaction's table. A heading starts in the first column, and a package in the second.
fn incoming(table: &str) -> Names {
    let (mut names, mut is_incoming) = (Names::new(), false);
    for line in table.lines() {
        match line.strip_prefix(' ').map(|row| row.split(' ').next().unwrap_or_default()) {
            None => is_incoming = line.starts_with("Upgrading") || line.starts_with("Installing"),
            Some(name) if is_incoming && !name.is_empty() => _ = names.insert(name.to_owned()),
            Some(_) => {}
        }
    }
    names
}
