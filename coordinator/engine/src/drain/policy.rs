//! What an operator allows a drain to do.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::HumanDuration;
use crate::finding::Check;
use crate::kube::{ObjectName, Pod, Selector, Snapshot};

/// A `drain` section. What a rollout leaves out is taken from its Cluster's, or else has its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default, expecting = "a drain's settings")]
pub struct Settings {
    /// With `false` the pods stay, for a change that they outlive.
    pub enabled: Option<bool>,
    pub timeout: Option<HumanDuration>,
    /// By default, each pod's own.
    pub grace_period: Option<HumanDuration>,
    pub delete_empty_dir_data: Option<bool>,
    pub delete_unmanaged_pods: Option<bool>,
    pub undrainable_node_behavior: Option<Undrainable>,
    #[serde(deserialize_with = "crate::scalar::optional_count")]
    pub max_quarantined: Option<usize>,
    pub single_replica: Option<SingleReplica>,
    /// Starts a Deployment's replacements before its pods are evicted.
    pub surge: Option<bool>,
    /// Has the scheduler prefer nodes that the rollout is done with.
    pub steer_pods: Option<bool>,
    pub workloads: Vec<Rule>,
}

/// The settings in force.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub enabled: bool,
    pub timeout: HumanDuration,
    pub grace_period: Option<HumanDuration>,
    pub delete_empty_dir_data: bool,
    pub delete_unmanaged_pods: bool,
    pub undrainable_node_behavior: Undrainable,
    pub max_quarantined: usize,
    pub single_replica: SingleReplica,
    pub surge: bool,
    pub steer_pods: bool,
    pub workloads: Vec<Rule>,
    pub waived: BTreeSet<(Check, String)>,
    pub kubectl: KubectlFlags,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            enabled: true,
            timeout: HumanDuration::minutes(20),
            grace_period: None,
            delete_empty_dir_data: false,
            delete_unmanaged_pods: false,
            undrainable_node_behavior: Undrainable::default(),
            max_quarantined: 1,
            single_replica: SingleReplica::default(),
            surge: false,
            // The scheduler weighs a taint above any preference, so steering costs workloads their soft spread.
            steer_pods: false,
            workloads: Vec::new(),
            waived: BTreeSet::new(),
            kubectl: KubectlFlags::default(),
        }
    }
}

impl Settings {
    /// These settings, and `below` for the rest. A rule replaces one of the same name.
    pub fn over(&self, mut below: Policy) -> Policy {
        below.workloads.retain(|rule| self.workloads.iter().all(|own| own.name != rule.name));
        below.workloads.extend(self.workloads.iter().cloned());
        Policy {
            enabled: self.enabled.unwrap_or(below.enabled),
            surge: self.surge.unwrap_or(below.surge),
            timeout: self.timeout.unwrap_or(below.timeout),
            grace_period: self.grace_period.or(below.grace_period),
            delete_empty_dir_data: self
                .delete_empty_dir_data
                .unwrap_or(below.delete_empty_dir_data),
            delete_unmanaged_pods: self
                .delete_unmanaged_pods
                .unwrap_or(below.delete_unmanaged_pods),
            undrainable_node_behavior: self
                .undrainable_node_behavior
                .unwrap_or(below.undrainable_node_behavior),
            max_quarantined: self.max_quarantined.unwrap_or(below.max_quarantined),
            single_replica: self.single_replica.unwrap_or(below.single_replica),
            steer_pods: self.steer_pods.unwrap_or(below.steer_pods),
            ..below
        }
    }

    /// Format 1 stored every setting, with the defaults of its time for those that a file left out.
    pub(crate) fn as_in_format_1(&self) -> Self {
        let all = self.over(Policy { steer_pods: true, ..Policy::default() });
        Self {
            timeout: Some(all.timeout),
            grace_period: all.grace_period,
            delete_empty_dir_data: Some(all.delete_empty_dir_data),
            delete_unmanaged_pods: Some(all.delete_unmanaged_pods),
            undrainable_node_behavior: Some(all.undrainable_node_behavior),
            max_quarantined: Some(all.max_quarantined),
            single_replica: Some(all.single_replica),
            steer_pods: Some(all.steer_pods),
            workloads: all.workloads,
            ..*self
        }
    }
}

/// What only `noderoll drain` can ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubectlFlags {
    /// kubectl's way, unless it is given `--ignore-daemonsets`.
    pub refuse_daemons: bool,
    pub pod_selector: Option<Selector>,
    pub disable_eviction: bool,
    pub skip_wait_after: Option<HumanDuration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Undrainable {
    /// Stop the rollout, and leave the node schedulable.
    #[default]
    Schedule,
    /// Quarantine the node, and go on.
    Cordon,
    Skip,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SingleReplica {
    #[default]
    Evict,
    Surge,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "a rule, such as {name: NAMESPACE/NAME, skip: true}"
)]
pub struct Rule {
    /// Any owner of the pods, or a pod that has none.
    pub name: ObjectName,
    #[serde(default)]
    pub skip: bool,
    #[serde(default)]
    pub wait_for_completion: bool,
    #[serde(default)]
    pub allow_downtime: bool,
    #[serde(default)]
    pub delete_empty_dir_data: bool,
}

impl Policy {
    pub fn says(&self, snapshot: &Snapshot, pod: &Pod, what: fn(&Rule) -> bool) -> bool {
        let is_named = |rule: &Rule| snapshot.names_of(pod).any(|name| *name == rule.name);
        self.workloads.iter().any(|rule| what(rule) && is_named(rule))
    }

    pub fn waives_for(&self, snapshot: &Snapshot, pod: &Pod, check: Check) -> bool {
        !self.waived.is_empty() && snapshot.names_of(pod).any(|name| self.waives(check, name))
    }

    pub fn waives(&self, check: Check, object: &ObjectName) -> bool {
        !self.waived.is_empty() && self.waived.contains(&(check, object.to_string()))
    }
}
