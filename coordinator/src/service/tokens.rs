//! Creates, lists and revokes enrollment tokens.

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::HumanDuration;
use noderoll_engine::registry::Actor;
use noderoll_proto::{Exit, v1};

use super::{Coordinator, names};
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
}
