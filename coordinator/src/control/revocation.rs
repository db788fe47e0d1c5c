//! Taking a host's identity away, on an operator's word or at the end of its turn.

use anyhow::Result;
use noderoll_engine::HostId;
use noderoll_engine::pools::{Actor, Standing};
use noderoll_engine::rollout::Rollout;
use noderoll_proto::Exit;

use super::commands::{by, refused};
use super::{Control, State, names};
use crate::drivers;
use crate::store::Write;

impl Control {
    pub(super) async fn delete_host(
        &self,
        state: &mut State,
        name: &str,
        actor: &Actor,
    ) -> Result<()> {
        let host = state.fleet.look(|world| names::host(&state.rollouts, world, name))?;
        let needs_it = |rollout: &&Rollout| {
            rollout
                .turns
                .iter()
                .any(|turn| turn.host == host && (turn.lease.is_some() || turn.ending.is_none()))
        };
        if let Some(rollout) = state.rollouts.iter().find(needs_it) {
            return Err(Exit::Refused.because(format!(
                "rollout {} is not done with {name}; `noderoll write-off {name}` first",
                rollout.header.name
            )));
        }
        match state.fleet.estate.machines.get(&host).filter(|machine| machine.is_made) {
            Some(machine)
                if machine.standing == Standing::Member || self.hub.session(&host).is_some() =>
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
            None if !state.fleet.hosts.contains_key(&host) => {
                return Err(Exit::BadInput.because(format!("{name} is not an enrolled host")));
            }
            None => {}
        }
        self.forget(state, &host, actor).await
    }

    pub async fn revoke(&self, host: &HostId) -> Result<()> {
        self.forget(&mut *self.state.lock().await, host, &Actor::default()).await
    }

    pub(super) async fn forget(
        &self,
        state: &mut State,
        host: &HostId,
        actor: &Actor,
    ) -> Result<()> {
        let event = state.fleet.hosts.get(host).map(|known| {
            by(actor, "", &known.facts.hostname, format!("revoked the identity of host {host}"))
        });
        let mut estate = state.fleet.estate.clone();
        estate.machines.remove(host);
        self.settle(
            state,
            estate,
            [Write::DeleteHost(host.clone())].into_iter().chain(event).collect(),
        )
        .await?;
        state.fleet.hosts.remove(host);
        state.fleet.keys.remove(host);
        state.fleet.marks.retain(|(marked, _)| marked != host);
        self.hub.close(host, None);
        Ok(())
    }
}
