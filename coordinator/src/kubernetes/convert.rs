//! Kubernetes' objects in the engine's terms.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use noderoll_engine::drain::scratch;
use noderoll_engine::kube::{
    Assigned, Demand, DisruptionBudget, EmptyDir, Kind, Node, ObjectName, Owner, Pod, PodPhase,
    Resources, Surge, Taint, Volume, Workload,
};

use super::placement::{self, node_terms, selector};

/// This annotation names the node for whose drain a Deployment has extra replicas.
pub const SURGED_FOR: &str = "noderoll/surged-for";
/// These two have the count that it had, and the one that we gave it. Without them it went from one to two.
pub const SURGED_FROM: &str = "noderoll/surged-from";
pub const SURGED_TO: &str = "noderoll/surged-to";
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
        ("batch/v1", "CronJob") => Kind::CronJob,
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
    let assigned = Assigned { provider_id: spec.provider_id, pod_cidrs: spec.pod_cidrs };
    let assigned_by_hand = Assigned {
        provider_id: assigned
            .provider_id
            .clone()
            .filter(|_| is_set_by_hand(&metadata, "f:providerID")),
        pod_cidrs: assigned.pod_cidrs.clone().filter(|_| is_set_by_hand(&metadata, "f:podCIDR")),
    };
    Node {
        assigned,
        assigned_by_hand,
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

/// Whether a field of the Node's `spec` has a manager other than the programs that set it for each new Node.
fn is_set_by_hand(meta: &ObjectMeta, field: &str) -> bool {
    let managers = meta.managed_fields.iter().flatten();
    let mut managers = managers
        .filter(|it| it.fields_v1.as_ref().is_some_and(|all| all.0["f:spec"][field].is_object()));
    managers.any(|it| {
        let name = it.manager.as_deref().unwrap_or_default();
        !["controller", "kubelet", "hyperkube", "k3s", "rke2"]
            .iter()
            .any(|word| name.contains(word))
    })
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
    let empty_dir = |volume: &core::Volume| {
        let in_memory =
            volume.empty_dir.as_ref()?.medium.as_deref().is_some_and(|it| !it.is_empty());
        Some(EmptyDir { name: volume.name.clone(), in_memory })
    };
    let condition = |name| status.conditions.iter().flatten().find(|it| it.type_ == name);
    let containers = status.container_statuses.iter().flatten();
    let starts =
        containers.filter_map(|it| it.state.as_ref()?.running.as_ref()?.started_at.as_ref());
    let annotations = metadata.annotations.iter().flatten();
    let ours = annotations.filter(|(key, _)| key.starts_with(scratch::SAFE));
    Pod {
        controller: controller(&metadata),
        placement: placement::of(&metadata, &spec).into(),
        annotations: ours.map(|(key, value)| (key.clone(), value.clone())).collect(),
        unschedulable: condition("PodScheduled")
            .is_some_and(|it| it.reason.as_deref() == Some("Unschedulable")),
        started_at: starts.map(|time| time.0).min(),
        runs_once: spec.restart_policy.as_deref().is_some_and(|policy| policy != "Always"),
        uid: metadata.uid.unwrap_or_default().into(),
        labels: metadata.labels.unwrap_or_default().into(),
        node: spec.node_name.clone().map(Into::into),
        phase: match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => PodPhase::Finished,
            Some("Pending") | None => PodPhase::Pending,
            Some(_) => PodPhase::Running,
        },
        ready: condition("Ready").is_some_and(|it| it.status == "True"),
        due_to_end: metadata.deletion_timestamp.map(|time| time.0),
        finalizers: metadata.finalizers.unwrap_or_default(),
        mirror: metadata
            .annotations
            .is_some_and(|annotations| annotations.contains_key("kubernetes.io/config.mirror")),
        critical: matches!(
            spec.priority_class_name.as_deref(),
            Some("system-cluster-critical" | "system-node-critical")
        ),
        empty_dirs: volumes().filter_map(empty_dir).collect(),
        host_paths: volumes()
            .filter_map(|volume| Some(volume.host_path.as_ref()?.path.clone()))
            .collect(),
        claims: volumes().filter_map(claim).collect(),
        requests: requests(&spec).into(),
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

pub fn workload(
    meta: &ObjectMeta,
    replicas: Option<i32>,
    pods: Option<&core::PodSpec>,
) -> Workload {
    Workload {
        uid: meta.uid.clone().unwrap_or_default().into(),
        replicas: count(replicas),
        controller: controller(meta),
        node_name: pods.and_then(|pods| pods.node_name.as_deref()).map(Into::into),
        deleting: meta.deletion_timestamp.is_some(),
        surge: surge(meta),
        ..Workload::default()
    }
}

pub fn daemon_set(DaemonSet { metadata, spec, .. }: DaemonSet) -> Workload {
    let pods = spec.and_then(|spec| spec.template.spec).unwrap_or_default();
    Workload {
        placement: placement::of(&metadata, &pods),
        ..workload(&metadata, None, Some(&pods))
    }
}

pub fn stateful_set(StatefulSet { metadata, spec, .. }: StatefulSet) -> Workload {
    let spec = spec.unwrap_or_default();
    let is_ordered = spec.pod_management_policy.as_deref() != Some("Parallel");
    Workload { is_ordered, ..workload(&metadata, spec.replicas, spec.template.spec.as_ref()) }
}

pub fn job(Job { metadata, spec, status }: Job) -> Workload {
    let spec = spec.unwrap_or_default();
    // The first rule that matches an evicted pod decides whether it counts as a failure.
    let mut rules = spec.pod_failure_policy.iter().flat_map(|policy| &policy.rules);
    let on_eviction = rules.find(|rule| {
        rule.on_pod_conditions.iter().flatten().any(|it| it.type_ == "DisruptionTarget")
    });
    let failed = count(status.and_then(|status| status.failed));
    let has_no_retry_left = match on_eviction.map(|rule| rule.action.as_str()) {
        Some("Ignore") => false,
        Some("FailJob" | "FailIndex") => true,
        _ => spec.backoff_limit_per_index == Some(0) || failed >= count(spec.backoff_limit),
    };
    Workload { has_no_retry_left, ..workload(&metadata, None, spec.template.spec.as_ref()) }
}

pub fn deployment(Deployment { metadata, spec, status }: Deployment) -> Workload {
    let spec = spec.unwrap_or_default();
    let mut conditions = status.into_iter().flat_map(|it| it.conditions).flatten();
    Workload {
        recreates: spec.strategy.is_some_and(|it| it.type_.as_deref() == Some("Recreate")),
        cannot_create: conditions
            .any(|it| it.type_ == "ReplicaFailure" && it.reason.as_deref() == Some("FailedCreate")),
        ..workload(&metadata, spec.replicas, spec.template.spec.as_ref())
    }
}

fn surge(meta: &ObjectMeta) -> Option<Surge> {
    meta.labels.as_ref()?.get(SURGED)?;
    let annotations = meta.annotations.as_ref()?;
    let count = |key, default| annotations.get(key).map_or(Some(default), |it| it.parse().ok());
    Some(Surge {
        node: annotations.get(SURGED_FOR)?.into(),
        from: count(SURGED_FROM, 1)?,
        to: count(SURGED_TO, 2)?,
    })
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
        has_owner: metadata.owner_references.is_some_and(|owners| !owners.is_empty()),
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
    use serde_json::{Value, from_value, json};

    #[test]
    fn a_job_has_no_retry_left_unless_its_limit_or_its_policy_gives_one() {
        let on_eviction = |action| json!({"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]});
        let is_spent = |(limit, failed, policy): (u32, u32, Value)| {
            let spec = json!({"backoffLimit": limit, "podFailurePolicy": policy, "template": {}});
            super::job(from_value(json!({"spec": spec, "status": {"failed": failed}})).unwrap())
                .has_no_retry_left
        };
        let jobs = [
            (0, 0, Value::Null),
            (6, 5, Value::Null),
            (6, 6, Value::Null),
            (0, 0, on_eviction("Ignore")),
            (6, 0, on_eviction("FailJob")),
        ];
        assert_eq!(jobs.map(is_spent), [true, false, true, false, true]);
    }

    #[test]
    fn only_what_a_pod_requires_is_its_placement() {
        let term = json!({"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "zone"});
        let spread = |when| json!({"labelSelector": {}, "matchLabelKeys": ["hash"], "topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": when});
        let ports = json!([{"containerPort": 80}, {"containerPort": 443, "hostPort": 443, "hostIP": "0.0.0.0", "protocol": "TCP"}]);
        let spec = json!({
            "containers": [{"name": "a", "ports": ports}],
            "affinity": {
                "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]},
                "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]},
            },
            "topologySpreadConstraints": [spread("ScheduleAnyway"), spread("DoNotSchedule")],
        });
        let metadata = json!({"namespace": "shop", "labels": {"hash": "abc"}});
        let rules =
            super::pod(from_value(json!({"metadata": metadata, "spec": spec})).unwrap()).placement;
        let ([port], [wanted], [], [spread]) = (
            &rules.host_ports[..],
            &rules.pod_affinity[..],
            &rules.anti_affinity[..],
            &rules.spread[..],
        ) else {
            panic!("{rules:?}")
        };
        assert_eq!((port.port, &port.address), (443, &None));
        assert_eq!(
            (wanted.pods.to_string(), &wanted.namespaces[..]),
            ("app=db".into(), &["shop".to_owned()][..])
        );
        assert_eq!((spread.term.pods.to_string(), spread.max_skew), ("hash=abc".into(), 2));
    }

    #[test]
    fn quantities_in_every_notation() {
        let read = ["250m", "2", "1.5", "1k", "1Ki", "3Gi", "1e3", "5000000n", "1Zi", "much"]
            .map(super::thousandths);
        let meant = [250, 2000, 1500, 1_000_000, 1_024_000, 3000 << 30, 1_000_000, 5].map(Some);
        assert_eq!(read[..8], meant);
        assert_eq!(read[8..], [None, None]);
    }
}
