//! The cluster lease, `kube-system/noderoll`: which installation owns the cluster. It never lapses.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client};
use noderoll_engine::Uid;
use noderoll_engine::observed::ClusterError;
use tokio::time::{sleep, timeout};

use super::{CONNECT_DEADLINE, Cluster, Concise};

const NAME: &str = "noderoll";
/// A renewal is also how a connection that has gone silent is noticed.
const RENEWAL: Duration = Duration::from_secs(5);

pub struct LeaseClaim {
    holder: String,
    /// The claim is to the cluster whose `kube-system` has this UID, and to no other.
    pub(super) uid: OnceLock<Uid>,
    /// The addresses of the cluster's API servers are kept in this file.
    pub(super) servers: PathBuf,
    /// Until this is set, the Lease is only read, so a plan takes no cluster.
    enabled: AtomicBool,
}

#[derive(PartialEq)]
pub(super) enum Ownership {
    Open,
    Theirs(String),
}

impl LeaseClaim {
    pub fn new(holder: String, uid: Option<Uid>, servers: PathBuf) -> Self {
        let uid = uid.map(OnceLock::from).unwrap_or_default();
        Self { holder, uid, servers, enabled: AtomicBool::new(false) }
    }
}

pub(super) async fn keep(cluster: &Cluster, client: &Client) -> Result<Infallible> {
    let Some(claim) = &cluster.claim else {
        cluster.update(|view| view.ownership = Some(Ownership::Open));
        return std::future::pending().await;
    };
    loop {
        renew(cluster, client, claim, false).await?;
        sleep(RENEWAL).await;
    }
}

async fn renew(
    cluster: &Cluster,
    client: &Client,
    claim: &LeaseClaim,
    by_force: bool,
) -> Result<()> {
    // Another cluster can take over an address without breaking a watch.
    cluster.require_same(client).await?;
    let leases = leases(client);
    let attempt = async {
        loop {
            let mut lease = leases.get_opt(NAME).await?.unwrap_or_default();
            let spec = lease.spec.get_or_insert_default();
            let holder = spec.holder_identity.clone();
            match holder.filter(|holder| *holder != claim.holder && !holder.is_empty()) {
                Some(other) if !by_force => return Ok(Ownership::Theirs(other)),
                _ if !claim.enabled.load(Ordering::Relaxed) => return Ok(Ownership::Open),
                _ => {
                    spec.holder_identity = Some(claim.holder.clone());
                    spec.renew_time = Some(MicroTime(Timestamp::now()));
                }
            }
            let params = PostParams::default();
            let written = match lease.metadata.name.replace(NAME.into()) {
                Some(_) => leases.replace(NAME, &params, &lease).await,
                None => leases.create(&params, &lease).await,
            };
            match written {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                written => return written.map(|_| Ownership::Open),
            }
        }
    };
    let ownership = timeout(CONNECT_DEADLINE, attempt).await.context("it does not answer")?;
    let ownership =
        Some(ownership.concise().context("cannot keep the Lease kube-system/noderoll")?);
    if cluster.view().ownership != ownership {
        cluster.update(|view| view.ownership = ownership);
    }
    Ok(())
}

fn leases(client: &Client) -> Api<Lease> {
    Api::namespaced(client.clone(), "kube-system")
}

impl Cluster {
    /// From now on the Lease is taken whenever it is free.
    pub fn enable_lease(&self) {
        if let Some(claim) = &self.claim {
            claim.enabled.store(true, Ordering::Relaxed);
        }
    }

    /// Takes the Lease now: if it is free, or `by_force` from whoever has it.
    pub async fn take_lease(&self, by_force: bool) -> Result<()> {
        self.enable_lease();
        if let Some(other @ ClusterError::Other { .. }) = self.view().error() {
            return Err(other.into());
        }
        let client = self.client.lock().clone();
        let (client, claim) =
            client.zip(self.claim.as_ref()).context("the cluster has not answered yet")?;
        renew(self, &client, claim, by_force).await
    }

    pub async fn give_up_lease(&self) -> Result<()> {
        let leases = leases(&self.client()?);
        let claim = self.claim.as_ref().context("it was never claimed")?;
        claim.enabled.store(false, Ordering::Relaxed);
        let lease = leases.get(NAME).await?;
        if lease.spec.is_some_and(|spec| spec.holder_identity.as_ref() == Some(&claim.holder)) {
            let unchanged =
                Preconditions { uid: None, resource_version: lease.metadata.resource_version };
            leases.delete(NAME, &DeleteParams::default().preconditions(unchanged)).await?;
        }
        Ok(())
    }
}
