//! Who may declare, change and delete drivers, credentials and templates.

use super::{Credential, CredentialSource, Driver, MachineStatus, Pool, PoolRegistry, Template};
use crate::spec::{DriverSpec, INVENTORY, TemplateSpec};
use crate::{
    ClusterName, CredentialName, DriverName, PoolName, RolloutName, TemplateName, UserName, text,
};

/// Who gives a command. The default is the coordinator itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Actor {
    pub name: UserName,
    pub is_admin: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PoolRefusal {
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

    pub fn require_admin(&self, deed: &'static str) -> Result<(), PoolRefusal> {
        if self.is_admin { Ok(()) } else { Err(PoolRefusal::AdminOnly(deed)) }
    }

    fn require_owner(&self, kind: &str, name: &str, owner: &UserName) -> Result<(), PoolRefusal> {
        if self.owns(owner) {
            Ok(())
        } else {
            Err(PoolRefusal::NotYours { what: format!("{kind} {name}"), owner: owner.clone() })
        }
    }
}

fn find<'a, K: Ord + std::borrow::Borrow<str>, V>(
    kind: &'static str,
    all: &'a std::collections::BTreeMap<K, V>,
    name: &str,
) -> Result<&'a V, PoolRefusal> {
    all.get(name).ok_or_else(|| PoolRefusal::Unknown {
        kind,
        name: name.into(),
        hint: text::hint(name, all.keys().map(|key| key.borrow())),
    })
}

fn require_unused(what: String, user: Option<String>) -> Result<(), PoolRefusal> {
    user.map_or(Ok(()), |user| Err(PoolRefusal::InUse { what, user }))
}

impl PoolRegistry {
    pub fn pool(&self, name: &PoolName) -> Result<&Pool, PoolRefusal> {
        find("pool", &self.pools, name.as_str())
    }

    pub fn driver(&self, name: &DriverName) -> Result<&Driver, PoolRefusal> {
        find("driver", &self.drivers, name.as_str())
    }

    pub fn credential(
        &self,
        actor: &Actor,
        name: &CredentialName,
    ) -> Result<&Credential, PoolRefusal> {
        let credential = find("credential", &self.credentials, name.as_str())?;
        actor.require_owner("credential", name.as_str(), &credential.owner).map(|()| credential)
    }

    pub fn template(&self, actor: &Actor, name: &TemplateName) -> Result<&Template, PoolRefusal> {
        let template = find("template", &self.templates, name.as_str())?;
        actor.require_owner("template", name.as_str(), &template.owner).map(|()| template)
    }

    pub fn may_forget_cluster(&self, actor: &Actor, name: &ClusterName) -> Result<(), PoolRefusal> {
        actor.require_admin("delete a cluster")?;
        let pool = self
            .pools
            .iter()
            .find(|(_, pool)| pool.spec.cluster == *name)
            .map(|(name, _)| format!("pool {name}"));
        let credential = self
            .credentials
            .iter()
            .find(|(_, it)| it.source == CredentialSource::Secret(name.clone()));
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
    ) -> Result<(), PoolRefusal> {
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
    ) -> Result<(), PoolRefusal> {
        actor.require_admin("activate or deactivate a driver")?;
        let spec = if name.as_str() == INVENTORY {
            DriverSpec::default()
        } else {
            self.driver(name)?.spec.clone()
        };
        self.drivers.insert(name.clone(), Driver { spec, active });
        Ok(())
    }

    pub fn delete_driver(&mut self, actor: &Actor, name: &DriverName) -> Result<(), PoolRefusal> {
        actor.require_admin("delete a driver")?;
        if name.as_str() == INVENTORY {
            return Err(PoolRefusal::Impossible(format!(
                "{name} is built in; use `noderoll driver deactivate {name}`"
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
        source: CredentialSource,
    ) -> Result<(), PoolRefusal> {
        if let CredentialSource::File(_) = source {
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
    ) -> Result<(), PoolRefusal> {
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
        let machine = self
            .machines
            .values()
            .find(|machine| machine.has_driver && uses(&machine.template_spec));
        template.or(machine.map(|machine| format!("machine {}", machine.name)))
    }

    pub fn declare_template(
        &mut self,
        actor: &Actor,
        name: &TemplateName,
        spec: TemplateSpec,
    ) -> Result<(), PoolRefusal> {
        let before =
            self.templates.contains_key(name).then(|| self.template(actor, name)).transpose()?;
        if spec.makes_machines()
            && let Some(secret) =
                spec.secret_parameter(&self.driver(&spec.driver)?.spec.secret_parameters)
        {
            return Err(PoolRefusal::Impossible(format!(
                "driver {} takes `{secret}` only from a credential; see `noderoll credential set --help`",
                spec.driver
            )));
        }
        // An admin may have lent the template a credential. It holds only while the rest of what is sent with it is unchanged.
        let is_lent = before.is_some_and(|it| {
            (&it.spec.credential, &it.spec.driver, &it.spec.parameters)
                == (&spec.credential, &spec.driver, &spec.parameters)
        });
        spec.credential
            .iter()
            .filter(|_| !is_lent)
            .try_for_each(|credential| self.credential(actor, credential).map(drop))?;
        if spec.makes_machines() && !actor.is_admin {
            self.require_fit_for_operator(&spec, before.map(|it| &it.spec))?;
        }
        let owner = before.map_or(&actor.name, |before| &before.owner).clone();
        self.templates.insert(name.clone(), Template { owner, spec });
        Ok(())
    }

    /// What an admin has put in a template stays only while the operator cannot send it elsewhere.
    fn require_fit_for_operator(
        &self,
        spec: &TemplateSpec,
        before: Option<&TemplateSpec>,
    ) -> Result<(), PoolRefusal> {
        let driver = &self.driver(&spec.driver)?.spec;
        if driver.takes_over_hosts() && before != Some(spec) {
            return Err(PoolRefusal::AdminOnly(
                "write a template for `generic`, which runs scripts on a host that exists",
            ));
        }
        if before.is_some_and(|it| (&it.driver, &it.parameters) == (&spec.driver, &spec.parameters))
        {
            return Ok(());
        }
        match spec.parameters.iter().find(|(name, value)| !driver.operator_may_set(name, value)) {
            Some((name, _)) => Err(PoolRefusal::Impossible(format!(
                "only an admin may set `{name}` so, since it could name a file, a URL or an option on the coordinator; \
                 ask one to apply the template, or to add `operatorParameters: [{name}]` to driver {}",
                spec.driver
            ))),
            None => Ok(()),
        }
    }

    pub fn clone_template(
        &mut self,
        actor: &Actor,
        name: &TemplateName,
        copy: &TemplateName,
    ) -> Result<(), PoolRefusal> {
        if self.templates.contains_key(copy) {
            return Err(PoolRefusal::Impossible(format!(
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
    ) -> Result<(), PoolRefusal> {
        actor.require_admin("give a template another owner")?;
        let spec = self.template(actor, name)?.spec.clone();
        self.templates.insert(name.clone(), Template { owner, spec });
        Ok(())
    }

    /// `needed_by` is a rollout that has yet to create or delete a machine of the template.
    pub fn delete_template(
        &mut self,
        actor: &Actor,
        name: &TemplateName,
        needed_by: Option<&RolloutName>,
    ) -> Result<(), PoolRefusal> {
        self.template(actor, name)?;
        let pool = self
            .pools
            .iter()
            .find(|(_, pool)| pool.spec.template == *name)
            .map(|(name, _)| format!("pool {name}"));
        let machine = self
            .machines
            .values()
            .find(|it| it.template == *name && it.status != MachineStatus::Revoked)
            .map(|it| format!("machine {}", it.name));
        let rollout = needed_by.map(|name| format!("rollout {name}"));
        require_unused(format!("template {name}"), pool.or(machine).or(rollout))?;
        self.templates.remove(name);
        Ok(())
    }
}
