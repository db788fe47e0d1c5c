//! Reading, listing and writing the host's files.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use noderoll_proto::files::{persist, replace};

pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// A directory that does not exist has no entries.
pub fn entries(directory: impl AsRef<Path>) -> Result<BTreeSet<PathBuf>> {
    let read = || fs::read_dir(&directory)?.map(|entry| Ok(entry?.path())).collect();
    Ok(unless_absent(read(), directory.as_ref())?.unwrap_or_default())
}

/// Lists the regular files at or below `root`, which need not exist. It follows symlinks, but not in circles.
pub fn files_below(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut files = BTreeSet::new();
    let mut entered = BTreeSet::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        if path.is_file() {
            files.insert(path);
        } else if path.is_dir() && entered.insert(fs::canonicalize(&path)?) {
            pending.extend(entries(&path)?);
        }
    }
    Ok(files)
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Turns "no such file" into `None`, and adds the path to any other error.
pub fn unless_absent<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        result => result.map(Some).with_context(|| format!("cannot use {}", path.display())),
    }
}

pub fn remove_file(path: &Path) -> Result<()> {
    unless_absent(fs::remove_file(path), path).map(drop)
}

/// Resolves symlinks, as the mount table does. A path that does not exist is returned unchanged.
pub fn canonical(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

pub fn read_text(path: impl AsRef<Path>) -> Result<Option<String>> {
    unless_absent(fs::read_to_string(&path), path.as_ref())
}

/// Returns null if the file is missing or malformed.
pub fn read_yaml(path: impl AsRef<Path>) -> serde_json::Value {
    let text = fs::read_to_string(path).ok();
    text.and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default()
}

/// Replaces a file atomically. It writes through a symlink, since operators link their configuration to a checkout.
pub fn write(path: impl AsRef<Path>, mode: u32, content: impl AsRef<[u8]>) -> Result<()> {
    let path = canonical(path.as_ref());
    make_parent(&path)?;
    Ok(replace(&path, content.as_ref(), mode)?)
}

pub fn make_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).with_context(|| format!("cannot make {}", parent.display()))
}
