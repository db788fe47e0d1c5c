//! Which files are Kubernetes' own. Whatever is not named here stays.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::{Leftover, Removal, Site, files, mounts, shims};
use crate::distribution::kubeadm;
use crate::journal::Log;
use crate::state;
use crate::system::{entries, file_name};

const CNI_CONFIG: &str = "/etc/cni/net.d";
const WHOLE: [&str; 16] = [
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
/// Beside these an operator may keep seccomp profiles, or a registry's credentials.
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

/// The path as the mount table would show it.
pub fn real(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

pub fn is_kubelet_state(path: &Path) -> bool {
    let name = file_name(path);
    let by_kubeadm = || path.with_file_name("kubeadm-flags.env").exists();
    KUBELET_STATE.contains(&name)
        || name.ends_with("_state")
        || KUBEADM_STATE.contains(&name) && by_kubeadm()
}

fn candidates(site: &Site) -> Result<Vec<PathBuf>> {
    let starting = |directory: &str, prefixes: &[&str]| {
        anyhow::Ok(
            entries(directory)?
                .into_iter()
                .filter(|path| prefixes.iter().any(|prefix| file_name(path).starts_with(prefix)))
                .collect::<Vec<_>>(),
        )
    };
    let mut paths = shims::files(site)?;
    paths.extend(WHOLE.iter().map(PathBuf::from).chain(site.doomed.iter().cloned()));
    paths.extend(starting("/run/netns", &["cni-"])?);
    paths.extend(starting("/sys/fs/bpf/tc/globals", &["cali_", "cilium_"])?);
    if !Path::new(CNI_CONFIG).is_symlink() && !site.keep.contains(&CNI_CONFIG.into()) {
        paths.extend(entries(CNI_CONFIG)?.into_iter().filter(|path| {
            !["nerdctl", "podman"].iter().any(|tool| file_name(path).contains(tool))
        }));
    }
    if !site.is_server && site.kubelet_dir.join("kubeadm-flags.env").exists() {
        paths.extend(kubeadm::IDENTITY.map(PathBuf::from));
    }
    // In name order kubeadm's flags, by which its other files are known, come after those.
    paths.extend(
        entries(real(&site.kubelet_dir))?.into_iter().filter(|path| is_kubelet_state(path)),
    );
    let mut seen = BTreeSet::new();
    paths.retain(|path| seen.insert(path.clone()));
    Ok(paths)
}

pub(super) async fn scan(site: &Site) -> Result<Vec<Leftover>> {
    let site = site.clone();
    let scan = move || {
        let mut found = Vec::new();
        for path in candidates(&site)? {
            if files::has_deletable(&path, &site.keep)? {
                found.push(Leftover {
                    kind: "files",
                    name: path.display().to_string(),
                    removal: Removal::Delete(path),
                });
            }
        }
        Ok(found)
    };
    spawn_blocking(scan).await?
}

pub(super) async fn delete(path: &Path, site: &Site) -> Result<()> {
    // A network plugin writes its own again, but one that was written by hand may stand beside it.
    if path.parent() == Some(Path::new(CNI_CONFIG))
        && fs::symlink_metadata(path).is_ok_and(|file| file.is_file())
    {
        let copies = state::path("cni-config");
        state::make_directory(&copies)?;
        fs::copy(path, copies.join(file_name(path)))?;
    }
    let (path, keep) = (path.to_owned(), site.keep.clone());
    spawn_blocking(move || files::delete(&path, &keep)).await?
}

/// Says what was spared, and removes the kubelet's directory if nothing is left in it.
pub(super) fn finish(site: &Site, log: &Log) -> Result<()> {
    let places: Vec<_> = candidates(site)?.iter().map(|path| real(path)).collect();
    for mount in
        mounts::table()?.iter().filter(|mount| places.iter().any(|place| mount.starts_with(place)))
    {
        log.say(format!("kept {}, with all that is in it: it is a mount", mount.display()));
    }
    let _ = fs::remove_dir(&site.kubelet_dir);
    Ok(())
}
