//! `doctor`: a plan's findings, from a kubeconfig alone.

use std::sync::Arc;

use anyhow::{Result, bail};
use clap::Args;
use jiff::Timestamp;
use noderoll_engine::checks::{self, Scope};
use noderoll_engine::drain::{Policy, SingleReplica};
use noderoll_engine::finding::Severity;
use noderoll_engine::kube::{Selector, Snapshot};
use noderoll_engine::{NodeName, text};
use noderoll_proto::Exit;

use super::{Output, show};
use crate::kubernetes::{KubeconfigArgs, Terminal, WatchedCluster};
use crate::wire;

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    flags: DrainFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct Target {
    /// The nodes' names
    #[arg(value_name = "NODE", conflicts_with = "selector")]
    pub nodes: Vec<String>,
    /// Select nodes by label
    #[arg(short = 'l', long)]
    pub selector: Option<Selector>,
    #[command(flatten)]
    access: KubeconfigArgs,
}

#[derive(Args)]
pub(super) struct DrainFlags {
    /// Also evict pods that no controller would replace
    #[arg(long, action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_name = "BOOL")]
    force: bool,
    /// Also evict pods that use emptyDir volumes, whose data is lost
    #[arg(long, alias = "delete-local-data", action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_name = "BOOL")]
    delete_emptydir_data: bool,
    /// Scale a one-replica Deployment to two before evicting its pod
    #[arg(long)]
    surge_single_replicas: bool,
    /// Start each Deployment's replacements first, and evict its pods as they become ready
    #[arg(long)]
    surge: bool,
}

impl Doctor {
    pub async fn run(self) -> Result<Exit> {
        let (watched, nodes) = self.target.open().await?;
        let policy = self.flags.policy();
        let scope = Scope::one_at_a_time(&nodes, &policy, Timestamp::now());
        let findings = checks::findings(&watched.cluster.view().snapshot, &scope);
        let blockers =
            findings.iter().filter(|finding| finding.severity == Severity::Blocker).count();
        let summary = format!(
            "Nodes checked: {}. Blockers: {blockers}. Warnings: {}.",
            nodes.len(),
            findings.len() - blockers
        );
        let findings: Vec<_> = findings.into_iter().map(wire::finding).collect();
        self.output.show(&findings, |findings| {
            findings.iter().map(show::finding).chain([summary]).collect::<Vec<_>>().join("\n")
        })?;
        Ok(if blockers > 0 { Exit::Refused } else { Exit::Done })
    }
}

impl Target {
    /// Selects every node if neither names nor a selector were given.
    pub(super) async fn open(&self) -> Result<(WatchedCluster, Vec<NodeName>)> {
        let usable = self.access.select().and_then(|it| it.connection(Terminal::IfThereIsOne));
        usable.map_err(|cause| Exit::BadInput.because(cause))?;
        let watched = WatchedCluster::start(self.access.clone(), None, Arc::default());
        if let Some(trouble) = watched.cluster.await_sync().await {
            bail!("cannot read the cluster: {trouble}");
        }
        let nodes = self.pick(&watched.cluster.view().snapshot)?;
        Ok((watched, nodes))
    }

    fn pick(&self, snapshot: &Snapshot) -> Result<Vec<NodeName>> {
        let known =
            |name: &String| {
                let name = name
                    .rsplit_once('/')
                    .filter(|(kind, _)| matches!(*kind, "node" | "nodes" | "no"))
                    .map_or(name.as_str(), |(_, name)| name);
                let hint = || text::hint(name, snapshot.nodes.keys().map(NodeName::as_str));
                snapshot.nodes.get(name).map(|node| node.name.clone()).ok_or_else(|| {
                    Exit::BadInput.because(format!("there is no node {name}{}", hint()))
                })
            };
        if !self.nodes.is_empty() {
            return self.nodes.iter().map(known).collect();
        }
        let selector = self.selector.clone().unwrap_or_default();
        let picked: Vec<_> = snapshot
            .nodes
            .values()
            .filter(|node| selector.matches(&node.labels))
            .map(|node| node.name.clone())
            .collect();
        if picked.is_empty() && self.selector.is_some() {
            return Err(Exit::Refused.because(format!(
                "no node matches {selector}; see `kubectl get nodes --show-labels`"
            )));
        }
        Ok(picked)
    }
}

impl DrainFlags {
    pub(super) fn policy(&self) -> Policy {
        Policy {
            delete_unmanaged_pods: self.force,
            delete_empty_dir_data: self.delete_emptydir_data,
            surge: self.surge,
            single_replica: if self.surge_single_replicas {
                SingleReplica::Surge
            } else {
                SingleReplica::Evict
            },
            ..Policy::default()
        }
    }
}
