//! Deleting a tree by directory handles.
//!
//! The walk follows no symlink and enters no mount, not even a bind mount of the same filesystem.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, open, openat, unlinkat};
use rustix::io::Errno;

use crate::host::files::canonical;

/// Each level holds two handles, and a process may have only 1024.
const MAX_DEPTH: usize = 400;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

struct Walk {
    /// These paths stay, with all that is in them and the directories above them.
    kept: Vec<PathBuf>,
    deleting: bool,
}

/// Says whether a tree holds anything to delete, and anything that must stay.
#[derive(Clone, Copy, Default)]
struct Summary {
    deletable: bool,
    kept: bool,
}

pub fn has_deletable(path: &Path, keep: &[PathBuf]) -> Result<bool> {
    Ok(Walk::new(keep, false)?.starting_at(path)?.deletable)
}

pub fn delete(path: &Path, keep: &[PathBuf]) -> Result<()> {
    Walk::new(keep, true)?.starting_at(path).map(drop)
}

impl Walk {
    /// The mount table keeps the walk from even opening a mount, which might hang. Mount ids catch a mount that is made
    /// during the walk.
    fn new(keep: &[PathBuf], deleting: bool) -> Result<Self> {
        let keep = keep.iter().flat_map(|path| [path.clone(), canonical(path)]);
        Ok(Self { kept: keep.chain(super::mounts::table()?).collect(), deleting })
    }

    fn starting_at(&self, path: &Path) -> Result<Summary> {
        let (parent, name) = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if path.is_absolute() => (parent, name),
            _ => bail!("{} cannot be deleted", path.display()),
        };
        let parent = canonical(parent);
        match open(&parent, DIRECTORY | OFlags::PATH, Mode::empty()) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(Summary::default()),
            handle => {
                let handle = handle.with_context(|| format!("cannot open {}", parent.display()))?;
                self.visit(&handle, &mount_id(&handle)?, &parent.join(name), MAX_DEPTH)
            }
        }
    }

    fn visit(&self, parent: &OwnedFd, mount: &str, path: &Path, levels: usize) -> Result<Summary> {
        let name = path.file_name().unwrap_or_default();
        let cannot = || format!("cannot delete {}", path.display());
        if self.kept.iter().any(|kept| kept == path) {
            return Ok(Summary { deletable: false, kept: true });
        }
        let opened =
            openat(parent, name, DIRECTORY | OFlags::PATH | OFlags::NOFOLLOW, Mode::empty());
        let (summary, flags) = match opened {
            Err(Errno::NOENT) => return Ok(Summary::default()),
            Err(Errno::NOTDIR | Errno::LOOP) => (Summary::default(), AtFlags::empty()),
            Ok(handle) if mount_id(&handle)? != mount => {
                return Ok(Summary { deletable: false, kept: true });
            }
            handle => {
                let handle = handle.with_context(cannot)?;
                (self.inside(&handle, mount, path, levels)?, AtFlags::REMOVEDIR)
            }
        };
        if self.deleting && !summary.kept {
            unlinkat(parent, name, flags)
                .or_else(|cause| if cause == Errno::NOENT { Ok(()) } else { Err(cause) })
                .with_context(cannot)?;
        }
        Ok(Summary { deletable: summary.deletable || !summary.kept, ..summary })
    }

    fn inside(
        &self,
        directory: &OwnedFd,
        mount: &str,
        path: &Path,
        levels: usize,
    ) -> Result<Summary> {
        ensure!(levels > 0, "a directory is nested more than {MAX_DEPTH} deep; delete it by hand");
        let entries: Vec<_> = openat(directory, ".", DIRECTORY | OFlags::RDONLY, Mode::empty())
            .and_then(Dir::new)
            .and_then(|listing| listing.collect())
            .with_context(|| format!("cannot list {}", path.display()))?;
        let mut summary = Summary::default();
        let names = entries.iter().map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()));
        for name in names.filter(|name| *name != "." && *name != "..") {
            let below = self.visit(directory, mount, &path.join(name), levels - 1)?;
            summary.deletable |= below.deletable;
            summary.kept |= below.kept;
            if summary.deletable && !self.deleting {
                break;
            }
        }
        Ok(summary)
    }
}

/// Unlike a device number, a mount id tells a bind mount from its source.
fn mount_id(handle: &OwnedFd) -> Result<String> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    id.map(str::to_owned).context("this kernel gives no mount ids")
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
        for gone in ["doomed/a b", "doomed/deep/other", "doomed/link"] {
            assert!(!at(gone).exists(), "{gone}");
        }
    }

    #[test]
    fn a_mount_that_the_table_did_not_show_is_not_entered() {
        let unaware = Walk { kept: Vec::new(), deleting: false };
        let summary = unaware.starting_at(Path::new("/proc")).unwrap();
        assert!(summary.kept && !summary.deletable);
    }
}
