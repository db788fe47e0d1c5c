//! A pod's scheduling rules, and selectors, in the engine's terms.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use noderoll_engine::kube::{
    HostPort, NodeTerm, Operator, Placement, PodTerm, Requirement, Selector, Spread, Toleration,
};

/// Only what is required counts, and no preference.
pub(super) fn of(meta: &ObjectMeta, spec: &core::PodSpec) -> Placement {
    let affinity = spec.affinity.clone().unwrap_or_default();
    let terms = |terms: Option<Vec<core::PodAffinityTerm>>| {
        terms.into_iter().flatten().filter_map(|term| pod_term(meta, term)).collect()
    };
    let toleration = |toleration: core::Toleration| Toleration {
        key: toleration.key.unwrap_or_default(),
        value: (toleration.operator.as_deref() != Some("Exists"))
            .then(|| toleration.value.unwrap_or_default()),
        effect: toleration.effect.unwrap_or_default(),
    };
    let sidecars = spec.init_containers.iter().flatten().filter(|it| it.restart_policy.is_some());
    let ports = spec.containers.iter().chain(sidecars).flat_map(|it| it.ports.iter().flatten());
    let spreads = spec.topology_spread_constraints.iter().flatten();
    Placement {
        node_selector: spec.node_selector.clone().unwrap_or_default(),
        affinity: node_terms(
            affinity
                .node_affinity
                .and_then(|it| it.required_during_scheduling_ignored_during_execution),
        ),
        tolerations: spec.tolerations.iter().flatten().cloned().map(toleration).collect(),
        host_ports: ports.filter_map(host_port).collect(),
        pod_affinity: terms(
            affinity
                .pod_affinity
                .and_then(|it| it.required_during_scheduling_ignored_during_execution),
        ),
        anti_affinity: terms(
            affinity
                .pod_anti_affinity
                .and_then(|it| it.required_during_scheduling_ignored_during_execution),
        ),
        spread: spreads.filter_map(|it| spread(meta, it)).collect(),
    }
}

/// The API server has given each port of a pod on the host's network its `hostPort`.
fn host_port(port: &core::ContainerPort) -> Option<HostPort> {
    Some(HostPort {
        port: port.host_port.filter(|port| *port > 0)?,
        protocol: port.protocol.clone().unwrap_or_default(),
        address: port.host_ip.clone().filter(|address| !matches!(address.as_str(), "" | "0.0.0.0")),
    })
}

/// Namespaces' labels are not watched, so a selector of them is taken to match all.
fn pod_term(meta: &ObjectMeta, term: core::PodAffinityTerm) -> Option<PodTerm> {
    let namespaces = match (term.namespace_selector, term.namespaces) {
        (Some(_), _) => Vec::new(),
        (None, Some(named)) if !named.is_empty() => named,
        (None, _) => meta.namespace.iter().cloned().collect(),
    };
    Some(PodTerm { pods: selector(term.label_selector?), namespaces, topology: term.topology_key })
}

fn spread(meta: &ObjectMeta, rule: &core::TopologySpreadConstraint) -> Option<Spread> {
    let mut pods = selector(
        rule.label_selector.clone().filter(|_| rule.when_unsatisfiable == "DoNotSchedule")?,
    );
    let own = rule.match_label_keys.iter().flatten();
    let own = own.filter_map(|key| meta.labels.as_ref()?.get_key_value(key));
    pods.0
        .extend(own.map(|(key, value)| requirement(key.clone(), "In", Some(vec![value.clone()]))));
    let namespaces = meta.namespace.iter().cloned().collect();
    Some(Spread {
        term: PodTerm { pods, namespaces, topology: rule.topology_key.clone() },
        max_skew: rule.max_skew.try_into().ok()?,
        honors_taints: rule.node_taints_policy.as_deref() == Some("Honor"),
    })
}

pub(super) fn node_terms(selector: Option<core::NodeSelector>) -> Vec<NodeTerm> {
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

pub(super) fn selector(selector: LabelSelector) -> Selector {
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
