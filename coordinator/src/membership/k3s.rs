//! k3s and RKE2: a node's password is kept in a Secret, which must go before its name can be used again.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use noderoll_engine::NodeName;
use noderoll_proto::sha256;
use noderoll_proto::v1::{Invitation, K3sInvitation, invitation};

use super::token::{BootstrapToken, delete_secret, secrets};
use super::{Arrival, Context, Departure, Membership, certificates, delete_node, nodes};
use crate::cluster::servers;

pub enum Tool {
    K3s,
    Rke2,
}

#[async_trait]
impl Membership for Tool {
    async fn check(&self, context: &Context<'_>) -> Result<()> {
        BootstrapToken::of(&"check".into()).issue(context, &self.group(), true).await.map(drop)
    }

    async fn door(&self, context: &Context<'_>) -> Result<Option<String>> {
        Ok(self.supervisors(context, None).await?.first().map(ToString::to_string))
    }

    async fn directions(&self, context: &Context<'_>) -> Result<Option<Invitation>> {
        Ok(Some(wrap(self.without_token(context, None).await?)))
    }

    async fn deregister(&self, context: &Context<'_>, departure: &Departure) -> Result<()> {
        delete_node(context, departure).await?;
        self.forget_password(context, &departure.node).await
    }

    async fn invite(&self, context: &Context<'_>, arrival: &Arrival) -> Result<Invitation> {
        // An earlier holder of the name, or an attempt that failed, may have left one.
        self.forget_password(context, &arrival.node).await?;
        let sponsor = arrival.sponsor.as_ref();
        let k3s = self.without_token(context, sponsor.map(|it| it.address.as_str())).await?;
        let token = match sponsor {
            Some(sponsor) => sponsor.secret.clone(),
            None => {
                let token =
                    BootstrapToken::of(&arrival.host).issue(context, &self.group(), false).await?;
                format!("K10{}::{token}", k3s.authority_hash)
            }
        };
        Ok(wrap(K3sInvitation { token, ..k3s }))
    }

    async fn register(&self, context: &Context<'_>, arrival: &Arrival) -> Result<()> {
        BootstrapToken::of(&arrival.host).withdraw(context).await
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

    /// The distribution deletes it too, but in its own time. That of a Node in service is left alone.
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
            "the Secret kube-system/{name} will not go, and the host would be turned away; remove its finalizers"
        );
        Ok(())
    }

    async fn without_token(
        &self,
        context: &Context<'_>,
        sponsor: Option<&str>,
    ) -> Result<K3sInvitation> {
        let supervisors = self.supervisors(context, sponsor).await?;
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

    /// Where hosts join: on the server at the address `first`, and then on each that is live.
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

/// What a token's long form says of the CA: the hash of its file, or for a chain that of its root.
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
