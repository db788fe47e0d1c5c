//! An in-memory overlay on the host's files, so that a change can be read back and checked before it is written.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use noderoll_proto::v1::File;

use crate::host::files::{self, entries, unless_absent};

/// This is the mode of any file that may hold a token.
pub const PRIVATE: u32 = 0o600;

#[derive(Clone)]
pub struct Disk {
    over_host: bool,
    /// A value of `None` hides the host's file.
    changes: BTreeMap<PathBuf, Option<File>>,
}

pub fn file(path: &Path, mode: u32, content: impl Into<Vec<u8>>) -> File {
    File { path: path.display().to_string(), mode, content: content.into(), link: String::new() }
}

impl Disk {
    pub fn host() -> Self {
        Self { over_host: true, changes: BTreeMap::new() }
    }

    pub fn of(files: &[File]) -> Self {
        let mut disk = Self { over_host: false, changes: BTreeMap::new() };
        files.iter().for_each(|file| disk.put(file.clone()));
        disk
    }

    pub fn is_over_host(&self) -> bool {
        self.over_host
    }

    pub fn put(&mut self, file: File) {
        self.changes.insert(PathBuf::from(&file.path), Some(file));
    }

    pub fn hide(&mut self, path: &Path) {
        self.changes.insert(path.to_owned(), None);
    }

    pub fn written(&self) -> impl Iterator<Item = &File> {
        self.changes.values().flatten()
    }

    pub fn hidden(&self) -> impl Iterator<Item = &Path> {
        self.changes.iter().filter(|(_, file)| file.is_none()).map(|(path, _)| path.as_path())
    }

    /// Returns the paths that are written or hidden.
    pub fn changed(&self) -> impl Iterator<Item = &Path> {
        self.changes.keys().map(PathBuf::as_path)
    }

    pub fn has(&self, path: &Path) -> bool {
        self.changes.get(path).map_or_else(|| self.over_host && path.exists(), Option::is_some)
    }

    pub fn read(&self, path: &Path) -> Result<Option<File>> {
        if self.changes.contains_key(path) || !self.over_host {
            return Ok(self.changes.get(path).cloned().flatten());
        }
        let read = || {
            let mode = fs::metadata(path)?.permissions().mode() & 0o777;
            Ok(file(path, mode, fs::read(path)?))
        };
        unless_absent(read(), path)
    }

    pub fn text(&self, path: &Path) -> Result<Option<String>> {
        let text = self.read(path)?.map(|file| String::from_utf8(file.content)).transpose();
        text.ok().with_context(|| format!("{} is not UTF-8; save it as such", path.display()))
    }

    /// Lists the files in a directory, without its subdirectories.
    pub fn list(&self, directory: &Path) -> Result<BTreeSet<PathBuf>> {
        let mut paths = if self.over_host { entries(directory)? } else { BTreeSet::new() };
        paths.retain(|path| !path.is_dir() && !self.changes.contains_key(path));
        let written = self.written().map(|file| PathBuf::from(&file.path));
        paths.extend(written.filter(|path| path.parent() == Some(directory)));
        Ok(paths)
    }
}

/// Writes a file to the host. One that was a symlink becomes one again if its target exists.
pub fn write(file: &File) -> Result<()> {
    let path = files::canonical(Path::new(&file.path));
    files::make_parent(&path)?;
    if !file.link.is_empty() && !path.exists() && path.with_file_name(&file.link).exists() {
        files::remove_file(&path)?;
        return symlink(&file.link, &path).with_context(|| format!("cannot link {}", file.path));
    }
    Ok(files::replace(&path, &file.content, file.mode & 0o777)?)
}
