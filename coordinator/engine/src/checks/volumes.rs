//! Data that lives on one node's own disks.

use std::collections::BTreeMap;
use std::path::Path;

use crate::NodeName;
use crate::kube::{Node, NodeTerm, Snapshot};

#[derive(Clone, Debug, PartialEq)]
pub struct LocalVolume {
    /// A PersistentVolume's name; `longhorn`; or, for a pod's own hostPath, the path.
    pub name: String,
    pub path: String,
    /// Only a node of this name can use it.
    pub pinned_to_name: bool,
    /// A pod that a drain would move is using it.
    pub in_use: bool,
}

pub fn local_volumes(snapshot: &Snapshot, name: &NodeName) -> Vec<LocalVolume> {
    snapshot.nodes.get(name).map(|node| local_volumes_of(snapshot, node)).unwrap_or_default()
}

/// The Node need not be in the snapshot any more.
pub(crate) fn local_volumes_of(snapshot: &Snapshot, node: &Node) -> Vec<LocalVolume> {
    let name = &node.name;
    let pods = || snapshot.pods.on(name).filter(|pod| !pod.is_daemon() && !pod.mirror);
    let mut by_path = BTreeMap::new();
    let mut add = |name: &str, path: &str, pinned_to_name, in_use| {
        by_path.entry(path.trim_end_matches('/').to_owned()).or_insert(LocalVolume {
            name: name.into(),
            path: path.into(),
            pinned_to_name,
            in_use,
        });
    };
    let used: Vec<_> =
        pods().flat_map(|pod| snapshot.volumes_of(pod)).map(|(name, _)| name).collect();
    for (name, volume) in snapshot.volumes.iter() {
        // A hostPath volume that names no node may have data on any of them.
        if let Some(path) =
            volume.path.as_ref().filter(|_| NodeTerm::any_matches(&volume.affinity, node))
        {
            add(
                name,
                path,
                volume.affinity.iter().any(NodeTerm::goes_by_name),
                used.contains(&name),
            );
        }
    }
    if snapshot.pods.on(name).any(|pod| pod.name.name.starts_with("longhorn-manager")) {
        add("longhorn", "/var/lib/longhorn", true, false);
    }
    for path in pods().flat_map(|pod| &pod.host_paths).filter(|path| holds_data(path)) {
        add(path, path, false, true);
    }
    by_path.into_values().collect()
}

/// Pods also mount the host's sockets, logs and Kubernetes' own directories, which are not theirs.
fn holds_data(path: &str) -> bool {
    let not_theirs = [
        "/etc",
        "/run",
        "/var/run",
        "/var/log",
        "/var/lib/kubelet",
        "/var/lib/cni",
        "/opt/cni",
        "/dev",
        "/proc",
        "/sys",
        "/usr",
        "/lib",
        "/boot",
    ];
    Path::new(path).parent().is_some()
        && !not_theirs.iter().any(|prefix| Path::new(path).starts_with(prefix))
}

/// A hostPath volume may name any directory, such as `/` or `/var/log`.
pub(crate) fn is_system_directory(path: &str) -> bool {
    let parts: Vec<_> = Path::new(path).iter().skip(1).filter_map(|part| part.to_str()).collect();
    parts.contains(&"..")
        || matches!(
            parts[..],
            [] | [_]
                | ["var" | "home", _]
                | ["etc" | "usr" | "boot" | "dev" | "proc" | "sys" | "run", ..]
        )
}
