//! Small JSON files under the data directory, for what must outlast a restart of the coordinator.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let record = match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    record.with_context(|| format!("cannot read {}", path.display()))
}

pub fn write(path: &Path, record: &impl Serialize) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    Ok(noderoll_proto::files::replace(path, &serde_json::to_vec_pretty(record)?, 0o600)?)
}
