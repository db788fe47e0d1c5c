//! Kubernetes' bootstrap tokens: one for each joining host, which expires by itself if it is not
//! withdrawn.

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, DeleteParams, PostParams};
use noderoll_engine::{HostId, HumanDuration};
use noderoll_proto::{random, sha256};
use serde_json::json;

use super::Context;
use crate::kubernetes::ignore_superseded;

/// This is longer than a host is given to join.
const LIFETIME: HumanDuration = HumanDuration::minutes(20);

pub struct BootstrapToken {
    pub id: String,
}

impl BootstrapToken {
    pub fn of(host: &HostId) -> Self {
        Self { id: format!("{:.6}", sha256(host.as_str().as_bytes())) }
    }

    /// Returns `ID.SECRET`. An existing token is extended and not replaced, since a join may be
    /// using it.
    pub async fn issue(&self, context: &Context<'_>, group: &str, dry_run: bool) -> Result<String> {
        let secrets = secrets(context);
        let name = self.name();
        let issue = async {
            let existing = secrets.get_opt(&name).await?;
            let known = existing.as_ref().and_then(|secret| {
                String::from_utf8(secret.data.as_ref()?.get("token-secret")?.0.clone()).ok()
            });
            let secret = known.map_or_else(|| random::<8>().map(hex::encode), Ok)?;
            let wanted = serde_json::from_value(json!({
                "metadata": {"name": name},
                "type": "bootstrap.kubernetes.io/token",
                "stringData": {
                    "description": "Lets one host join; made by noderoll.",
                    "token-id": self.id,
                    "token-secret": secret,
                    "expiration": format!("{:.0}", LIFETIME.after(Timestamp::now())),
                    "usage-bootstrap-authentication": "true",
                    "usage-bootstrap-signing": "true",
                    "auth-extra-groups": group,
                },
            }))?;
            let params = PostParams { dry_run, ..PostParams::default() };
            match existing {
                Some(_) => secrets.replace(&name, &params, &wanted).await?,
                None => secrets.create(&params, &wanted).await?,
            };
            anyhow::Ok(format!("{}.{secret}", self.id))
        };
        issue.await.context("cannot make a bootstrap token in kube-system")
    }

    pub async fn withdraw(&self, context: &Context<'_>) -> Result<()> {
        delete_secret(context, &self.name()).await
    }

    fn name(&self) -> String {
        format!("bootstrap-token-{}", self.id)
    }
}

pub fn secrets(context: &Context<'_>) -> Api<Secret> {
    Api::namespaced(context.client.clone(), "kube-system")
}

pub async fn delete_secret(context: &Context<'_>, name: &str) -> Result<()> {
    ignore_superseded(secrets(context).delete(name, &DeleteParams::default()).await)
        .with_context(|| format!("cannot delete the Secret kube-system/{name}"))
}
