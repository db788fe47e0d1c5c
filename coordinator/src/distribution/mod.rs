//! The cluster's half of leaving and joining, a module for each distribution. The agent does the
//! host's half.

mod custom;
mod k3s;
mod kubeadm;
mod rancher;
mod release;
mod rke;
mod token;

use std::path::Path;

use anyhow::{Context as _, Result};
use async_trait::async_trait;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use noderoll_engine::host::Distribution;
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::{HostId, NodeName, Uid};
use noderoll_proto::v1::Invitation;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub use self::kubeadm::cluster_configuration;
use crate::kubernetes::ignore_superseded;
use crate::kubernetes::node::delete_by_uid;

pub struct Context<'a> {
    pub client: kube::Client,
    pub spec: &'a ClusterSpec,
    /// This private directory is for what must outlast a restart of the coordinator. Each cluster
    /// has its own.
    pub directory: &'a Path,
    /// Takes a line for `noderoll logs`. No secret may go in.
    pub log: &'a (dyn Fn(&str) + Send + Sync),
}

pub struct LeaveParams {
    pub host: HostId,
    pub node: NodeName,
    /// Only the Node with this UID may be deleted.
    pub uid: Uid,
}

pub struct JoinParams {
    pub host: HostId,
    pub node: NodeName,
    /// This is the host's current address.
    pub address: String,
    /// The plan gave the host that address in place of the one that it had.
    pub address_changed: bool,
    /// A host with no settings of its own takes them from this worker.
    pub peer: Option<NodeName>,
    /// The node registers with this `KEY:EFFECT`, which must not stay in any configuration.
    pub holding_taint: String,
    /// This is set if the host joins as a server.
    pub join_server: Option<JoinServer>,
}

/// The running server through which a new server joins.
pub struct JoinServer {
    pub address: String,
    /// This is kubeadm's certificate key, or the token of k3s or RKE2.
    pub secret: String,
}

/// The coordinator may die in the middle of any call and make it again, so each is safe to repeat.
/// The caller sets the deadline, and afterwards checks the result against the cluster.
#[async_trait]
pub trait Adapter: Sync {
    /// Changes nothing, and fails if a host could not now leave or join. `plan` calls it, and so
    /// does the rollout just before a node is stopped.
    async fn check(&self, context: &Context<'_>) -> Result<()>;

    /// Returns the `HOST:PORT` that a joining host must reach, if it is the host that connects.
    async fn join_endpoint(&self, _: &Context<'_>) -> Result<Option<String>> {
        Ok(None)
    }

    /// Returns an invitation with no credentials, if the distribution's hosts can test a join with
    /// one.
    async fn dry_run_invitation(&self, _: &Context<'_>) -> Result<Option<Invitation>> {
        Ok(None)
    }

    /// Changes nothing, and fails if the cluster's side could not take in this host.
    async fn check_join(&self, _: &Context<'_>, _: &JoinParams) -> Result<()> {
        Ok(())
    }

    /// Takes a stopped node out of the cluster.
    async fn deregister(&self, context: &Context<'_>, params: &LeaveParams) -> Result<()> {
        delete_node(context, params).await
    }

    /// Makes what the agent needs in order to join.
    async fn invite(&self, context: &Context<'_>, params: &JoinParams) -> Result<Invitation>;

    /// Runs after the agent's join has succeeded: finishes the joining, and withdraws the
    /// invitation.
    async fn register(&self, context: &Context<'_>, params: &JoinParams) -> Result<()>;
}

pub fn of(distribution: Distribution) -> &'static dyn Adapter {
    match distribution {
        Distribution::Kubeadm => &kubeadm::Kubeadm,
        Distribution::K3s => &k3s::Tool::K3s,
        Distribution::Rke2 => &k3s::Tool::Rke2,
        Distribution::Rke => &rke::Rke,
        Distribution::RancherDocker => &rancher::Registration::Docker,
        Distribution::RancherSystemAgent => &rancher::Registration::SystemAgent,
        Distribution::Custom => &custom::Custom,
    }
}

fn nodes(context: &Context<'_>) -> Api<Node> {
    Api::all(context.client.clone())
}

async fn delete_node(context: &Context<'_>, params: &LeaveParams) -> Result<()> {
    let LeaveParams { node, uid, .. } = params;
    ignore_superseded(nodes(context).delete(node.as_str(), &delete_by_uid(uid)).await)
        .with_context(|| format!("cannot delete Node {node}"))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?)
}

fn host_and_port(url: &str) -> Result<String> {
    let url = reqwest::Url::parse(url)?;
    Ok(format!(
        "{}:{}",
        url.host_str().context("its URL has no host")?,
        url.port_or_known_default().unwrap_or(443)
    ))
}
