//! `delete`, and what must hold before a rollout or a cluster may go.

use std::sync::Arc;

use anyhow::Result;
use noderoll_engine::ClusterName;
use noderoll_engine::pools::Actor;
use noderoll_engine::rollout::{Part, Rollout, Turn, Verdict};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, delete_request::Kind};

use super::commands::{by, refused};
use super::{Control, State, names};
use crate::store::Write;

impl Control {
    pub async fn delete(
        self: &Arc<Self>,
        actor: &Actor,
        request: v1::DeleteRequest,
    ) -> Result<String> {
        let mut state = self.state.lock().await;
        let name = request.name.as_str();
        let kind = request.kind().as_str_name().to_lowercase();
        let event = by(actor, "", "", format!("deleted {kind} {name}"));
        match request.kind() {
            Kind::Rollout => self.delete_rollout(&mut state, name, event).await?,
            Kind::Cluster => {
                let (registered, name) = (state.cluster(name)?, ClusterName::from(name));
                state.fleet.estate.may_forget_cluster(actor, &name).map_err(refused)?;
                let uses_it = |rollout: &&Rollout| {
                    rollout
                        .turns
                        .iter()
                        .any(|turn| [&turn.origin.cluster, &turn.goal.cluster].contains(&&name))
                };
                if let Some(rollout) = state
                    .rollouts
                    .iter()
                    .filter(uses_it)
                    .find(|rollout| rollout.has_work() || require_at_rest(rollout).is_err())
                {
                    return Err(Exit::Refused.because(format!(
                        "rollout {} is unfinished in cluster {name}; abort and delete it first",
                        rollout.header.name
                    )));
                }
                self.store.commit(vec![Write::DeleteCluster(name.clone()), event]).await?;
                state.fleet.clusters.remove(&name);
                self.catch_up(&mut state).await;
                drop(state);
                let left = registered
                    .cluster()
                    .give_up_lease()
                    .await
                    .err()
                    .map(|cause| format!("; its Lease kube-system/noderoll stays: {cause:#}"));
                return Ok(format!("deleted cluster {name}{}", left.unwrap_or_default()));
            }
            Kind::Host => self.delete_host(&mut state, name, actor).await?,
            Kind::Template => {
                let mut estate = state.fleet.estate.clone();
                estate.delete_template(actor, &name.into(), &state.rollouts).map_err(refused)?;
                self.settle(&mut state, estate, vec![event]).await?;
            }
            Kind::Driver => {
                let mut estate = state.fleet.estate.clone();
                estate.delete_driver(actor, &name.into()).map_err(refused)?;
                self.settle(&mut state, estate, vec![event]).await?;
            }
            Kind::Credential => {
                drop(state);
                return self.delete_credential(actor, &name.into()).await;
            }
            Kind::Unspecified => {
                return Err(Exit::BadInput.because("this coordinator does not know that kind"));
            }
        }
        self.catch_up(&mut state).await;
        Ok(format!("deleted {kind} {name}"))
    }

    /// Every run of that name.
    async fn delete_rollout(&self, state: &mut State, name: &str, event: Write) -> Result<()> {
        names::rollout(&state.rollouts, name)?;
        let runs = || state.rollouts.iter().filter(|rollout| rollout.header.name.as_str() == name);
        runs().try_for_each(require_at_rest)?;
        let lingers = |turn: &&Turn| {
            turn.part == Part::Unsurge
                && turn.verdict() != Some(Verdict::Done)
                && state.fleet.estate.machines.get(&turn.host).is_some_and(|it| it.pool.is_none())
        };
        if let Some(node) =
            runs().flat_map(|run| &run.turns).find(lingers).map(|turn| &turn.origin.name)
        {
            return Err(Exit::Refused.because(format!(
                "the surge node {node} has yet to go; \
                 `noderoll abort {name}`, or `noderoll retry {name} {node}`"
            )));
        }
        self.store
            .commit(
                runs().map(|run| Write::DeleteRollout(run.header.id())).chain([event]).collect(),
            )
            .await?;
        state.rollouts.retain(|rollout| rollout.header.name.as_str() != name);
        Ok(())
    }
}

/// Deleting a run that holds a lease would free a slot that no one has vouched for.
fn require_at_rest(rollout: &Rollout) -> Result<()> {
    rollout.require_squared().map_err(refused)?;
    let name = &rollout.header.name;
    if rollout.active_turns().next().is_some() {
        return Err(Exit::Refused.because(format!(
            "rollout {name} has nodes under way; `noderoll abort {name}`, and let them finish"
        )));
    }
    match rollout.turns.iter().find(|turn| turn.lease.is_some()).map(|turn| &turn.origin.name) {
        Some(node) => Err(Exit::Refused.because(format!(
            "{node} is still out of service after rollout {name}; \
             retry or skip it, or `noderoll write-off {node}`"
        ))),
        None => Ok(()),
    }
}
