//! The agent's state directory. Each file that is read or written here is JSON, and is replaced atomically.
//!
//! A newer agent must be able to read these files, so every stored type names its keys explicitly, and `tests.rs` holds
//! the released form of each.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::files;

pub const DEFAULT_DIRECTORY: &str = "/var/lib/noderoll-agent";

const FORMAT_FILE: &str = "format.json";
/// Raise this when an older agent would misread the directory.
const FORMAT: u32 = 1;

static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

/// Sets the directory. It refuses one that a newer agent has written, before anything in it is touched.
pub fn init(directory: PathBuf) -> Result<()> {
    let directory = DIRECTORY.get_or_init(|| directory);
    // A user who may not enter the directory sees no file, and can still run the commands that need none.
    let format = if path(FORMAT_FILE).exists() { read(FORMAT_FILE)? } else { None };
    let format = format.unwrap_or(FORMAT);
    ensure!(
        format <= FORMAT,
        "a newer agent wrote {} (format {format}); run that version",
        directory.display()
    );
    Ok(())
}

pub fn write_format() -> Result<()> {
    write(FORMAT_FILE, &FORMAT)
}

/// Returns `None` if another process holds the lock. The lock lasts until the file is dropped.
pub fn lock(name: impl AsRef<Path>) -> Result<Option<File>> {
    let path = path(name);
    make_directory(path.parent().unwrap_or(&path))?;
    let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(None),
        locked => Ok(locked.map(|()| Some(file))?),
    }
}

pub fn path(name: impl AsRef<Path>) -> PathBuf {
    DIRECTORY.get_or_init(|| DEFAULT_DIRECTORY.into()).join(name)
}

pub fn read<T: DeserializeOwned>(name: impl AsRef<Path>) -> Result<Option<T>> {
    let path = path(name);
    let read = match fs::read(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))
}

pub fn write(name: impl AsRef<Path>, value: &impl Serialize) -> Result<()> {
    let path = path(name);
    make_directory(path.parent().unwrap_or(&path))?;
    Ok(noderoll_proto::files::replace(&path, &serde_json::to_vec_pretty(value)?, 0o600)?)
}

pub fn remove(name: impl AsRef<Path>) -> Result<()> {
    files::remove_file(&path(name))
}

/// Makes a private directory, and syncs its parents so that a power cut cannot lose it.
pub fn make_directory(path: &Path) -> Result<()> {
    if !path.is_dir() {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.with_context(|| format!("cannot make {}", path.display()))?;
        path.ancestors().skip(1).take(2).try_for_each(|above| File::open(above)?.sync_all())?;
    }
    Ok(())
}
