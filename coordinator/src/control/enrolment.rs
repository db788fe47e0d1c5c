//! Tokens, and the identity that a host gets for one.

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::host::{Facts, Host};
use noderoll_engine::pools::Actor;
use noderoll_engine::{HostId, Span};
use noderoll_proto::{Exit, Token, random, sha256, v1};

use super::commands::by;
use super::{Control, names};
use crate::pki::{Holder, PublicKey};
use crate::store::{StoredToken, Write};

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
}
