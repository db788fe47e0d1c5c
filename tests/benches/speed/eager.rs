//! The floor for a drain: it asks for every eviction at once, and again every 30 ms until it is granted.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::config::Kubeconfig;
use kube::runtime::wait::{await_condition, conditions};
use kube::{Api, Client, Config, ResourceExt};
use noderoll_tests::{Cluster, PATIENCE};
use tokio::time::{sleep, timeout};

const PAUSE: Duration = Duration::from_millis(30);

pub fn drain(cluster: &Cluster, node: &'static str) -> Result<()> {
    let kubeconfig = cluster.kubeconfig().to_owned();
    let draining = cluster.lab().thread(move || {
        tokio::runtime::Runtime::new()?
            .block_on(async { timeout(PATIENCE, empty(client(&kubeconfig).await?, node)).await? })
    })?;
    draining.join().map_err(|_| anyhow!("the eager drain panicked"))?
}

pub async fn client(kubeconfig: &Path) -> Result<Client> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await?;
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

async fn empty(client: Client, node: &str) -> Result<()> {
    Api::<Node>::all(client.clone()).cordon(node).await?;
    let pods = Api::<Pod>::namespaced(client, "default");
    let listed = pods.list(&ListParams::default().fields(&format!("spec.nodeName={node}"))).await?;
    try_join_all(listed.iter().map(|pod| evict(&pods, pod))).await.map(drop)
}

async fn evict(pods: &Api<Pod>, pod: &Pod) -> Result<()> {
    let (name, uid) = (pod.name_any(), pod.uid().unwrap_or_default());
    while let Err(cause) = pods.evict(&name, &Default::default()).await {
        match cause {
            kube::Error::Api(status) if status.code == 429 => sleep(PAUSE).await,
            other => return Err(other.into()),
        }
    }
    Ok(await_condition(pods.clone(), &name, conditions::is_deleted(&uid)).await.map(drop)?)
}
