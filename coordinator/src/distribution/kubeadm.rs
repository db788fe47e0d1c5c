//! kubeadm: a host joins with a bootstrap token, and the address and CA that the cluster publishes.

use std::time::Duration;

use anyhow::{Context as _, Result};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::config::Kubeconfig;
use kube::runtime::wait::await_condition;
use noderoll_proto::sha256;
use noderoll_proto::v1::{Invitation, KubeadmInvitation, invitation};
use tokio::time::timeout;

use super::token::{BootstrapToken, delete_secret};
use super::{Adapter, Context, JoinParams, certificates, host_and_port};

const GROUP: &str = "system:bootstrappers:kubeadm:default-node-token";
const CLUSTER_INFO: &str = "cluster-info";
const SIGNING_DEADLINE: Duration = Duration::from_secs(60);

pub struct Kubeadm;

#[async_trait]
impl Adapter for Kubeadm {
    async fn check(&self, context: &Context<'_>) -> Result<()> {
        BootstrapToken::of(&"check".into()).issue(context, GROUP, true).await.map(drop)
    }

    async fn join_endpoint(&self, context: &Context<'_>) -> Result<Option<String>> {
        Ok(Some(published(context).await?.endpoint))
    }

    async fn invite(&self, context: &Context<'_>, params: &JoinParams) -> Result<Invitation> {
        let token = BootstrapToken::of(&params.host);
        let kubeadm = KubeadmInvitation {
            token: token.issue(context, GROUP, false).await?,
            certificate_key: params
                .join_server
                .as_ref()
                .map(|it| it.secret.clone())
                .unwrap_or_default(),
            ..published(context).await?
        };
        // A join that starts before this signature exists sleeps five seconds before it looks
        // again.
        let signature = format!("jws-kubeconfig-{}", token.id);
        let is_signed = |info: Option<&ConfigMap>| {
            info.and_then(|info| info.data.as_ref())
                .is_some_and(|data| data.contains_key(&signature))
        };
        let signed =
            timeout(SIGNING_DEADLINE, await_condition(public(context), CLUSTER_INFO, is_signed))
                .await;
        signed.context(
            "kube-controller-manager did not sign cluster-info for the join token; \
             check that it runs",
        )??;
        Ok(Invitation { invitation: Some(invitation::Invitation::Kubeadm(kubeadm)) })
    }

    async fn register(&self, context: &Context<'_>, params: &JoinParams) -> Result<()> {
        if params.join_server.is_some() {
            delete_secret(context, "kubeadm-certs").await?;
        }
        BootstrapToken::of(&params.host).withdraw(context).await
    }
}

pub async fn cluster_configuration(context: &Context<'_>) -> Result<String> {
    let what = "cannot read ClusterConfiguration in the ConfigMap kube-system/kubeadm-config";
    let map = Api::<ConfigMap>::namespaced(context.client.clone(), "kube-system")
        .get("kubeadm-config")
        .await
        .context(what)?;
    map.data.unwrap_or_default().remove("ClusterConfiguration").context(what)
}

fn public(context: &Context<'_>) -> Api<ConfigMap> {
    Api::namespaced(context.client.clone(), "kube-public")
}

/// Returns an invitation without a token.
async fn published(context: &Context<'_>) -> Result<KubeadmInvitation> {
    let read = async {
        let info = public(context).get(CLUSTER_INFO).await?.data.unwrap_or_default();
        let kubeconfig =
            Kubeconfig::from_yaml(info.get("kubeconfig").context("it has no kubeconfig")?)?;
        let cluster = kubeconfig
            .clusters
            .into_iter()
            .find_map(|named| named.cluster)
            .context("it names no cluster")?;
        let authorities = certificates(
            &BASE64_STANDARD.decode(cluster.certificate_authority_data.context("it has no CA")?)?,
        )?;
        let hash = |der: &[u8]| {
            anyhow::Ok(format!(
                "sha256:{}",
                sha256(x509_parser::parse_x509_certificate(der)?.1.public_key().raw)
            ))
        };
        anyhow::Ok(KubeadmInvitation {
            endpoint: host_and_port(&cluster.server.context("it names no server")?)?,
            ca_hashes: authorities.iter().map(|der| hash(der)).collect::<Result<_>>()?,
            ..KubeadmInvitation::default()
        })
    };
    read.await.context(
        "cannot use the ConfigMap kube-public/cluster-info, by which kubeadm finds its cluster",
    )
}
