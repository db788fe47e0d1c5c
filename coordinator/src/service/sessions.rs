//! An agent's stream: whether it may open, what it tells of its host, and where it is sent next.

use std::sync::Arc;

use anyhow::{Context, Result};
use noderoll_engine::HostId;
use noderoll_engine::host::{Facts, Host};
use noderoll_engine::registry::Actor;
use noderoll_proto::v1::{self, to_agent::Message};
use noderoll_proto::{Address, Exit};

use super::Coordinator;
use crate::agents::{Outgoing, Session};
use crate::pki::KeyFingerprint;
use crate::state::Cache;
use crate::store::{Setting, Write, audit};

impl Coordinator {
    pub async fn check_key(&self, host: &HostId, key: &KeyFingerprint) -> Result<()> {
        self.state.lock().await.infra.authenticate(host, key).map(drop)
    }

    pub async fn attach(
        &self,
        host: &HostId,
        key: &KeyFingerprint,
        facts: Facts,
    ) -> Result<(Arc<Session>, Outgoing)> {
        self.check_key(host, key).await?;
        let has_live_session = self.agents.is_alive(host).await;
        let mut cache = self.state.lock().await;
        let known = cache.infra.authenticate(host, key)?;
        let mut seen = known.clone();
        let recognized = seen.recognize(&facts, has_live_session);
        let mut writes = Vec::new();
        match &recognized {
            Ok(()) => seen.facts = facts,
            Err(evidence) => {
                let message = format!("rejected a copy of host {host}: {evidence}");
                writes.push(audit(&Actor::default(), "", &facts.hostname, message));
            }
        }
        if seen != *known {
            writes.push(Write::Host(Box::new(seen.clone()), key.clone()));
            cache.commit(writes).await?;
        }
        recognized.with_context(|| format!("this machine is a copy of host {host}"))?;
        let (session, outgoing) = Session::new(seen.enrollment);
        // The store does not keep these two.
        seen.connected = true;
        seen.hosts_coordinator = is_this_machine(&seen.facts);
        cache.infra.hosts.insert(host.clone(), seen);
        self.agents.open(host, &session);
        if !cache.infra.redirect.is_empty() {
            session.send(self.redirection(&cache));
        }
        self.state.wake.for_a_pass();
        Ok((session, outgoing))
    }

    pub async fn update_facts(
        &self,
        host: &HostId,
        key: &KeyFingerprint,
        facts: Facts,
    ) -> Result<()> {
        let mut cache = self.state.lock().await;
        let known = cache.infra.authenticate(host, key)?;
        if known.facts != facts {
            let host = Box::new(Host { facts, ..known.clone() });
            cache.commit(vec![Write::Host(host, key.clone())]).await?;
        }
        Ok(())
    }

    fn redirection(&self, cache: &Cache) -> Message {
        Message::Redirect(v1::Redirect {
            epoch: self.store.epoch,
            addresses: cache.infra.redirect.clone(),
        })
    }

    pub async fn redirect_agents(&self, actor: &Actor, list: &str) -> Result<String> {
        let addresses: Result<Vec<_>, _> =
            list.split(',').map(|it| it.parse::<Address>().map(|it| it.to_string())).collect();
        let addresses = addresses.map_err(|cause| Exit::BadInput.because(cause))?;
        let address = addresses.join(",");
        let mut cache = self.state.lock().await;
        let entry = audit(actor, "", "", format!("redirected the agents to {address}"));
        cache.commit(vec![Write::Setting(Setting::Redirect, address.clone()), entry]).await?;
        let sessions: Vec<_> =
            self.agents.hosts().iter().filter_map(|host| self.agents.session(host)).collect();
        sessions.iter().for_each(|session| session.send(self.redirection(&cache)));
        Ok(format!(
            "told {} of {} agents to use {address}; the rest are told when they connect",
            sessions.len(),
            cache.infra.hosts.len()
        ))
    }
}

fn own(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// This is for a host whose agent has not connected yet, so its facts may be of an earlier boot.
pub(super) fn may_be_this_machine(facts: &Facts) -> bool {
    is_this_machine(facts)
        || !facts.machine_id.is_empty() && facts.machine_id == own("/etc/machine-id")
}

/// In a container, the coordinator has its host's boot id and no machine id.
fn is_this_machine(facts: &Facts) -> bool {
    let same_boot =
        !facts.boot_id.is_empty() && facts.boot_id == own("/proc/sys/kernel/random/boot_id");
    same_boot && ["", &facts.machine_id].contains(&own("/etc/machine-id").as_str())
}
