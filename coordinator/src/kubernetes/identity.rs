//! Which cluster this is. The UID of `kube-system` tells, since that namespace cannot be deleted.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use noderoll_engine::Uid;
use noderoll_engine::observed::ClusterError;
use tokio::time::timeout;

use super::{CONNECT_DEADLINE, Cluster, Concise};

impl Cluster {
    /// The context that was given, or else the one that was current when the kubeconfig was first read.
    pub fn context(&self) -> Option<&String> {
        self.context.get()
    }

    /// The UID that was given, or else that of the first cluster to answer.
    pub fn uid(&self) -> Option<&Uid> {
        self.claim.as_ref()?.uid.get()
    }

    /// Fails with [`ClusterError::Other`] if `client` leads anywhere else. `doctor` and `drain` have
    /// no claim, and so need no right to read the namespace.
    pub(super) async fn require_same(&self, client: &Client) -> Result<()> {
        let Some(claim) = &self.claim else { return Ok(()) };
        let found = cluster_uid(client).await?;
        let pinned = claim.uid.get_or_init(|| found.clone()).clone();
        if found == pinned { Ok(()) } else { Err(ClusterError::Other { pinned, found }.into()) }
    }
}

pub async fn cluster_uid(client: &Client) -> Result<Uid> {
    let namespaces = Api::<Namespace>::all(client.clone());
    let answer = timeout(CONNECT_DEADLINE, namespaces.get("kube-system")).await;
    let system = answer.ok().context("it does not answer")?.concise();
    let found = system.context("cannot get the namespace kube-system")?.uid();
    Ok(Uid::from(found.context("the namespace kube-system has no UID")?))
}
