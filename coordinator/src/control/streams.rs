//! An agent's stream: whether it may open, what it tells of its host, and where it is sent next.

use std::sync::Arc;

use anyhow::{Context, Result};
use noderoll_engine::HostId;
use noderoll_engine::host::{Facts, Host};
use noderoll_engine::pools::Actor;
use noderoll_proto::v1::{self, to_agent::Message};
use noderoll_proto::{Address, Exit};

use super::commands::by;
use super::{Control, State};
use crate::hub::{Outgoing, Session};
use crate::pki::KeyFingerprint;
use crate::store::{Setting, Write};

impl Control {
    pub async fn check_key(&self, host: &HostId, key: &KeyFingerprint) -> Result<()> {
        self.state.lock().await.host_with(host, key).map(drop)
    }

    pub async fn attach(
        &self,
        host: &HostId,
        key: &KeyFingerprint,
        facts: Facts,
    ) -> Result<(Arc<Session>, Outgoing)> {
        self.check_key(host, key).await?;
        let has_a_rival = self.hub.answers(host).await;
        let mut state = self.state.lock().await;
        let known = state.host_with(host, key)?;
        let mut seen = known.clone();
        let (hostname, verdict) = (facts.hostname.clone(), seen.recognise(&facts, has_a_rival));
        if verdict.is_ok() {
            seen.facts = facts;
        }
        if seen != *known {
            let found_out = verdict.err().map(|evidence| {
                by(
                    &Actor::default(),
                    "",
                    &hostname,
                    format!("turned away a copy of host {host}: {evidence}"),
                )
            });
            self.store
                .commit(
                    [Write::Host(Box::new(seen.clone()), key.clone())]
                        .into_iter()
                        .chain(found_out)
                        .collect(),
                )
                .await?;
            *known = seen;
        }
        verdict.with_context(|| format!("this machine is a copy of host {host}"))?;
        let (session, outgoing) = Session::new(known.enrolment);
        (known.connected, known.hosts_coordinator) = (true, is_this_machine(&known.facts));
        self.hub.open(host, &session);
        if !state.fleet.redirect.is_empty() {
            session.send(self.redirection(&state));
        }
        self.wake.notify_one();
        Ok((session, outgoing))
    }

    pub async fn note_facts(
        &self,
        host: &HostId,
        key: &KeyFingerprint,
        facts: Facts,
    ) -> Result<()> {
        let mut state = self.state.lock().await;
        let known = state.host_with(host, key)?;
        if known.facts != facts {
            self.store
                .commit(vec![Write::Host(
                    Box::new(Host { facts: facts.clone(), ..known.clone() }),
                    key.clone(),
                )])
                .await?;
            known.facts = facts;
            self.wake.notify_one();
        }
        Ok(())
    }

    pub async fn detach(&self, host: &HostId, session: &Arc<Session>) {
        let mut state = self.state.lock().await;
        self.hub.close(host, Some(session));
        if let Some(known) = state.fleet.hosts.get_mut(host) {
            known.connected = self.hub.session(host).is_some();
        }
        self.wake.notify_one();
    }

    fn redirection(&self, state: &State) -> Message {
        Message::Redirect(v1::Redirect {
            epoch: self.store.epoch,
            addresses: state.fleet.redirect.clone(),
        })
    }

    pub async fn redirect_agents(&self, actor: &Actor, list: &str) -> Result<String> {
        let addresses: Result<Vec<_>, _> =
            list.split(',').map(|it| it.parse::<Address>().map(|it| it.to_string())).collect();
        let addresses = addresses.map_err(|cause| Exit::BadInput.because(cause))?;
        let (address, mut state) = (addresses.join(","), self.state.lock().await);
        let deed = by(actor, "", "", format!("redirected the agents to {address}"));
        self.store.commit(vec![Write::Setting(Setting::Redirect, address.clone()), deed]).await?;
        state.fleet.redirect = addresses;
        let sessions: Vec<_> =
            self.hub.hosts().iter().filter_map(|host| self.hub.session(host)).collect();
        sessions.iter().for_each(|session| session.send(self.redirection(&state)));
        Ok(format!(
            "told {} of {} agents to use {address}; the rest are told when they connect",
            sessions.len(),
            state.fleet.hosts.len()
        ))
    }
}

/// A container has its host's boot id, and no machine id.
fn is_this_machine(facts: &Facts) -> bool {
    let own = |path| std::fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let same_boot =
        !facts.boot_id.is_empty() && facts.boot_id == own("/proc/sys/kernel/random/boot_id");
    same_boot && ["", &facts.machine_id].contains(&own("/etc/machine-id").as_str())
}

impl State {
    pub(super) fn host_with(&mut self, host: &HostId, key: &KeyFingerprint) -> Result<&mut Host> {
        let current =
            self.fleet.hosts.get_mut(host).filter(|_| self.fleet.keys.get(host) == Some(key));
        current.ok_or_else(|| {
            Exit::Refused
                .because(format!("this key of host {host} was revoked; enrol the host again"))
        })
    }
}
