//! Rancher's custom clusters: a node leaves through Rancher's API, and joins by registering again.

mod api;
mod command;
mod machine;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use async_trait::async_trait;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use noderoll_engine::{HostId, NodeName, Uid};
use noderoll_proto::printable;
use noderoll_proto::v1::{Invitation, RancherInvitation, invitation};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use self::api::Rancher;
use self::machine::{Machine, Machines};
use super::k3s::Tool;
use super::release::Release;
use super::{Adapter, Context, JoinParams, LeaveParams, delete_node, nodes};
use crate::json_file;

/// Rancher reconciles the whole cluster after a node comes or goes, which takes minutes.
const RANCHER_DEADLINE: Duration = Duration::from_secs(10 * 60);
const PAUSE: Duration = Duration::from_secs(1);

/// This is the first release that labels the pod of its cleanup Job, which we must delete before a
/// host returns.
const OLDEST: Release = Release(2, 6, 5);

const INSTALLER: &str = "/system-agent-install.sh";

/// How a cluster's hosts register with Rancher.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Registration {
    Docker,
    SystemAgent,
}

/// What a rejoin needs to know about a node. It is saved before Rancher deletes the Node.
#[derive(Serialize, Deserialize)]
struct RemovedNode {
    uid: Uid,
    machine: Machine,
    internal_address: Option<String>,
    /// This is set if the host had a second address.
    external_address: Option<String>,
}

#[async_trait]
impl Adapter for Registration {
    async fn check(&self, context: &Context<'_>) -> Result<()> {
        let rancher = Rancher::connect(context).await?;
        let setting = rancher.get("/v3/settings/server-version").await?.unwrap_or_default();
        // A development build names no release.
        if let Some(release) = setting["value"].as_str().and_then(Release::parse) {
            ensure!(
                release >= OLDEST,
                "Rancher {release} is too old; upgrade it to {OLDEST} or later"
            );
        }
        self.invitation(&rancher).await?;
        let machines = Machines::list(&rancher, *self).await?;
        let mut known = false;
        for node in nodes(context).list(&ListParams::default()).await? {
            known |= machines.of(&node)?.is_some();
        }
        ensure!(known, "the API key sees none of this cluster's machines; it must own the cluster");
        Ok(())
    }

    async fn deregister(&self, context: &Context<'_>, params: &LeaveParams) -> Result<()> {
        let rancher = Rancher::connect(context).await?;
        let RemovedNode { machine, .. } = self.removed(context, &rancher, params).await?;
        (context.log)(&format!("deleting {} in Rancher", machine.path));
        rancher.delete(&machine.path).await?;
        wait_for(context, &format!("Rancher to remove {}", params.node), || async {
            Ok(rancher.get(&machine.path).await?.map(|machine| progress(&machine)))
        })
        .await?;
        if *self == Self::Docker {
            withdraw_cleanup(context, &machine).await?;
        }
        // Rancher gives up on the Node if it cannot reach the cluster at that moment.
        delete_node(context, params).await?;
        self.forget_password(context, &params.node).await
    }

    async fn invite(&self, context: &Context<'_>, params: &JoinParams) -> Result<Invitation> {
        self.forget_password(context, &params.node).await?;
        let mut invitation = self.invitation(&Rancher::connect(context).await?).await?;
        let removed = json_file::read::<RemovedNode>(&record_path(context, &params.host))?;
        let (internal, external) =
            removed.map(|was| (was.internal_address, was.external_address)).unwrap_or_default();
        let internal = match internal {
            Some(kept) if !params.address_changed => kept,
            _ => params.address.clone(),
        };
        // A host that finds its own address keeps doing so, which matters under DHCP.
        if params.address_changed || external.is_some() || internal != params.address {
            invitation.address = external.unwrap_or(internal.clone());
            invitation.internal_address = internal;
        }
        Ok(Invitation { invitation: Some(invitation::Invitation::Rancher(invitation)) })
    }

    /// The registration token is the cluster's own and stays, so there is nothing to withdraw.
    async fn register(&self, context: &Context<'_>, params: &JoinParams) -> Result<()> {
        let rancher = Rancher::connect(context).await?;
        let name = params.node.as_str();
        wait_for(context, &format!("Rancher to register {name}"), || async {
            let Some(node) = nodes(context).get_opt(name).await? else {
                return Ok(Some("it has no Node yet".into()));
            };
            if Machines::list(&rancher, *self).await?.of(&node)?.is_none() {
                return Ok(Some("its Node has no machine yet".into()));
            }
            if *self == Self::SystemAgent {
                return Ok(None);
            }
            let cluster = rancher.get(&format!("/v3/clusters/{}", rancher.cluster)).await?;
            let cluster = cluster.unwrap_or_default();
            if cluster["state"] != "active" {
                return Ok(Some(progress(&cluster)));
            }
            remove_holding_taint(context, node, &params.holding_taint).await.map(|()| None)
        })
        .await
    }
}

impl Registration {
    /// The system agent runs k3s or RKE2, which turn away a host whose name has another password.
    async fn forget_password(self, context: &Context<'_>, node: &NodeName) -> Result<()> {
        if self == Self::SystemAgent {
            Tool::K3s.forget_password(context, node).await?;
            Tool::Rke2.forget_password(context, node).await?;
        }
        Ok(())
    }

    async fn invitation(self, rancher: &Rancher) -> Result<RancherInvitation> {
        let tokens = rancher.list_own("clusterregistrationtokens").await?;
        let mut commands = tokens.iter().filter_map(|token| token["nodeCommand"].as_str());
        let command = commands.find(|command| !command.is_empty()).with_context(|| {
            format!(
                "Rancher shows no registration command for {}; the API key must own that cluster",
                rancher.cluster
            )
        })?;
        let mut invitation =
            command::parse(command).context("cannot use Rancher's registration command")?;
        ensure!(
            invitation.image.is_empty() == (self == Self::SystemAgent),
            "Rancher's registration command for {} is of another kind than its nodes used",
            rancher.cluster
        );
        if self == Self::SystemAgent {
            invitation.installer = rancher.download(INSTALLER).await?;
        }
        Ok(invitation)
    }

    async fn removed(
        self,
        context: &Context<'_>,
        rancher: &Rancher,
        params: &LeaveParams,
    ) -> Result<RemovedNode> {
        let name = &params.node;
        let path = record_path(context, &params.host);
        if let Some(removed) = json_file::read::<RemovedNode>(&path)?
            && removed.uid == params.uid
        {
            return Ok(removed);
        }
        let node = nodes(context).get_opt(name.as_str()).await?;
        let node = node.filter(|node| node.uid().as_deref() == Some(params.uid.as_str()));
        let node = node.with_context(|| {
            format!("someone else deleted the Node {name}, so its machine in Rancher is unknown")
        })?;
        let machine = Machines::list(rancher, self).await?.of(&node)?;
        let internal_address = address(&node, "rke.cattle.io/internal-ip", "InternalIP");
        let external_address = address(&node, "rke.cattle.io/external-ip", "ExternalIP");
        let removed = RemovedNode {
            uid: params.uid.clone(),
            machine: machine.with_context(|| format!("Rancher has no machine for {name}"))?,
            external_address: external_address.filter(|it| Some(it) != internal_address.as_ref()),
            internal_address,
        };
        json_file::write(&path, &removed)?;
        Ok(removed)
    }
}

fn record_path(context: &Context<'_>, host: &HostId) -> PathBuf {
    context.directory.join("rancher").join(format!("{host}.json"))
}

fn address(node: &Node, annotation: &str, kind: &str) -> Option<String> {
    let mut reported = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let reported = reported.find(|address| address.type_ == kind).map(|found| &found.address);
    node.annotations().get(annotation).or(reported).cloned()
}

/// Rancher sends a Job to wipe a deleted RKE node: firewall, Docker volumes and all. It cannot
/// start while the kubelet is stopped, but it picks its node by name, so it must not be there for
/// the rejoin.
async fn withdraw_cleanup(context: &Context<'_>, machine: &Machine) -> Result<()> {
    let labelled = |key| ListParams::default().labels(&format!("{key}={}", machine.name));
    let at_once = DeleteParams::background().grace_period(0);
    let client = &context.client;
    let what = "cannot withdraw Rancher's cleanup Job";
    let jobs = Api::<Job>::namespaced(client.clone(), "default");
    jobs.delete_collection(&at_once, &labelled("cattle.io/node")).await.context(what)?;
    let pods = Api::<Pod>::namespaced(client.clone(), "default");
    pods.delete_collection(&at_once, &labelled("rke.cattle.io/cleanup-node"))
        .await
        .context(what)?;
    Ok(())
}

/// Rancher applies an RKE node's taints once more when it updates the cluster, which may be after
/// the holding taint was lifted. A Node that is cordoned needs it no longer.
async fn remove_holding_taint(
    context: &Context<'_>,
    node: Node,
    holding_taint: &str,
) -> Result<()> {
    let key = holding_taint.split(':').next();
    let spec = node.spec.clone().unwrap_or_default();
    let (held, taints): (Vec<_>, Vec<_>) =
        spec.taints.into_iter().flatten().partition(|taint| Some(taint.key.as_str()) == key);
    if spec.unschedulable == Some(true) && !held.is_empty() {
        let version = node.resource_version();
        let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}});
        nodes(context)
            .patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await?;
    }
    Ok(())
}

/// Returns Rancher's own description of what it is doing with an object of either API.
fn progress(object: &Value) -> String {
    let parts =
        ["/state", "/transitioningMessage", "/metadata/state/name", "/metadata/state/message"];
    let said = parts.iter().filter_map(|part| object.pointer(part)?.as_str());
    printable(said.collect::<Vec<_>>().join(" ").trim())
}

/// Polls until `obstacle` returns `None`. An error counts as an obstacle, since Rancher may be
/// restarting.
async fn wait_for<F: Future<Output = Result<Option<String>>>>(
    context: &Context<'_>,
    what: &str,
    obstacle: impl Fn() -> F,
) -> Result<()> {
    let deadline = Instant::now() + RANCHER_DEADLINE;
    let mut said = String::new();
    while let Some(now) = obstacle().await.unwrap_or_else(|error| Some(format!("{error:#}"))) {
        if Instant::now() >= deadline {
            bail!("waited {RANCHER_DEADLINE:?} for {what}: {now}");
        }
        if now != said {
            (context.log)(&format!("waiting for {what}: {now}"));
            said = now;
        }
        sleep(PAUSE).await;
    }
    Ok(())
}
