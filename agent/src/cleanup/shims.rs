//! containerd's shims, which keep pods alive after their runtime has stopped, and what they leave under /run.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use nix::sys::signal::Signal;
use noderoll_proto::sha256;

use super::{CleanupScope, Leftover, Removal, containers};
use crate::host::files::{entries, file_name};
use crate::host::process::{self, Process};

const NAMESPACE: &str = "k8s.io";
const RUNC_STATE: &str = "/run/containerd/runc/k8s.io";
/// Docker's shims have their sockets here too.
const SOCKETS: &str = "/run/containerd/s";

pub fn is_shim(process: &Process) -> bool {
    process.name.starts_with("containerd-shim")
        && process.in_host_namespace()
        && process.flag("namespace").as_deref() == Some(NAMESPACE)
}

pub(super) fn scan() -> Result<Vec<Leftover>> {
    let shim = |Process { id, .. }| {
        Leftover::new("shim", format!("process {id}"), Removal::ProcessTree(id))
    };
    Ok(process::all()?.into_iter().filter(is_shim).map(shim).collect())
}

/// A socket is named by a hash of its runtime's address, its namespace and its pod's id.
/// The sockets come first, since those ids are known only from the directories.
pub(super) fn files(scope: &CleanupScope) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for address in containers::sockets(scope) {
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

/// Kills the descendants, or the root if it has none. The root must go last, so that the next scan still finds what a
/// child has forked meanwhile.
pub(super) fn kill_tree(root: i32) -> Result<()> {
    let processes = process::all()?;
    let mut family = vec![root];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        family.extend(processes.iter().filter(|it| it.parent == parent).map(|it| it.id));
        next += 1;
    }
    let targets = if family.len() > 1 { &family[1..] } else { &family[..] };
    for id in targets {
        process::signal(*id, Signal::SIGKILL);
    }
    Ok(())
}
