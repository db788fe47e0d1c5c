//! The `upgradeKubernetes` step. The distribution says what to replace and in which order, and this replaces it.

mod plain_files;
mod repositories;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use noderoll_proto::terminal::say;
use noderoll_proto::v1;

use super::{Need, Step};
use crate::distribution::upkeep;
use crate::distribution::upkeep::{Installer, Part};
use crate::host::packages::{self, Names, Scope, Upgrade};

/// RKE2's packages need each other in the same version.
const RKE2_PACKAGES: [&str; 3] = ["rke2-common", "rke2-server", "rke2-agent"];

#[async_trait]
impl Step for v1::Upgrade {
    async fn preview(&self) -> Result<String> {
        let release = release(self)?;
        let parts = upkeep().await?.parts(&release.architecture).await?;
        let (packages, plain) = by_origin(&parts).await?;
        if !is_needed(self, &parts).await? {
            return Ok(format!("nothing, since it has {}", release.version));
        }
        let site = if release.mirror.is_empty() { "the official release" } else { "the mirror" };
        let plain: Vec<_> = plain.iter().map(|part| part.name.as_str()).collect();
        let sources = [
            (!packages.is_empty())
                .then(|| format!("the packages {}", Vec::from_iter(packages).join(", "))),
            (!plain.is_empty()).then(|| format!("{} from {site}", plain.join(", "))),
        ];
        let sources = sources.into_iter().flatten().collect::<Vec<_>>().join(", and with ");
        Ok(format!("from {} to {}, with {sources}", self.running, release.version))
    }

    async fn prepare(&self) -> Result<Need> {
        let (release, upkeep) = (release(self)?, upkeep().await?);
        let parts = upkeep.parts(&release.architecture).await?;
        if !is_needed(self, &parts).await? {
            say(format!("it has {} already", release.version));
            return Ok(Need::Unneeded);
        }
        let (names, plain) = by_origin(&parts).await?;
        for part in plain {
            plain_files::download(release, part).await?;
        }
        if !names.is_empty() {
            let manager = packages::manager()?;
            packages::await_lock(manager).await?;
            manager.check().await?;
            // Until its turn comes, the host's own updates must not find the next minor version.
            let covered = repositories::switch_privately(&self.running, &release.version).await?;
            let fetched = async {
                manager.refresh().await?;
                manager.download(&to_version(names, release)).await
            };
            let fetched = fetched.await;
            if covered.undo().await? {
                manager.refresh().await?;
            }
            fetched?;
        }
        upkeep.pull_images(&release.version).await?;
        Ok(Need::Needed)
    }

    async fn apply(&self) -> Result<()> {
        let (release, upkeep) = (release(self)?, upkeep().await?);
        if is_needed(self, &upkeep.parts(&release.architecture).await?).await? {
            upkeep.upgrade(self, self).await?;
            say(format!("upgraded from {} to {}", self.running, release.version));
        }
        plain_files::forget()
    }
}

#[async_trait]
impl Installer for v1::Upgrade {
    async fn install(&self, parts: &[Part]) -> Result<()> {
        let release = release(self)?;
        let (names, plain) = by_origin(parts).await?;
        for part in plain {
            plain_files::install(release, part).await?;
        }
        if !names.is_empty() {
            let manager = packages::manager()?;
            packages::recover(manager).await?;
            repositories::switch(&self.running, &release.version)?;
            manager.refresh().await?;
            packages::install(manager, &to_version(names, release)).await?;
        }
        for part in parts {
            ensure!(
                part.has_version(&part.path, &release.version).await,
                "{} is still not {}",
                part.path.display(),
                release.version
            );
        }
        Ok(())
    }
}

/// The version and the architecture become parts of paths and arguments, so they are checked here.
fn release(upgrade: &v1::Upgrade) -> Result<&v1::Release> {
    let release = upgrade.release.as_ref().context("the step names no release")?;
    let v1::Release { version, architecture, .. } = release;
    let is_plain =
        |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || b"+-._".contains(&it));
    ensure!(version.starts_with('v') && is_plain(version), "{version:?} is not a version");
    ensure!(is_plain(architecture), "{architecture:?} is not an architecture");
    Ok(release)
}

async fn is_needed(upgrade: &v1::Upgrade, parts: &[Part]) -> Result<bool> {
    let version = &release(upgrade)?.version;
    for part in parts {
        if !part.has_version(&part.path, version).await {
            return Ok(true);
        }
    }
    let has_no_node = upgrade.running.is_empty();
    Ok(!has_no_node && upgrade.running != *version || upkeep().await?.is_half_upgraded(version)?)
}

/// Returns the packages that own some of the parts, and the other parts.
async fn by_origin(parts: &[Part]) -> Result<(Names, Vec<&Part>)> {
    let (mut names, mut plain) = (Names::new(), Vec::new());
    for part in parts {
        let owner = match packages::manager() {
            Ok(manager) => manager.owner(&part.path).await?,
            Err(_) => None,
        };
        match owner {
            None => plain.push(part),
            Some(owner) if owner == part.name => _ = names.insert(owner),
            Some(owner) if RKE2_PACKAGES.contains(&owner.as_str()) => {
                let installed = packages::manager()?.installed().await?.into_keys();
                names.extend(installed.filter(|name| RKE2_PACKAGES.contains(&name.as_str())));
            }
            Some(owner) => bail!(
                "{} is from the package {owner}, which is not the distribution's own; upgrade it with a `packages` step or a hook",
                part.path.display()
            ),
        }
    }
    Ok((names, plain))
}

/// RKE2's packages have a tilde where its releases have a plus.
fn to_version(names: Names, release: &v1::Release) -> Upgrade {
    let version = Some(release.version.trim_start_matches('v').replace('+', "~"));
    Upgrade { scope: Scope::Named { names, version }, kept: Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_cannot_name_a_path_or_an_option() {
        let accepts = |version: &str, architecture: &str| {
            let (version, architecture) = (version.into(), architecture.into());
            let named = v1::Release { version, architecture, ..Default::default() };
            release(&v1::Upgrade { release: Some(named), ..Default::default() }).is_ok()
        };
        assert!(accepts("v1.34.3+k3s1", "amd64") && accepts("v1.35.0-rc.1", "arm64"));
        for version in ["", "..", "/etc/cron.d", "v1/../../..", "--force"] {
            assert!(!accepts(version, "amd64"), "{version}");
        }
        assert!(!accepts("v1.34.3", "../amd64"));
    }
}
