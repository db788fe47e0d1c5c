//! `kind: NodeDriver`, `NodeTemplate` and `NodePool`: what makes machines, how they are set up, and how many there are.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amount, Nodes, RolloutSpec, Step};
use crate::kube::{Labels, Selector, Taint};
use crate::scalar::count;
use crate::spec::Role;
use crate::{ClusterName, CredentialName, DriverName, HumanDuration, PoolName, TemplateName};

/// The driver that needs no document: it takes enrolled hosts that are in no cluster.
pub const INVENTORY: &str = "inventory";
/// Kubernetes supports no larger cluster, so more is a slip of the finger.
pub const MOST_NODES: usize = 5000;
pub(super) const HOST_SELECTOR: &str = "hostSelector";
const SECRET_WORDS: [&str; 6] = ["password", "passwd", "secret", "token", "apikey", "privatekey"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default, expecting = "a driver's settings")]
pub struct DriverSpec {
    /// An absolute path on the coordinator.
    pub program: PathBuf,
    /// Set if the program is `rancher-machine` or `docker-machine`: the name of one of its drivers.
    pub machine_driver: Option<String>,
    /// Those that must come from a credential, beside any whose name says so.
    pub secret_parameters: Vec<String>,
    /// Those to which an operator may give any value, such as a path or a URL.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub operator_parameters: Vec<String>,
    /// With `machineDriver`: the variables that a credential may set, beside those of a login.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub credential_keys: Vec<String>,
    /// For each call, and again for a new machine to enrol.
    pub timeout: HumanDuration,
}

impl Default for DriverSpec {
    fn default() -> Self {
        Self {
            program: PathBuf::new(),
            machine_driver: None,
            secret_parameters: Vec::new(),
            operator_parameters: Vec::new(),
            credential_keys: Vec::new(),
            timeout: HumanDuration::minutes(20),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "a template's settings"
)]
pub struct TemplateSpec {
    pub driver: DriverName,
    #[schemars(with = "BTreeMap<String, super::schema::Scalar>")]
    pub parameters: BTreeMap<String, String>,
    pub credential: Option<CredentialName>,
    #[schemars(with = "BTreeMap<String, super::schema::Scalar>")]
    pub labels: Labels,
    pub taints: Vec<GivenTaint>,
    /// Shell text that installs the agent on a new machine whose image lacks it.
    pub install_agent: String,
    /// What sets a new host up before it joins.
    pub steps: Vec<Step>,
}

impl Default for TemplateSpec {
    fn default() -> Self {
        Self {
            driver: INVENTORY.into(),
            parameters: BTreeMap::new(),
            credential: None,
            labels: Labels::new(),
            taints: Vec::new(),
            install_agent: String::new(),
            steps: Vec::new(),
        }
    }
}

impl TemplateSpec {
    /// Whether its driver makes and deletes machines, and does not only lend them.
    pub fn makes_machines(&self) -> bool {
        self.driver.as_str() != INVENTORY
    }

    pub fn host_selector(&self) -> Option<Selector> {
        self.parameters.get(HOST_SELECTOR)?.parse().ok()
    }

    /// A parameter that holds a secret, by its name or by the word of the driver.
    pub fn secret_parameter(&self, declared: &[String]) -> Option<&String> {
        let is_secret = |name: &&String| {
            let plain = name.to_lowercase().replace(['-', '_'], "");
            declared.contains(name)
                || SECRET_WORDS
                    .iter()
                    .any(|word| plain.ends_with(word) || plain.ends_with(&format!("{word}key")))
        };
        self.parameters.keys().find(is_secret)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{key: KEY, value: VALUE, effect: EFFECT}")]
pub struct GivenTaint {
    pub key: String,
    #[serde(default)]
    pub value: String,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        })
    }
}

impl From<&GivenTaint> for Taint {
    fn from(GivenTaint { key, value, effect }: &GivenTaint) -> Self {
        Self {
            key: key.clone(),
            value: value.clone(),
            effect: effect.to_string(),
            time_added: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a pool's settings")]
pub struct PoolSpec {
    #[serde(default = "default_cluster")]
    pub cluster: ClusterName,
    pub template: TemplateName,
    #[serde(default = "workers")]
    pub roles: Vec<Role>,
    /// It has no default, since that would delete the nodes of a pool whose file lost the line.
    #[serde(deserialize_with = "count")]
    pub count: usize,
    #[serde(default)]
    pub taints: Vec<GivenTaint>,
    /// Changes of labels and taints reach the nodes that it has, too.
    #[serde(default)]
    pub update_existing: bool,
    #[serde(default)]
    pub adopt: Option<Nodes>,
    #[serde(default)]
    pub replaces: Option<PoolName>,
    /// Without it, nodes are replaced by rolling.
    #[serde(default)]
    pub blue_green: Option<BlueGreen>,
    #[serde(default)]
    pub auto_replace: AutoReplace,
    #[serde(default)]
    pub rollout: RolloutSpec,
}

fn default_cluster() -> ClusterName {
    RolloutSpec::default().cluster
}

fn workers() -> Vec<Role> {
    vec![Role::Worker]
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "{batchSize: NUMBER, soak: TIME}"
)]
pub struct BlueGreen {
    /// How many old nodes are drained at once.
    pub batch_size: Amount,
    /// How long they all stand drained before they are removed.
    pub soak: HumanDuration,
}

impl Default for BlueGreen {
    fn default() -> Self {
        Self { batch_size: Amount::Nodes(1), soak: HumanDuration::minutes(60) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "auto-replace settings, such as {after: 10m}"
)]
pub struct AutoReplace {
    /// How long a node may be unreachable. Zero is off.
    pub after: HumanDuration,
    pub allow_servers: bool,
    pub allow_volumes: bool,
    /// With more of the cluster's nodes down than this, none is replaced.
    pub max_down: Amount,
    /// How often a machine that fills the pool up is tried.
    #[serde(deserialize_with = "count")]
    pub max_attempts: usize,
}

impl Default for AutoReplace {
    fn default() -> Self {
        Self {
            after: HumanDuration::ZERO,
            allow_servers: false,
            allow_volumes: false,
            max_down: Amount::Percent(25),
            max_attempts: 3,
        }
    }
}
