//! Snapshots of etcd, in the agent's own directory, which no cleaning touches.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use ring::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use tokio::task::spawn_blocking;

use super::{Empty, MaintenanceClient, Member, answer};
use crate::journal::Log;
use crate::{state, system};

const DIRECTORY: &str = "snapshots";
const KEPT: usize = 3;
const START_DEADLINE: Duration = Duration::from_secs(30);

impl Member {
    pub async fn save_snapshot(&self, log: &Log) -> Result<()> {
        let (directory, bytes) = (state::path(DIRECTORY), self.standing().await?.bytes);
        state::make_directory(&directory)?;
        // etcd's own data may be on the same disk, and must not be left without room.
        let disk = rustix::fs::statvfs(&directory)?;
        ensure!(
            disk.f_bavail * disk.f_frsize > 2 * bytes,
            "{} has no room for twice etcd's {} MiB; make some",
            directory.display(),
            bytes >> 20
        );

        let mut pieces =
            answer(START_DEADLINE, MaintenanceClient::new(self.0.clone()).snapshot(Empty {}))
                .await?;
        let (mut draft, mut seal) = (tempfile::NamedTempFile::new_in(&directory)?, Seal::new());
        while let Some(piece) = pieces.message().await.context("the snapshot broke off")? {
            seal.take(&piece.data);
            draft.write_all(&piece.data)?;
        }
        ensure!(seal.is_intact(), "the snapshot does not match its checksum");
        let path =
            directory.join(format!("etcd-{}.db", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
        spawn_blocking(move || draft.as_file().sync_all().map(|()| draft))
            .await??
            .persist(&path)?;
        std::fs::File::open(&directory)?.sync_all()?;
        log.say(format!("saved and verified {} on {}", path.display(), crate::facts::hostname()));

        let ours = system::entries(&directory)?
            .into_iter()
            .filter(|old| system::file_name(old).starts_with("etcd-") && *old != path);
        ours.rev().skip(KEPT - 1).try_for_each(|old| system::remove_file(&old))
    }
}

/// A snapshot ends with the SHA-256 of all that comes before.
struct Seal {
    digest: digest::Context,
    tail: Vec<u8>,
}

impl Seal {
    fn new() -> Self {
        Self { digest: digest::Context::new(&SHA256), tail: Vec::new() }
    }

    fn take(&mut self, data: &[u8]) {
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
            let mut seal = Seal::new();
            snapshot.chunks(7).for_each(|piece| seal.take(piece));
            seal.is_intact()
        };
        let mut snapshot = [&[1; 100], digest::digest(&SHA256, &[1; 100]).as_ref()].concat();
        assert!(is_intact(&snapshot) && !is_intact(&snapshot[..131]) && !is_intact(&[]));
        snapshot[50] = 0;
        assert!(!is_intact(&snapshot));
    }
}
