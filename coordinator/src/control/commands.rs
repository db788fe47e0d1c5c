//! What an operator tells the coordinator. Each command is stored, with who gave it, before it takes effect.

use std::sync::Arc;

use anyhow::Result;
use noderoll_engine::draft::Refusal;
use noderoll_engine::host::Mark;
use noderoll_engine::pools::{self, Actor};
use noderoll_engine::rollout::{self, Rollout};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, mark_request, steer_request::Verb};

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

/// A newer CLI may send one.
pub(super) fn unknown_command() -> anyhow::Error {
    Exit::BadInput.because("this coordinator does not know that command")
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
        let done = done.ok_or_else(unknown_command)?.map_err(refused)?;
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
                        changed.extend(
                            rollout::write_off(&mut rollout, &host, world.now)
                                .then_some((index, rollout)),
                        );
                    }
                    marks.insert((host, Mark::WrittenOff));
                    Ok("is written off; it does not count as unavailable \
                        until it is Ready and uncordoned")
                }
                Verb::Unspecified => Err(unknown_command()),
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

    pub async fn take_over(&self, actor: &Actor, name: &str) -> Result<String> {
        let registered = self.state.lock().await.cluster(name)?;
        self.store.commit(vec![by(actor, "", "", format!("took over cluster {name}"))]).await?;
        registered.cluster().take_lease(true).await?;
        Ok(format!(
            "cluster {name} belongs to this installation now; the other stops within seconds"
        ))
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
