//! k3s and RKE2: a node's password is kept in a Secret, which must go before its name can be used
//! again.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use noderoll_engine::NodeName;
use noderoll_proto::sha256;
use noderoll_proto::v1::{Invitation, K3sInvitation, invitation};

use super::token::{BootstrapToken, delete_secret, secrets};
use super::{Adapter, Context, JoinParams, LeaveParams, certificates, delete_node, nodes};
use crate::kubernetes::servers;

pub enum Tool {
    K3s,
    Rke2,
}

#[async_trait]
impl Adapter for Tool {
    async fn check(&self, context: &Context<'_>) -> Result<()> {
        BootstrapToken::of(&"check".into()).issue(context, &self.group(), true).await.map(drop)
    }

    async fn join_endpoint(&self, context: &Context<'_>) -> Result<Option<String>> {
        Ok(self.supervisors(context, None).await?.first().map(ToString::to_string))
    }

    async fn dry_run_invitation(&self, context: &Context<'_>) -> Result<Option<Invitation>> {
        Ok(Some(wrap(self.without_token(context, None).await?)))
    }

    async fn deregister(&self, context: &Context<'_>, params: &LeaveParams) -> Result<()> {
        delete_node(context, params).await?;
        self.forget_password(context, &params.node).await
    }

    async fn invite(&self, context: &Context<'_>, params: &JoinParams) -> Result<Invitation> {
        // An earlier holder of the name, or an attempt that failed, may have left one.
        self.forget_password(context, &params.node).await?;
        let join_server = params.join_server.as_ref();
        let k3s = self.without_token(context, join_server.map(|it| it.address.as_str())).await?;
        let token = match join_server {
            Some(join_server) => join_server.secret.clone(),
            None => {
                let token =
                    BootstrapToken::of(&params.host).issue(context, &self.group(), false).await?;
                format!("K10{}::{token}", k3s.authority_hash)
            }
        };
        Ok(wrap(K3sInvitation { token, ..k3s }))
    }

    async fn register(&self, context: &Context<'_>, params: &JoinParams) -> Result<()> {
        BootstrapToken::of(&params.host).withdraw(context).await
    }
}

impl Tool {
    fn name(&self) -> &'static str {
        match self {
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
        }
    }

    fn group(&self) -> String {
        format!("system:bootstrappers:{}:default-node-token", self.name())
    }

    /// Deletes the node's password, which the distribution would do only later. A Node that exists
    /// keeps its password.
    pub(super) async fn forget_password(
        &self,
        context: &Context<'_>,
        node: &NodeName,
    ) -> Result<()> {
        if nodes(context)
            .get_opt(node.as_str())
            .await?
            .is_some_and(|node| node.metadata.deletion_timestamp.is_none())
        {
            return Ok(());
        }
        let name = format!("{node}.node-password.{}", self.name());
        let Some(old) = secrets(context).get_opt(&name).await? else { return Ok(()) };
        delete_secret(context, &name).await?;
        let lingers = secrets(context)
            .get_opt(&name)
            .await?
            .is_some_and(|now| now.metadata.uid == old.metadata.uid);
        ensure!(
            !lingers,
            "the Secret kube-system/{name} cannot be deleted, so the host could not join; remove its finalizers"
        );
        Ok(())
    }

    async fn without_token(
        &self,
        context: &Context<'_>,
        join_server: Option<&str>,
    ) -> Result<K3sInvitation> {
        let supervisors = self.supervisors(context, join_server).await?;
        let mut urls = supervisors.iter().map(|address| format!("https://{address}"));
        let authority_pem = authority(context).await?;
        Ok(K3sInvitation {
            server: urls.next().context("the cluster lists no server")?,
            token: String::new(),
            other_servers: urls.collect(),
            authority_hash: hash(&authority_pem)?,
            authority_pem,
        })
    }

    /// Returns the addresses at which hosts join: `first`, and then each live server.
    async fn supervisors(
        &self,
        context: &Context<'_>,
        first: Option<&str>,
    ) -> Result<Vec<SocketAddr>> {
        let mut servers = servers::addresses(&context.client).await?;
        if let Some((address, listed)) = first.zip(servers.first()) {
            servers.insert(0, SocketAddr::new(address.parse()?, listed.port()));
        }
        if let Self::Rke2 = self {
            servers.iter_mut().for_each(|server| server.set_port(9345));
        }
        Ok(servers)
    }
}

fn wrap(k3s: K3sInvitation) -> Invitation {
    Invitation { invitation: Some(invitation::Invitation::K3s(k3s)) }
}

async fn authority(context: &Context<'_>) -> Result<String> {
    let published = Api::<ConfigMap>::namespaced(context.client.clone(), "kube-system")
        .get("kube-root-ca.crt")
        .await
        .context("cannot read the cluster's CA")?;
    published.data.unwrap_or_default().remove("ca.crt").context("kube-root-ca.crt has no CA")
}

/// Returns the CA's hash as a token's long form has it: that of the file or, for a chain, of its
/// root.
fn hash(pem: &str) -> Result<String> {
    let chain = certificates(pem.as_bytes())?;
    let is_root = |der: &&_| {
        x509_parser::parse_x509_certificate(AsRef::as_ref(*der))
            .is_ok_and(|(_, certificate)| certificate.subject() == certificate.issuer())
    };
    Ok(match chain.iter().find(is_root) {
        Some(root) if chain.len() > 1 => sha256(root),
        _ => sha256(pem.as_bytes()),
    })
}
