//! Exported files that are too large for one message, such as the program and its images. They are streamed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use noderoll_proto::v1::Artifact;
use parking_lot::Mutex;
use ring::digest;

use super::service::Service;
use crate::distribution::ArtifactSource;
use crate::host::files;

/// Matches the program and image archives, but not a `.txt` among the images, which only lists some to pull.
pub fn is_architecture_specific(service: &Service, path: &Path) -> bool {
    let is_a_list = path.extension().is_some_and(|end| end == "txt");
    path == service.unit.program() || path.starts_with(service.agent_path("images")) && !is_a_list
}

/// Hashes are cached, since every joining host's plan asks for them and the images may come to a gigabyte.
pub fn describe(path: &Path) -> Result<Artifact> {
    /// A file's device, inode and change time.
    type Version = (u64, u64, i64, i64);
    static HASHES: LazyLock<Mutex<HashMap<Version, String>>> = LazyLock::new(Mutex::default);
    let mut file = File::open(path)?;
    let about = file.metadata()?;
    let mut hashes = HASHES.lock();
    let version = (about.dev(), about.ino(), about.ctime(), about.ctime_nsec());
    if let Entry::Vacant(unknown) = hashes.entry(version) {
        let mut digest = digest::Context::new(&digest::SHA256);
        let mut buffer = vec![0; 1 << 16];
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

pub async fn fetch(source: &dyn ArtifactSource, artifact: &Artifact, path: &Path) -> Result<()> {
    files::make_parent(path)?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    let mut digest = digest::Context::new(&digest::SHA256);
    let mut chunks = source.fetch(&artifact.path).await?;
    while let Some(chunk) = chunks.try_next().await? {
        digest.update(&chunk);
        file.write_all(&chunk)?;
    }
    ensure!(hex::encode(digest.finish()) == artifact.sha256, "it arrived damaged");
    file.as_file().set_permissions(Permissions::from_mode(artifact.mode & 0o777))?;
    files::persist(file, path).await
}
