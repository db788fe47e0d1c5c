//! Which files are Kubernetes' own. Whatever is not named here stays.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::task::spawn_blocking;
use x509_parser::pem::Pem;

use super::cni::{self, CNI_CONFIG, CNI_STATE, PodNetworks};
use super::names::{KUBELET_CERTIFICATES, KUBELET_STATE};
use super::{CleanupScope, Leftover, Removal, mounts, network, shims, tree};
use crate::host::files::{canonical, entries, file_name};
use crate::host::state;
use crate::journal::Log;

const OWNED_DIRECTORIES: [&str; 16] = [
    "/run/calico",
    "/run/cilium",
    "/run/flannel",
    "/run/k3s",
    "/sys/fs/bpf/calico",
    "/sys/fs/bpf/cilium",
    "/var/lib/calico",
    "/var/lib/cilium",
    CNI_STATE,
    "/var/lib/cri-dockerd",
    "/var/lib/dockershim",
    "/var/lib/kube-router",
    "/var/lib/weave",
    "/var/log/calico",
    "/var/log/containers",
    "/var/log/pods",
];
const KUBEADM_STATE: [&str; 3] = ["config.yaml", "instance-config.yaml", "kubeadm-flags.env"];

pub fn is_kubelet_state(path: &Path) -> bool {
    let name = file_name(path);
    let by_kubeadm = || path.with_file_name("kubeadm-flags.env").exists();
    KUBELET_STATE.has(name) || KUBEADM_STATE.contains(&name) && by_kubeadm()
}

/// Lists the operator's files in the directories that Kubernetes shares with others, and the symlinks by which the
/// operator has put one of its directories elsewhere.
pub fn foreign_files(scope: &CleanupScope) -> Result<Vec<PathBuf>> {
    let kubelet_dir = canonical(&scope.kubelet_dir);
    let mut foreign = cni::foreign_config()?;
    foreign.extend(PodNetworks::read()?.foreign_state()?);
    let certificates = entries(kubelet_dir.join("pki"))?;
    foreign.extend(certificates.into_iter().filter(|path| !is_kubelets_certificate(path)));
    let kubelets = entries(&kubelet_dir)?.into_iter().filter(|path| is_kubelet_state(path));
    let owned = OWNED_DIRECTORIES.iter().map(PathBuf::from).chain(kubelets);
    foreign.extend(owned.filter(|path| path.is_symlink() && path.is_dir()));
    Ok(foreign)
}

pub fn kubelets_certificates(pki: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(pki)?.into_iter().filter(|path| is_kubelets_certificate(path)).collect())
}

/// The kubelet signs `kubelet.crt` itself, as `NAME-ca@TIME`, unless the operator has put one there.
fn is_kubelets_certificate(path: &Path) -> bool {
    let name = file_name(path);
    if !matches!(name, "kubelet.crt" | "kubelet.key") {
        return KUBELET_CERTIFICATES.has(name);
    }
    let is_self_signed = |pem: &[u8]| {
        let block = Pem::iter_from_buffer(pem).next()?.ok()?;
        let certificate = block.parse_x509().ok()?;
        Some(certificate.issuer().iter_common_name().next()?.as_str().ok()?.contains("-ca@"))
    };
    let is_alone = || {
        let others = entries(path.with_file_name("")).into_iter().flatten();
        others
            .filter(|other| other != path)
            .all(|other| KUBELET_CERTIFICATES.has(file_name(&other)))
    };
    // A power cut may leave half of the pair, or an empty file, and no kubelet starts with that.
    match fs::read(path.with_extension("crt")) {
        Ok(pem) => pem.is_empty() || is_self_signed(&pem) == Some(true),
        Err(_) => is_alone(),
    }
}

fn kept(scope: &CleanupScope) -> Result<Vec<PathBuf>> {
    Ok([scope.keep.clone(), foreign_files(scope)?].concat())
}

fn candidates(scope: &CleanupScope) -> Result<Vec<PathBuf>> {
    let mut paths = shims::files(scope)?;
    paths
        .extend(OWNED_DIRECTORIES.iter().map(PathBuf::from).chain(scope.to_delete.iter().cloned()));
    paths.extend(entries("/run/netns")?.into_iter().filter(|it| file_name(it).starts_with("cni-")));
    paths.extend(network::bpf_maps()?);
    if !Path::new(CNI_CONFIG).is_symlink() && !scope.keep.contains(&CNI_CONFIG.into()) {
        paths.extend(entries(CNI_CONFIG)?);
    }
    // The node's identity must go, wherever the operator keeps it.
    let pki = canonical(&scope.kubelet_dir).join("pki");
    if pki.is_symlink() {
        paths.extend(kubelets_certificates(&pki)?);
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
        let kept = kept(&scope)?;
        for path in candidates(&scope)? {
            if tree::has_deletable(&path, &kept)? {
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
        let copies = state::path(cni::COPIES);
        state::make_directory(&copies)?;
        fs::copy(path, copies.join(file_name(path)))?;
    }
    let path = path.to_owned();
    let keep = kept(scope)?;
    spawn_blocking(move || tree::delete(&path, &keep)).await?
}

/// Logs the mounts and files that were kept, and removes the kubelet's directory if it is empty.
pub(super) fn finish(scope: &CleanupScope, log: &Log) -> Result<()> {
    let owned: Vec<_> = candidates(scope)?.iter().map(|path| canonical(path)).collect();
    for mount in
        mounts::table()?.iter().filter(|mount| owned.iter().any(|path| mount.starts_with(path)))
    {
        log.say(format!("kept {}, with all that is in it: it is a mount", mount.display()));
    }
    for path in foreign_files(scope)? {
        log.say(format!("kept {}: nothing shows it to be Kubernetes' own", path.display()));
    }
    let _ = fs::remove_dir(&scope.kubelet_dir);
    Ok(())
}
