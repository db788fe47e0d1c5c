//! `kind: Rollout`: which nodes to change, how, and how carefully.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    Amount, Gate, Needed, Pace, Place, Probe, Program, ScheduleSpec, Step, StepKind, Window,
};
use crate::finding::Check;
use crate::kube::Selector;
use crate::kube::Version;
use crate::scalar::count;
use crate::spec::Role;
use crate::{ClusterName, HumanDuration, NodeName, PoolName, TemplateName, drain};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default, expecting = "a rollout's settings")]
pub struct RolloutSpec {
    pub cluster: ClusterName,
    pub nodes: Nodes,
    pub method: Method,
    /// Those of the hosts that are added.
    pub roles: Vec<Role>,
    /// The version that the steps bring each node to.
    pub kubernetes_version: Option<Version>,
    pub allow_control_plane_downtime: bool,
    /// A host for which this does not hold is left alone.
    pub needed: Option<Needed>,
    pub prepare: Vec<Step>,
    pub steps: Vec<Step>,
    pub undo: Vec<Step>,
    pub hooks: Hooks,
    #[schemars(with = "BTreeMap<String, super::schema::Scalar>")]
    pub env: BTreeMap<String, String>,
    /// By the node's name at the start.
    pub overrides: BTreeMap<NodeName, Override>,
    pub move_to: Option<MoveTo>,
    pub uninstall: Uninstaller,
    pub canary: Canary,
    pub batches: Option<WavePause>,
    /// A percentage is of the nodes selected. By default 1, and 0 beside a surge.
    pub max_unavailable: Option<Pace>,
    pub max_surge: Amount,
    /// What the surge nodes are made from, unless `nodes` names a pool.
    pub surge_template: Option<TemplateName>,
    /// How many nodes after the canary may fail before the rollout halts.
    #[serde(deserialize_with = "count")]
    pub max_failures: usize,
    /// A label. Only nodes that share its value are out together.
    pub one_at_a_time_by: Option<String>,
    pub windows: Vec<Window>,
    /// With this, `apply` starts no run, and one starts at each of these times.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<ScheduleSpec>,
    pub drain: drain::Settings,
    /// How long a changed node may take to be Ready, with its DaemonSet pods.
    pub verify_timeout: HumanDuration,
    /// How long the workloads that a node displaced may take to recover.
    pub settle_timeout: HumanDuration,
    pub gates: Vec<Gate>,
    pub on_gate_failure: OnGateFailure,
    pub keep: Vec<VolumeName>,
    pub discard: Vec<VolumeName>,
    pub waive: Vec<Waiver>,
    /// Hosts that the operator vouches are powered off.
    pub confirmed_off: Vec<NodeName>,
}

impl Default for RolloutSpec {
    fn default() -> Self {
        Self {
            cluster: "default".into(),
            nodes: Nodes::default(),
            method: Method::default(),
            roles: vec![Role::Worker],
            kubernetes_version: None,
            allow_control_plane_downtime: false,
            needed: None,
            prepare: Vec::new(),
            steps: Vec::new(),
            undo: Vec::new(),
            hooks: Hooks::default(),
            env: BTreeMap::new(),
            overrides: BTreeMap::new(),
            move_to: None,
            uninstall: Uninstaller::default(),
            canary: Canary::default(),
            batches: None,
            max_unavailable: None,
            max_surge: Amount::Nodes(0),
            surge_template: None,
            max_failures: 0,
            one_at_a_time_by: None,
            windows: Vec::new(),
            schedule: None,
            drain: drain::Settings::default(),
            verify_timeout: HumanDuration::minutes(10),
            settle_timeout: HumanDuration::minutes(15),
            gates: Vec::new(),
            on_gate_failure: OnGateFailure::default(),
            keep: Vec::new(),
            discard: Vec::new(),
            waive: Vec::new(),
            confirmed_off: Vec::new(),
        }
    }
}

impl RolloutSpec {
    /// Every program that the rollout, or its rollback, may run, and where.
    pub fn programs(&self) -> Vec<(Program, Place)> {
        let steps = self
            .prepare
            .iter()
            .chain(&self.steps)
            .chain(&self.undo)
            .chain(self.hooks.all().map(|(_, step)| step))
            .flat_map(Step::programs);
        let needed =
            self.needed.iter().filter_map(Needed::program).map(|program| (program, Place::Host));
        let gates = self.gates.iter().filter_map(|gate| match &gate.probe {
            Probe::Hook(name, place) => Some((Program::Hook(name.clone()), *place)),
            _ => None,
        });
        needed.chain(steps).map(|(program, place)| (program.clone(), place)).chain(gates).collect()
    }

    /// What format 1 stored for this file. Applying the file again must not pass for an edit, and start another run.
    pub(crate) fn as_in_format_1(&self) -> Self {
        Self { drain: self.drain.as_in_format_1(), ..self.clone() }
    }

    /// How many of `total` nodes may be missing, and how many may be added meanwhile.
    pub fn margins(&self, total: usize) -> (usize, usize) {
        let of = |amount: Amount| if amount.is_zero() { 0 } else { amount.of(total) };
        let unavailable = self.max_unavailable.map(Pace::limit);
        (unavailable.map_or(usize::from(self.max_surge.is_zero()), of), of(self.max_surge))
    }

    pub fn paces_itself(&self) -> bool {
        self.max_unavailable == Some(Pace::Auto)
    }

    pub fn waives(&self, check: Check, object: &str) -> bool {
        self.waive.iter().any(|waiver| waiver.check == check && waiver.object == object)
    }

    pub fn reinstalls(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.kind, StepKind::Reinstall(_)))
    }

    /// What a rollback runs. `network` takes back its own change, so with nothing but reboots beside it no `undo` is needed.
    pub fn undo_steps(&self) -> &[Step] {
        let mut changes = self
            .steps
            .iter()
            .filter(|it| !matches!(it.kind, StepKind::Reboot(_) | StepKind::PowerCycle));
        match (changes.next().and_then(Step::network), changes.next()) {
            (Some(_), None) if self.undo.is_empty() => &self.steps,
            _ => &self.undo,
        }
    }

    pub fn require_reversible(&self) -> Result<(), Irreversible> {
        match self.method {
            Method::Add | Method::Remove | Method::Replace => {
                Err(Irreversible::Method(self.method))
            }
            _ if self.reinstalls() => Err(Irreversible::Reinstalled),
            _ if self.undo_steps().is_empty() && !self.steps.is_empty() => {
                Err(Irreversible::NoUndo)
            }
            Method::InPlace | Method::Rejoin => Ok(()),
        }
    }

    pub fn discards(&self, volume: &str) -> bool {
        self.discard.iter().any(|named| named.volume == volume)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Irreversible {
    #[error("{0} cannot be rolled back; write a rollout that does the opposite")]
    Method(Method),
    #[error(
        "the rollout has no `undo` steps, so nothing says how to reverse its `steps`; add them, or write a rollout that does"
    )]
    NoUndo,
    #[error("a reinstalled OS cannot be rolled back; write a rollout that installs the old one")]
    Reinstalled,
}

/// Each is one step, of `hook` or `run`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "`beforeDrain`, `afterJoin` or `onFailure`"
)]
pub struct Hooks {
    /// Once the node is cordoned.
    pub before_drain: Option<Step>,
    /// Whenever the node is about to be uncordoned.
    pub after_join: Option<Step>,
    pub on_failure: Option<Step>,
}

impl Hooks {
    /// Those that are set, each with its key.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&'static str, &Step)> {
        let all = [
            ("beforeDrain", &self.before_drain),
            ("afterJoin", &self.after_join),
            ("onFailure", &self.on_failure),
        ];
        all.into_iter().filter_map(|(key, step)| Some((key, step.as_ref()?)))
    }
}

/// With no field, every node. For `Add` they pick enrolled hosts, by enrollment label, hostname or id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    default,
    expecting = "{selector: LABELS}, {names: [NODE, ...]} or {pool: NAME}"
)]
pub struct Nodes {
    #[serde(deserialize_with = "not_blank", skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    #[serde(deserialize_with = "not_blank", skip_serializing_if = "Option::is_none")]
    pub names: Option<Vec<NodeName>>,
    #[serde(deserialize_with = "not_blank", skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolName>,
}

/// A key with nothing after it, as an unset variable in a template leaves, must not select every node.
fn not_blank<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let blank =
        || D::Error::custom("this has no value; give one, or leave `nodes` out to take every node");
    Option::deserialize(deserializer)?.ok_or_else(blank).map(Some)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    #[default]
    InPlace,
    Rejoin,
    Add,
    Remove,
    /// An `Add` of another host, and a `Remove`.
    Replace,
}

impl Method {
    pub fn leaves(self) -> bool {
        matches!(self, Self::Rejoin | Self::Remove | Self::Replace)
    }

    pub fn joins(self) -> bool {
        matches!(self, Self::Rejoin | Self::Add | Self::Replace)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InPlace => "InPlace",
            Self::Rejoin => "Rejoin",
            Self::Add => "Add",
            Self::Remove => "Remove",
            Self::Replace => "Replace",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    default,
    expecting = "a node's `name`, `address`, `env` or `replacement`"
)]
pub struct Override {
    pub name: Option<NodeName>,
    pub address: Option<NewAddress>,
    /// An enrolled host, by hostname or id. The name and address are then that host's.
    pub replacement: Option<NodeName>,
    #[schemars(with = "BTreeMap<String, super::schema::Scalar>")]
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum NewAddress {
    Fixed(IpAddr),
    /// Whichever the host has once the steps are over.
    Auto,
}

impl TryFrom<String> for NewAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let bad = |_| {
            format!("{text:?} is not an IP address; write one without a prefix length, or `auto`")
        };
        text.parse().map(Self::Fixed).map_err(bad)
    }
}

impl From<NewAddress> for String {
    fn from(address: NewAddress) -> Self {
        match address {
            NewAddress::Fixed(address) => address.to_string(),
            NewAddress::Auto => "auto".into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{cluster: NAME}")]
pub struct MoveTo {
    pub cluster: ClusterName,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Uninstaller {
    #[default]
    Builtin,
    /// The vendor's own script.
    Script,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a canary's `count`, `soak` or `approve`")]
pub struct Canary {
    #[serde(deserialize_with = "count")]
    pub count: usize,
    pub soak: HumanDuration,
    pub approve: bool,
}

impl Default for Canary {
    fn default() -> Self {
        Self { count: 1, soak: HumanDuration::ZERO, approve: false }
    }
}

/// What comes between one wave and the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "{soak: TIME, approve: BOOLEAN}")]
pub struct WavePause {
    pub soak: HumanDuration,
    pub approve: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnGateFailure {
    #[default]
    Halt,
    Rollback,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{volume: NAME}")]
pub struct VolumeName {
    pub volume: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{check: NAME, object: NAMESPACE/NAME}")]
pub struct Waiver {
    pub check: Check,
    pub object: String,
}

impl std::str::FromStr for Waiver {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        use serde::de::value::{Error, StrDeserializer};
        let (check, object) = text
            .split_once('=')
            .ok_or("write a waiver as CHECK=OBJECT, such as budget-never-allows=shop/db")?;
        let check = Check::deserialize(StrDeserializer::<Error>::new(check))
            .map_err(|cause| format!("no such check: {cause}"))?;
        Ok(Self { check, object: object.to_owned() })
    }
}
