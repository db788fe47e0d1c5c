//! Other software with a stake in the nodes.

use super::{Check, Found, Scope, Severity};
use crate::NodeName;
use crate::kube::{Kind, Node, Snapshot};

/// These are recognized by a word in the name of their DaemonSet or Deployment.
const NODE_MANAGERS: [(&str, &str); 2] = [
    (
        "kured",
        "reboots nodes; `kubectl delete` it, or hold its lock, for the length of the rollout",
    ),
    ("system-upgrade-controller", "upgrades nodes; make sure that no Plan of its is pending"),
];

pub(super) fn in_cluster(snapshot: &Snapshot, first: &NodeName, found: &mut Found) {
    let kinds = [Kind::DaemonSet, Kind::Deployment];
    for (owner, _) in kinds.iter().flat_map(|kind| snapshot.workloads.of_kind(kind)) {
        let named = |tool: &str| format!("-{}-", owner.name.name).contains(&format!("-{tool}-"));
        if let Some((tool, remedy)) = NODE_MANAGERS.iter().find(|(tool, _)| named(tool)) {
            let message =
                format!("{owner} also manages nodes, and knows nothing of noderoll's leases");
            found.add(Severity::Warning, Check::OtherNodeManager, &owner.name, first, || {
                (message, format!("{tool} {remedy}"))
            });
        }
    }
}

pub(super) fn on_node(snapshot: &Snapshot, node: &Node, scope: &Scope<'_>, found: &mut Found) {
    // Rancher's custom nodes are Machines too, and leave through Rancher.
    if node.annotations.contains_key("cluster.x-k8s.io/machine")
        && !node.labels.contains_key("rke.cattle.io/machine")
    {
        found.add(Severity::Warning, Check::OtherNodeManager, &"cluster-api", &node.name, || {
            (
                "Cluster API manages these nodes, and may replace one that is out".into(),
                "pause its Cluster and MachineHealthChecks first".into(),
            )
        });
    }
    for pod in snapshot.pods.on(&node.name).filter(|pod| pod.serves_storage() && !scope.has_gate) {
        let namespace = &pod.name.namespace;
        found.add(Severity::Warning, Check::StorageWithoutGate, namespace, &node.name, || {
            let message = format!(
                "{namespace} keeps data on these nodes, and a Ready node does not show that its replicas are rebuilt"
            );
            let remedy = "add a `resource` gate on its health; see examples/gate-longhorn.yaml and examples/gate-ceph.yaml";
            (message, remedy.into())
        });
    }
}
