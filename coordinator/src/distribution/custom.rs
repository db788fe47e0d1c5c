//! Any other distribution: the operator's hooks leave and join, and the coordinator only deletes
//! the Node.

use anyhow::{Context as _, Result};
use async_trait::async_trait;
use noderoll_engine::spec::Place;
use noderoll_proto::v1::{Invitation, invitation};

use super::{Adapter, Context, JoinParams};

pub struct Custom;

#[async_trait]
impl Adapter for Custom {
    async fn check(&self, context: &Context<'_>) -> Result<()> {
        join_hook(context).map(drop)
    }

    async fn invite(&self, context: &Context<'_>, _: &JoinParams) -> Result<Invitation> {
        Ok(Invitation { invitation: Some(invitation::Invitation::JoinHook(join_hook(context)?)) })
    }

    async fn register(&self, _: &Context<'_>, _: &JoinParams) -> Result<()> {
        Ok(())
    }
}

/// Returns an empty name if the hook runs on the coordinator.
fn join_hook(context: &Context<'_>) -> Result<String> {
    let hooks = context.spec.custom.as_ref().context(
        "its distribution is not one that noderoll knows; \
         give the Cluster `custom: {leave: HOOK, join: HOOK}`",
    )?;
    Ok(if hooks.run_on == Place::Host { hooks.join.to_string() } else { String::new() })
}
