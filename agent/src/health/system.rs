//! The host's facts, mounts, disks and configuration files. Reading them may block.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use noderoll_proto::v1::{DiskState, HostState, Installation};
use noderoll_proto::{printable, sha256};
use rustix::fs::{StatVfsMountFlags, statvfs};
use sysinfo::System;

use crate::cleanup;
use crate::distribution::kubelet;
use crate::host::{self, files};

const DATA_DIRS: [&str; 5] = [
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/docker",
    "/var/lib/rancher",
    "/var/lib/etcd",
];
/// Mounts come and go below these, as they do below the data directories.
const TRANSIENT: [&str; 6] = ["/dev", "/proc", "/run", "/snap", "/sys", "/tmp"];
const CONFIGURATION: [&str; 17] = [
    "/etc/cni/net.d",
    "/etc/containerd",
    "/etc/crio",
    "/etc/default/kubelet",
    "/etc/docker/daemon.json",
    "/etc/fstab",
    "/etc/hosts",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/manifests",
    "/etc/netplan",
    "/etc/rancher",
    "/etc/resolv.conf",
    "/etc/sysconfig/kubelet",
    "/etc/sysctl.d",
    "/etc/systemd/network",
    "/etc/systemd/system/kubelet.service",
    "/etc/systemd/system/kubelet.service.d",
];
const MOST_FILES: usize = 500;
const LARGEST_FILE: u64 = 1 << 20;

pub fn observe(installation: &Installation) -> HostState {
    let kubelet_dir = match installation.kubelet_dir.as_str() {
        "" => kubelet::DEFAULT_DIR,
        own => own,
    };
    HostState {
        facts: facts(installation),
        mounts: mounts(kubelet_dir),
        disks: disks(kubelet_dir),
        files: configuration(Path::new(kubelet_dir)),
        ..HostState::default()
    }
}

/// The engine knows some of these by name.
fn facts(installation: &Installation) -> BTreeMap<String, String> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let switch = |is_on| if is_on { "on" } else { "off" }.to_owned();
    let addresses: Vec<_> = host::network::addresses().iter().map(ToString::to_string).collect();
    let facts = [
        ("hostname", host::hostname()),
        ("addresses", addresses.join(", ")),
        ("OS", System::long_os_version().unwrap_or_default()),
        ("kernel", host::kernel()),
        ("Kubernetes version", installation.version.clone()),
        ("name in the kubelet's certificate", installation.node_name.clone()),
        ("swap", switch(read("/proc/swaps").lines().count() > 1)),
        ("IP forwarding", switch(read("/proc/sys/net/ipv4/ip_forward").trim() == "1")),
    ];
    let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
    known.map(|(name, value)| (name.to_owned(), value)).collect()
}

fn mounts(kubelet_dir: &str) -> Vec<String> {
    let busy = || TRANSIENT.iter().chain(&DATA_DIRS).chain([&kubelet_dir]).map(Path::new);
    let is_lasting = |point: &PathBuf| !busy().any(|top| point.starts_with(top) && top != point);
    let points = cleanup::mounts::table().unwrap_or_default().into_iter().filter(is_lasting);
    Vec::from_iter(points.map(|point| printable(&point.to_string_lossy())).collect::<BTreeSet<_>>())
}

/// Each file system is listed once, under the first of the node's directories that is on it.
fn disks(kubelet_dir: &str) -> Vec<DiskState> {
    let mut devices = BTreeSet::new();
    let paths = ["/", kubelet_dir, "/var/log"].into_iter().chain(DATA_DIRS);
    let disk = |path: &str| {
        let usage = statvfs(path).ok()?;
        let read_only = usage.f_flag.contains(StatVfsMountFlags::RDONLY);
        // A writable directory may be bound from a read-only root, on the same device.
        devices.insert((fs::metadata(path).ok()?.dev(), read_only)).then(|| DiskState {
            path: path.to_owned(),
            bytes: usage.f_blocks.saturating_mul(usage.f_frsize),
            free_bytes: usage.f_bavail.saturating_mul(usage.f_frsize),
            out_of_inodes: usage.f_files > 0 && usage.f_ffree == 0,
            read_only,
        })
    };
    paths.filter_map(disk).collect()
}

fn configuration(kubelet_dir: &Path) -> BTreeMap<String, String> {
    let own = ["config.yaml", "kubeadm-flags.env"].map(|name| kubelet_dir.join(name));
    let roots = own.into_iter().chain(CONFIGURATION.map(PathBuf::from));
    let paths = roots.flat_map(|root| files::files_below(&root).unwrap_or_default());
    let small = paths.filter(|path| path.metadata().is_ok_and(|file| file.len() <= LARGEST_FILE));
    let hashed =
        small.filter_map(|path| Some((path.display().to_string(), sha256(&fs::read(path).ok()?))));
    hashed.take(MOST_FILES).collect()
}
