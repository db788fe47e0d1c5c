//! What the host had before a join wrote over it, so that a second attempt starts from the same as the first.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use noderoll_proto::sha256;
use serde::{Deserialize, Serialize};

use crate::host::disk::{self, Disk};
use crate::host::state;

pub const FILE: &str = "join-originals.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Originals(BTreeMap<PathBuf, Original>);

#[derive(Serialize, Deserialize)]
struct Original {
    /// The file's mode, and its content in hex. It is `None` if the host did not have the file.
    #[serde(rename = "before")]
    before: Option<(u32, String)>,
    /// The hash of what each attempt wrote. A file that matches none has been edited by the operator, and is left
    /// alone.
    #[serde(rename = "written")]
    written: Vec<Option<String>>,
}

impl Originals {
    pub fn load() -> Result<Self> {
        Ok(state::read(FILE)?.unwrap_or_default())
    }

    pub fn save(&self) -> Result<()> {
        state::write(FILE, self)
    }

    pub fn remove() -> Result<()> {
        state::remove(FILE)
    }

    /// Returns `now` without the changes of earlier attempts.
    pub fn undo(&self, now: &Disk) -> Result<Disk> {
        let mut disk = now.clone();
        for (path, original) in &self.0 {
            if !original.written.contains(&hash(now, path)?) {
                continue;
            }
            match &original.before {
                Some((mode, content)) => disk.put(disk::file(path, *mode, hex::decode(content)?)),
                None => disk.hide(path),
            }
        }
        Ok(disk)
    }

    /// Records that `now` is about to become `next`.
    pub fn record(&mut self, now: &Disk, next: &Disk) -> Result<()> {
        for path in next.changed() {
            let current = hash(now, path)?;
            let mut original = match self.0.remove(path) {
                Some(earlier) if earlier.written.contains(&current) => earlier,
                _ => Original {
                    before: now.read(path)?.map(|file| (file.mode, hex::encode(file.content))),
                    written: Vec::new(),
                },
            };
            original.written.push(hash(next, path)?);
            self.0.insert(path.to_owned(), original);
        }
        Ok(())
    }
}

fn hash(disk: &Disk, path: &Path) -> Result<Option<String>> {
    Ok(disk.read(path)?.map(|file| sha256(&file.content)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_attempts_wrote_is_undone_and_what_the_operator_has_fixed_stays() {
        let [edited, deleted, added, fixed] =
            ["/edited", "/deleted", "/added", "/fixed"].map(Path::new);
        let own = [edited, deleted, fixed].map(|path| disk::file(path, 0o600, "own"));
        let mut originals = Originals::default();
        let mut host = Disk::of(&own);
        for attempt in ["first", "second"] {
            let mut next = originals.undo(&host).unwrap();
            next.hide(deleted);
            for path in [edited, added, fixed] {
                next.put(disk::file(path, 0o644, attempt));
            }
            originals.record(&host, &next).unwrap();
            host = next;
        }
        host.put(disk::file(fixed, 0o600, "fixed"));

        let undone = originals.undo(&host).unwrap();
        let texts = [edited, deleted, added, fixed].map(|path| undone.text(path).unwrap());
        assert_eq!(
            texts.each_ref().map(Option::as_deref),
            [Some("own"), Some("own"), None, Some("fixed")]
        );
    }
}
