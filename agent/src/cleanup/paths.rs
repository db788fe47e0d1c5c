//! Which files are Kubernetes' own. Whatever is not named here stays.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::{CleanupScope, Leftover, Removal, mounts, shims, tree};
use crate::host::files::{canonical, entries, file_name};
use crate::host::state;
use crate::journal::Log;

pub const CNI_CONFIG: &str = "/etc/cni/net.d";
const OWNED_DIRECTORIES: [&str; 16] = [
    "/run/calico",
    "/run/cilium",
    "/run/flannel",
    "/run/k3s",
    "/sys/fs/bpf/calico",
    "/sys/fs/bpf/cilium",
    "/var/lib/calico",
    "/var/lib/cilium",
    "/var/lib/cni",
    "/var/lib/cri-dockerd",
    "/var/lib/dockershim",
    "/var/lib/kube-router",
    "/var/lib/weave",
    "/var/log/calico",
    "/var/log/containers",
    "/var/log/pods",
];
/// Only these go from the kubelet's directory, since an operator may keep seccomp profiles or credentials there.
const KUBELET_STATE: [&str; 8] = [
    "checkpoints",
    "device-plugins",
    "image_manager",
    "pki",
    "plugins",
    "plugins_registry",
    "pod-resources",
    "pods",
];
const KUBEADM_STATE: [&str; 3] = ["config.yaml", "instance-config.yaml", "kubeadm-flags.env"];

pub fn is_kubelet_state(path: &Path) -> bool {
    let name = file_name(path);
    let by_kubeadm = || path.with_file_name("kubeadm-flags.env").exists();
    KUBELET_STATE.contains(&name)
        || name.ends_with("_state")
        || KUBEADM_STATE.contains(&name) && by_kubeadm()
}

fn candidates(scope: &CleanupScope) -> Result<Vec<PathBuf>> {
    let starting = |directory: &str, prefixes: &[&str]| {
        let mut paths = entries(directory)?;
        paths.retain(|path| prefixes.iter().any(|prefix| file_name(path).starts_with(prefix)));
        anyhow::Ok(paths)
    };
    let mut paths = shims::files(scope)?;
    paths
        .extend(OWNED_DIRECTORIES.iter().map(PathBuf::from).chain(scope.to_delete.iter().cloned()));
    paths.extend(starting("/run/netns", &["cni-"])?);
    paths.extend(starting("/sys/fs/bpf/tc/globals", &["cali_", "cilium_"])?);
    if !Path::new(CNI_CONFIG).is_symlink() && !scope.keep.contains(&CNI_CONFIG.into()) {
        paths.extend(entries(CNI_CONFIG)?.into_iter().filter(|path| {
            !["nerdctl", "podman"].iter().any(|tool| file_name(path).contains(tool))
        }));
    }
    if scope.kubelet_dir.join("kubeadm-flags.env").exists() {
        paths.extend(scope.kubelet_credentials.iter().cloned());
    }
    // kubeadm's files are recognized by `kubeadm-flags.env`, which sorts after them and so is deleted last.
    let kubelet_files = entries(canonical(&scope.kubelet_dir))?;
    paths.extend(kubelet_files.into_iter().filter(|path| is_kubelet_state(path)));
    let mut seen = BTreeSet::new();
    paths.retain(|path| seen.insert(path.clone()));
    Ok(paths)
}

pub(super) async fn scan(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let scope = scope.clone();
    let scan = move || {
        let mut found = Vec::new();
        for path in candidates(&scope)? {
            if tree::has_deletable(&path, &scope.keep)? {
                found.push(Leftover::at("files", path, Removal::Delete));
            }
        }
        Ok(found)
    };
    spawn_blocking(scan).await?
}

pub(super) async fn delete(path: &Path, scope: &CleanupScope) -> Result<()> {
    // A network plugin writes its configuration again, but a file may have been written by hand, so each is backed up.
    if path.parent() == Some(Path::new(CNI_CONFIG))
        && fs::symlink_metadata(path).is_ok_and(|file| file.is_file())
    {
        let copies = state::path("cni-config");
        state::make_directory(&copies)?;
        fs::copy(path, copies.join(file_name(path)))?;
    }
    let path = path.to_owned();
    let keep = scope.keep.clone();
    spawn_blocking(move || tree::delete(&path, &keep)).await?
}

/// Logs the mounts that were kept, and removes the kubelet's directory if it is empty.
pub(super) fn finish(scope: &CleanupScope, log: &Log) -> Result<()> {
    let owned: Vec<_> = candidates(scope)?.iter().map(|path| canonical(path)).collect();
    for mount in
        mounts::table()?.iter().filter(|mount| owned.iter().any(|path| mount.starts_with(path)))
    {
        log.say(format!("kept {}, with all that is in it: it is a mount", mount.display()));
    }
    let _ = fs::remove_dir(&scope.kubelet_dir);
    Ok(())
}
