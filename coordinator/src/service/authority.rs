//! Rotates the CA, and retires the former ones once no host needs them.

use anyhow::Result;
use noderoll_engine::registry::Actor;
use noderoll_engine::text;
use noderoll_proto::Exit;

use super::Coordinator;
use crate::admin_file;
use crate::store::{Setting, Write, audit};

impl Coordinator {
    pub async fn rotate_authority(&self, actor: &Actor) -> Result<String> {
        let _one_at_a_time = self.state.lock().await;
        self.replace_authority(self.authority.rotated()?, actor, "rotated the CA").await?;
        // If this fails, the file still works, and is renewed when it is next used.
        self.renew_admin_file(&self.paths.data.join(admin_file::NAME))
            .unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
        Ok(format!(
            "rotated the CA; the new one is {:.12}. Hosts and users move to it as they connect.\n\
             Take a backup now, since they will not trust a coordinator that is restored from an older one.\n\
             Once `noderoll get hosts` shows no OldCA, run `noderoll ca retire`.",
            self.authority.fingerprint()
        ))
    }

    pub async fn retire_authority(&self, actor: &Actor) -> Result<String> {
        let cache = self.state.lock().await;
        if !self.authority.has_former() {
            return Ok("no former CA is accepted; nothing changed".into());
        }
        let hosts = cache.infra.hosts.values();
        let behind: Vec<_> = hosts
            .filter(|host| self.authority.is_ahead_of(host.facts.authority.as_deref()))
            .map(|host| format!("{} ({})", host.facts.hostname, host.id))
            .collect();
        if !behind.is_empty() {
            return Err(Exit::Refused.because(format!(
                "these hosts still trust a former CA, and would be locked out: {}. \
                 Start those that are off, upgrade the agent of any that is connected, or delete those hosts",
                text::some_of(&behind)
            )));
        }
        let stored = self.authority.without_former()?;
        self.replace_authority(stored, actor, "retired the former CAs").await?;
        Ok("retired the former CAs; a token or a user's file from before the rotation no longer works"
            .into())
    }

    async fn replace_authority(&self, stored: String, actor: &Actor, deed: &str) -> Result<()> {
        let setting = Write::Setting(Setting::Authority, stored.clone());
        self.store.commit(&[setting, audit(actor, "", "", deed)]).await?;
        self.authority.adopt(&stored)
    }
}
