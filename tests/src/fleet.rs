//! The usual set-up: a cluster, a coordinator, and an agent on every host.

use anyhow::Result;

use crate::{Cluster, Coordinator, Host, Lab, in_parallel};

/// A `nodes` line that selects every worker.
pub const WORKERS: &str = r#"nodes: {selector: "!node-role.kubernetes.io/control-plane"}"#;

/// A document of this kind, from the lines of its `spec`.
pub fn document(kind: &str, name: &str, spec: &[&str]) -> String {
    let spec: String = spec.iter().map(|line| format!("  {line}\n")).collect();
    format!("apiVersion: noderoll/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n{spec}")
}

pub fn rollout(name: &str, spec: &[&str]) -> String {
    document("Rollout", name, spec)
}

pub struct Fleet {
    pub cluster: Cluster,
    pub coordinator: Coordinator,
    /// `cp1`, at 10.77.0.11.
    pub server: Host,
    /// `w1`, `w2` and so on, from 10.77.0.21.
    pub workers: Vec<Host>,
}

impl Fleet {
    /// Boots a server and `workers` workers, forms the cluster, and enrols each host with `--allow-scripts`.
    pub fn start(lab: &Lab, workers: u8) -> Result<Self> {
        let (cluster, workers) = Self::without_noderoll(lab, workers)?;
        let server = cluster.server().clone();
        let coordinator = Coordinator::start(&cluster)?;
        coordinator.enrol_nodes(workers.iter().chain([&server]), &["--allow-scripts"])?;
        Ok(Self { cluster, coordinator, server, workers })
    }

    /// Installs a hook on every worker. Each run of it first adds a line to that host's `/root/NAME.runs`.
    pub fn install_hook(&self, name: &str, script: &str) -> Result<()> {
        in_parallel(&self.workers, |worker| worker.install_counted_hook(name, script)).map(drop)
    }

    /// How often that hook has run on each worker.
    pub fn runs(&self, hook: &str) -> Result<Vec<usize>> {
        in_parallel(&self.workers, |worker| worker.runs(hook))
    }

    /// The same cluster and its workers, with no coordinator and no agents.
    pub fn without_noderoll(lab: &Lab, workers: u8) -> Result<(Cluster, Vec<Host>)> {
        let mut workers = in_parallel(0..=workers, |n| match n {
            0 => lab.boot("cp1", 11),
            _ => lab.boot(&format!("w{n}"), 20 + n),
        })?;
        let server = workers.remove(0);
        Ok((Cluster::form(lab, &server, &workers)?, workers))
    }
}
