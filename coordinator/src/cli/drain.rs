//! `drain`: a rollout's drain, from a kubeconfig alone and with kubectl's flags.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use clap::{ArgAction, Args, ValueEnum};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams};
use noderoll_engine::drain::{
    self as engine, EvictionRefusal, KubectlFlags, PodAction, Policy, Request,
};
use noderoll_engine::kube::Selector;
use noderoll_engine::{HumanDuration, NodeName};
use noderoll_proto::Exit;
use noderoll_proto::terminal::{remark, say};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::doctor::{DrainFlags, Target};
use crate::kubernetes::drain::{self, DrainEvent};
use crate::kubernetes::{Cluster, Concise};

/// Every wait has a deadline, so this stands in for kubectl's "no timeout".
const A_DAY: HumanDuration = HumanDuration::minutes(24 * 60);

#[derive(Args)]
pub struct Drain {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    flags: DrainFlags,
    /// Leave DaemonSet pods running instead of refusing to drain
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_name = "BOOL")]
    ignore_daemonsets: bool,
    /// Delete pods instead of evicting them, which ignores PodDisruptionBudgets
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_name = "BOOL")]
    disable_eviction: bool,
    /// Seconds that each pod gets to stop. If negative, the pod's own setting is used
    #[arg(long, default_value_t = -1, allow_negative_numbers = true, value_name = "SECONDS")]
    grace_period: i32,
    /// How long to wait for each node. 0 means one day
    #[arg(long, default_value = "0")]
    timeout: HumanDuration,
    /// Evict only the pods with these labels
    #[arg(long, value_name = "SELECTOR")]
    pod_selector: Option<Selector>,
    /// Stop waiting for a pod this long after its grace period has ended
    #[arg(long, default_value_t = 0, value_name = "SECONDS")]
    skip_wait_for_delete_timeout: u32,
    /// Accepted for compatibility with kubectl, and ignored
    #[arg(long = "chunk-size", value_name = "N")]
    _chunk_size: Option<u32>,
    /// Change nothing. With `server`, also ask the API server whether each pod could be evicted
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "none", default_missing_value = "client")]
    dry_run: DryRunMode,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DryRunMode {
    None,
    Client,
    Server,
}

impl Drain {
    pub async fn run(self) -> Result<Exit> {
        if self.target.nodes.is_empty() && self.target.selector.is_none() {
            return Err(Exit::BadInput.because("name a node, or pick some with -l SELECTOR"));
        }
        let (watched, nodes) = self.target.open().await?;
        let policy = self.policy();
        let cluster = &*watched.cluster;
        let suffix = if self.dry_run == DryRunMode::None { "" } else { " (dry run)" };

        let mut refused = false;
        for node in &nodes {
            let round = engine::Drain::new(node.clone(), policy.clone())
                .round(&cluster.view().snapshot, Timestamp::now());
            if round.refused {
                refused = true;
                for blocker in &round.blockers {
                    remark(format!(
                        "node/{node} has {blocker}\n  {}",
                        super::show::remedy(&blocker.remedy)
                    ));
                }
            }
        }
        if refused {
            return Err(Exit::Refused.because("nothing was cordoned or evicted"));
        }
        // All nodes are cordoned first, so that no pod moves to a node that is about to be drained.
        for node in &nodes {
            self.cordon(cluster, node).await.with_context(|| format!("cannot cordon {node}"))?;
            say(format!("node/{node} cordoned{suffix}"));
        }
        let mut exit = Exit::Done;
        for node in &nodes {
            let drained = if self.dry_run == DryRunMode::None {
                empty(cluster, node, &policy).await
            } else {
                self.simulate(cluster, node, &policy).await
            };
            match drained {
                Ok(()) => say(format!("node/{node} drained{suffix}")),
                Err(cause) if cause.is::<Interrupted>() => return Err(cause),
                Err(cause) => {
                    remark(format!("error: {cause:#}"));
                    exit = Exit::Failed;
                }
            }
        }
        Ok(exit)
    }

    fn policy(&self) -> Policy {
        let kubectl = KubectlFlags {
            refuse_daemons: !self.ignore_daemonsets,
            pod_selector: self.pod_selector.clone(),
            disable_eviction: self.disable_eviction,
            skip_wait_after: Some(HumanDuration::seconds(self.skip_wait_for_delete_timeout.into()))
                .filter(|span| *span > HumanDuration::ZERO),
        };
        let timeout = if self.timeout == HumanDuration::ZERO { A_DAY } else { self.timeout };
        Policy {
            timeout,
            grace_period: self.grace_period.try_into().ok().map(HumanDuration::seconds),
            kubectl,
            ..self.flags.policy()
        }
    }

    /// Places a plain cordon, which `kubectl uncordon` undoes entirely.
    async fn cordon(&self, cluster: &Cluster, node: &NodeName) -> Result<()> {
        if self.dry_run != DryRunMode::Client {
            let params = PatchParams {
                dry_run: self.dry_run == DryRunMode::Server,
                ..PatchParams::default()
            };
            let patch = Patch::Merge(json!({"spec": {"unschedulable": true}}));
            Api::<Node>::all(cluster.client()?)
                .patch(node.as_str(), &params, &patch)
                .await
                .concise()?;
        }
        Ok(())
    }

    async fn simulate(&self, cluster: &Cluster, node: &NodeName, policy: &Policy) -> Result<()> {
        let snapshot = cluster.view().snapshot.clone();
        for pod in snapshot.pods.on(node) {
            let pod_action = engine::pod_action(&snapshot, pod, policy, Timestamp::now());
            if pod_action == PodAction::Stays {
                continue;
            }
            let request = Request::Remove {
                pod: pod.name.clone(),
                uid: pod.uid.clone(),
                grace: policy.grace_period,
                ask_budget: pod_action != PodAction::Deleted,
            };
            let answer = match self.dry_run {
                DryRunMode::Server => drain::send(cluster, &request, true).await,
                _ => Ok(()),
            };
            match answer {
                Ok(()) => say(format!("evicting pod {} (dry run)", pod.name)),
                Err(EvictionRefusal::Budget) => {
                    bail!("a PodDisruptionBudget protects pod {} for now", pod.name)
                }
                Err(EvictionRefusal::Other(words)) => {
                    bail!("pod {} cannot be evicted: {words}", pod.name)
                }
            }
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted; the nodes stay cordoned")]
struct Interrupted;

async fn empty(cluster: &Cluster, node: &NodeName, policy: &Policy) -> Result<()> {
    let mut said = BTreeSet::new();
    let on_event = |event: DrainEvent<'_>| match event {
        DrainEvent::Granted(Request::Remove { pod, .. }) => say(format!("evicting pod {pod}")),
        DrainEvent::Granted(Request::Surge { deployment, surge, .. }) => {
            say(format!("deployment {deployment} scaled to {}", surge.to))
        }
        DrainEvent::Granted(Request::RestoreReplicas(deployment, _)) => {
            say(format!("deployment {deployment} scaled back"))
        }
        DrainEvent::Waiting(blockers) => {
            for blocker in blockers {
                if !blocker.is_routine() && said.insert(blocker.to_string()) {
                    remark(format!("waiting for {blocker}"));
                }
            }
        }
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let drained = tokio::select! {
        drained = drain::run(cluster, node, policy, on_event) => drained,
        _ = tokio::signal::ctrl_c() => Err(Interrupted.into()),
        _ = terminate.recv() => Err(Interrupted.into()),
        _ = hang_up.recv() => Err(Interrupted.into()),
    };
    if drained.is_err() {
        async { drain::restore_replicas(cluster.client()?, node).await }
            .await
            .unwrap_or_else(|cause| remark(format!("error: {cause:#}")));
    }
    drained
}
