//! containerd's shims, which keep pods alive after their runtime has stopped, and what they leave under /run.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use noderoll_proto::sha256;

use super::{Leftover, Removal, Site, containers};
use crate::system::{self, Process, entries, file_name};

const NAMESPACE: &str = "k8s.io";
const RUNC_STATE: &str = "/run/containerd/runc/k8s.io";
/// Docker's shims have their sockets here too.
const SOCKETS: &str = "/run/containerd/s";

pub fn is_shim(process: &Process) -> bool {
    process.name.starts_with("containerd-shim")
        && process.is_the_hosts_own()
        && process.flag("namespace").as_deref() == Some(NAMESPACE)
}

pub(super) fn scan() -> Result<Vec<Leftover>> {
    let shim = |process: Process| Leftover {
        kind: "shim",
        name: format!("process {}", process.id),
        removal: Removal::ProcessTree(process.id),
    };
    Ok(system::processes()?.into_iter().filter(is_shim).map(shim).collect())
}

/// A socket is named by a hash of its runtime's address, its namespace and its pod's id.
/// The sockets come first, since those ids are known only from the directories.
pub(super) fn files(site: &Site) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for address in containers::sockets(site) {
        let tasks = address.with_file_name("io.containerd.runtime.v2.task").join(NAMESPACE);
        let pods: BTreeSet<_> = entries(RUNC_STATE)?.into_iter().chain(entries(tasks)?).collect();
        for id in pods.iter().map(|pod| file_name(pod)) {
            let name = sha256(format!("{}/{NAMESPACE}/{id}", address.display()).as_bytes());
            paths.push(PathBuf::from(SOCKETS).join(name));
        }
    }
    paths.push(RUNC_STATE.into());
    Ok(paths)
}

/// The root goes last, so that what a child forks meanwhile is still found beneath it.
pub(super) fn kill_tree(root: i32) -> Result<()> {
    let (processes, mut family, mut next) = (system::processes()?, vec![root], 0);
    while let Some(&parent) = family.get(next) {
        family.extend(
            processes.iter().filter(|process| process.parent == parent).map(|process| process.id),
        );
        next += 1;
    }
    let doomed = if family.len() > 1 { &family[1..] } else { &family[..] };
    // One that has ended by itself is just as good.
    for id in doomed {
        let _ = kill(Pid::from_raw(*id), Signal::SIGKILL);
    }
    Ok(())
}
