//! How a host gets its identity, and keeps it.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use noderoll_proto::v1::EnrolRequest;
use noderoll_proto::v1::enrolment_client::EnrolmentClient;
use noderoll_proto::{Address, Exit, Exiting, Token, tls};
use rcgen::{CertificateParams, KeyPair};
use serde::{Deserialize, Serialize};
use tonic::transport::Channel;

use crate::{facts, state};

const IDENTITY: &str = "identity.json";
/// Saved before the request is sent, so that asking again spends no second use of the token.
const PENDING_KEY: &str = "pending-key.json";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub host: String,
    pub coordinators: Vec<String>,
    /// Those that it was redirected from, until one of the others has answered.
    #[serde(default)]
    pub former_coordinators: Vec<String>,
    /// The coordinator has found this machine to be a copy of the host.
    #[serde(default)]
    pub is_a_copy: bool,
    pub allow_scripts: bool,
    authority_sha256: String,
    authority: String,
    pub certificate: String,
    key: String,
}

pub struct Application {
    pub coordinators: Vec<Address>,
    pub token: Token,
    pub labels: BTreeMap<String, String>,
    pub allow_scripts: bool,
    /// Gives up any identity that the host has.
    pub force: bool,
}

impl Identity {
    pub fn load() -> Result<Option<Self>> {
        state::read(IDENTITY)
    }

    pub fn required() -> Result<Self> {
        Self::load()?.ok_or_else(|| {
            Exit::Refused.because("this host is not enrolled; run `noderoll-agent enroll`")
        })
    }

    /// Changes what is stored, which `enroll` may have replaced since the agent started.
    pub fn amend(change: impl FnOnce(&mut Self)) -> Result<Self> {
        let mut identity = Self::required()?;
        change(&mut identity);
        state::write(IDENTITY, &identity).map(|()| identity)
    }

    fn has_expired(&self) -> bool {
        tls::has_expired(&self.certificate)
    }

    /// Gives the address that answered.
    pub async fn connect(&self) -> Result<(Channel, String)> {
        let host = &self.host;
        ensure!(
            !self.is_a_copy,
            "this machine is a copy of host {host}; run `noderoll-agent enroll`, with a token from `noderoll token create` (and `--host {host}` if it is that host)"
        );
        let addresses = [&self.coordinators[..], &self.former_coordinators].concat();
        tls::first_to_answer(&addresses, |address| {
            tls::endpoint(address, &self.authority, &self.certificate, &self.key)
        })
        .await
    }

    /// What to add to an error, if the cause is likely to be the certificate.
    pub fn hint(&self) -> &'static str {
        if self.has_expired() {
            "; its certificate has expired, so run `noderoll-agent enroll` again, with a new token"
        } else {
            ""
        }
    }
}

/// Says what it did.
pub async fn enrol(
    Application { coordinators, token, labels, allow_scripts, force }: Application,
) -> Result<String> {
    let known = if force { None } else { Identity::load()?.filter(|known| !known.is_a_copy) };
    match &known {
        Some(known) if known.authority_sha256 == token.authority && known.has_expired() => {}
        Some(known) if known.authority_sha256 == token.authority => {
            let scripts = if known.allow_scripts == allow_scripts {
                ""
            } else {
                "; --force enrols it anew, with the other --allow-scripts setting"
            };
            return Ok(format!(
                "already enrolled as host {}; nothing changed{scripts}",
                known.host
            ));
        }
        Some(known) => {
            return Err(Exit::Refused.because(format!(
                "this host belongs to another coordinator, as {}; --force gives that identity up",
                known.host
            )));
        }
        None => {}
    }
    // With the key that it had, it is the host that it was.
    let key = match known.as_ref().map(|known| known.key.clone()).or(state::read(PENDING_KEY)?) {
        Some(key) => KeyPair::from_pem(&key)?,
        None => KeyPair::generate()?,
    };
    state::stamp()?;
    state::write(PENDING_KEY, &key.serialize_pem())?;
    let request = EnrolRequest {
        secret: token.secret,
        csr_pem: CertificateParams::default().serialize_request(&key)?.pem()?,
        hostname: facts::hostname(),
        labels,
    };
    let coordinators: Vec<_> = coordinators.iter().map(ToString::to_string).collect();
    let pinned = |address: &Address| {
        Ok(tls::pinned_endpoint(address, &token.authority)?.timeout(tls::KEEPALIVE * 3))
    };
    let (channel, _) = tls::first_to_answer(&coordinators, pinned).await?;
    let granted =
        EnrolmentClient::new(channel).enrol(request).await.map_err(Exiting::from)?.into_inner();
    let identity = Identity {
        host: granted.host_id,
        coordinators,
        former_coordinators: Vec::new(),
        is_a_copy: false,
        allow_scripts: known.as_ref().map_or(allow_scripts, |known| known.allow_scripts),
        authority_sha256: token.authority,
        authority: granted.authority_pem,
        certificate: granted.certificate_pem,
        key: key.serialize_pem(),
    };
    state::write(IDENTITY, &identity)?;
    state::remove(PENDING_KEY)?;
    if known.is_some() {
        return Ok(format!("enrolled as host {} again, with a new certificate", identity.host));
    }
    state::remove(crate::lease::EPOCH)?;
    let next = if force {
        "systemctl restart noderoll-agent"
    } else {
        "systemctl enable --now noderoll-agent"
    };
    Ok(format!("enrolled as host {}; now run `{next}`", identity.host))
}
