//! Snapshots of etcd, in the agent's own directory, where they outlast a `Rejoin`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use ring::digest::{self, SHA256, SHA256_OUTPUT_LEN};

use super::{Empty, Member, answer};
use crate::host::files::{self, entries, file_name};
use crate::host::{self, state};
use crate::journal::Log;

const DIRECTORY: &str = "snapshots";
const KEPT: usize = 3;
const START_DEADLINE: Duration = Duration::from_secs(30);

impl Member {
    pub async fn save_snapshot(&self, log: &Log) -> Result<()> {
        let directory = state::path(DIRECTORY);
        let bytes = self.status().await?.bytes;
        state::make_directory(&directory)?;
        // etcd's own data may be on the same disk, and must not be left without room.
        let disk = rustix::fs::statvfs(&directory)?;
        ensure!(
            disk.f_bavail * disk.f_frsize > 2 * bytes,
            "{} has no room for twice etcd's {} MiB; make some",
            directory.display(),
            bytes >> 20
        );

        let mut pieces = answer(START_DEADLINE, self.maintenance().snapshot(Empty {})).await?;
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        let mut checksum = Checksum::new();
        while let Some(piece) = pieces.message().await.context("the snapshot was interrupted")? {
            checksum.update(&piece.data);
            file.write_all(&piece.data)?;
        }
        ensure!(checksum.is_intact(), "the snapshot does not match its checksum");
        let path =
            directory.join(format!("etcd-{}.db", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
        files::persist(file, &path).await?;
        std::fs::File::open(&directory)?.sync_all()?;
        log.say(format!("saved and verified {} on {}", path.display(), host::hostname()));

        let ours = entries(&directory)?
            .into_iter()
            .filter(|old| file_name(old).starts_with("etcd-") && *old != path);
        ours.rev().skip(KEPT - 1).try_for_each(|old| files::remove_file(&old))
    }
}

/// They hold every Secret, so a host that leaves for good must not take them along.
pub fn delete_snapshots(log: &Log) -> Result<()> {
    for path in entries(state::path(DIRECTORY))? {
        // A snapshot that a power cut interrupted still has its temporary name.
        if ["etcd-", ".tmp"].iter().any(|start| file_name(&path).starts_with(start)) {
            files::remove_file(&path)?;
            log.say(format!("deleted the snapshot {}", path.display()));
        }
    }
    Ok(())
}

/// Verifies a snapshot, which ends with the SHA-256 of all that comes before.
struct Checksum {
    digest: digest::Context,
    tail: Vec<u8>,
}

impl Checksum {
    fn new() -> Self {
        Self { digest: digest::Context::new(&SHA256), tail: Vec::new() }
    }

    fn update(&mut self, data: &[u8]) {
        self.tail.extend(data);
        let body = self.tail.len().saturating_sub(SHA256_OUTPUT_LEN);
        self.digest.update(self.tail.drain(..body).as_slice());
    }

    fn is_intact(&self) -> bool {
        self.digest.clone().finish().as_ref() == self.tail
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_that_is_cut_short_or_altered_is_not_intact() {
        let is_intact = |snapshot: &[u8]| {
            let mut checksum = Checksum::new();
            snapshot.chunks(7).for_each(|piece| checksum.update(piece));
            checksum.is_intact()
        };
        let mut snapshot = [&[1; 100], digest::digest(&SHA256, &[1; 100]).as_ref()].concat();
        assert!(is_intact(&snapshot) && !is_intact(&snapshot[..131]) && !is_intact(&[]));
        snapshot[50] = 0;
        assert!(!is_intact(&snapshot));
    }
}
