//! What is on record of drivers, credentials, templates, pools, machines and schedules, and who may change that.

mod declare;
mod members;
mod unattended;

use std::collections::BTreeMap;

use jiff::Timestamp;

pub use self::declare::{Actor, PoolRefusal};
pub use self::unattended::{MissedStart, RefusedRequest, Schedule};
use crate::kube::{Labels, Taint};
use crate::spec::{DriverSpec, PoolSpec, Roles, TemplateSpec};
use crate::{
    ClusterName, CredentialName, DriverName, HostId, NodeName, PoolName, RolloutName, TemplateName,
    UserName,
};

pub const POOL_LABEL: &str = "noderoll/pool";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolRegistry {
    /// Keeps the names of this installation's machines apart from another's.
    pub installation: String,
    pub drivers: BTreeMap<DriverName, Driver>,
    pub credentials: BTreeMap<CredentialName, Credential>,
    pub templates: BTreeMap<TemplateName, Template>,
    pub pools: BTreeMap<PoolName, Pool>,
    pub machines: BTreeMap<HostId, Machine>,
    pub schedules: BTreeMap<RolloutName, Schedule>,
    /// The keys are `CHANGE@HOST`.
    pub refused_requests: BTreeMap<String, RefusedRequest>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Driver {
    pub spec: DriverSpec,
    /// An inactive driver still deletes machines, and creates none.
    pub active: bool,
}

/// Where a credential is kept. Its values are read when they are used.
#[derive(Clone, Debug, PartialEq)]
pub struct Credential {
    pub owner: UserName,
    pub source: CredentialSource,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CredentialSource {
    Secret(ClusterName),
    File(std::path::PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pub owner: UserName,
    pub spec: TemplateSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub spec: PoolSpec,
    /// The pool is deleted as soon as its last machine is.
    pub deleting: bool,
    /// The pool that its old nodes were in before its last change, for a rollback.
    pub before: Option<Box<(PoolName, PoolSpec)>>,
}

/// A host that a template provided, or a pool adopted. It is recorded before it is made, and until it is gone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    /// The name that its driver knows it by.
    pub name: NodeName,
    pub cluster: ClusterName,
    /// `None` for a surge node.
    pub pool: Option<PoolName>,
    pub template: TemplateName,
    /// The template as it was when the machine was created.
    pub template_spec: TemplateSpec,
    /// A driver created it, and will delete it. Otherwise it is a spare host.
    pub has_driver: bool,
    pub status: MachineStatus,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MachineStatus {
    #[default]
    Member,
    /// The pool's next change removes it.
    Retiring,
    /// It was given up for dead and could not be stopped. Should it return, it is only cleaned.
    Revoked,
}

/// The labels and taints that a template and a pool give a new node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolMetadata {
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

impl PoolRegistry {
    pub fn machines_of<'a>(
        &'a self,
        pool: &'a PoolName,
    ) -> impl Iterator<Item = (&'a HostId, &'a Machine)> {
        self.machines.iter().filter(move |(_, machine)| {
            machine.pool.as_ref() == Some(pool) && machine.status != MachineStatus::Revoked
        })
    }

    pub fn is_outdated(&self, machine: &Machine) -> bool {
        let (then, now) = (&machine.template_spec, self.templates.get(&machine.template));
        now.is_some_and(|Template { spec, .. }| {
            (&spec.driver, &spec.parameters) != (&then.driver, &then.parameters)
        })
    }

    pub fn is_revoked(&self, host: &HostId) -> bool {
        self.machines.get(host).is_some_and(|machine| machine.status == MachineStatus::Revoked)
    }
}

impl Machine {
    /// `docker-machine` only takes over the host at this address, and leaves it running at a deletion.
    pub fn generic_address(&self) -> Option<&str> {
        self.template_spec.parameters.get("generic-ip-address").map(String::as_str)
    }

    /// Whether the pool still has to remove it.
    pub(crate) fn is_owed_to(&self, pool: &PoolName) -> bool {
        self.pool.as_ref() == Some(pool)
            && (self.has_driver || self.status != MachineStatus::Revoked)
    }
}

impl PoolMetadata {
    /// Where both have a taint of one key, the pool's wins.
    pub fn of(template: &TemplateSpec, pool: Option<&PoolSpec>) -> Self {
        let pools = pool.map_or(&[][..], |pool| &pool.taints);
        let templates =
            template.taints.iter().filter(|taint| pools.iter().all(|other| other.key != taint.key));
        let mut taints: Vec<Taint> = templates.chain(pools).map(Into::into).collect();
        taints.extend(
            pool.filter(|pool| !Roles::from(&pool.roles[..]).worker)
                .map(|_| Taint::of_dedicated_server()),
        );
        Self { labels: template.labels.clone(), taints }
    }
}

impl PoolName {
    pub fn rollout(&self) -> RolloutName {
        self.as_str().into()
    }
}
