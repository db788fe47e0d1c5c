//! Programs and archives that no package owns. They come from the release's site, or through the coordinator.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use backon::{ExponentialBuilder, Retryable};
use futures::TryStreamExt;
use noderoll_proto::terminal::say;
use noderoll_proto::v1::agents_client::AgentsClient;
use noderoll_proto::v1::{FetchArtifactRequest, Release};
use tempfile::NamedTempFile;

use crate::connection;
use crate::distribution::upkeep::Part;
use crate::host::files::{self, unless_absent};
use crate::host::{selinux, state};
use crate::identity::HostIdentity;

/// This directory has one more for each version. A file is in there only if its checksum was right.
const DOWNLOADS: &str = "releases";

pub async fn download(release: &Release, part: &Part) -> Result<PathBuf> {
    let (name, directory) = (&part.name, state::path(DOWNLOADS).join(&release.version));
    let path = directory.join(name);
    if path.exists() {
        return Ok(path);
    }
    state::make_directory(&directory)?;
    if let Err(direct) = release.download(reqwest::Client::builder(), name, &directory).await {
        say(format!("asking the coordinator, since this host failed: {direct:#}"));
        // A coordinator that has just started does not yet know what the host is to have.
        let relayed =
            (|| relay(name, &directory)).retry(ExponentialBuilder::new().with_max_times(4)).await;
        relayed.context("neither the host nor the coordinator could download it; check `kubernetesVersion` and `releases.mirror`")?;
    }
    say(format!("downloaded {name} {}, and verified its checksum", release.version));
    Ok(path)
}

/// The coordinator has verified the file, and a stream that is cut short ends in an error.
async fn relay(name: &str, directory: &Path) -> Result<()> {
    let client = AgentsClient::new(HostIdentity::required()?.connect().await?.0);
    let mut chunks =
        connection::fetch(client, FetchArtifactRequest { path: name.into(), of_release: true })
            .await?;
    let mut draft = NamedTempFile::new_in(directory)?;
    while let Some(chunk) = chunks.try_next().await? {
        draft.write_all(&chunk)?;
    }
    files::persist(draft, &directory.join(name)).await
}

/// A running program cannot be written to, so the new one is renamed over it. A symlink is replaced, and its target left.
pub async fn install(release: &Release, part: &Part) -> Result<()> {
    let (path, version) = (&part.path, &release.version);
    if !part.version_arguments.is_empty() && part.has_version(path, version).await {
        return Ok(());
    }
    let downloaded = download(release, part).await?;
    // It has its own name from the start, since k3s goes by that.
    let beside = tempfile::tempdir_in(path.parent().unwrap_or(path));
    let beside = beside.with_context(|| format!("cannot replace {}", path.display()))?;
    let draft = beside.path().join(files::file_name(path));
    fs::copy(&downloaded, &draft)?;
    fs::set_permissions(&draft, fs::metadata(path)?.permissions())?;
    File::open(&draft)?.sync_all()?;
    if !part.has_version(&draft, version).await {
        forget()?;
        bail!(
            "the {} that was downloaded does not run here as {version}; check the mirror",
            part.name
        );
    }
    fs::rename(&draft, path)?;
    say(format!("replaced {}", path.display()));
    selinux::relabel([path.clone()].into_iter()).await
}

pub fn forget() -> Result<()> {
    let directory = state::path(DOWNLOADS);
    unless_absent(fs::remove_dir_all(&directory), &directory).map(drop)
}
