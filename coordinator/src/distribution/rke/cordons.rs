//! Keeps cordons through `rke up`, which uncordons every Ready node in the file.
//!
//! For the length of a run, each cordoned Node has a taint. It keeps pods off once the cordon is
//! gone, and after a crash it still says which cordons to put back.

use anyhow::{Context as _, Result, bail};
use k8s_openapi::api::core::v1::{Node, NodeSpec, Taint};
use kube::ResourceExt;
use kube::api::{Api, ListParams, Patch, PatchParams};
use serde_json::json;

use crate::distribution::Context;

const GUARD: &str = "noderoll/cordoned-before-rke-up";

/// Kubelets write to their Nodes every few seconds at most, so a conflict seldom comes twice.
const ATTEMPTS: usize = 5;

pub async fn keeping(context: &Context<'_>, run: impl Future<Output = Result<()>>) -> Result<()> {
    update_nodes(context, guard).await.context("cannot protect the cordons from `rke up`")?;
    let outcome = run.await;
    outcome.and(restore(context).await)
}

pub async fn restore(context: &Context<'_>) -> Result<()> {
    update_nodes(context, cordon_again).await.context("cannot put back the cordons after `rke up`")
}

fn guard(spec: &mut NodeSpec) {
    if spec.unschedulable == Some(true) && !is_guarded(spec) {
        let taint = Taint { key: GUARD.into(), effect: "NoSchedule".into(), ..Taint::default() };
        spec.taints.get_or_insert_default().push(taint);
    }
}

fn cordon_again(spec: &mut NodeSpec) {
    if is_guarded(spec) {
        spec.unschedulable = Some(true);
        spec.taints.get_or_insert_default().retain(|taint| taint.key != GUARD);
    }
}

fn is_guarded(spec: &NodeSpec) -> bool {
    spec.taints.iter().flatten().any(|taint| taint.key == GUARD)
}

async fn update_nodes(context: &Context<'_>, change: fn(&mut NodeSpec)) -> Result<()> {
    let nodes = Api::<Node>::all(context.client.clone());
    for _ in 0..ATTEMPTS {
        let mut conflict = false;
        for node in nodes.list(&ListParams::default()).await? {
            let mut spec = node.spec.clone().unwrap_or_default();
            change(&mut spec);
            if node.spec.as_ref().is_none_or(|before| *before == spec) {
                continue;
            }
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": node.resource_version()},
                "spec": {"unschedulable": spec.unschedulable, "taints": spec.taints},
            }));
            match nodes.patch(&node.name_any(), &PatchParams::default(), &patch).await {
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {
                    conflict = true
                }
                result => drop(result?),
            }
        }
        if !conflict {
            return Ok(());
        }
    }
    bail!("the Nodes keep changing")
}
