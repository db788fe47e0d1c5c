//! containerd's shims, which keep pods alive after their runtime has stopped, and what they leave under /run.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use noderoll_proto::sha256;
use tokio::time::{Instant, sleep};

use super::containers::GracePeriods;
use super::{CleanupScope, Leftover, Removal, containers};
use crate::host::files::{entries, file_name};
use crate::host::process::{self, Process};

const NAMESPACE: &str = "k8s.io";
const RUNC_STATE: &str = "/run/containerd/runc/k8s.io";
/// Docker's shims have their sockets here too.
const SOCKETS: &str = "/run/containerd/s";
/// This is Kubernetes' default. It applies to a container whose own is not known.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

fn is_shim(process: &Process) -> bool {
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

/// Needs no runtime. It asks each container to stop, and kills it at the end of its grace period or of `limit`.
pub async fn stop_containers(
    periods: &GracePeriods,
    limit: Duration,
    is_spared: impl Fn(&Process) -> bool,
) -> Result<()> {
    let grace = |container: &Process| {
        let cgroups = container.cgroups();
        let given = periods.iter().find(|(id, _)| cgroups.contains(id.as_str()));
        given.map_or(DEFAULT_GRACE, |(_, seconds)| Duration::from_secs(*seconds)).min(limit)
    };
    let began = Instant::now();
    first_processes(&is_spared)?.iter().for_each(|it| process::signal(it.id, Signal::SIGTERM));
    while let running @ [_, ..] = &first_processes(&is_spared)?[..]
        && began.elapsed() <= limit
    {
        let overdue = running.iter().filter(|container| began.elapsed() >= grace(container));
        overdue.for_each(|container| process::signal(container.id, Signal::SIGKILL));
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Returns the first process of each container. It leaves out a pod's `pause`, since the containers that share its
/// namespace would die with it.
fn first_processes(is_spared: impl Fn(&Process) -> bool) -> Result<Vec<Process>> {
    let mut processes = process::all()?;
    let shims: Vec<_> = processes.iter().filter(|it| is_shim(it)).map(|it| it.id).collect();
    processes.retain(|it| shims.contains(&it.parent) && it.name != "pause" && !is_spared(it));
    Ok(processes)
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
