//! Kubernetes' objects in the engine's terms.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use noderoll_engine::NodeName;
use noderoll_engine::kube::{
    AntiAffinity, Demand, DisruptionBudget, Kind, Node, NodeTerm, ObjectName, Operator, Owner,
    Placement, Pod, PodPhase, Requirement, Resources, Selector, Taint, Toleration, Volume,
    Workload,
};

/// This annotation names the node for whose drain a Deployment has a second replica.
pub const SURGED_FOR: &str = "noderoll/surged-for";
/// The annotation counts only with this label, because Kubernetes copies annotations to the
/// ReplicaSet, and back at an undo.
pub const SURGED: &str = "noderoll/surged";

pub fn name(meta: &ObjectMeta) -> ObjectName {
    ObjectName::new(
        meta.namespace.clone().unwrap_or_default(),
        meta.name.clone().unwrap_or_default(),
    )
}

pub fn owner(api_version: &str, kind: &str, name: ObjectName) -> Owner {
    let kind = match (api_version, kind) {
        ("apps/v1", "DaemonSet") => Kind::DaemonSet,
        ("apps/v1", "Deployment") => Kind::Deployment,
        ("apps/v1", "ReplicaSet") => Kind::ReplicaSet,
        ("apps/v1", "StatefulSet") => Kind::StatefulSet,
        ("batch/v1", "Job") => Kind::Job,
        _ => Kind::Other(kind.to_owned()),
    };
    Owner { kind, name }
}

fn controller(meta: &ObjectMeta) -> Option<Owner> {
    let reference = meta
        .owner_references
        .iter()
        .flatten()
        .find(|reference| reference.controller == Some(true))?;
    Some(owner(&reference.api_version, &reference.kind, name(meta).sibling(&reference.name)))
}

pub fn node(core::Node { metadata, spec, status }: core::Node) -> Node {
    let spec = spec.unwrap_or_default();
    let status = status.unwrap_or_default();
    let ready = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "Ready")
        .map(|condition| condition.status.as_str());
    let unreachable =
        spec.taints.iter().flatten().filter(|taint| taint.key == "node.kubernetes.io/unreachable");
    let unreachable_since =
        unreachable.filter_map(|taint| Some(taint.time_added.as_ref()?.0)).min();
    let info = status.node_info.unwrap_or_default();
    let taint = |taint: core::Taint| Taint {
        key: taint.key,
        value: taint.value.unwrap_or_default(),
        effect: taint.effect,
        time_added: taint.time_added.map(|time| time.0),
    };
    Node {
        name: metadata.name.unwrap_or_default().into(),
        uid: metadata.uid.unwrap_or_default().into(),
        resource_version: metadata.resource_version.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        annotations: metadata.annotations.unwrap_or_default(),
        unreachable_since,
        taints: spec.taints.into_iter().flatten().map(taint).collect(),
        unschedulable: spec.unschedulable == Some(true),
        ready: ready == Some("True"),
        unreachable: ready == Some("Unknown"),
        machine_id: info.machine_id,
        boot_id: info.boot_id,
        kubelet_version: info.kubelet_version,
        addresses: status
            .addresses
            .into_iter()
            .flatten()
            .filter(|address| address.type_.ends_with("IP"))
            .map(|address| address.address)
            .collect(),
        allocatable: resources(status.allocatable.as_ref()).collect(),
        volumes_attached: status
            .volumes_attached
            .into_iter()
            .flatten()
            .map(|volume| volume.name)
            .collect(),
    }
}

pub fn pod(core::Pod { metadata, spec, status }: core::Pod) -> Pod {
    let spec = spec.unwrap_or_default();
    let status = status.unwrap_or_default();
    let name = name(&metadata);
    let volumes = || spec.volumes.iter().flatten();
    let claim = |volume: &core::Volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(claim), _) => Some(claim.claim_name.clone()),
        (None, ephemeral) => ephemeral.as_ref().map(|_| format!("{}-{}", name.name, volume.name)),
    };
    Pod {
        controller: controller(&metadata),
        uid: metadata.uid.unwrap_or_default().into(),
        labels: metadata.labels.unwrap_or_default().into(),
        node: spec.node_name.clone().map(Into::into),
        phase: match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => PodPhase::Finished,
            Some("Pending") | None => PodPhase::Pending,
            Some(_) => PodPhase::Running,
        },
        ready: status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        due_to_end: metadata.deletion_timestamp.map(|time| time.0),
        finalizers: metadata.finalizers.unwrap_or_default(),
        mirror: metadata
            .annotations
            .is_some_and(|annotations| annotations.contains_key("kubernetes.io/config.mirror")),
        critical: matches!(
            spec.priority_class_name.as_deref(),
            Some("system-cluster-critical" | "system-node-critical")
        ),
        has_empty_dir: volumes().any(|volume| volume.empty_dir.is_some()),
        host_paths: volumes()
            .filter_map(|volume| Some(volume.host_path.as_ref()?.path.clone()))
            .collect(),
        claims: volumes().filter_map(claim).collect(),
        requests: requests(&spec).into(),
        placement: placement(&spec).into(),
        name,
    }
}

/// Sidecars run beside the containers. Each other init container runs alone, before them.
fn requests(spec: &core::PodSpec) -> Resources {
    let of = |container: &core::Container| {
        resources(container.resources.as_ref().and_then(|all| all.requests.as_ref()))
            .collect::<Vec<_>>()
    };
    let (sidecars, first): (Vec<_>, Vec<_>) = spec
        .init_containers
        .iter()
        .flatten()
        .partition(|container| container.restart_policy.is_some());
    let mut total = Resources::from([("pods".to_owned(), 1000)]);
    for (resource, amount) in spec.containers.iter().chain(sidecars).flat_map(of) {
        *total.entry(resource).or_default() += amount;
    }
    for (resource, amount) in first.into_iter().flat_map(of) {
        let most = total.entry(resource).or_default();
        *most = amount.max(*most);
    }
    total
}

fn resources(
    quantities: Option<&BTreeMap<String, Quantity>>,
) -> impl Iterator<Item = (String, i128)> {
    quantities
        .into_iter()
        .flatten()
        .filter_map(|(resource, quantity)| Some((resource.clone(), thousandths(&quantity.0)?)))
}

fn thousandths(quantity: &str) -> Option<i128> {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let power = |prefixes: &str, prefix: &str| i32::try_from(prefixes.find(prefix)?).ok();
    let scale = match (&quantity[number.len()..], quantity.ends_with('i')) {
        ("", _) => 1.0,
        (suffix, true) => 1024_f64.powi(power(" KMGTPE", suffix.trim_end_matches('i'))?),
        (suffix, false) => 1000_f64.powi(power("num kMGTPE", suffix)? - 3),
    };
    Some((number.parse::<f64>().ok()? * scale * 1000.0).round() as i128)
}

fn placement(spec: &core::PodSpec) -> Placement {
    let affinity = spec.affinity.clone().unwrap_or_default();
    let rules = affinity
        .pod_anti_affinity
        .and_then(|anti| anti.required_during_scheduling_ignored_during_execution);
    let rule = |term: core::PodAffinityTerm| {
        Some(AntiAffinity { pods: selector(term.label_selector?), topology: term.topology_key })
    };
    let toleration = |toleration: core::Toleration| Toleration {
        key: toleration.key.unwrap_or_default(),
        value: (toleration.operator.as_deref() != Some("Exists"))
            .then(|| toleration.value.unwrap_or_default()),
        effect: toleration.effect.unwrap_or_default(),
    };
    Placement {
        node_selector: spec.node_selector.clone().unwrap_or_default(),
        affinity: node_terms(
            affinity
                .node_affinity
                .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution),
        ),
        tolerations: spec.tolerations.iter().flatten().cloned().map(toleration).collect(),
        anti_affinity: rules.into_iter().flatten().filter_map(rule).collect(),
    }
}

fn node_terms(selector: Option<core::NodeSelector>) -> Vec<NodeTerm> {
    let read = |expressions: Option<Vec<core::NodeSelectorRequirement>>| {
        expressions
            .into_iter()
            .flatten()
            .map(|expression| requirement(expression.key, &expression.operator, expression.values))
    };
    let term = |term: core::NodeSelectorTerm| NodeTerm {
        labels: Selector(read(term.match_expressions).collect()),
        name: read(term.match_fields).map(|requirement| requirement.operator).collect(),
    };
    selector.into_iter().flat_map(|selector| selector.node_selector_terms).map(term).collect()
}

fn selector(selector: LabelSelector) -> Selector {
    let equal = selector
        .match_labels
        .into_iter()
        .flatten()
        .map(|(key, value)| requirement(key, "In", Some(vec![value])));
    let other = selector
        .match_expressions
        .into_iter()
        .flatten()
        .map(|expression| requirement(expression.key, &expression.operator, expression.values));
    Selector(equal.chain(other).collect())
}

fn requirement(key: String, operator: &str, values: Option<Vec<String>>) -> Requirement {
    let values = values.unwrap_or_default();
    let operator = match (operator, values.first().and_then(|value| value.parse().ok())) {
        ("NotIn", _) => Operator::NotIn(values),
        ("Exists", _) => Operator::Exists,
        ("DoesNotExist", _) => Operator::DoesNotExist,
        ("Gt", Some(bound)) => Operator::Above(bound),
        ("Lt", Some(bound)) => Operator::Below(bound),
        _ => Operator::In(values),
    };
    Requirement { key, operator }
}

pub fn workload(
    meta: &ObjectMeta,
    replicas: Option<i32>,
    pods: Option<&core::PodSpec>,
) -> Workload {
    Workload {
        uid: meta.uid.clone().unwrap_or_default().into(),
        replicas: count(replicas),
        controller: controller(meta),
        placement: pods.map(placement).unwrap_or_default(),
        surged_for: surged_for(meta),
    }
}

pub fn surged_for(meta: &ObjectMeta) -> Option<NodeName> {
    meta.labels.as_ref()?.get(SURGED)?;
    meta.annotations.as_ref()?.get(SURGED_FOR).map(Into::into)
}

pub fn budget(
    PodDisruptionBudget { metadata, spec, status }: PodDisruptionBudget,
) -> DisruptionBudget {
    let spec = spec.unwrap_or_default();
    let status = status.unwrap_or_default();
    let number = |amount: &IntOrString| match amount {
        IntOrString::Int(pods) => count(Some(*pods)),
        IntOrString::String(share) => share.trim_end_matches('%').parse().unwrap_or_default(),
    };
    // The server refuses every eviction until the status has caught up with the spec.
    let is_current = status.observed_generation >= metadata.generation;
    DisruptionBudget {
        resource_version: metadata.resource_version.unwrap_or_default(),
        selector: spec.selector.map(selector),
        demand: match (&spec.min_available, &spec.max_unavailable) {
            (Some(pods @ IntOrString::Int(_)), _) => Demand::Available(number(pods)),
            (Some(share), _) => Demand::AvailablePercent(number(share)),
            (None, Some(amount)) => Demand::Unavailable { any: number(amount) > 0 },
            (None, None) => Demand::Nothing,
        },
        lets_unready_pods_go: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
        allowed: if is_current { count(status.disruptions_allowed) } else { 0 },
        healthy: count(status.current_healthy),
        needed: count(status.desired_healthy),
    }
}

pub fn volume(volume: core::PersistentVolume) -> Volume {
    let spec = volume.spec.unwrap_or_default();
    Volume {
        path: spec.local.map(|local| local.path).or(spec.host_path.map(|host| host.path)),
        affinity: node_terms(spec.node_affinity.and_then(|affinity| affinity.required)),
        claim: spec
            .claim_ref
            .and_then(|claim| Some(ObjectName::new(claim.namespace?, claim.name?))),
        single_writer: spec
            .access_modes
            .iter()
            .flatten()
            .all(|mode| mode.starts_with("ReadWriteOnce")),
    }
}

fn count(number: impl Into<Option<i32>>) -> usize {
    number.into().and_then(|number| number.try_into().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_in_every_notation() {
        let read = ["250m", "2", "1.5", "1k", "1Ki", "3Gi", "1e3", "5000000n", "1Zi", "much"]
            .map(super::thousandths);
        let meant = [250, 2000, 1500, 1_000_000, 1_024_000, 3000 << 30, 1_000_000, 5].map(Some);
        assert_eq!(read[..8], meant);
        assert_eq!(read[8..], [None, None]);
    }
}
