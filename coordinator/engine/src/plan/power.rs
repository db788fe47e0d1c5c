//! Whose power a plan relies on, and what is wrong with that whatever the fence agent says.

use crate::finding::{Finding, refusal, warning};
use crate::lifecycle::{NodeOperation, Task};
use crate::power::{Reliance, Switch};
use crate::registry::CredentialSource;
use crate::spec::{ClusterSpec, Remedy, RolloutSpec, StepKind};
use crate::{ClusterName, HostId, NodeName, Observed, some_of};

/// A machine whose power the coordinator is to read.
pub struct PowerEntry {
    pub host: HostId,
    pub name: NodeName,
    pub switch: Switch,
    pub reliance: Reliance,
}

impl PowerEntry {
    /// `None` if the operation never uses the power, or its host has none.
    pub fn of(op: &NodeOperation, spec: &RolloutSpec, cluster: &ClusterSpec) -> Option<Self> {
        let switch = Switch::of(cluster, &op.host, &op.from.name)?;
        let of_task = |task: &Task| match (task, op.step_of(*task, spec).map(|step| &step.kind)) {
            (Task::ConfirmOff, _) => Some(Reliance::Proof),
            (Task::PowerOff, _) | (_, Some(StepKind::PowerCycle)) => Some(Reliance::Cut),
            (_, Some(StepKind::Reboot(_))) => Some(Reliance::Fallback),
            _ => None,
        };
        let reliance = op.tasks().iter().filter_map(of_task).max()?;
        Some(Self { host: op.host.clone(), name: op.from.name.clone(), switch, reliance })
    }
}

/// The host that a key of `power.hosts` stands for: by its id, its Node, or as a spare by its hostname.
fn host_named(key: &str, cluster: &ClusterName, observed: &Observed<'_>) -> Option<HostId> {
    let by_node = || Some(observed.host_of(cluster, observed.node(cluster, &key.into())?));
    let by_hostname = || {
        let mut named = observed.hosts.values().filter(|host| host.facts.hostname == key);
        named.find(|host| observed.node_of(&host.id).is_none()).map(|host| host.id.clone())
    };
    observed.hosts.get(key).map(|host| host.id.clone()).or_else(by_node).or_else(by_hostname)
}

pub fn power_entries(cluster: &ClusterName, observed: &Observed<'_>) -> Vec<PowerEntry> {
    let Some(spec) = observed.clusters.get(cluster).map(|view| view.spec) else {
        return Vec::new();
    };
    let entry = |key: &String| {
        let host = host_named(key, cluster, observed).unwrap_or_default();
        let name =
            observed.node_of(&host).map_or_else(|| key.into(), |(_, node)| node.name.clone());
        let switch = Switch::of(spec, &host, &key.into())?;
        Some(PowerEntry { host, name, switch, reliance: Reliance::Fallback })
    };
    spec.power.iter().flat_map(|power| power.hosts.keys()).filter_map(entry).collect()
}

/// What is probably a slip in a cluster's `power`.
pub fn power_advice(cluster: &ClusterName, observed: &Observed<'_>) -> Vec<Finding> {
    let Some(spec) = observed.clusters.get(cluster).map(|view| view.spec) else {
        return Vec::new();
    };
    let Some(power) = &spec.power else { return Vec::new() };
    let mut findings = Vec::new();
    let mut advise = |message: String, remedy: &str| {
        findings.push(warning("power", cluster, message, remedy));
    };
    let is_unknown = |key: &&String| host_named(key, cluster, observed).is_none();
    let unknown: Vec<_> = power.hosts.keys().filter(is_unknown).collect();
    if !unknown.is_empty() {
        let message = format!("these entries of `power.hosts` name no host: {}", some_of(&unknown));
        advise(message, "use a name or an id from `noderoll get hosts`");
    }
    let without = observed.members(cluster).filter(|(host, node)| {
        !host.hosts_coordinator && Switch::of(spec, &host.id, &node.name).is_none()
    });
    let without: Vec<_> = without.map(|(_, node)| &node.name).collect();
    if !without.is_empty() && spec.repair.allows(Remedy::PowerCycle) {
        let message = format!("repair cannot power-cycle these nodes: {}", some_of(&without));
        advise(message, "give each an entry under `power.hosts`");
    }
    if power.holds_a_secret() {
        let message = "a secret among the parameters of `power` is stored unencrypted".into();
        advise(message, "put it in a credential, and name that as `power.credential`");
    }
    findings
}

/// What rules out a `power` step.
pub(super) fn check(
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let mut steps = spec.steps.iter().chain(&spec.undo);
    if !op.has_steps(spec) || !steps.any(|step| step.kind == StepKind::PowerCycle) {
        return None;
    }
    let (cluster, name) = (&op.from.cluster, &op.from.name);
    if op.hosts_coordinator {
        let message = format!("the coordinator runs on {name}, and could not power it on again");
        let remedy = "leave it out, or move the coordinator first";
        return Some(refusal("coordinator-host", name, message, remedy));
    }
    let Some(switch) = observed.switch(cluster, &op.host, name) else {
        let message = format!("`power: Cycle` needs the power of {name}, which is not set up");
        let remedy = format!("have an admin add {name} to `power.hosts` of cluster {cluster}");
        return Some(refusal("power", name, message, remedy));
    };
    let credential = observed.registry.credentials.get(&switch.credential?)?;
    let takes_the_api_down = spec.allow_control_plane_downtime && op.roles.is_server();
    if takes_the_api_down && credential.source == CredentialSource::Secret(cluster.clone()) {
        let message = format!(
            "the credential for its power is a Secret of this cluster, which may be down while {name} is off"
        );
        let remedy =
            "keep it in a file on the coordinator; see --path in `noderoll credential set --help`";
        return Some(refusal("power", name, message, remedy));
    }
    None
}
