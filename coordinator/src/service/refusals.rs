//! Keeps the refusals of hosts' own requests, and tells people of them.

use anyhow::Result;
use noderoll_engine::registry::Actor;
use noderoll_engine::requests::{Repetition, RequestRefusal};
use noderoll_engine::{ChangeName, HostId};

use super::Coordinator;
use crate::state::{Cache, Change};
use crate::status;
use crate::store::{Event, Write, audit};

impl Coordinator {
    /// A timer asks four times an hour, so the event log gets only a new reason, and the webhook
    /// only the first.
    pub(super) async fn note_refusal(
        &self,
        cache: &mut Cache,
        actor: &Actor,
        (host, change): (&HostId, &ChangeName),
        refusal: &RequestRefusal,
    ) -> Result<()> {
        let reason = refusal.to_string();
        let mut registry = cache.infra.registry.clone();
        let (repetition, node) = cache.infra.observe(|observed| {
            (
                registry.note_refusal(host, change, &reason, observed),
                status::name_of(host, observed),
            )
        });
        let mut writes = Vec::new();
        if repetition != Repetition::SameReason {
            let message = format!("its request for {change} was refused: {reason}");
            let (actor, node) = (actor.name.to_string(), node.clone());
            let event = Event { actor, node, message, ..Event::default() };
            event.log();
            writes.push(Write::Event(event));
        }
        cache.commit(Change::of_registry(registry, writes)).await?;
        if repetition == Repetition::First {
            let text = format!("The request of {node} for {change} was refused: {reason}");
            self.reconciler.notifier.post_to_webhook(text);
        }
        Ok(())
    }
}

/// `fail` withdraws a request that was refused. Returns whether there was one.
pub(super) async fn withdraw(
    cache: &mut Cache,
    actor: &Actor,
    (host, change): (&HostId, &ChangeName),
) -> Result<bool> {
    let Some(registry) = cache.infra.registry.without_refusal(host, change) else {
        return Ok(false);
    };
    let entry = audit(actor, "", "", format!("withdrew its refused request for {change}"));
    cache.commit(Change::of_registry(registry, vec![entry])).await.map(|()| true)
}
