//! The `packages` step: which of the host's packages to upgrade.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use noderoll_proto::terminal::say;
use noderoll_proto::v1;

use super::{Need, Step};
use crate::host::packages::{self, Manager, Names, Scope, Upgrade};
use crate::host::state;

/// This file says that the packages are downloaded, so that the step can do without its mirror.
const DOWNLOADED: &str = "packages-downloaded.json";
const NAMES_SHOWN: usize = 8;

#[async_trait]
impl Step for v1::Packages {
    async fn preview(&self) -> Result<String> {
        let manager = packages::manager()?;
        if manager.is_busy()? {
            return Ok("not known yet, since its package manager is busy".into());
        }
        manager.check().await?;
        let (upgrade, absent) = select(self, manager).await?;
        // A plan fetches no lists, and a host may never have had any.
        let summary = match manager.pending(&upgrade).await.unwrap_or_default() {
            none if none.is_empty() => {
                "no upgrade is known; it looks again before the drain".into()
            }
            names => format!("upgrades {}, and whatever is new by then", list(&names)),
        };
        Ok(if absent.is_empty() {
            summary
        } else {
            format!("{summary}; not installed: {}", list(&absent))
        })
    }

    async fn prepare(&self) -> Result<Need> {
        let manager = packages::manager()?;
        packages::await_lock(manager).await?;
        manager.check().await?;
        manager.refresh().await?;
        let (upgrade, _) = select(self, manager).await?;
        if manager.pending(&upgrade).await?.is_empty() {
            say("no package has an upgrade");
            return Ok(Need::Unneeded);
        }
        manager.download(&upgrade).await?;
        state::write(DOWNLOADED, &true)?;
        Ok(Need::Needed)
    }

    async fn apply(&self) -> Result<()> {
        let manager = packages::manager()?;
        packages::recover(manager).await?;
        // An earlier step may have added a repository.
        match manager.refresh().await {
            Err(cause) if state::path(DOWNLOADED).exists() => {
                say(format!("going on with what is downloaded: {cause:#}"))
            }
            refreshed => refreshed?,
        }
        let (upgrade, _) = select(self, manager).await?;
        let mut pending = manager.pending(&upgrade).await?;
        // zypper offers the other patches only once it has had its own.
        while !pending.is_empty() {
            packages::install(manager, &upgrade).await?;
            let left = manager.pending(&upgrade).await?;
            ensure!(left != pending, "the package manager has not upgraded {}", list(&left));
            pending = left;
        }
        state::remove(DOWNLOADED)
    }
}

/// Also returns the named packages that the host does not have.
async fn select(step: &v1::Packages, manager: &dyn Manager) -> Result<(Upgrade, Names)> {
    let mut installed = manager.installed().await?;
    let (named, absent): (Names, Names) =
        step.names.iter().cloned().partition(|name| installed.contains_key(name));
    installed.retain(|name, _| is_kubernetes(name) && !named.contains(name));
    let scope = match step {
        _ if !step.names.is_empty() => Scope::Named { names: named, version: None },
        _ if step.security_only => Scope::Security,
        _ => Scope::All,
    };
    Ok((Upgrade { scope, kept: installed }, absent))
}

/// Fedora and openSUSE put the minor version in the name, as in `kubernetes1.33-kubeadm`.
fn is_kubernetes(package: &str) -> bool {
    let family = package.split(['-', '.']).next().unwrap_or_default();
    matches!(
        family,
        "kubeadm" | "kubelet" | "kubectl" | "kubernetes" | "kubernetes1" | "k3s" | "rke2"
    ) || package.starts_with("cri-tools")
}

fn list(names: &Names) -> String {
    let shown = names.iter().take(NAMES_SHOWN).cloned().collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(NAMES_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
