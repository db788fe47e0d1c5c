//! The cluster's half of leaving and joining, a module for each distribution. The agent does the host's half.

mod rancher;
mod record;
mod rke;

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use async_trait::async_trait;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, DeleteParams, Preconditions};
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::{HostId, NodeName, Uid};
use noderoll_proto::v1::{Distribution, Invitation};

/// What every call works with.
pub struct Context<'a> {
    pub client: kube::Client,
    pub spec: &'a ClusterSpec,
    /// A private directory of this cluster's own, for what must outlast a restart of the coordinator.
    pub directory: &'a Path,
    /// Takes a line for `noderoll logs`. No secret may go in.
    pub log: &'a (dyn Fn(&str) + Send + Sync),
}

pub struct Departure {
    pub host: HostId,
    pub node: NodeName,
    /// Only the Node with this UID may be deleted.
    pub uid: Uid,
}

pub struct Arrival {
    pub host: HostId,
    pub node: NodeName,
    /// The host's address now.
    pub address: String,
    /// Whether the plan gave it that address in place of the one it had.
    pub address_changed: bool,
    /// A worker of this cluster to take settings from, when the host has none of its own.
    pub peer: Option<NodeName>,
    /// `KEY:EFFECT`. The node registers with it, and it must not stay in any configuration.
    pub holding_taint: String,
}

/// The coordinator may die in the middle of any call and make it again, so each is safe to repeat.
/// The caller sets the deadline, and afterwards checks the result against the cluster.
#[async_trait]
pub trait Membership: Sync {
    /// Changes nothing, and fails if a host could not now leave or join. `plan` calls it, and so does
    /// the rollout just before a node is stopped.
    async fn check(&self, context: &Context<'_>) -> Result<()>;

    /// Takes a stopped node out of the cluster.
    async fn deregister(&self, context: &Context<'_>, departure: &Departure) -> Result<()> {
        delete_node(context, departure).await
    }

    /// Makes what the agent needs in order to join.
    async fn invite(&self, context: &Context<'_>, arrival: &Arrival) -> Result<Invitation>;

    /// Runs after the agent's join has succeeded: finishes the joining, and withdraws the invitation.
    async fn register(&self, context: &Context<'_>, arrival: &Arrival) -> Result<()>;
}

pub fn of(distribution: Distribution) -> Result<&'static dyn Membership> {
    match distribution {
        Distribution::Rke => Ok(&rke::Rke),
        Distribution::RancherDocker => Ok(&rancher::Registration::Docker),
        Distribution::RancherSystemAgent => Ok(&rancher::Registration::SystemAgent),
        _ => bail!(
            "{} nodes cannot leave or join; give the Cluster `custom` hooks",
            distribution.as_str_name()
        ),
    }
}

/// Deletes the departing Node, and no successor of the same name.
async fn delete_node(context: &Context<'_>, departure: &Departure) -> Result<()> {
    let preconditions =
        Preconditions { uid: Some(departure.uid.to_string()), resource_version: None };
    let params = DeleteParams::default().preconditions(preconditions);
    match Api::<Node>::all(context.client.clone()).delete(departure.node.as_str(), &params).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        result => {
            result.map(drop).with_context(|| format!("cannot delete Node {}", departure.node))
        }
    }
}
