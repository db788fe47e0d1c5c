//! The few calls that we make to Rancher.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use noderoll_engine::spec::RancherSpec;
use noderoll_proto::printable;
use reqwest::{Certificate, Method, Response, StatusCode, Url};
use serde_json::Value;

use crate::credential::{self, Sensitive};
use crate::distribution::Context;
use crate::web;

const REQUEST_DEADLINE: Duration = Duration::from_secs(30);

/// Rancher writes this annotation, as `CLUSTER:PROJECT`, on the system namespaces of every cluster
/// that it manages.
const PROJECT: &str = "field.cattle.io/projectId";

pub struct Rancher {
    http: reqwest::Client,
    url: Url,
    token: Sensitive,
    /// Rancher's id for this cluster.
    pub cluster: String,
}

impl Rancher {
    pub async fn connect(context: &Context<'_>) -> Result<Self> {
        let spec = context.spec.rancher.as_ref().context(
            "these nodes leave and join through Rancher; \
             give the Cluster `rancher: {url: URL, credential: FILE}`",
        )?;
        Ok(Self {
            url: parse_url(&spec.url)?,
            http: http_client(spec)?,
            token: credential::read(&context.client, &spec.credential).await?,
            cluster: cluster_id(&context.client).await?,
        })
    }

    /// Returns `None` if there is no such object.
    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        let Some(response) = self.call(Method::GET, path).await? else { return Ok(None) };
        response.json().await.with_context(|| format!("{} is not Rancher's API", self.url))
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        let mut list = self.get(path).await?.unwrap_or_default();
        match list.get_mut("data").map(Value::take) {
            Some(Value::Array(items)) => Ok(items),
            _ => bail!("{} has no {path}; check the URL, and what the token may do", self.url),
        }
    }

    /// Lists this cluster's objects of a kind in the `/v3` API.
    pub async fn list_own(&self, kind: &str) -> Result<Vec<Value>> {
        self.list(&format!("/v3/{kind}?clusterId={}&limit=-1", self.cluster)).await
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.call(Method::DELETE, path).await.map(drop)
    }

    pub async fn download(&self, path: &str) -> Result<Vec<u8>> {
        let response = self.call(Method::GET, path).await?;
        let response = response.with_context(|| format!("{} does not serve {path}", self.url))?;
        Ok(response.bytes().await?.into())
    }

    async fn call(&self, method: Method, path: &str) -> Result<Option<Response>> {
        let request = self.http.request(method.clone(), self.url.join(path)?);
        let request = request.bearer_auth(self.token.expose()).header("Accept", "application/json");
        let response = request.send().await.with_context(|| {
            format!(
                "cannot reach Rancher at {} (a private CA goes in `rancher.certificateAuthority`)",
                self.url
            )
        })?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::UNAUTHORIZED => {
                bail!("Rancher does not accept the token; make a new API key")
            }
            status if status.is_success() => Ok(Some(response)),
            status => {
                let body: Value = response.json().await.unwrap_or_default();
                let message = printable(body["message"].as_str().unwrap_or("no reason given"));
                bail!("Rancher answered {method} {path} with {status}: {message}")
            }
        }
    }
}

/// People paste the address of the dashboard or of `/v3`; only its origin counts.
fn parse_url(text: &str) -> Result<Url> {
    let scheme = if text.contains("://") { "" } else { "https://" };
    let url = Url::parse(&format!("{scheme}{}", text.trim())).context("`rancher.url` is no URL")?;
    ensure!(url.scheme() == "https", "`rancher.url` must begin with https://");
    Ok(url.origin().ascii_serialization().parse()?)
}

fn http_client(spec: &RancherSpec) -> Result<reqwest::Client> {
    let mut builder = web::client().timeout(REQUEST_DEADLINE);
    if let Some(path) = &spec.certificate_authority {
        let pem = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let roots = Certificate::from_pem_bundle(&pem).unwrap_or_default();
        ensure!(!roots.is_empty(), "{} holds no PEM certificate", path.display());
        builder = builder.tls_certs_only(roots);
    }
    Ok(builder.build()?)
}

/// Asking the cluster itself means that we cannot act on another one that has the same node names.
async fn cluster_id(client: &kube::Client) -> Result<String> {
    let system = Api::<Namespace>::all(client.clone()).get("kube-system").await?;
    let project = system.annotations().get(PROJECT).and_then(|project| project.split_once(':'));
    let id = project.map(|(cluster, _)| cluster).filter(|id| is_name(id)).with_context(|| {
        format!("no Rancher manages this cluster: the namespace kube-system lacks {PROJECT}")
    })?;
    Ok(id.to_owned())
}

/// Whether text from the cluster can go into a URL as it is.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_url_as_people_paste_it() {
        for pasted in ["r.example", "https://r.example/v3", "https://me:pw@r.example/dashboard/c/x"]
        {
            assert_eq!(parse_url(pasted).unwrap().as_str(), "https://r.example/");
        }
        assert!(parse_url("http://r.example").is_err());
    }
}
