//! What an operator allows a drain to do.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::HumanDuration;
use crate::finding::Check;
use crate::kube::{ObjectName, Pod, Selector, Snapshot};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default, expecting = "a drain's settings")]
pub struct Policy {
    pub timeout: HumanDuration,
    /// By default, each pod's own.
    pub grace_period: Option<HumanDuration>,
    pub delete_empty_dir_data: bool,
    pub delete_unmanaged_pods: bool,
    pub undrainable_node_behavior: Undrainable,
    #[serde(deserialize_with = "crate::scalar::count")]
    pub max_quarantined: usize,
    pub single_replica: SingleReplica,
    /// Has the scheduler prefer nodes that the rollout is done with.
    pub steer_pods: bool,
    pub workloads: Vec<Rule>,
    #[serde(skip)]
    pub waived: BTreeSet<(Check, String)>,
    #[serde(skip)]
    pub kubectl: KubectlFlags,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            timeout: HumanDuration::minutes(20),
            grace_period: None,
            delete_empty_dir_data: false,
            delete_unmanaged_pods: false,
            undrainable_node_behavior: Undrainable::default(),
            max_quarantined: 1,
            single_replica: SingleReplica::default(),
            steer_pods: true,
            workloads: Vec::new(),
            waived: BTreeSet::new(),
            kubectl: KubectlFlags::default(),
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
    /// A workload, or a pod that has none.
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
        self.workloads.iter().any(|rule| what(rule) && rule.name == *snapshot.subject(pod))
    }

    pub fn waives(&self, check: Check, object: &ObjectName) -> bool {
        !self.waived.is_empty() && self.waived.contains(&(check, object.to_string()))
    }
}
