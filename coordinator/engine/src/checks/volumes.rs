//! Data that lives on one node's own disks.

use std::fmt;
use std::path::Path;

use crate::NodeName;
use crate::kube::{Node, NodeTerm, Operator, Requirement, Snapshot, Volume};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocalVolume {
    /// A PersistentVolume's name; `longhorn`; or, for a pod's own hostPath, the path.
    pub name: String,
    pub path: DataPath,
    /// It is a PersistentVolume that no other node can use.
    pub pinned_to_node: bool,
    /// Only a node of this name can use it.
    pub pinned_to_name: bool,
    /// The keys of the labels that would lead its pods to another node which had them.
    pub pinned_by: Vec<String>,
    /// A pod that a drain would move is using it.
    pub in_use: bool,
}

/// Where the data is on the host. A CSI driver, such as TopoLVM, keeps that to itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DataPath(Option<String>);

impl DataPath {
    pub fn known(&self) -> Option<&str> {
        self.0.as_deref()
    }

    pub fn is(&self, other: &str) -> bool {
        self.known().is_some_and(|path| Path::new(path) == Path::new(other))
    }
}

impl fmt::Display for DataPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.known().unwrap_or("its driver's storage"))
    }
}

pub fn local_volumes(snapshot: &Snapshot, name: &NodeName) -> Vec<LocalVolume> {
    snapshot.nodes.get(name).map(|node| local_volumes_of(snapshot, node)).unwrap_or_default()
}

/// The Node need not be in the snapshot any more.
pub(crate) fn local_volumes_of(snapshot: &Snapshot, node: &Node) -> Vec<LocalVolume> {
    let name = &node.name;
    let pods = || snapshot.pods.on(name).filter(|pod| !pod.is_daemon() && !pod.mirror);
    let used: Vec<_> =
        pods().flat_map(|pod| snapshot.volumes_of(pod)).map(|(name, _)| name).collect();
    let persistent = snapshot.volumes.iter().filter_map(|(name, volume)| {
        let local = persistent_volume(snapshot, node, volume)?;
        Some(LocalVolume { name: name.clone(), in_use: used.contains(&name), ..local })
    });
    let mut found: Vec<_> = persistent.collect();
    let directory = |name: &str, path: &str| LocalVolume {
        name: name.into(),
        path: DataPath(Some(path.into())),
        ..LocalVolume::default()
    };
    if snapshot.pods.on(name).any(|pod| pod.name.name.starts_with("longhorn-manager")) {
        found.push(LocalVolume {
            pinned_to_name: true,
            ..directory("longhorn", "/var/lib/longhorn")
        });
    }
    for path in pods().flat_map(|pod| &pod.host_paths).filter(|path| holds_data(path)) {
        if !found.iter().any(|volume| volume.path.is(path)) {
            found.push(LocalVolume { in_use: true, ..directory(path, path) });
        }
    }
    found.sort_by(|one, other| one.path.known().cmp(&other.path.known()));
    found
}

/// One with a path may have data on any node that it allows. Any other is local if it allows this node alone.
fn persistent_volume(snapshot: &Snapshot, node: &Node, volume: &Volume) -> Option<LocalVolume> {
    let requirements = || volume.affinity.iter().flat_map(|term| &term.labels.0);
    let is_its_name = |it: &Requirement| matches!(&it.operator, Operator::In(values) if values[..] == [node.name.as_str()]);
    let driver_names_it = || volume.path.is_none() && requirements().any(is_its_name);
    let allows = |node: &Node| NodeTerm::any_matches(&volume.affinity, node);
    // The driver's label is missing from a Node that was deleted, or has only just registered.
    if !allows(node) && !driver_names_it() {
        return None;
    }
    let pinned_to_node = !volume.affinity.is_empty() && !others(snapshot, node).any(allows);
    if volume.path.is_none() && !pinned_to_node {
        return None;
    }
    let keys = requirements().map(|it| &it.key);
    Some(LocalVolume {
        path: DataPath(volume.path.clone()),
        pinned_to_node,
        pinned_to_name: volume.affinity.iter().any(NodeTerm::goes_by_name) || driver_names_it(),
        pinned_by: if pinned_to_node { telling_labels(snapshot, node, keys) } else { Vec::new() },
        ..LocalVolume::default()
    })
}

/// Those of `keys` whose value no other node has; or all, if only together they single this node out.
fn telling_labels<'a>(
    snapshot: &Snapshot,
    node: &Node,
    keys: impl Iterator<Item = &'a String>,
) -> Vec<String> {
    let is_its_own = |key: &String| {
        others(snapshot, node).all(|other| other.labels.get(key) != node.labels.get(key))
    };
    let (own, shared): (Vec<_>, _) = keys.cloned().partition(is_its_own);
    if own.is_empty() { shared } else { own }
}

/// Its neighbours by name come first. They tend to share its zone, which ends a search at once.
fn others<'a>(snapshot: &'a Snapshot, node: &'a Node) -> impl Iterator<Item = &'a Node> {
    let after = snapshot.nodes.range::<NodeName, _>(&node.name..);
    let before = snapshot.nodes.range::<NodeName, _>(..&node.name);
    after.chain(before.rev()).map(|(_, other)| other).filter(|other| other.name != node.name)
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
