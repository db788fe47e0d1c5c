//! Hosts coming and going: tokens, enrolment, streams and revocation.

use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use noderoll_engine::host::{Facts, Host};
use noderoll_engine::pools::{Actor, Standing};
use noderoll_engine::rollout::Rollout;
use noderoll_engine::{HostId, Span};
use noderoll_proto::v1::{self, to_agent::Message};
use noderoll_proto::{Address, Exit, Token, random, sha256};
use tokio::sync::mpsc;
use tonic::Status;

use super::commands::{by, refused};
use super::{Control, State, names};
use crate::drivers;
use crate::hub::Session;
use crate::pki::{Holder, KeyFingerprint, PublicKey};
use crate::store::{Setting, StoredToken, Write};

impl Control {
    pub async fn create_token(&self, actor: &Actor, request: v1::TokenRequest) -> Result<String> {
        let state = self.state.lock().await;
        let find =
            |name: &String| state.fleet.look(|world| names::host(&state.rollouts, world, name));
        let host = request.host.as_ref().map(find).transpose()?;
        if let Some(host) = host.as_ref().filter(|host| !state.fleet.hosts.contains_key(*host)) {
            return Err(
                Exit::Refused.because(format!("{host} was never enrolled; leave out --host"))
            );
        }
        let ttl = Span::seconds(request.ttl_seconds);
        let (token, stored) = self.new_token(ttl, request.uses, host)?;
        let event = by(
            actor,
            "",
            &request.host.unwrap_or_default(),
            format!("created an enrolment token that lasts {ttl}"),
        );
        self.store.commit(vec![Write::Token(stored), event]).await?;
        Ok(token.expose())
    }

    /// One that is for a host serves once.
    pub(super) fn new_token(
        &self,
        ttl: Span,
        uses: Option<u32>,
        host: Option<HostId>,
    ) -> Result<(Token, StoredToken)> {
        let token = Token::generate(self.authority.fingerprint.clone())?;
        let uses_left = if host.is_some() { Some(1) } else { uses };
        let stored = StoredToken {
            sha256: sha256(token.secret.as_bytes()),
            expires_at: ttl.after(Timestamp::now()),
            uses_left,
            host,
        };
        Ok((token, stored))
    }

    pub async fn enrol(&self, request: v1::EnrolRequest) -> Result<v1::EnrolResponse> {
        let key = PublicKey::requested_by(&request.csr_pem)?;
        let refuse = |why: &str| {
            Exit::Refused
                .because(format!("the token {why}; make another with `noderoll token create`"))
        };
        let find_token = async || {
            let token = self.store.token(sha256(request.secret.as_bytes())).await?;
            token
                .filter(|token| token.expires_at > Timestamp::now())
                .ok_or_else(|| refuse("has expired, or was never made here"))
        };
        // A stranger never gets as far as the lock.
        find_token().await?;
        let mut state = self.state.lock().await;
        let mut token = find_token().await?;
        // The answer to its first request may have been lost.
        let fingerprint = key.fingerprint();
        let known = state
            .fleet
            .keys
            .iter()
            .find(|(_, known)| **known == fingerprint)
            .map(|(host, _)| host.clone());
        let id = match known {
            Some(id) => {
                self.store
                    .commit(vec![by(
                        &Actor::default(),
                        "",
                        &request.hostname,
                        format!("host {id} enrolled again, with the key that it had"),
                    )])
                    .await?;
                id
            }
            None => {
                token.uses_left = token
                    .uses_left
                    .map(|left| left.checked_sub(1).ok_or_else(|| refuse("is spent")))
                    .transpose()?;
                let facts = Facts { hostname: request.hostname, ..Facts::default() };
                let mut host =
                    match token.host.as_ref().and_then(|host| state.fleet.hosts.get(host)) {
                        Some(old) => Host {
                            enrolment: old.enrolment + 1,
                            facts,
                            connected: false,
                            boots: Default::default(),
                            ..old.clone()
                        },
                        // A machine has its id before it is made.
                        None => {
                            let id = token
                                .host
                                .clone()
                                .unwrap_or(format!("h-{}", hex::encode(random::<6>()?)).into());
                            Host { id, facts, ..Host::default() }
                        }
                    };
                host.labels.extend(request.labels);
                let (id, event) = (
                    host.id.clone(),
                    by(
                        &Actor::default(),
                        "",
                        &host.facts.hostname,
                        format!("enrolled as host {}", host.id),
                    ),
                );
                self.store
                    .commit(vec![
                        Write::Token(token),
                        Write::Host(Box::new(host.clone()), fingerprint.clone()),
                        event,
                    ])
                    .await?;
                state.fleet.keys.insert(id.clone(), fingerprint);
                state.fleet.hosts.insert(id.clone(), host);
                self.hub.close(&id, None);
                self.wake.notify_one();
                id
            }
        };
        let certificate_pem = self.authority.sign(Holder::Agent, id.as_str(), &key)?;
        Ok(v1::EnrolResponse {
            host_id: id.to_string(),
            certificate_pem,
            authority_pem: self.authority.certificate.clone(),
        })
    }

    pub async fn is_enrolled(&self, host: &HostId) -> bool {
        self.state.lock().await.fleet.hosts.contains_key(host)
    }

    pub async fn check_key(&self, host: &HostId, key: &KeyFingerprint) -> Result<()> {
        self.state.lock().await.host_with(host, key).map(drop)
    }

    pub async fn attach(
        &self,
        host: &HostId,
        key: &KeyFingerprint,
        facts: Facts,
    ) -> Result<(Arc<Session>, mpsc::Receiver<Result<v1::ToAgent, Status>>)> {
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

    pub(super) async fn delete_host(
        &self,
        state: &mut State,
        name: &str,
        actor: &Actor,
    ) -> Result<()> {
        let host = state.fleet.look(|world| names::host(&state.rollouts, world, name))?;
        let needs_it = |rollout: &&Rollout| {
            rollout
                .turns
                .iter()
                .any(|turn| turn.host == host && (turn.lease.is_some() || turn.ending.is_none()))
        };
        if let Some(rollout) = state.rollouts.iter().find(needs_it) {
            return Err(Exit::Refused.because(format!(
                "rollout {} is not done with {name}; `noderoll write-off {name}` first",
                rollout.header.name
            )));
        }
        match state.fleet.estate.machines.get(&host).filter(|machine| machine.is_made) {
            Some(machine)
                if machine.standing == Standing::Member || self.hub.session(&host).is_some() =>
            {
                let remedy = machine
                    .pool
                    .as_ref()
                    .map_or("apply a rollout that `Remove`s it".into(), |pool| {
                        format!("`noderoll delete-machines {pool} {name}`")
                    });
                return Err(Exit::Refused.because(format!(
                    "a driver made {name}, and would lose track of it; {remedy}"
                )));
            }
            Some(machine) => {
                actor
                    .require_admin("give up on a machine that its driver could not delete")
                    .map_err(refused)?;
                let directory = drivers::directory(&self.paths.data, machine);
                if directory.try_exists()? {
                    std::fs::remove_dir_all(directory)?;
                }
            }
            None if !state.fleet.hosts.contains_key(&host) => {
                return Err(Exit::BadInput.because(format!("{name} is not an enrolled host")));
            }
            None => {}
        }
        self.forget(state, &host, actor).await
    }

    pub async fn revoke(&self, host: &HostId) -> Result<()> {
        self.forget(&mut *self.state.lock().await, host, &Actor::default()).await
    }

    pub(super) async fn forget(
        &self,
        state: &mut State,
        host: &HostId,
        actor: &Actor,
    ) -> Result<()> {
        let event = state.fleet.hosts.get(host).map(|known| {
            by(actor, "", &known.facts.hostname, format!("revoked the identity of host {host}"))
        });
        let mut estate = state.fleet.estate.clone();
        estate.machines.remove(host);
        self.settle(
            state,
            estate,
            [Write::DeleteHost(host.clone())].into_iter().chain(event).collect(),
        )
        .await?;
        state.fleet.hosts.remove(host);
        state.fleet.keys.remove(host);
        state.fleet.marks.retain(|(marked, _)| marked != host);
        self.hub.close(host, None);
        Ok(())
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
