//! Asking a server's supervisor, as a joining node would, whether it is there and takes a token.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use backon::{ConstantBuilder, Retryable};
use reqwest::{Certificate, Client, RequestBuilder, StatusCode, Url, redirect};
use tokio::net::lookup_host;
use tokio::time::timeout;

use super::flavor::Flavor;

const REQUEST_DEADLINE: Duration = Duration::from_secs(4);
/// One lost request must not cause the operator's `server` to be replaced.
const RETRIES: usize = 2;
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Every supervisor's certificate has this name. It need not have the one in `server:`, since k3s connects through
/// loopback.
const SERVER_NAME: &str = "kubernetes";

pub struct Supervisor {
    pub url: String,
    client: Client,
    base: Url,
}

impl Supervisor {
    /// Fails unless a server of the cluster that has this CA answers at `url`.
    pub async fn reach(url: &str, authority_pem: &str) -> Result<Self> {
        let retries = ConstantBuilder::new().with_delay(RETRY_DELAY).with_max_times(RETRIES);
        let reached = (|| Self::reach_once(url, authority_pem)).retry(retries).await;
        reached.map_err(|cause| anyhow!("{url}: {}", cause.root_cause()))
    }

    async fn reach_once(url: &str, authority_pem: &str) -> Result<Self> {
        let mut base = Url::parse(url)?;
        ensure!(base.scheme() == "https", "it is not an https URL");
        let host = base.host_str().context("it has no host")?;
        let port = base.port().unwrap_or(443);
        let addresses: Vec<_> =
            timeout(REQUEST_DEADLINE, lookup_host(format!("{host}:{port}"))).await??.collect();
        let client = Client::builder()
            .tls_certs_only(Certificate::from_pem_bundle(authority_pem.as_bytes())?)
            .resolve_to_addrs(SERVER_NAME, &addresses)
            .no_proxy()
            .redirect(redirect::Policy::none())
            .timeout(REQUEST_DEADLINE)
            .build()?;
        base.set_host(Some(SERVER_NAME))?;
        let supervisor = Self { url: url.to_owned(), client, base };
        let status = supervisor.get("/cacerts")?.send().await?.status();
        ensure!(status == StatusCode::OK, "it answers {status}");
        Ok(supervisor)
    }

    /// Tests whether a worker could join with this password. The request is for a public file, and creates no Node.
    pub async fn accepts(&self, flavor: Flavor, password: &str) -> Result<bool> {
        let request = self.get(&format!("/v1-{flavor}/server-ca.crt"))?;
        let answer = request.basic_auth("node", Some(password)).send().await;
        match answer.with_context(|| format!("cannot try its token at {}", self.url))?.status() {
            StatusCode::OK => Ok(true),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Ok(false),
            status => bail!("cannot try its token: {} answers {status}", self.url),
        }
    }

    fn get(&self, path: &str) -> Result<RequestBuilder> {
        Ok(self.client.get(self.base.join(path)?))
    }
}
