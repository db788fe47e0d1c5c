//! `pause` and `resume` of a rollout that has a schedule.

use anyhow::Result;
use noderoll_engine::RolloutName;
use noderoll_engine::registry::Actor;
use noderoll_engine::run::Run;
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, rollout_command::Verb};

use super::{Coordinator, refused};
use crate::state::{Cache, Change};
use crate::store::{Write, audit};

impl Coordinator {
    /// Returns `None` if the command is for a run alone.
    pub(super) async fn schedule_command(
        &self,
        cache: &mut Cache,
        actor: &Actor,
        request: &v1::RolloutCommand,
    ) -> Result<Option<String>> {
        let name = RolloutName::from(&request.rollout);
        let Some(mut schedule) = cache.infra.registry.schedules.get(&name).cloned() else {
            return Ok(None);
        };
        let mut last = Run::latest(&cache.runs, &name).map(|(_, run)| run.clone());
        let message = match request.verb() {
            Verb::Pause => {
                schedule.pause(last.as_mut()).map_err(refused)?;
                "paused, with its schedule; nodes in progress will finish".to_owned()
            }
            Verb::Resume => {
                schedule.resume(last.as_mut(), cache.infra.now()).map_err(refused)?;
                let starts = cache.infra.observe(|observed| schedule.next_starts(observed));
                match schedule.spec.schedule.as_ref().zip(starts.first()) {
                    Some((times, next)) => {
                        format!("resumed; its next start is {}", times.show(*next))
                    }
                    None => "resumed".to_owned(),
                }
            }
            _ if last.is_some() => return Ok(None),
            _ => {
                return Err(Exit::Refused.because(format!(
                    "rollout {name} has not run yet; to keep it from starting, `noderoll pause {name}`"
                )));
            }
        };
        let mut registry = cache.infra.registry.clone();
        registry.schedules.insert(name.clone(), schedule);
        let mut writes = vec![audit(actor, name.as_str(), "", &message)];
        writes.extend(last.map(Write::run));
        cache.commit(Change::of_registry(registry, writes)).await?;
        self.reconciler.reconcile_now(cache).await;
        Ok(Some(format!("rollout {name}: {message}")))
    }
}
