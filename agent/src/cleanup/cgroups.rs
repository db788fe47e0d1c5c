//! The cgroups that the kubelet made for pods, under either driver and either version.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::{Leftover, Removal};
use crate::host::files::{entries, file_name, unless_absent};
use crate::host::process;
use crate::host::systemd::systemctl;

const ROOT: &str = "/sys/fs/cgroup";
const SLICE: &str = "kubepods.slice";

pub(super) fn scan() -> Result<Vec<Leftover>> {
    // Version 2 has one hierarchy. Version 1 has one for each controller, and links to some of them.
    let is_version_2 = Path::new(ROOT).join("cgroup.controllers").exists();
    let hierarchies =
        if is_version_2 { vec![ROOT.into()] } else { subdirectories(Path::new(ROOT))? };
    let tops = hierarchies.iter().flat_map(|it| ["kubepods", SLICE].map(|name| it.join(name)));
    let leftover = |path| Leftover::at("cgroup", path, Removal::Cgroup);
    Ok(tops.filter(|path| path.is_dir()).map(leftover).collect())
}

pub(super) async fn remove(top: &Path) -> Result<()> {
    // systemd would make the cgroup of an active slice again.
    if file_name(top) == SLICE {
        systemctl(["stop", SLICE]).await?;
    }
    remove_tree(top)
}

/// Kills any process that is still inside, since it belonged to a pod and has outlived its shim.
fn remove_tree(cgroup: &Path) -> Result<()> {
    subdirectories(cgroup)?.iter().try_for_each(|child| remove_tree(child))?;
    let members = unless_absent(fs::read_to_string(cgroup.join("cgroup.procs")), cgroup)?;
    // A process in another PID namespace is listed as 0, and `kill(0)` would signal the agent's own process group.
    let ids = members.iter().flat_map(|it| it.lines()).filter_map(|id| id.parse::<i32>().ok());
    for id in ids.filter(|id| *id > 0) {
        process::signal(id, Signal::SIGKILL);
    }
    let removed = unless_absent(fs::remove_dir(cgroup), cgroup);
    removed.map(drop).with_context(|| format!("{} is still in use", cgroup.display()))
}

fn subdirectories(path: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(path)?.into_iter().filter(|it| it.is_dir() && !it.is_symlink()).collect())
}
