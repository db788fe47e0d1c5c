//! Lent files that are too large to carry along: the program, images, and whatever else has grown big.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use noderoll_proto::v1::{Artifact, FetchArtifactRequest};
use parking_lot::Mutex;
use ring::digest;

use super::service::Service;
use crate::disk;
use crate::link::Agent;

/// Whether it is the program or an image archive. A `.txt` among the images only lists some to pull.
pub fn is_machine_code(service: &Service, path: &Path) -> bool {
    let is_a_list = path.extension().is_some_and(|end| end == "txt");
    path == service.unit.program() || path.starts_with(service.agent_path("images")) && !is_a_list
}

/// Each joining host's plan asks, and the images may come to a gigabyte, so a hash is worked out once.
pub fn describe(path: &Path) -> Result<Artifact> {
    /// Its device, its inode and when it last changed.
    type Version = (u64, u64, i64, i64);
    static HASHES: LazyLock<Mutex<HashMap<Version, String>>> = LazyLock::new(Mutex::default);
    let mut file = File::open(path)?;
    let (about, mut hashes) = (file.metadata()?, HASHES.lock());
    let version = (about.dev(), about.ino(), about.ctime(), about.ctime_nsec());
    if let Entry::Vacant(unknown) = hashes.entry(version) {
        let (mut digest, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 16]);
        while let length @ 1.. = file.read(&mut buffer)? {
            digest.update(&buffer[..length]);
        }
        unknown.insert(hex::encode(digest.finish()));
    }
    Ok(Artifact {
        path: path.display().to_string(),
        mode: about.mode() & 0o777,
        size: about.len(),
        sha256: hashes.get(&version).cloned().unwrap_or_default(),
    })
}

pub async fn fetch(agent: &Agent, artifact: &Artifact, path: &Path) -> Result<()> {
    disk::make_parent(path)?;
    let (mut draft, mut digest) = (
        tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?,
        digest::Context::new(&digest::SHA256),
    );
    let said = |status: tonic::Status| anyhow!("{}", status.message());
    let mut chunks = agent
        .dial()
        .await?
        .0
        .fetch_artifact(FetchArtifactRequest { path: artifact.path.clone() })
        .await
        .map_err(said)?
        .into_inner();
    while let Some(chunk) = chunks.message().await.map_err(said)? {
        digest.update(&chunk.data);
        draft.write_all(&chunk.data)?;
    }
    ensure!(hex::encode(digest.finish()) == artifact.sha256, "it arrived damaged");
    draft.as_file().set_permissions(Permissions::from_mode(artifact.mode & 0o777))?;
    let draft =
        tokio::task::spawn_blocking(move || draft.as_file().sync_all().map(|()| draft)).await??;
    draft.persist(path)?;
    Ok(())
}
