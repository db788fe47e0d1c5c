//! What an operator tells the coordinator. Each command is stored, with who gave it, before it takes effect.

use std::sync::Arc;

use anyhow::Result;
use noderoll_engine::ClusterName;
use noderoll_engine::draft::Refusal;
use noderoll_engine::host::Mark;
use noderoll_engine::pools::{self, Actor};
use noderoll_engine::rollout::{self, Part, Rollout, Turn, Verdict};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, delete_request::Kind, mark_request, steer_request::Verb};

use super::{Control, Registered, State, names};
use crate::store::{Happening, Write};

/// A line for the audit log.
pub fn by(actor: &Actor, rollout: &str, node: &str, message: impl Into<String>) -> Write {
    Write::Deed(Happening {
        actor: actor.name.to_string(),
        rollout: rollout.into(),
        node: node.into(),
        message: message.into(),
    })
}

pub(super) fn refused(refusal: impl Into<Refusal>) -> anyhow::Error {
    match refusal.into() {
        unknown @ (Refusal::Rollout(rollout::Refusal::NoSuchNode { .. })
        | Refusal::Estate(pools::Refusal::Unknown { .. })) => Exit::BadInput.because(unknown),
        other => Exit::Refused.because(other),
    }
}

impl Control {
    pub async fn steer(
        self: &Arc<Self>,
        actor: &Actor,
        request: v1::SteerRequest,
    ) -> Result<String> {
        let mut state = self.state.lock().await;
        let index = names::rollout(&state.rollouts, &request.rollout)?;
        if request.verb() != Verb::Pause {
            state.rollouts[index].require_squared().map_err(refused)?;
        }
        if request.verb() == Verb::Rollback && state.rollouts[index].header.pool.is_some() {
            drop(state);
            return self.roll_pool_back(actor, &request.rollout).await;
        }
        let mut changed = vec![(index, state.rollouts[index].clone())];
        let (rollout, node) = (&mut changed[0].1, request.node.as_deref());
        let (mut rollback, mut approved) = (None, None);
        let done = state.fleet.look(|world| match request.verb() {
            Verb::Pause => Some(rollout.pause().map(|()| "paused; nodes under way will finish")),
            Verb::Resume => Some(rollout.resume(world.now).map(|()| "resumed")),
            Verb::Approve => Some(
                rollout
                    .approve(node, world.now)
                    .map(|what| approved = Some(what))
                    .map(|()| "approved"),
            ),
            Verb::Abort => Some(
                rollout
                    .abort(world.now)
                    .map(|()| "aborted; a node that is half changed will finish"),
            ),
            Verb::Rollback => Some(
                rollout
                    .roll_back(false, actor.name.as_str(), world.now)
                    .map(|run| rollback = Some(run))
                    .map(|()| "rolling back"),
            ),
            Verb::Retry => Some(rollout.retry(node?, world.now).map(|()| "retrying")),
            Verb::Skip => Some(rollout.skip(node?, world).map(|()| "skipped")),
            Verb::Unspecified => None,
        });
        let done = done
            .ok_or_else(|| Exit::BadInput.because("this coordinator does not know that command"))?
            .map_err(refused)?;
        let said = match approved.as_deref().or(node) {
            Some(what) => format!("{done} {what}"),
            None => done.to_owned(),
        };
        changed.extend(rollback.map(|run| (state.rollouts.len(), run)));
        self.adopt(
            &mut state,
            changed,
            vec![by(actor, &request.rollout, node.unwrap_or_default(), &said)],
        )
        .await?;
        self.catch_up(&mut state).await;
        Ok(format!("rollout {}: {said}", request.rollout))
    }

    /// Stores rollouts that were changed on copies, and only then takes them. A place past the end is a new one.
    pub(super) async fn adopt(
        &self,
        state: &mut State,
        changed: Vec<(usize, Rollout)>,
        mut writes: Vec<Write>,
    ) -> Result<()> {
        writes.extend(changed.iter().map(|(_, rollout)| Write::Rollout(Box::new(rollout.clone()))));
        self.store.commit(writes).await?;
        for (index, rollout) in changed {
            match state.rollouts.get_mut(index) {
                Some(place) => *place = rollout,
                None => state.rollouts.push(rollout),
            }
        }
        Ok(())
    }

    pub async fn mark(self: &Arc<Self>, actor: &Actor, request: v1::MarkRequest) -> Result<String> {
        use mark_request::Verb;
        let mut state = self.state.lock().await;
        let (name, mut marks, mut changed) = (&request.node, state.fleet.marks.clone(), Vec::new());
        let done = state.fleet.look(|world| {
            let host = names::host(&state.rollouts, world, name)?;
            match request.verb() {
                Verb::Hold => {
                    marks.insert((host, Mark::Held));
                    Ok("is held; no rollout touches it until `noderoll release`")
                }
                Verb::Release => {
                    let aliases = world.aliases(&host);
                    marks.retain(|(marked, mark)| *mark != Mark::Held || !aliases.contains(marked));
                    Ok("is not held")
                }
                Verb::WriteOff => {
                    for (index, mut rollout) in state.rollouts.iter().cloned().enumerate() {
                        changed.extend(rollout::write_off(&mut rollout, &host, world.now).then_some((index, rollout)));
                    }
                    marks.insert((host, Mark::WrittenOff));
                    Ok("is written off; it does not count as unavailable until it is Ready and uncordoned")
                }
                Verb::Unspecified => Err(Exit::BadInput.because("this coordinator does not know that command")),
            }
        })?;
        let added = marks
            .difference(&state.fleet.marks)
            .map(|(host, mark)| Write::Mark(host.clone(), *mark));
        let lifted = state
            .fleet
            .marks
            .difference(&marks)
            .map(|(host, mark)| Write::Unmark(host.clone(), *mark));
        let writes = added.chain(lifted).chain([by(actor, "", name, done)]).collect();
        self.adopt(&mut state, changed, writes).await?;
        state.fleet.marks = marks;
        self.catch_up(&mut state).await;
        Ok(format!("{name} {done}"))
    }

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
            Kind::Rollout => {
                names::rollout(&state.rollouts, name)?;
                let runs =
                    || state.rollouts.iter().filter(|rollout| rollout.header.name.as_str() == name);
                runs().try_for_each(require_at_rest)?;
                let lingers = |turn: &&Turn| {
                    turn.part == Part::Unsurge
                        && turn.verdict() != Some(Verdict::Done)
                        && state
                            .fleet
                            .estate
                            .machines
                            .get(&turn.host)
                            .is_some_and(|it| it.pool.is_none())
                };
                if let Some(node) =
                    runs().flat_map(|run| &run.turns).find(lingers).map(|turn| &turn.origin.name)
                {
                    return Err(Exit::Refused.because(format!("the surge node {node} has yet to go; `noderoll abort {name}`, or `noderoll retry {name} {node}`")));
                }
                self.store
                    .commit(
                        runs()
                            .map(|run| Write::DeleteRollout(run.header.id()))
                            .chain([event])
                            .collect(),
                    )
                    .await?;
                state.rollouts.retain(|rollout| rollout.header.name.as_str() != name);
            }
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

    pub async fn take_over(&self, actor: &Actor, name: &str) -> Result<String> {
        let registered = self.state.lock().await.cluster(name)?;
        self.store.commit(vec![by(actor, "", "", format!("took over cluster {name}"))]).await?;
        registered.cluster().take_lease(true).await?;
        Ok(format!(
            "cluster {name} belongs to this installation now; the other stops within seconds"
        ))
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
        Some(node) => Err(Exit::Refused.because(format!("{node} is still out of service after rollout {name}; retry or skip it, or `noderoll write-off {node}`"))),
        None => Ok(()),
    }
}

impl State {
    pub(super) fn cluster(&self, name: &str) -> Result<Registered> {
        let found = self.fleet.clusters.get(name).cloned();
        found.ok_or_else(|| {
            Exit::BadInput
                .because(format!("there is no cluster {name} (see `noderoll get clusters`)"))
        })
    }
}
