//! What an operator tells the coordinator. Each command is stored, with who gave it, before it
//! takes effect.

use anyhow::Result;
use noderoll_engine::host::Mark;
use noderoll_engine::registry::Actor;
use noderoll_proto::v1::{self, mark_request, rollout_command::Verb};

use super::{Coordinator, names, refused, unknown_command};
use crate::store::{Write, audit};

impl Coordinator {
    pub async fn rollout_command(
        &self,
        actor: &Actor,
        request: v1::RolloutCommand,
    ) -> Result<String> {
        let mut cache = self.state.lock().await;
        if let Some(reply) = self.schedule_command(&mut cache, actor, &request).await? {
            return Ok(reply);
        }
        let mut run = cache.runs[names::rollout(&cache.runs, &request.rollout)?].clone();
        if request.verb() != Verb::Pause {
            run.require_resynced().map_err(refused)?;
        }
        if request.verb() == Verb::Rollback && run.meta.is_pool_change() {
            drop(cache);
            return self.roll_pool_back(actor, &request.rollout).await;
        }
        let node = request.node.as_deref();
        let mut subject = request.node.clone();
        let mut rollback = None;
        let done = cache.infra.observe(|observed| {
            let now = observed.now;
            let done = match (request.verb(), node) {
                (Verb::Pause, _) => run.pause().map(|()| "paused; nodes under way will finish"),
                (Verb::Resume, _) => run.resume(now).map(|()| "resumed"),
                (Verb::Approve, _) => {
                    subject = Some(run.approve(node, now).map_err(refused)?);
                    Ok("approved")
                }
                (Verb::Abort, _) => {
                    run.abort(now).map(|()| "aborted; a node that is half changed will finish")
                }
                (Verb::Rollback, _) => {
                    rollback =
                        Some(run.roll_back(false, actor.name.as_str(), now).map_err(refused)?);
                    Ok("rolling back")
                }
                (Verb::Retry, Some(node)) => run.retry(node, now).map(|()| "retrying"),
                (Verb::Skip, Some(node)) => run.skip(node, observed).map(|()| "skipped"),
                (Verb::Retry | Verb::Skip | Verb::Unspecified, _) => return Err(unknown_command()),
            };
            done.map_err(refused)
        })?;
        let message = subject.map_or(done.to_owned(), |subject| format!("{done} {subject}"));
        let entry = audit(actor, &request.rollout, node.unwrap_or_default(), &message);
        let mut writes = vec![entry, Write::run(run)];
        writes.extend(rollback.map(Write::run));
        cache.commit(writes).await?;
        self.reconciler.reconcile_now(&mut cache).await;
        Ok(format!("rollout {}: {message}", request.rollout))
    }

    pub async fn mark(&self, actor: &Actor, request: v1::MarkRequest) -> Result<String> {
        use mark_request::Verb;
        let mut cache = self.state.lock().await;
        let name = &request.node;
        let mut writes = Vec::new();
        let done = cache.infra.observe(|observed| {
            let host = names::host(&cache.runs, observed, name)?;
            match request.verb() {
                Verb::Hold => {
                    writes.push(Write::Mark(host, Mark::Held));
                    Ok("is held; no rollout touches it until `noderoll release`")
                }
                Verb::Release => {
                    let aliases = observed.aliases(&host).into_iter();
                    writes.extend(aliases.map(|alias| Write::Unmark(alias, Mark::Held)));
                    Ok("is not held")
                }
                Verb::WriteOff => {
                    for mut run in cache.runs.iter().cloned() {
                        if run.write_off(&host, observed.now).map_err(refused)? {
                            writes.push(Write::run(run));
                        }
                    }
                    writes.push(Write::Mark(host, Mark::WrittenOff));
                    Ok("is written off; it does not count as unavailable \
                        until it is Ready and uncordoned")
                }
                Verb::Unspecified => Err(unknown_command()),
            }
        })?;
        writes.push(audit(actor, "", name, done));
        cache.commit(writes).await?;
        self.reconciler.reconcile_now(&mut cache).await;
        Ok(format!("{name} {done}"))
    }

    pub async fn take_over(&self, actor: &Actor, name: &str) -> Result<String> {
        let registered = self.state.lock().await.infra.cluster(name)?;
        self.store.commit(&[audit(actor, "", "", format!("took over cluster {name}"))]).await?;
        registered.cluster().take_lease(true).await?;
        Ok(format!(
            "cluster {name} belongs to this installation now; the other stops within seconds"
        ))
    }
}
