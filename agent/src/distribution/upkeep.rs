//! What a distribution does for a node that stays in its cluster: upgrades, and new certificates.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::Result;
use async_trait::async_trait;
use noderoll_proto::v1;

use crate::host::command::Command;

/// Each call runs inside a built-in step, prints to its output, and is safe to repeat.
#[async_trait]
pub trait Upkeep: Sync {
    /// Lists what an upgrade replaces. It fails if the upgrade could not work.
    async fn parts(&self, architecture: &str) -> Result<Vec<Part>>;

    /// Whether an upgrade was begun, by anyone, that has not reached everything.
    fn is_half_upgraded(&self, version: &str) -> Result<bool>;

    async fn pull_images(&self, _version: &str) -> Result<()> {
        Ok(())
    }

    async fn upgrade(&self, upgrade: &v1::Upgrade, installer: &dyn Installer) -> Result<()>;

    /// Lists each `HOST:PORT` that must serve a new certificate after a renewal. It fails if that could not work, and
    /// is empty if there is nothing to renew.
    async fn certified_endpoints(&self) -> Result<Vec<String>>;

    /// Also restarts what uses them.
    async fn renew_certificates(&self) -> Result<()>;
}

/// One file of the host that an upgrade replaces.
pub struct Part {
    pub path: PathBuf,
    /// Its name among the release's files.
    pub name: String,
    /// What makes it print its version. An archive of images has none.
    pub version_arguments: &'static [&'static str],
}

impl Part {
    /// Asks the program at `path`. An archive cannot say, and passes. Before 1.28, kubectl says it inside a struct.
    pub async fn has_version(&self, path: &Path, version: &str) -> bool {
        if self.version_arguments.is_empty() {
            return true;
        }
        let said = Command::new(path).args(self.version_arguments).run().await.unwrap_or_default();
        said.split(|it: char| it.is_whitespace() || it == '"').any(|word| word == version)
    }
}

/// Replaces parts the way that they were installed, from packages or as plain files.
#[async_trait]
pub trait Installer: Sync {
    async fn install(&self, parts: &[Part]) -> Result<()>;
}

/// Where this host reaches a program that listens on `bound`.
pub(super) fn local_endpoint(bound: Option<&str>, port: Option<&str>, default_port: u16) -> String {
    let bound = bound.and_then(|it| it.parse::<IpAddr>().ok()).filter(|it| !it.is_unspecified());
    let port = port.and_then(|it| it.parse().ok()).unwrap_or(default_port);
    SocketAddr::new(bound.unwrap_or([127, 0, 0, 1].into()), port).to_string()
}
