//! Who may declare, change and delete drivers, credentials and templates.

use super::{Credential, Driver, Estate, Pool, Source, Standing, Template};
use crate::rollout::{Rollout, Stage};
use crate::spec::{DriverSpec, INVENTORY, TemplateSpec};
use crate::{ClusterName, CredentialName, DriverName, PoolName, TemplateName, UserName, suggest};

/// The default is no person: the coordinator itself.
#[derive(Clone, Debug, Default)]
pub struct Actor {
    pub name: UserName,
    pub is_admin: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no {kind} {name}{hint} (see `noderoll get {kind}s`)")]
    Unknown { kind: &'static str, name: String, hint: String },
    #[error("{what} belongs to {owner}; ask them, or an admin")]
    NotYours { what: String, owner: UserName },
    #[error("only an admin may {0}")]
    AdminOnly(&'static str),
    #[error("{what} is in use by {user}; change or delete that first")]
    InUse { what: String, user: String },
    #[error("{0}")]
    Impossible(String),
}

impl Actor {
    pub fn owns(&self, owner: &UserName) -> bool {
        self.is_admin || self.name == *owner
    }

    pub fn require_admin(&self, deed: &'static str) -> Result<(), Refusal> {
        if self.is_admin { Ok(()) } else { Err(Refusal::AdminOnly(deed)) }
    }

    fn require_owner(&self, kind: &str, name: &str, owner: &UserName) -> Result<(), Refusal> {
        if self.owns(owner) {
            Ok(())
        } else {
            Err(Refusal::NotYours { what: format!("{kind} {name}"), owner: owner.clone() })
        }
    }
}

fn find<'a, K: Ord + std::borrow::Borrow<str>, V>(
    kind: &'static str,
    all: &'a std::collections::BTreeMap<K, V>,
    name: &str,
) -> Result<&'a V, Refusal> {
    all.get(name).ok_or_else(|| Refusal::Unknown {
        kind,
        name: name.into(),
        hint: suggest::hint(name, all.keys().map(|key| key.borrow())),
    })
}

fn require_unused(what: String, user: Option<String>) -> Result<(), Refusal> {
    user.map_or(Ok(()), |user| Err(Refusal::InUse { what, user }))
}

impl Estate {
    pub fn pool(&self, name: &PoolName) -> Result<&Pool, Refusal> {
        find("pool", &self.pools, name.as_str())
    }

    pub fn driver(&self, name: &DriverName) -> Result<&Driver, Refusal> {
        find("driver", &self.drivers, name.as_str())
    }

    pub fn credential(&self, actor: &Actor, name: &CredentialName) -> Result<&Credential, Refusal> {
        let credential = find("credential", &self.credentials, name.as_str())?;
        actor.require_owner("credential", name.as_str(), &credential.owner).map(|()| credential)
    }

    pub fn template(&self, actor: &Actor, name: &TemplateName) -> Result<&Template, Refusal> {
        let template = find("template", &self.templates, name.as_str())?;
        actor.require_owner("template", name.as_str(), &template.owner).map(|()| template)
    }

    pub fn may_forget_cluster(&self, actor: &Actor, name: &ClusterName) -> Result<(), Refusal> {
        actor.require_admin("delete a cluster")?;
        let pool = self
            .pools
            .iter()
            .find(|(_, pool)| pool.spec.cluster == *name)
            .map(|(name, _)| format!("pool {name}"));
        let credential =
            self.credentials.iter().find(|(_, it)| it.source == Source::Secret(name.clone()));
        require_unused(
            format!("cluster {name}"),
            pool.or(credential.map(|(name, _)| format!("credential {name}"))),
        )
    }

    pub fn declare_driver(
        &mut self,
        actor: &Actor,
        name: &DriverName,
        spec: DriverSpec,
    ) -> Result<(), Refusal> {
        actor.require_admin("add a driver, which runs a program on the coordinator")?;
        let active = self.drivers.get(name).is_none_or(|driver| driver.active);
        self.drivers.insert(name.clone(), Driver { spec, active });
        Ok(())
    }

    pub fn switch_driver(
        &mut self,
        actor: &Actor,
        name: &DriverName,
        active: bool,
    ) -> Result<(), Refusal> {
        actor.require_admin("activate or deactivate a driver")?;
        let spec = if name.as_str() == INVENTORY {
            DriverSpec::default()
        } else {
            self.driver(name)?.spec.clone()
        };
        self.drivers.insert(name.clone(), Driver { spec, active });
        Ok(())
    }

    pub fn delete_driver(&mut self, actor: &Actor, name: &DriverName) -> Result<(), Refusal> {
        actor.require_admin("delete a driver")?;
        if name.as_str() == INVENTORY {
            return Err(Refusal::Impossible(format!(
                "{name} is built in; `noderoll driver deactivate` it"
            )));
        }
        self.driver(name)?;
        require_unused(format!("driver {name}"), self.user_of(|spec| spec.driver == *name))?;
        self.drivers.remove(name);
        Ok(())
    }

    pub fn declare_credential(
        &mut self,
        actor: &Actor,
        name: &CredentialName,
        source: Source,
    ) -> Result<(), Refusal> {
        if let Source::File(_) = source {
            actor.require_admin("make a credential of a file on the coordinator")?;
        }
        let owner = if self.credentials.contains_key(name) {
            &self.credential(actor, name)?.owner
        } else {
            &actor.name
        };
        self.credentials.insert(name.clone(), Credential { owner: owner.clone(), source });
        Ok(())
    }

    pub fn delete_credential(
        &mut self,
        actor: &Actor,
        name: &CredentialName,
    ) -> Result<(), Refusal> {
        self.credential(actor, name)?;
        require_unused(
            format!("credential {name}"),
            self.user_of(|spec| spec.credential.as_ref() == Some(name)),
        )?;
        self.credentials.remove(name);
        Ok(())
    }

    /// A machine needs what it was made with until it has been deleted.
    fn user_of(&self, uses: impl Fn(&TemplateSpec) -> bool) -> Option<String> {
        let template = self
            .templates
            .iter()
            .find(|(_, template)| uses(&template.spec))
            .map(|(name, _)| format!("template {name}"));
        let machine =
            self.machines.values().find(|machine| machine.is_made && uses(&machine.made_as));
        template.or(machine.map(|machine| format!("machine {}", machine.name)))
    }

    pub fn declare_template(
        &mut self,
        actor: &Actor,
        name: &TemplateName,
        spec: TemplateSpec,
    ) -> Result<(), Refusal> {
        let before =
            self.templates.contains_key(name).then(|| self.template(actor, name)).transpose()?;
        if spec.makes_machines()
            && let Some(secret) =
                spec.secret_parameter(&self.driver(&spec.driver)?.spec.secret_parameters)
        {
            return Err(Refusal::Impossible(format!(
                "driver {} takes `{secret}` only from a credential; see `noderoll credential set`",
                spec.driver
            )));
        }
        // An admin may have lent it one, which serves only for as long as nothing else is sent along with it.
        let is_lent = before.is_some_and(|it| {
            (&it.spec.credential, &it.spec.driver, &it.spec.parameters)
                == (&spec.credential, &spec.driver, &spec.parameters)
        });
        spec.credential
            .iter()
            .filter(|_| !is_lent)
            .try_for_each(|credential| self.credential(actor, credential).map(drop))?;
        let owner = before.map_or(&actor.name, |before| &before.owner).clone();
        self.templates.insert(name.clone(), Template { owner, spec });
        Ok(())
    }

    pub fn clone_template(
        &mut self,
        actor: &Actor,
        name: &TemplateName,
        copy: &TemplateName,
    ) -> Result<(), Refusal> {
        if self.templates.contains_key(copy) {
            return Err(Refusal::Impossible(format!(
                "there is a template {copy} already; choose another name"
            )));
        }
        self.declare_template(actor, copy, self.template(actor, name)?.spec.clone())
    }

    pub fn assign_template(
        &mut self,
        actor: &Actor,
        name: &TemplateName,
        owner: UserName,
    ) -> Result<(), Refusal> {
        actor.require_admin("give a template another owner")?;
        let spec = self.template(actor, name)?.spec.clone();
        self.templates.insert(name.clone(), Template { owner, spec });
        Ok(())
    }

    pub fn delete_template(
        &mut self,
        actor: &Actor,
        name: &TemplateName,
        rollouts: &[Rollout],
    ) -> Result<(), Refusal> {
        self.template(actor, name)?;
        let pool = self
            .pools
            .iter()
            .find(|(_, pool)| pool.spec.template == *name)
            .map(|(name, _)| format!("pool {name}"));
        let machine = self
            .machines
            .values()
            .find(|it| it.template == *name && it.standing != Standing::Revoked)
            .map(|it| format!("machine {}", it.name));
        let will_use_it = |rollout: &&Rollout| {
            rollout.turns.iter().any(|turn| {
                turn.stage != Stage::Ended
                    && turn.machine.as_ref().is_some_and(|it| it.template == *name)
            })
        };
        let rollout = rollouts
            .iter()
            .find(will_use_it)
            .map(|rollout| format!("rollout {}", rollout.header.name));
        require_unused(format!("template {name}"), pool.or(machine).or(rollout))?;
        self.templates.remove(name);
        Ok(())
    }
}
