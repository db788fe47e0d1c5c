//! A cluster's `power` and `repair`: how its hosts are switched off and on, and what is done for one that is down.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Amount;
use crate::scalar::count;
use crate::{CredentialName, HumanDuration};

/// What a fence agent reads from its standard input, by name.
pub type Parameters = BTreeMap<String, String>;

/// Fence agents take each of these older names for the one beside it.
const ALIASES: [(&str, &str); 7] = [
    ("ipaddr", "ip"),
    ("port", "plug"),
    ("login", "username"),
    ("passwd", "password"),
    ("passwd_script", "password_script"),
    ("snmp_priv_passwd", "snmp_priv_password"),
    ("option", "action"),
];
/// The name of a parameter that holds a secret has one of these in it.
const SECRET_WORDS: [&str; 7] =
    ["password", "secret", "token", "community", "hexadecimal_kg", "apikey", "api_key"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PowerSpec {
    /// A fence agent on the coordinator: a name, or an absolute path.
    pub agent: String,
    /// Its keys are further parameters, such as `username` and `password`.
    pub credential: Option<CredentialName>,
    /// For every host.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, super::schema::Scalar>")]
    pub parameters: Parameters,
    /// Each host's own parameters, under the name of its Node or its id.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, BTreeMap<String, super::schema::Scalar>>")]
    pub hosts: BTreeMap<String, Parameters>,
    /// For one call of the fence agent.
    #[serde(default = "PowerSpec::usual_timeout")]
    pub timeout: HumanDuration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "repair settings, such as {after: 5m}"
)]
pub struct RepairSpec {
    /// How long a node may be NotReady. Zero is off.
    pub after: HumanDuration,
    pub remedies: Vec<Remedy>,
    /// With more of the cluster's nodes down than this, none is repaired.
    pub max_down: Amount,
    /// A host is given up if it needs more repairs than this, each within a day of the last.
    #[serde(deserialize_with = "count")]
    pub max_repairs: usize,
    /// How long a host may take to come back from a reboot or a power cycle.
    pub boot_timeout: HumanDuration,
}

/// The mildest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize, JsonSchema)]
pub enum Remedy {
    RestartKubelet,
    Reboot,
    PowerCycle,
    Replace,
}

impl PowerSpec {
    /// A fence agent gives a device 20 seconds to switch, after its login.
    fn usual_timeout() -> HumanDuration {
        HumanDuration::minutes(1)
    }

    /// The common parameters with a host's own over them, each under its one name.
    pub fn parameters_with(&self, own: &Parameters) -> Parameters {
        let all = self.parameters.iter().chain(own);
        all.map(|(name, value)| (parameter_name(name), value.clone())).collect()
    }

    /// Whether a parameter would be better kept in a credential.
    pub(crate) fn holds_a_secret(&self) -> bool {
        let mut all = self.parameters.iter().chain(self.hosts.values().flatten());
        all.any(|(name, _)| is_secret_parameter(name))
    }
}

impl Default for RepairSpec {
    fn default() -> Self {
        Self {
            after: HumanDuration::ZERO,
            remedies: [&Remedy::ON_THE_HOST[..], &[Remedy::Replace]].concat(),
            max_down: Amount::Percent(25),
            max_repairs: 3,
            boot_timeout: HumanDuration::minutes(10),
        }
    }
}

impl RepairSpec {
    pub fn is_on(&self) -> bool {
        self.after > HumanDuration::ZERO
    }

    pub fn allows(&self, remedy: Remedy) -> bool {
        self.is_on() && self.remedies.contains(&remedy)
    }
}

impl Remedy {
    /// Those that keep the host. `Replace` is a change of its pool.
    pub const ON_THE_HOST: [Self; 3] = [Self::RestartKubelet, Self::Reboot, Self::PowerCycle];
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One spelling for all that a fence agent takes to be the same parameter.
pub fn parameter_name(written: &str) -> String {
    let name = written.to_ascii_lowercase().replace('-', "_");
    ALIASES.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| (*new).to_owned())
}

pub fn is_secret_parameter(written: &str) -> bool {
    let name = parameter_name(written);
    let names_a_file = name.ends_with("_script") || name.ends_with("_file");
    !names_a_file && SECRET_WORDS.iter().any(|word| name.contains(word))
}

/// Says why a fence agent must not be given this. It never quotes the value.
pub fn check_parameter(written: &str, value: &str) -> Result<(), String> {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || matches!(it, '_' | '-');
    if written.is_empty() || !written.chars().all(is_plain) {
        return Err("a parameter's name is made of letters, digits, _ and -".into());
    }
    if value.contains(char::is_control) {
        return Err(format!(
            "`{written}` has a line break or another control character, after which the fence agent would read a further parameter; put it on one line"
        ));
    }
    let harm = match parameter_name(written).as_str() {
        "action" => "noderoll says itself what the fence agent is to do",
        "help" | "version" => "the fence agent would report success, and do nothing",
        "missing_as_off" => "a machine that cannot be found would read as off",
        _ => return Ok(()),
    };
    Err(format!("leave `{written}` out: {harm}"))
}
