//! Programs and images that one host lends to another, cached on the coordinator's disk.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use noderoll_engine::HostId;
use noderoll_proto::v1::{self, answer::Answer, question::About};
use parking_lot::Mutex;
use ring::digest;
use tokio::io::AsyncWriteExt;

use super::AgentSessions;

/// Files are named by their SHA-256. A host can fetch only those that were offered to it.
pub struct ArtifactCache {
    directory: PathBuf,
    agents: Arc<AgentSessions>,
    /// For each joining host, the host that lends to it and the files that it may fetch.
    offers: Mutex<HashMap<HostId, (HostId, Vec<v1::Artifact>)>>,
}

impl ArtifactCache {
    pub fn new(data: &Path, agents: Arc<AgentSessions>) -> Self {
        Self { directory: data.join("artifacts"), agents, offers: Mutex::default() }
    }

    pub fn offer(&self, joiner: &HostId, lender: &HostId, artifacts: Vec<v1::Artifact>) {
        self.offers.lock().insert(joiner.clone(), (lender.clone(), artifacts));
    }

    /// Returns the cached copy of a file that was offered to `joiner`.
    pub async fn offered(&self, joiner: &HostId, path: &str) -> Result<PathBuf> {
        let offer = self.offers.lock().get(joiner).and_then(|(lender, artifacts)| {
            Some((lender.clone(), artifacts.iter().find(|artifact| artifact.path == path)?.clone()))
        });
        let (lender, artifact) =
            offer.with_context(|| format!("{path} was not offered to this host"))?;
        self.fetch(&lender, &artifact).await
    }

    pub async fn fetch(&self, lender: &HostId, artifact: &v1::Artifact) -> Result<PathBuf> {
        let cached = self.directory.join(hex::encode(hex::decode(&artifact.sha256)?));
        if cached.is_file() {
            return Ok(cached);
        }
        tokio::fs::create_dir_all(&self.directory).await?;
        let (file, draft) = tempfile::NamedTempFile::new_in(&self.directory)?.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        let mut digest = digest::Context::new(&digest::SHA256);
        let mut offset = 0;
        while offset < artifact.size {
            let read = v1::ReadArtifact { path: artifact.path.clone(), offset };
            match self.agents.ask(lender, About::Artifact(read)).await? {
                Answer::Chunk(v1::Chunk { data }) if !data.is_empty() => {
                    digest.update(&data);
                    file.write_all(&data).await?;
                    offset += data.len() as u64;
                }
                _ => bail!("{} has become shorter on the host that has it", artifact.path),
            }
        }
        ensure!(
            hex::encode(digest.finish()) == artifact.sha256,
            "{} has changed on the host that has it",
            artifact.path
        );
        file.sync_all().await?;
        draft.persist(&cached)?;
        Ok(cached)
    }

    /// Call this only when no host is out of its cluster, since a returning host needs its files.
    pub fn clear(&self) -> Result<()> {
        self.offers.lock().clear();
        remove(&self.directory)
    }
}

pub(super) fn remove(directory: &Path) -> Result<()> {
    match std::fs::remove_dir_all(directory) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            Err(cause).with_context(|| format!("cannot empty {}", directory.display()))
        }
        _ => Ok(()),
    }
}
