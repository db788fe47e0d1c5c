//! `delete`, and what must hold before a rollout, a cluster or a host may go.

use anyhow::Result;
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::registry::{Actor, MachineStatus};
use noderoll_engine::run::Run;
use noderoll_engine::{ClusterName, HostId};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, delete_request::Kind};

use super::{Coordinator, names, refused};
use crate::drivers;
use crate::state::{Cache, Change};
use crate::store::{Write, audit};

impl Coordinator {
    pub async fn delete(&self, actor: &Actor, request: v1::DeleteRequest) -> Result<String> {
        let mut cache = self.state.lock().await;
        let name = request.name.as_str();
        let done = format!("deleted {} {name}", request.kind().as_str_name().to_lowercase());
        let entry = audit(actor, "", "", &done);
        match request.kind() {
            Kind::Rollout => delete_rollout(&mut cache, name, entry).await?,
            Kind::Cluster => {
                let registered = cache.infra.cluster(name)?;
                let name = ClusterName::from(name);
                cache.infra.registry.may_forget_cluster(actor, &name).map_err(refused)?;
                require_unused(&name, &cache)?;
                cache.commit(vec![Write::DeleteCluster(name), entry]).await?;
                self.reconciler.reconcile_now(&mut cache).await;
                drop(cache);
                return Ok(match registered.cluster().give_up_lease().await {
                    Ok(()) => done,
                    Err(cause) => {
                        format!("{done}; its Lease kube-system/noderoll stays: {cause:#}")
                    }
                });
            }
            Kind::Host => self.delete_host(&mut cache, name, actor).await?,
            Kind::Template => {
                let mut registry = cache.infra.registry.clone();
                let uses_it = |op: &NodeOperation| {
                    !op.is_finished()
                        && op.machine.as_ref().is_some_and(|it| it.template.as_str() == name)
                };
                let user = cache.runs.iter().find(|run| run.operations.iter().any(uses_it));
                let needed_by = user.map(|run| &run.meta.name);
                registry.delete_template(actor, &name.into(), needed_by).map_err(refused)?;
                cache.commit(Change::of_registry(registry, vec![entry])).await?;
            }
            Kind::Driver => {
                let mut registry = cache.infra.registry.clone();
                registry.delete_driver(actor, &name.into()).map_err(refused)?;
                cache.commit(Change::of_registry(registry, vec![entry])).await?;
            }
            Kind::Credential => {
                drop(cache);
                return self.delete_credential(actor, &name.into()).await;
            }
            Kind::Unspecified => {
                return Err(Exit::BadInput.because("this coordinator does not know that kind"));
            }
        }
        self.reconciler.reconcile_now(&mut cache).await;
        Ok(done)
    }

    async fn delete_host(&self, cache: &mut Cache, name: &str, actor: &Actor) -> Result<()> {
        let host = names::host_in(cache, name)?;
        if let Some(run) = run_that_needs(&host, &cache.runs) {
            return Err(Exit::Refused.because(format!(
                "rollout {} is not done with {name}; `noderoll write-off {name}` first",
                run.meta.name
            )));
        }
        match cache.infra.registry.machines.get(&host).filter(|machine| machine.has_driver) {
            Some(machine)
                if machine.status == MachineStatus::Member
                    || self.agents.session(&host).is_some() =>
            {
                let remedy = machine
                    .pool
                    .as_ref()
                    .map_or("apply a rollout that `Remove`s it".into(), |pool| {
                        format!("`noderoll delete-machines {pool} {name}`")
                    });
                return Err(Exit::Refused.because(format!(
                    "a driver made {name}, and would lose track of it; {remedy}"
                )));
            }
            Some(machine) => {
                actor
                    .require_admin("give up on a machine that its driver could not delete")
                    .map_err(refused)?;
                let directory = drivers::directory(&self.paths.data, machine);
                if directory.try_exists()? {
                    std::fs::remove_dir_all(directory)?;
                }
            }
            None if !cache.infra.hosts.contains_key(&host) => {
                return Err(Exit::BadInput.because(format!("{name} is not an enrolled host")));
            }
            None => {}
        }
        self.executor.revoke_host(cache, &host, actor).await
    }
}

pub(super) fn run_that_needs<'a>(host: &HostId, runs: &'a [Run]) -> Option<&'a Run> {
    let needs_it =
        |op: &NodeOperation| op.host == *host && (op.lease.is_some() || op.outcome().is_none());
    runs.iter().find(|run| run.operations.iter().any(needs_it))
}

/// Deletes every run of that name, and its schedule.
async fn delete_rollout(cache: &mut Cache, name: &str, entry: Write) -> Result<()> {
    let mut registry = cache.infra.registry.clone();
    if registry.schedules.remove(name).is_none() {
        names::rollout(&cache.runs, name)?;
    }
    let runs = || cache.runs.iter().filter(|run| run.meta.name.as_str() == name);
    runs().try_for_each(require_idle)?;
    let lingers = |op: &&NodeOperation| {
        op.action.removes_surge()
            && !op.is_done()
            && cache.infra.registry.machines.get(&op.host).is_some_and(|it| it.pool.is_none())
    };
    if let Some(node) = runs().flat_map(|run| &run.operations).find(lingers).map(|op| &op.from.name)
    {
        return Err(Exit::Refused.because(format!(
            "the surge node {node} has not been removed yet; \
                 `noderoll abort {name}`, or `noderoll retry {name} {node}`"
        )));
    }
    let deletions = runs().map(|run| Write::DeleteRollout(run.meta.id()));
    let writes: Vec<_> = deletions.chain([entry]).collect();
    cache.commit(Change::of_registry(registry, writes)).await
}

pub(super) fn require_unused(cluster: &ClusterName, cache: &Cache) -> Result<()> {
    // The yes to a schedule was for this cluster, and for no other that takes its name.
    let mut schedules = cache.infra.registry.schedules.iter();
    if let Some((name, _)) = schedules.find(|(_, it)| it.spec.cluster == *cluster) {
        return Err(Exit::Refused.because(format!(
            "rollout {name} is scheduled in cluster {cluster}; first `noderoll delete rollout {name}`"
        )));
    }
    let uses_it = |op: &NodeOperation| op.from.cluster == *cluster || op.to.cluster == *cluster;
    for run in cache.runs.iter().filter(|run| run.operations.iter().any(uses_it)) {
        if run.has_work() || require_idle(run).is_err() {
            return Err(Exit::Refused.because(format!(
                "rollout {} is unfinished in cluster {cluster}; abort and delete it first",
                run.meta.name
            )));
        }
    }
    Ok(())
}

/// Deleting a run that holds a lease would free its slot while the node may still be out of
/// service.
fn require_idle(run: &Run) -> Result<()> {
    run.require_resynced().map_err(refused)?;
    let name = &run.meta.name;
    if run.active_operations().next().is_some() {
        return Err(Exit::Refused.because(format!(
            "rollout {name} has nodes in progress; `noderoll abort {name}`, and let them finish"
        )));
    }
    match run.operations.iter().find(|op| op.lease.is_some()).map(|op| &op.from.name) {
        Some(node) => Err(Exit::Refused.because(format!(
            "{node} is still out of service after rollout {name}; \
             retry or skip it, or `noderoll write-off {node}`"
        ))),
        None => Ok(()),
    }
}
