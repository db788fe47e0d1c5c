//! The cluster's half of leaving and joining, a module for each distribution. The agent does the host's half.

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
use crate::cluster::is_superseded;
use crate::cluster::node::exactly;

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
    /// Set if it joins as a server.
    pub sponsor: Option<Sponsor>,
}

/// The server that lets another in.
pub struct Sponsor {
    pub address: String,
    /// kubeadm's certificate key, or the token of k3s or RKE2.
    pub secret: String,
}

/// The coordinator may die in the middle of any call and make it again, so each is safe to repeat.
/// The caller sets the deadline, and afterwards checks the result against the cluster.
#[async_trait]
pub trait Membership: Sync {
    /// Changes nothing, and fails if a host could not now leave or join. `plan` calls it, and so does
    /// the rollout just before a node is stopped.
    async fn check(&self, context: &Context<'_>) -> Result<()>;

    /// The `HOST:PORT` that a joining host must be able to reach, if it is the host that calls.
    async fn door(&self, _: &Context<'_>) -> Result<Option<String>> {
        Ok(None)
    }

    /// An invitation with no credentials, for a distribution whose hosts can try their way in beforehand.
    async fn directions(&self, _: &Context<'_>) -> Result<Option<Invitation>> {
        Ok(None)
    }

    /// Changes nothing, and fails if the cluster's side could not take in this host.
    async fn check_arrival(&self, _: &Context<'_>, _: &Arrival) -> Result<()> {
        Ok(())
    }

    /// Takes a stopped node out of the cluster.
    async fn deregister(&self, context: &Context<'_>, departure: &Departure) -> Result<()> {
        delete_node(context, departure).await
    }

    /// Makes what the agent needs in order to join.
    async fn invite(&self, context: &Context<'_>, arrival: &Arrival) -> Result<Invitation>;

    /// Runs after the agent's join has succeeded: finishes the joining, and withdraws the invitation.
    async fn register(&self, context: &Context<'_>, arrival: &Arrival) -> Result<()>;
}

pub fn of(distribution: Distribution) -> &'static dyn Membership {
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

async fn delete_node(context: &Context<'_>, departure: &Departure) -> Result<()> {
    match nodes(context).delete(departure.node.as_str(), &exactly(&departure.uid)).await {
        Err(cause) if !is_superseded(&cause) => {
            Err(cause).with_context(|| format!("cannot delete Node {}", departure.node))
        }
        _ => Ok(()),
    }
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
