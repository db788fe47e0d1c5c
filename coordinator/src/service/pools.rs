//! Commands about drivers, templates, credentials and their owners.

use std::path::PathBuf;

use anyhow::Result;
use noderoll_engine::registry::{Actor, CredentialSource, PoolRefusal, PoolRegistry};
use noderoll_engine::spec::PowerSpec;
use noderoll_engine::{ClusterName, CredentialName};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, manage_request::Verb};

use super::names::valid_name;
use super::{Coordinator, refused, unknown_command};
use crate::drivers::secrets::Secrets;
use crate::state::Change;
use crate::store::audit;

impl Coordinator {
    pub async fn manage(&self, actor: &Actor, request: v1::ManageRequest) -> Result<String> {
        let name = request.name.as_str();
        let other = request.other.as_str();
        let done = match request.verb() {
            Verb::ActivateDriver => format!("activated driver {name}"),
            Verb::DeactivateDriver => {
                format!("deactivated driver {name}; it makes no machines, and still deletes them")
            }
            Verb::CloneTemplate => format!("cloned template {name} as {}", valid_name(other)?),
            Verb::AssignTemplate => format!("gave template {name} to {}", valid_name(other)?),
            Verb::Unspecified => return Err(unknown_command()),
        };
        let change = |registry: &mut PoolRegistry| match request.verb() {
            Verb::CloneTemplate => registry.clone_template(actor, &name.into(), &other.into()),
            Verb::AssignTemplate => registry.assign_template(actor, &name.into(), other.into()),
            verb => registry.switch_driver(actor, &name.into(), verb == Verb::ActivateDriver),
        };
        self.edit_registry(actor, done, change).await
    }

    pub async fn set_credential(
        &self,
        actor: &Actor,
        request: v1::CredentialRequest,
    ) -> Result<String> {
        let name = CredentialName::from(valid_name(&request.name)?);
        if self.powered_with(&name).await.is_some() {
            actor.require_admin("set the credential of a cluster's `power`").map_err(refused)?;
        }
        let mut registry = self.state.lock().await.infra.registry.clone();
        let before = registry.credentials.get(&name).map(|credential| credential.source.clone());
        let source = match (request.path.map(PathBuf::from), request.cluster, &before) {
            (Some(path), ..) if path.is_absolute() => CredentialSource::File(path),
            (Some(_), ..) => {
                return Err(Exit::BadInput
                    .because("--path is a file on the coordinator; give its absolute path"));
            }
            (None, None, Some(secret @ CredentialSource::Secret(_))) => secret.clone(),
            (None, cluster, _) => {
                CredentialSource::Secret(cluster.unwrap_or("default".into()).into())
            }
        };
        let declare =
            |registry: &mut PoolRegistry| registry.declare_credential(actor, &name, source.clone());
        declare(&mut registry).map_err(refused)?;
        match &source {
            CredentialSource::File(path) => {
                drop(Secrets::from_file(path).map_err(|cause| Exit::BadInput.because(cause))?)
            }
            CredentialSource::Secret(cluster) => {
                let secrets =
                    Secrets::new(request.values).map_err(|cause| Exit::BadInput.because(cause))?;
                let registered = self.state.lock().await.infra.cluster(cluster.as_str())?;
                secrets.save(registered.cluster().client()?, &name).await?;
            }
        }
        let done = self.edit_registry(actor, format!("set credential {name}"), declare).await?;
        self.erase(&name, before.filter(|before| *before != source)).await.map(|()| done)
    }

    pub(super) async fn delete_credential(
        &self,
        actor: &Actor,
        name: &CredentialName,
    ) -> Result<String> {
        if let Some(cluster) = self.powered_with(name).await {
            return Err(Exit::Refused.because(format!(
                "the `power` of cluster {cluster} uses credential {name}; apply the cluster without it first"
            )));
        }
        let mut registry = self.state.lock().await.infra.registry.clone();
        let source = registry.credential(actor, name).map_err(refused)?.source.clone();
        registry.delete_credential(actor, name).map_err(refused)?;
        self.erase(name, Some(source)).await?;
        self.edit_registry(actor, format!("deleted credential {name}"), |registry| {
            registry.delete_credential(actor, name)
        })
        .await
    }

    /// Returns the cluster whose `power` names this credential.
    async fn powered_with(&self, name: &CredentialName) -> Option<ClusterName> {
        let uses_it = |power: &PowerSpec| power.credential.as_ref() == Some(name);
        let mut clusters = self.state.clusters().into_iter();
        clusters.find(|(_, it)| it.spec.power.as_ref().is_some_and(uses_it)).map(|(name, _)| name)
    }

    /// Deletes a credential's Secret. A file belongs to the admin who named it, and stays.
    async fn erase(&self, name: &CredentialName, source: Option<CredentialSource>) -> Result<()> {
        let Some(CredentialSource::Secret(cluster)) = source else { return Ok(()) };
        Secrets::erase(self.state.registered(&cluster)?.cluster().client()?, name).await
    }

    async fn edit_registry(
        &self,
        actor: &Actor,
        done: String,
        change: impl FnOnce(&mut PoolRegistry) -> Result<(), PoolRefusal>,
    ) -> Result<String> {
        let mut cache = self.state.lock().await;
        let mut registry = cache.infra.registry.clone();
        change(&mut registry).map_err(refused)?;
        cache
            .commit(Change::of_registry(registry, vec![audit(actor, "", "", &done)]))
            .await
            .map(|()| done)
    }
}
