//! The files of a release, fetched once for the hosts that cannot reach its site.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderoll_engine::HostId;
use noderoll_proto::{sha256, v1};
use parking_lot::Mutex;
use prost::Message;

use crate::web;

/// A host gets files only of the release that it has been told to install.
pub struct ReleaseCache {
    directory: PathBuf,
    offers: Mutex<HashMap<HostId, v1::Release>>,
    /// Hosts that ask at once wait for the same download.
    downloading: tokio::sync::Mutex<()>,
}

impl ReleaseCache {
    pub fn new(data: &Path) -> Self {
        Self { directory: data.join("releases"), offers: Mutex::default(), downloading: ().into() }
    }

    pub fn offer(&self, host: &HostId, release: &v1::Release) {
        self.offers.lock().insert(host.clone(), release.clone());
    }

    /// Returns a copy whose checksum was right.
    pub async fn offered(&self, host: &HostId, file: &str) -> Result<PathBuf> {
        let release = self.offers.lock().get(host).cloned();
        let release = release.context("no release was offered to this host")?;
        ensure!(!file.contains('/'), "{file:?} is not the name of a file");
        let directory = self.directory.join(sha256(&release.encode_to_vec()));
        let _alone = self.downloading.lock().await;
        if !directory.join(file).is_file() {
            release.download(web::client(), file, &directory).await?;
        }
        Ok(directory.join(file))
    }

    /// Call this only when every run is over.
    pub fn clear(&self) -> Result<()> {
        self.offers.lock().clear();
        super::artifacts::remove(&self.directory)
    }
}
