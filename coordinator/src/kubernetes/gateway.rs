//! Reaches an API server at its own address when the kubeconfig is for a gateway, such as Rancher.
//!
//! The gateway's authority and credentials mean nothing there. So the cluster is asked, through the
//! gateway, for its own authority, and for a short-lived token of an account that has no rights:
//! whoever is authenticated may read `/readyz` and `/version`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http::header::CONTENT_TYPE;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::Concise;
use super::connection::Connection;

const TOKEN_PATH: &str = "/api/v1/namespaces/kube-public/serviceaccounts/default/token";
/// Kubernetes makes none that is shorter.
const TOKEN_LIFE: Duration = Duration::from_secs(600);

pub(super) const NO_TOKEN: &str = "the kubeconfig is for a gateway, so let its user create \
    serviceaccounts/token for kube-public/default, or use one that is valid at the API servers";

/// Keeps the last token, since the servers are probed every second or so while one is changed.
#[derive(Default)]
pub(super) struct Bypass(Mutex<Option<(Instant, Connection)>>);

impl Bypass {
    /// Returns `gateway` with the cluster's own authority and token. Without the right to a token
    /// it is anonymous, which kubeadm's servers allow.
    pub async fn connection(&self, gateway: &Connection, client: &Client) -> Result<Connection> {
        let mut kept = self.0.lock().await;
        if let Some((_, connection)) = kept.as_ref().filter(|it| it.0.elapsed() < TOKEN_LIFE / 2) {
            return Ok(connection.clone());
        }
        let maps = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
        let authority = maps.get("kube-root-ca.crt").await.concise();
        let authority = authority
            .and_then(|map| map.data.unwrap_or_default().remove("ca.crt").context("it is empty"))
            .context("cannot read the ConfigMap kube-system/kube-root-ca.crt")?;
        let token = token(client).await.ok();
        let connection = gateway.as_stranger(&authority, token.clone())?;
        *kept = token.map(|_| (Instant::now(), connection.clone()));
        Ok(connection)
    }
}

async fn token(client: &Client) -> Result<String> {
    let body = json!({"spec": {"expirationSeconds": TOKEN_LIFE.as_secs()}});
    let request = http::Request::post(TOKEN_PATH).header(CONTENT_TYPE, "application/json");
    let answer: Value = client.request(request.body(body.to_string().into_bytes())?).await?;
    answer["status"]["token"].as_str().map(str::to_owned).context("the answer has no token")
}
