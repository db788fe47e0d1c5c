//! Finds what an `rke up` would change, since ours would apply every edit in `cluster.yml`.
//!
//! rke itself fills in the defaults, so a deleted setting shows as a value that differs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::entry::text;

/// These say how to run rke or what to do once, and describe nothing in the cluster.
const NOT_SETTINGS: [&str; 5] =
    ["ignoreDockerVersion", "restore", "rotateCertificates", "rotateEncryptionKey", "sshAgentAuth"];

/// An `rkeConfig` of rke's state, at each of three moments.
pub struct Configs<'a> {
    /// This is the file as rke reads it now, with its defaults.
    pub wanted: &'a Value,
    /// This is the file as rke read it at the last `rke up`.
    pub last_wanted: &'a Value,
    /// This is what that run recorded. It has rke's own additions, and lacks the hosts that were
    /// skipped.
    pub applied: &'a Value,
}

/// Returns the settings that a run would change, apart from the node at `ours`.
/// Only their paths are given, as values may be secret.
pub fn unapplied(configs: &Configs<'_>, ours: Option<&str>) -> BTreeSet<String> {
    let [wanted, last_wanted, applied] =
        [configs.wanted, configs.last_wanted, configs.applied].map(settings);
    let has_last = configs.last_wanted.is_object();
    let mut edits = BTreeSet::new();
    for path in wanted.keys().chain(applied.keys()) {
        let is_as_before = has_last && wanted.get(path) == last_wanted.get(path);
        if wanted.get(path) != applied.get(path) && !is_as_before {
            edits.insert(path.clone());
        }
    }

    let wanted = nodes(configs.wanted);
    let applied = nodes(configs.applied);
    for address in wanted.keys().chain(applied.keys()) {
        if Some(address.as_str()) != ours && wanted.get(address) != applied.get(address) {
            edits.insert(format!("nodes[{address}]"));
        }
    }
    edits
}

/// Returns the one-time actions that the file asks for, which every run would carry out again.
pub fn one_time_actions(file: &Value) -> Vec<&'static str> {
    let orders = [
        ("restore.restore", is_true(&file["restore"]["restore"])),
        ("rotate_certificates", !file["rotate_certificates"].is_null()),
        ("rotate_encryption_key", is_true(&file["rotate_encryption_key"])),
    ];
    orders.into_iter().filter(|(_, given)| *given).map(|(key, _)| key).collect()
}

/// Accepts the booleans of YAML 1.1, as rke does.
pub fn is_true(value: &Value) -> bool {
    text(value).is_some_and(|word| matches!(&*word.to_lowercase(), "true" | "yes" | "y" | "on"))
}

/// Every scalar that is set, by its path.
type Leaves<'a> = BTreeMap<String, &'a Value>;

/// Returns the settings of a cluster without its nodes, or those of one node.
fn settings(config: &Value) -> Leaves<'_> {
    let mut leaves = Leaves::new();
    for (key, value) in config.as_object().into_iter().flatten() {
        if key != "nodes" && !NOT_SETTINGS.contains(&key.as_str()) {
            collect(&mut leaves, key.clone(), value);
        }
    }
    leaves
}

fn nodes(config: &Value) -> BTreeMap<String, Leaves<'_>> {
    let nodes = config["nodes"].as_array().into_iter().flatten();
    nodes.map(|node| (text(&node["address"]).unwrap_or_default(), settings(node))).collect()
}

fn collect<'a>(leaves: &mut Leaves<'a>, path: String, value: &'a Value) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            for (key, value) in fields {
                collect(leaves, format!("{path}.{key}"), value);
            }
        }
        Value::Array(items) => {
            let is_kept = |item: &&Value| !(path.ends_with(".extraEnv") && is_checksum(item));
            for (index, value) in items.iter().filter(is_kept).enumerate() {
                collect(leaves, format!("{path}[{index}]"), value);
            }
        }
        scalar => drop(leaves.insert(path, scalar)),
    }
}

/// rke adds such a variable to a service once for each host, so that a changed file restarts the
/// service.
fn is_checksum(variable: &Value) -> bool {
    let name = variable.as_str().and_then(|variable| variable.split_once('='));
    name.is_some_and(|(name, _)| name.starts_with("RKE_") && name.ends_with("_CHECKSUM"))
}

#[cfg(test)]
mod tests;
