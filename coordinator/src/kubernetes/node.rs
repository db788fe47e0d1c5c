//! Calls that concern one Node.

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::runtime::wait::await_condition;
use kube::{Api, Client};
use noderoll_engine::kube::{Assigned, ObjectName};
use noderoll_engine::node_patch::NodePatch;
use noderoll_engine::{NodeName, Uid};
use serde_json::json;

use super::{Cluster, Concise, convert, ignore_superseded};

/// A Node that has changed meanwhile is left as it is. Its new version is on its way to the engine.
pub async fn patch(client: Client, patch: &NodePatch) -> Result<()> {
    let NodePatch {
        node,
        uid,
        resource_version,
        unschedulable,
        labels,
        annotations,
        taints,
        assigned,
    } = patch;
    let mut body = json!({"metadata": {"uid": uid, "resourceVersion": resource_version, "labels": labels, "annotations": annotations}});
    if let Some(unschedulable) = unschedulable {
        body["spec"]["unschedulable"] = json!(unschedulable);
    }
    if let Some(taints) = taints {
        body["spec"]["taints"] = json!(taints);
    }
    if let Some(Assigned { provider_id, pod_cidrs }) = assigned {
        body["spec"]["providerID"] = json!(provider_id);
        body["spec"]["podCIDR"] = json!(pod_cidrs.iter().flatten().next());
        body["spec"]["podCIDRs"] = json!(pod_cidrs);
    }
    let nodes = Api::<Node>::all(client);
    let patched = nodes.patch(node.as_str(), &PatchParams::default(), &Patch::Merge(body)).await;
    ignore_superseded(patched).concise().with_context(|| format!("cannot change Node {node}"))
}

/// Returns when the kubelet next renews its Lease. No clocks are compared.
pub async fn next_heartbeat(client: Client, node: &NodeName) -> Result<()> {
    let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
    let renewed_at = |lease: Option<&Lease>| lease?.spec.as_ref()?.renew_time.clone();
    let before = renewed_at(leases.get_opt(node.as_str()).await.concise()?.as_ref());
    let is_newer =
        move |lease: Option<&Lease>| renewed_at(lease).is_some_and(|now| Some(now) != before);
    await_condition(leases, node.as_str(), is_newer).await.map(drop).concise()
}

/// Lists the Node's conditions that are bad, in Kubernetes' own words.
pub async fn bad_conditions(client: Client, node: &NodeName) -> Result<Vec<String>> {
    let node = Api::<Node>::all(client).get(node.as_str()).await.concise()?;
    let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
    let is_bad = |kind: &str, status: &str| match kind {
        "Ready" => status != "True",
        _ => (kind.ends_with("Pressure") || kind == "NetworkUnavailable") && status == "True",
    };
    let bad = conditions.into_iter().filter(|it| is_bad(&it.type_, &it.status));
    Ok(bad
        .map(|it| format!("{}={}: {}", it.type_, it.status, it.message.unwrap_or_default()))
        .collect())
}

/// Lists the pods on the Node that have a container which cannot start, each with the reason.
pub async fn stuck_pods(client: Client, node: &NodeName) -> Result<Vec<(ObjectName, String)>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let stuck = |pod: Pod| {
        let status = pod.status?;
        let containers = [status.init_container_statuses, status.container_statuses];
        let mut reasons =
            containers.into_iter().flatten().flatten().filter_map(|it| it.state?.waiting?.reason);
        let reason = reasons.find(|it| it != "ContainerCreating" && it != "PodInitializing")?;
        Some((convert::name(&pod.metadata), reason))
    };
    Ok(Api::<Pod>::all(client)
        .list(&on_node)
        .await
        .concise()?
        .into_iter()
        .filter_map(stuck)
        .collect())
}

/// The DaemonSet pods of a deleted Node linger for a minute, and still show Ready to a new Node of
/// that name.
pub async fn delete_daemon_pods(cluster: &Cluster, node: &NodeName) -> Result<()> {
    let client = cluster.client()?;
    let daemons: Vec<_> = cluster
        .view()
        .snapshot
        .pods
        .on(node)
        .filter(|pod| pod.is_daemon())
        .map(|pod| (pod.name.clone(), pod.uid.clone()))
        .collect();
    for (pod, uid) in daemons {
        delete_pod(client.clone(), &pod, &uid).await?;
    }
    Ok(())
}

/// It does not wait for the kubelet, so it is only for a pod that is known not to run.
pub async fn delete_pod(client: Client, pod: &ObjectName, uid: &Uid) -> Result<()> {
    let pods = Api::<Pod>::namespaced(client, &pod.namespace);
    let deleted = pods.delete(&pod.name, &delete_by_uid(uid).grace_period(0)).await;
    ignore_superseded(deleted).concise().with_context(|| format!("cannot delete pod {pod}"))
}

/// Returns options that delete the object with this UID, and no successor of the same name.
pub fn delete_by_uid(uid: &Uid) -> DeleteParams {
    DeleteParams::default()
        .preconditions(Preconditions { uid: Some(uid.to_string()), resource_version: None })
}
