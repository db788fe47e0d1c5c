//! Reaches each API server directly, to probe its health and to fail over when one is down.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client, ResourceExt};
use noderoll_engine::control_plane::host_in;
use noderoll_engine::probe::{ApiProbe, ApiServer, Reference};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::connection::{Connection, Unanswered};
use super::{Cluster, Concise, gateway, root_message};
use crate::json_file;

const PROBE_DEADLINE: Duration = Duration::from_secs(3);
const LOOKUP_DEADLINE: Duration = Duration::from_secs(1);
const RELISTING: Duration = Duration::from_secs(15);

/// Lists the servers that are up. One that has been down for some seconds is not listed.
pub async fn addresses(client: &Client) -> Result<Vec<SocketAddr>> {
    let slice = Api::<EndpointSlice>::namespaced(client.clone(), "default")
        .get("kubernetes")
        .await
        .context("cannot list the cluster's servers")?;
    let port =
        slice.ports.into_iter().flatten().find_map(|port| port.port).unwrap_or(6443).try_into()?;
    let hosts = slice.endpoints.into_iter().flat_map(|endpoint| endpoint.addresses);
    hosts.map(|host| Ok(SocketAddr::new(host.parse()?, port))).collect()
}

/// Keeps the list in `file`, so that a coordinator which starts while its kubeconfig's server is
/// down finds another.
pub(super) async fn remember(client: &Client, file: Option<&Path>) -> std::convert::Infallible {
    let Some(file) = file else { return std::future::pending().await };
    loop {
        let listed = addresses(client).await.unwrap_or_default();
        if !listed.is_empty() && listed != remembered(file) {
            json_file::write(file, &listed).unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
        }
        sleep(RELISTING).await;
    }
}

fn remembered(file: &Path) -> Vec<SocketAddr> {
    json_file::read(file).ok().flatten().unwrap_or_default()
}

/// Returns `connection` if its server is ready, and otherwise one to a server that is. The cluster's
/// CA signs both. A gateway fails over by itself.
pub(super) async fn choose(connection: &Connection, file: Option<&Path>) -> Connection {
    let addresses = file.map(remembered).unwrap_or_default();
    let others: Vec<_> = addresses.iter().flat_map(|address| connection.at(address)).collect();
    if others.is_empty() || connection.is_through_gateway() || probe(connection).await.is_ok() {
        return connection.clone();
    }
    let answers = join_all(others.iter().map(probe)).await;
    others
        .into_iter()
        .zip(answers)
        .find(|(_, answer)| answer.is_ok())
        .map_or_else(|| connection.clone(), |(other, _)| other)
}

#[derive(Debug, thiserror::Error)]
enum NotReady {
    /// The connection's authority has not signed the server's certificate.
    #[error("{0}")]
    Untrusted(anyhow::Error),
    /// The server does not take the connection's credentials.
    #[error("{0}")]
    Refused(anyhow::Error),
}

/// Returns the server's version if it is ready.
async fn probe(connection: &Connection) -> Result<String> {
    let client = connection.client(None)?;
    let asked = async {
        let ready = client.request_text(http::Request::get("/readyz").body(Vec::new())?).await;
        ready.map_err(|cause| match &cause {
            // The server's own answer lists every check, which is too long to show.
            kube::Error::Api(status) if status.code >= 500 => {
                anyhow!("it says that it is not ready")
            }
            kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
                NotReady::Refused(root_message(&cause)).into()
            }
            kube::Error::Service(inner)
                if inner.downcast_ref::<Unanswered>().is_some_and(|it| it.is_untrusted) =>
            {
                NotReady::Untrusted(root_message(&cause)).into()
            }
            _ => root_message(&cause),
        })?;
        Ok(client.apiserver_version().await.concise()?.git_version)
    };
    timeout(PROBE_DEADLINE, asked).await.ok().context("it does not answer")?
}

impl Cluster {
    pub async fn probe(&self) -> Result<ApiProbe> {
        let client = self.client()?;
        let connection =
            self.connection.lock().clone().context("the cluster has not answered yet")?;
        let namespaces = Api::<Namespace>::all(client.clone());
        let read = async {
            tokio::try_join!(
                addresses(&client),
                async { Ok(namespaces.get("kube-system").await?.uid().unwrap_or_default()) },
                async { Ok(client.apiserver_version().await?.git_version) },
                setting(&client, "kube-public", "cluster-info", "kubeconfig"),
                setting(&client, "kube-system", "kube-proxy", "kubeconfig.conf"),
                setting(&client, "kube-system", "kubeadm-config", "ClusterConfiguration"),
            )
        };
        let (listed, identity, version, info, proxy, kubeadm) =
            timeout(PROBE_DEADLINE, read).await.ok().context("its API does not answer")??;

        let server = |kubeconfig: &Value| {
            kubeconfig["clusters"][0]["cluster"]["server"].as_str().map(str::to_owned)
        };
        let endpoint =
            kubeadm["controlPlaneEndpoint"].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
        let named = [
            (
                "`controlPlaneEndpoint` in the ConfigMap kube-system/kubeadm-config",
                endpoint.clone(),
                false,
            ),
            ("the ConfigMap kube-public/cluster-info", server(&info), false),
            ("the ConfigMap kube-system/kube-proxy", server(&proxy), false),
            ("the coordinator's kubeconfig", Some(connection.url.to_string()), true),
        ];
        let references = named
            .into_iter()
            .filter_map(|(setting, url, is_ours)| Some(reference(setting, url?, is_ours)));
        let (references, servers) = tokio::join!(
            join_all(references),
            join_all(listed.iter().map(|address| self.probe_server(&connection, &client, address)))
        );
        Ok(ApiProbe {
            identity: identity.into(),
            version,
            servers,
            published: server(&info)
                .map(|url| url.trim_start_matches("https://").trim_end_matches('/').to_owned()),
            lacks_endpoint: !kubeadm.is_null() && endpoint.is_none(),
            kubeadm_version: kubeadm["kubernetesVersion"].as_str().unwrap_or_default().into(),
            references,
        })
    }

    async fn probe_server(
        &self,
        connection: &Connection,
        client: &Client,
        address: &SocketAddr,
    ) -> ApiServer {
        let answer = async {
            if !connection.is_through_gateway() {
                match probe(&connection.at(address)?).await {
                    // A gateway with no path in its URL shows only by its other authority.
                    Err(cause) if matches!(cause.downcast_ref(), Some(NotReady::Untrusted(_))) => {}
                    answer => return answer,
                }
            }
            let bypass = timeout(PROBE_DEADLINE, self.bypass.connection(connection, client)).await;
            let bypass = bypass.ok().context("the kubeconfig's server does not answer")??;
            probe(&bypass.at(address)?).await.map_err(|cause| match cause.downcast_ref() {
                Some(NotReady::Refused(_)) => {
                    anyhow!("it refuses the probe; {}", gateway::NO_TOKEN)
                }
                _ => cause,
            })
        };
        let answer = answer.await;
        ApiServer {
            address: address.ip().to_string(),
            error: answer.as_ref().err().map(|cause| format!("{cause:#}")),
            version: answer.unwrap_or_default(),
        }
    }
}

/// Reads a YAML document from a ConfigMap, or returns null if there is none.
async fn setting(client: &Client, namespace: &str, name: &str, key: &str) -> Result<Value> {
    let map = Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(name).await?;
    let Some(text) = map.and_then(|map| map.data?.remove(key)) else { return Ok(Value::Null) };
    serde_saphyr::from_str(&text)
        .with_context(|| format!("cannot read {key} in the ConfigMap {namespace}/{name}"))
}

async fn reference(setting: &str, url: String, is_ours: bool) -> Reference {
    let host = host_in(&url);
    let found = timeout(LOOKUP_DEADLINE, tokio::net::lookup_host((host, 0))).await;
    let addresses =
        found.into_iter().flatten().flatten().map(|address| address.ip().to_string()).collect();
    Reference { setting: setting.to_owned(), host: host.to_owned(), addresses, is_ours }
}
