//! Writing a file so that a crash leaves either the old one or the whole new one.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Replaces `path` with `content`, synced to disk. Its directory must exist.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let write = || {
        let path = std::path::absolute(path)?;
        let directory = path.parent().unwrap_or(&path);
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        draft.write_all(content)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        File::open(directory)?.sync_all()
    };
    write().map_err(|cause| {
        io::Error::new(cause.kind(), format!("cannot write {}: {cause}", path.display()))
    })
}

/// Syncs a large temporary file without blocking the runtime, and renames it to `path`.
pub async fn persist(file: tempfile::NamedTempFile, path: &Path) -> anyhow::Result<()> {
    let sync = move || file.as_file().sync_all().map(|()| file);
    tokio::task::spawn_blocking(sync).await??.persist(path)?;
    Ok(())
}
