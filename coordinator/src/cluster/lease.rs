//! The cluster lease, `kube-system/noderoll`: which installation owns the cluster. It never lapses.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use super::{CONNECT_DEADLINE, Cluster, plainly};

const NAME: &str = "noderoll";
/// A renewal is also how a connection that has gone silent is noticed.
const RENEWAL: Duration = Duration::from_secs(5);

pub struct Claim {
    holder: String,
    /// The file that keeps the addresses of its API servers.
    pub(super) servers: PathBuf,
    /// Until it is pressed, as for a plan, the Lease is only read.
    pressed: AtomicBool,
}

#[derive(PartialEq)]
pub(super) enum Ownership {
    Open,
    Theirs(String),
}

impl Claim {
    pub fn new(holder: String, servers: PathBuf) -> Self {
        Self { holder, servers, pressed: AtomicBool::new(false) }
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

async fn renew(cluster: &Cluster, client: &Client, claim: &Claim, by_force: bool) -> Result<()> {
    let leases = leases(client);
    let attempt = async {
        loop {
            let mut lease = leases.get_opt(NAME).await?.unwrap_or_default();
            let spec = lease.spec.get_or_insert_default();
            match spec
                .holder_identity
                .clone()
                .filter(|holder| *holder != claim.holder && !holder.is_empty())
            {
                Some(other) if !by_force => return Ok(Ownership::Theirs(other)),
                _ if !claim.pressed.load(Ordering::Relaxed) => return Ok(Ownership::Open),
                _ => {
                    (spec.holder_identity, spec.renew_time) =
                        (Some(claim.holder.clone()), Some(MicroTime(Timestamp::now())))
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
    let ownership = Some(
        ownership
            .map_err(|cause| plainly(&cause))
            .context("cannot keep the Lease kube-system/noderoll")?,
    );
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
    pub fn press_claim(&self) {
        self.claim.iter().for_each(|claim| claim.pressed.store(true, Ordering::Relaxed));
    }

    /// Takes the Lease now: if it is free, or `by_force` from whoever has it.
    pub async fn take_lease(&self, by_force: bool) -> Result<()> {
        self.press_claim();
        let client = self.client.lock().clone();
        let (client, claim) =
            client.zip(self.claim.as_ref()).context("the cluster has not answered yet")?;
        renew(self, &client, claim, by_force).await
    }

    pub async fn give_up_lease(&self) -> Result<()> {
        let (leases, claim) =
            (leases(&self.client()?), self.claim.as_ref().context("it was never claimed")?);
        claim.pressed.store(false, Ordering::Relaxed);
        let lease = leases.get(NAME).await?;
        if lease.spec.is_some_and(|spec| spec.holder_identity.as_ref() == Some(&claim.holder)) {
            let unchanged =
                Preconditions { uid: None, resource_version: lease.metadata.resource_version };
            leases.delete(NAME, &DeleteParams::default().preconditions(unchanged)).await?;
        }
        Ok(())
    }
}
