//! The cgroups that the kubelet made for pods, under either driver and either version.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Leftover, Removal};
use crate::system::{self, entries, file_name, unless_absent};

const ROOT: &str = "/sys/fs/cgroup";
const SLICE: &str = "kubepods.slice";

pub(super) fn scan() -> Result<Vec<Leftover>> {
    // Version 2 has one hierarchy. Version 1 has one for each controller, and links to some of them.
    let hierarchies = match Path::new(ROOT).join("cgroup.controllers").exists() {
        true => vec![ROOT.into()],
        false => subdirectories(Path::new(ROOT))?,
    };
    let tops = hierarchies.iter().flat_map(|it| ["kubepods", SLICE].map(|name| it.join(name)));
    let leftover = |path: PathBuf| Leftover {
        kind: "cgroup",
        name: path.display().to_string(),
        removal: Removal::Cgroup(path),
    };
    Ok(tops.filter(|path| path.is_dir()).map(leftover).collect())
}

pub(super) async fn remove(top: &Path) -> Result<()> {
    // systemd would make the cgroup of an active slice again.
    if file_name(top) == SLICE {
        system::systemctl(["stop", SLICE]).await?;
    }
    remove_tree(top)
}

/// A process that is still inside was a pod's, and has outlived its shim.
fn remove_tree(cgroup: &Path) -> Result<()> {
    subdirectories(cgroup)?.iter().try_for_each(|child| remove_tree(child))?;
    let members = unless_absent(fs::read_to_string(cgroup.join("cgroup.procs")), cgroup)?;
    // A process of another namespace is listed as 0, which as an argument would mean our own group.
    let ids = members.iter().flat_map(|it| it.lines()).filter_map(|id| id.parse::<i32>().ok());
    for id in ids.filter(|id| *id > 0) {
        let _ = kill(Pid::from_raw(id), Signal::SIGKILL);
    }
    let removed = unless_absent(fs::remove_dir(cgroup), cgroup);
    removed.map(drop).with_context(|| format!("{} is still in use", cgroup.display()))
}

fn subdirectories(path: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(path)?.into_iter().filter(|it| it.is_dir() && !it.is_symlink()).collect())
}
