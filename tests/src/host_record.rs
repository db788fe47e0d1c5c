//! A host's settings, to be compared before and after a change.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Cluster, Host, repository, wait_for};

const NODE_FIELDS: [&str; 6] = [
    "/metadata/labels",
    "/metadata/annotations",
    "/spec",
    "/status/addresses",
    "/status/allocatable",
    "/status/capacity",
];

/// Its files, units, mounts, rules and routes, its kubelet's configuration, and its Node.
pub struct HostRecord(BTreeMap<String, String>);

impl Host {
    /// Gives it files, a mount, a unit, rules and a route of its operator's.
    pub fn tune_by_hand(&self) -> Result<()> {
        self.sh(include_str!("../lab/scripts/tune")).map(drop)
    }
}

impl HostRecord {
    pub fn take(cluster: &Cluster, host: &Host) -> Result<Self> {
        wait_for("a record of the host", host.patience(), || {
            let mut record = Self(BTreeMap::new());
            for line in host.sh(include_str!("../lab/scripts/record"))?.lines() {
                let (name, value) = line.split_once('\t').unwrap_or((line, ""));
                record.0.entry(name.trim().to_owned()).or_default().push_str(value);
            }
            let configz = format!("/api/v1/nodes/{}/proxy/configz", host.name());
            record.add(
                "kubelet",
                &serde_json::from_str(&cluster.kubectl(&["get", "--raw", &configz])?)?,
            );
            let node = cluster.node(host.name())?;
            let taints = node["spec"]["taints"].to_string();
            ensure!(!taints.contains("node.kubernetes.io/"), "it has not settled: {taints}");
            for field in NODE_FIELDS {
                record.add("Node", node.pointer(field).context(field)?);
            }
            Ok(record)
        })
    }

    fn add(&mut self, name: &str, value: &Value) {
        match value.as_object() {
            Some(fields) => {
                fields.iter().for_each(|(key, it)| self.add(&format!("{name} {key}"), it))
            }
            None => self.0.entry(name.to_owned()).or_default().push_str(&value.to_string()),
        }
    }

    /// Waits until the host is as it was, but for what the manual says may differ.
    pub fn require_same(&self, cluster: &Cluster, host: &Host) -> Result<()> {
        let allowed = allowed_by_the_manual()?;
        wait_for(&format!("{} to be as it was", host.name()), host.patience(), || {
            let now = Self::take(cluster, host)?;
            let names: BTreeSet<_> = self.0.keys().chain(now.0.keys()).collect();
            let differences: Vec<_> = names
                .into_iter()
                .filter(|name| !allowed.iter().any(|pattern| matches(pattern, name)))
                .map(|name| (name, self.0.get(name), now.0.get(name)))
                .filter(|(_, before, after)| before != after)
                .map(|(name, before, after)| format!("{name}: was {before:?}, is {after:?}"))
                .collect();
            ensure!(differences.is_empty(), "{}", differences.join("\n"));
            Ok(())
        })
    }
}

fn allowed_by_the_manual() -> Result<Vec<String>> {
    let manual = fs::read_to_string(repository("docs/cleaner.md"))?;
    let section = manual.split("\n## ").find(|it| it.starts_with("What differs after a Rejoin"));
    let rows = section.context("the manual has no such list")?.lines();
    let cells = rows.filter_map(|row| row.strip_prefix('|')?.split('|').next());
    Ok(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(str::to_owned).collect())
}

/// A `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(start).is_some_and(|tail| {
        (0..=tail.len()).filter_map(|at| tail.get(at..)).any(|end| matches(rest, end))
    })
}
