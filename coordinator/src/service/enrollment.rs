//! Enrollment tokens, and the identity that a host gets for one.

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::host::{Facts, Host};
use noderoll_engine::registry::Actor;
use noderoll_engine::{HostId, HumanDuration};
use noderoll_proto::{Exit, random, sha256, v1};

use super::{Coordinator, names};
use crate::pki::{PeerKind, PublicKey};
use crate::state::Infrastructure;
use crate::status::time;
use crate::store::{StoredToken, Write, audit};

impl Coordinator {
    pub async fn create_token(&self, actor: &Actor, request: v1::TokenRequest) -> Result<String> {
        let mut cache = self.state.lock().await;
        let host = request.host.as_ref().map(|name| names::host_in(&cache, name)).transpose()?;
        if let Some(host) = &host
            && !cache.infra.hosts.contains_key(host)
        {
            return Err(
                Exit::Refused.because(format!("{host} was never enrolled; leave out --host"))
            );
        }
        let ttl = HumanDuration::seconds(request.ttl_seconds);
        let (token, stored) =
            StoredToken::generate(&self.authority.fingerprint(), ttl, request.uses, host)?;
        let message =
            format!("created an enrolment token that lasts {ttl}, with the id {}", stored.id());
        let entry = audit(actor, "", &request.host.unwrap_or_default(), message);
        cache.commit(vec![Write::Token(stored), entry]).await?;
        Ok(token.expose())
    }

    pub async fn tokens(&self) -> Result<Vec<v1::TokenStatus>> {
        let shown = |token: StoredToken| v1::TokenStatus {
            id: token.id(),
            expires_at: time(token.expires_at),
            uses_left: token.uses_left,
            host: token.host.map(|host| host.to_string()),
        };
        Ok(self.store.tokens(Timestamp::now()).await?.into_iter().map(shown).collect())
    }

    pub async fn revoke_token(&self, actor: &Actor, id: &str) -> Result<String> {
        // An enrollment holds this lock from its look at the token until it has written it back.
        let mut cache = self.state.lock().await;
        let tokens = self.store.tokens(Timestamp::now()).await?;
        // The message does not repeat the id, which may be most of a token.
        let token = tokens.into_iter().find(|token| token.id() == id).ok_or_else(|| {
            Exit::BadInput.because("there is no token with that id (see `noderoll get tokens`)")
        })?;
        let message = format!("revoked the enrolment token {id}");
        cache
            .commit(vec![Write::DeleteToken(token.sha256), audit(actor, "", "", &message)])
            .await?;
        Ok(format!(
            "{message}; the hosts that it enrolled stay, and `noderoll get audit` names them"
        ))
    }

    pub async fn enroll(&self, request: v1::EnrolRequest) -> Result<v1::EnrolResponse> {
        let key = PublicKey::requested_by(&request.csr_pem)?;
        let refuse = |why: &str| {
            Exit::Refused
                .because(format!("the token {why}; make another with `noderoll token create`"))
        };
        let find_token = async || {
            let token = self.store.token(sha256(request.secret.as_bytes())).await?;
            token
                .filter(|token| token.expires_at > Timestamp::now())
                .ok_or_else(|| refuse("has expired, was revoked, or was never made here"))
        };
        // The first check keeps callers without a valid token away from the lock.
        find_token().await?;
        let mut cache = self.state.lock().await;
        let mut token = find_token().await?;
        let fingerprint = key.fingerprint();
        let hostname = request.hostname.clone();
        let entry = |message| audit(&Actor::default(), "", &hostname, message);
        let known = cache.infra.keys.iter().find(|(_, known)| **known == fingerprint);
        let id = if let Some((id, _)) = known {
            // The answer to its first request may have been lost.
            let message = format!("host {id} enrolled again, with the key that it had");
            self.store.commit(&[entry(message)]).await?;
            id.clone()
        } else {
            if let Some(left) = &mut token.uses_left {
                *left = left.checked_sub(1).ok_or_else(|| refuse("is spent"))?;
            }
            let host = new_host(request, token.host.clone(), &cache.infra)?;
            let id = host.id.clone();
            let entry = entry(format!("enrolled as host {id}, with the token {}", token.id()));
            let host = Write::Host(Box::new(host), fingerprint);
            cache.commit(vec![Write::Token(token), host, entry]).await?;
            self.agents.close(&id, None);
            id
        };
        let certificate_pem = self.authority.sign(PeerKind::Agent, id.as_str(), &key)?;
        Ok(v1::EnrolResponse {
            host_id: id.to_string(),
            certificate_pem,
            authority_pem: self.authority.certificate(),
        })
    }
}

/// `id` is set for a reinstalled host, and for a machine, which has its id before it is made.
fn new_host(request: v1::EnrolRequest, id: Option<HostId>, infra: &Infrastructure) -> Result<Host> {
    let facts = Facts { hostname: request.hostname, ..Facts::default() };
    let id = id.unwrap_or(format!("h-{}", hex::encode(random::<6>()?)).into());
    let mut host = match infra.hosts.get(&id).cloned() {
        Some(old) => {
            let enrollment = old.enrollment + 1;
            Host { enrollment, facts, connected: false, boots: Default::default(), ..old }
        }
        None => Host { id, facts, ..Host::default() },
    };
    host.labels.extend(request.labels);
    Ok(host)
}
