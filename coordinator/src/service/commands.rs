//! What an operator tells the coordinator. Each command is stored, with who gave it, before it
//! takes effect.

use anyhow::Result;
use noderoll_engine::host::Mark;
use noderoll_engine::registry::Actor;
use noderoll_proto::v1::{self, mark_request, rollout_command::Verb};

use super::reason::Reason;
use super::{Coordinator, names, refused, unknown_command};
use crate::store::{Write, audit};

impl Coordinator {
    pub async fn rollout_command(
        &self,
        actor: &Actor,
        request: v1::RolloutCommand,
    ) -> Result<String> {
        let reason = Reason::new(&request.reason)?;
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
                (Verb::Pause, _) => run.pause().map(|()| "paused; nodes in progress will finish"),
                (Verb::Resume, _) => run.resume(now).map(|()| "resumed"),
                (Verb::Approve, _) => {
                    subject = Some(run.approve(node, now).map_err(refused)?);
                    Ok("approved")
                }
                (Verb::Abort, _) => {
                    run.meta.aborted_by.get_or_insert_with(|| reason.signed(actor));
                    run.abort(now).map(|()| "aborted; a node that is half changed will finish")
                }
                (Verb::Rollback, _) => {
                    rollback =
                        Some(run.roll_back(false, actor.name.as_str(), now).map_err(refused)?);
                    Ok("rolling back")
                }
                (Verb::Retry, Some(node)) => run.retry(node, now).map(|()| "retrying"),
                (Verb::Skip, Some(node)) => {
                    run.skip(node, observed).map_err(refused)?;
                    if reason.is_given() {
                        run.explain(node, &reason.signed(actor), now).map_err(refused)?;
                    }
                    Ok("skipped")
                }
                (Verb::Retry | Verb::Skip | Verb::Unspecified, _) => return Err(unknown_command()),
            };
            done.map_err(refused)
        })?;
        let message = subject.map_or(done.to_owned(), |subject| format!("{done} {subject}"));
        let entry =
            audit(actor, &request.rollout, node.unwrap_or_default(), reason.after(&message));
        let mut writes = vec![entry, Write::run(run)];
        writes.extend(rollback.map(Write::run));
        cache.commit(writes).await?;
        self.reconciler.reconcile_now(&mut cache).await;
        Ok(format!("rollout {}: {message}", request.rollout))
    }

    pub async fn mark(&self, actor: &Actor, request: v1::MarkRequest) -> Result<String> {
        use mark_request::Verb;
        let name = &request.node;
        let reason = Reason::new(&request.reason)?;
        let (mark, done) = match request.verb() {
            Verb::Hold => {
                (Some(Mark::Held), "is on hold; no rollout touches it until it is released")
            }
            Verb::Release => (None, "is not on hold"),
            Verb::WriteOff => (
                Some(Mark::WrittenOff),
                "is written off; it does not count as unavailable until it is Ready and uncordoned",
            ),
            Verb::Uncordon => return self.uncordon(actor, name, &reason).await,
            Verb::Unspecified => return Err(unknown_command()),
        };
        let mut cache = self.state.lock().await;
        let mut writes = vec![audit(actor, "", name, reason.after(done))];
        let mut notes = cache.infra.mark_notes.clone();
        cache.infra.observe(|observed| {
            let host = names::host(&cache.runs, observed, name)?;
            let Some(mark) = mark else {
                let aliases = observed.aliases(&host).into_iter();
                writes.extend(aliases.map(|alias| Write::Unmark(alias, Mark::Held)));
                return Ok(());
            };
            if mark == Mark::WrittenOff {
                for mut run in cache.runs.iter().cloned() {
                    if run.write_off(&host, observed.now).map_err(refused)? {
                        if reason.is_given() {
                            run.explain(host.as_str(), &reason.signed(actor), observed.now)?;
                        }
                        writes.push(Write::run(run));
                    }
                }
            }
            notes = notes.with(&host, mark, reason.signed(actor), observed.marks);
            writes.extend([Write::Mark(host, mark), notes.write()?]);
            anyhow::Ok(())
        })?;
        cache.commit(writes).await?;
        cache.infra.mark_notes = notes;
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
