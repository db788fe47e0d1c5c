//! The identity that a host gets for an enrollment token.

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::HostId;
use noderoll_engine::host::{Facts, Host, Mark};
use noderoll_engine::registry::Actor;
use noderoll_proto::{Exit, random, sha256, v1};

use super::labels::labeled;
use super::{Coordinator, deletion};
use crate::pki::{PeerKind, PublicKey};
use crate::state::{Cache, Infrastructure};
use crate::store::{Write, audit};

impl Coordinator {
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
        let id = if let Some(known) = cache.infra.host_with_key(&fingerprint) {
            // The answer to its first request may have been lost.
            let (mut host, id) = (known.clone(), known.id.clone());
            host.labels.extend(request.labels);
            let mut writes =
                vec![entry(format!("host {id} enrolled again, with the key that it had"))];
            if host.labels != known.labels {
                // Labels decide which credentials a host is given, so its key alone cannot change them.
                if token.uses_left == Some(0) {
                    return Err(refuse("is spent"));
                }
                if token.host.as_ref().is_some_and(|only| *only != id) {
                    return Err(refuse("is for another host"));
                }
                writes.push(entry(format!("{}, with the token {}", labeled(&host), token.id())));
                writes.push(Write::Host(Box::new(host), fingerprint));
            }
            cache.commit(writes).await?;
            id
        } else {
            if let Some(left) = &mut token.uses_left {
                *left = left.checked_sub(1).ok_or_else(|| refuse("is spent"))?;
            }
            let former = former_host(&request, &cache.infra).cloned();
            let former_id = former.as_ref().map(|former| former.id.clone());
            let host = match former.filter(|_| token.host.is_none()) {
                // It has the same OS and the same journal, so a rollout carries on with it.
                Some(same) if request.labels.is_empty() => same,
                Some(same) => Host { labels: request.labels, ..same },
                None => new_host(request, token.host.clone(), &cache.infra)?,
            };
            let id = host.id.clone();
            let entry = entry(format!("enrolled as host {id}, with the token {}", token.id()));
            let host = Write::Host(Box::new(host), fingerprint);
            cache.commit(vec![Write::Token(token), host, entry]).await?;
            self.agents.close(&id, None);
            if let Some(former) = former_id.filter(|it| *it != id && is_unused(it, &cache)) {
                self.executor.revoke_host(&mut cache, &former, &Actor::default()).await?;
            }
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

/// Returns the host whose key the caller is giving up, if the caller is that host.
fn former_host<'a>(request: &v1::EnrolRequest, infra: &'a Infrastructure) -> Option<&'a Host> {
    let v1::FormerIdentity { csr_pem, machine_id, hardware_id, boot_id } =
        request.former.clone()?;
    let key = PublicKey::vouching_for(&request.csr_pem, &csr_pem)?;
    let hostname = request.hostname.clone();
    let shown = Facts { hostname, machine_id, hardware_id, boot_id, ..Facts::default() };
    infra.host_with_key(&key.fingerprint()).filter(|host| host.is_surely(&shown))
}

/// Returns whether a host can be forgotten with no rollout, pool or person's mark losing track of it.
fn is_unused(host: &HostId, cache: &Cache) -> bool {
    deletion::run_that_needs(host, &cache.runs).is_none()
        && !cache.infra.registry.machines.contains_key(host)
        && !cache.infra.marks.contains(&(host.clone(), Mark::Held))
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
