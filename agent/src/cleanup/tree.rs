//! Deleting a tree by directory handles. It follows no symlink and enters no mount, not even a bind mount of the same filesystem.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, open, openat, unlinkat};
use rustix::io::Errno;

/// Each level holds two handles, and a process may have only 1024.
const DEEPEST: usize = 400;

struct Sweep {
    /// Left as they are, with all that is in them and the directories above them.
    spared: Vec<PathBuf>,
    deleting: bool,
}

/// What a tree came to.
#[derive(Clone, Copy, Default)]
struct Tally {
    deletable: bool,
    spared: bool,
}

/// Whether `delete` would delete anything.
pub fn has_deletable(path: &Path, keep: &[PathBuf]) -> Result<bool> {
    Ok(Sweep::new(keep, false)?.starting_at(path)?.deletable)
}

pub fn delete(path: &Path, keep: &[PathBuf]) -> Result<()> {
    Sweep::new(keep, true)?.starting_at(path).map(drop)
}

impl Sweep {
    /// The table keeps us from even touching a mount that hangs. Mount ids catch one that is made meanwhile.
    fn new(keep: &[PathBuf], deleting: bool) -> Result<Self> {
        let keep = keep.iter().flat_map(|path| [path.clone(), super::real(path)]);
        Ok(Self { spared: keep.chain(super::mounts::table()?).collect(), deleting })
    }

    fn starting_at(&self, path: &Path) -> Result<Tally> {
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .filter(|_| path.is_absolute())
            .with_context(|| format!("{} cannot be deleted", path.display()))?;
        let parent = super::real(parent);
        match open(&parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(Tally::default()),
            handle => {
                let handle = handle.with_context(|| format!("cannot open {}", parent.display()))?;
                self.visit(&handle, &mount_id(&handle)?, &parent.join(name), DEEPEST)
            }
        }
    }

    fn visit(&self, parent: &OwnedFd, mount: &str, path: &Path, levels: usize) -> Result<Tally> {
        let (name, cannot) =
            (path.file_name().unwrap_or_default(), || format!("cannot delete {}", path.display()));
        if self.spared.iter().any(|spared| spared == path) {
            return Ok(Tally { deletable: false, spared: true });
        }
        let (tally, flags) = match openat(
            parent,
            name,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            Err(Errno::NOENT) => return Ok(Tally::default()),
            Err(Errno::NOTDIR | Errno::LOOP) => (Tally::default(), AtFlags::empty()),
            Ok(handle) if mount_id(&handle)? != mount => {
                return Ok(Tally { deletable: false, spared: true });
            }
            handle => (
                self.inside(&handle.with_context(cannot)?, mount, path, levels)?,
                AtFlags::REMOVEDIR,
            ),
        };
        if self.deleting && !tally.spared {
            unlinkat(parent, name, flags)
                .or_else(|cause| if cause == Errno::NOENT { Ok(()) } else { Err(cause) })
                .with_context(cannot)?;
        }
        Ok(Tally { deletable: tally.deletable || !tally.spared, ..tally })
    }

    fn inside(
        &self,
        directory: &OwnedFd,
        mount: &str,
        path: &Path,
        levels: usize,
    ) -> Result<Tally> {
        ensure!(levels > 0, "a directory is nested more than {DEEPEST} deep; delete it by hand");
        let listing = openat(
            directory,
            ".",
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .and_then(Dir::new);
        let entries: Vec<_> = listing
            .and_then(|listing| listing.collect())
            .with_context(|| format!("cannot list {}", path.display()))?;
        let mut tally = Tally::default();
        for name in entries
            .iter()
            .map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()))
            .filter(|name| *name != "." && *name != "..")
        {
            let below = self.visit(directory, mount, &path.join(name), levels - 1)?;
            tally = Tally {
                deletable: tally.deletable || below.deletable,
                spared: tally.spared || below.spared,
            };
            if tally.deletable && !self.deleting {
                break;
            }
        }
        Ok(tally)
    }
}

/// Unlike a device number, it tells a bind mount from its source.
fn mount_id(handle: &OwnedFd) -> Result<String> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd()))?;
    info.lines()
        .find_map(|line| line.strip_prefix("mnt_id:"))
        .map(str::to_owned)
        .context("this kernel gives no mount ids")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_kept_volume_and_the_target_of_a_symlink_survive() {
        let top = tempfile::tempdir().unwrap();
        let at = |path: &str| top.path().join(path);
        for file in
            ["doomed/a b/file", "doomed/deep/volume/data", "doomed/deep/other", "outside/data"]
        {
            fs::create_dir_all(at(file).parent().unwrap()).unwrap();
            fs::write(at(file), file).unwrap();
        }
        symlink(at("outside"), at("doomed/link")).unwrap();
        let keep = [at("doomed/deep/volume/")];

        assert!(has_deletable(&at("doomed"), &keep).unwrap() && at("doomed/a b/file").exists());
        delete(&at("doomed"), &keep).unwrap();
        assert!(!has_deletable(&at("doomed"), &keep).unwrap());
        assert!(at("doomed/deep/volume/data").exists() && at("outside/data").exists());
        assert!(
            !at("doomed/a b").exists()
                && !at("doomed/deep/other").exists()
                && !at("doomed/link").exists()
        );
    }

    #[test]
    fn a_mount_that_the_table_did_not_show_is_not_entered() {
        let unaware = Sweep { spared: Vec::new(), deleting: false };
        let tally = unaware.starting_at(Path::new("/proc")).unwrap();
        assert!(tally.spared && !tally.deletable);
    }
}
