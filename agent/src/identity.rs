//! The host's identity: its id, key and certificate, and the enrollment by which it gets them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::EnrolRequest;
use noderoll_proto::v1::enrolment_client::EnrolmentClient;
use noderoll_proto::{Address, Exit, Exiting, Token, tls};
use rcgen::{CertificateParams, KeyPair};
use serde::{Deserialize, Serialize};
use tonic::transport::Channel;

use crate::host::{self, state};

const IDENTITY: &str = "identity.json";
/// The key is saved before the request is sent, so that a repeated request does not use the token twice.
const PENDING_KEY: &str = "pending-key.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct HostIdentity {
    #[serde(rename = "host")]
    pub host: String,
    #[serde(rename = "coordinators")]
    pub coordinators: Vec<String>,
    /// After a redirect, the old addresses are kept here until a new one has answered.
    #[serde(rename = "formerCoordinators")]
    pub former_coordinators: Vec<String>,
    /// The coordinator has found this machine to be a clone of the host.
    #[serde(rename = "isACopy")]
    pub is_clone: bool,
    #[serde(rename = "allowScripts")]
    pub allow_scripts: bool,
    #[serde(rename = "authoritySha256")]
    pub ca_sha256: String,
    #[serde(rename = "authority")]
    authority: String,
    #[serde(rename = "certificate")]
    pub certificate: String,
    #[serde(rename = "key")]
    key: String,
}

pub struct Enrollment {
    pub coordinators: Vec<Address>,
    pub token: Token,
    pub labels: BTreeMap<String, String>,
    pub allow_scripts: bool,
    /// Discards any identity that the host has.
    pub force: bool,
}

impl HostIdentity {
    pub fn load() -> Result<Option<Self>> {
        state::read(IDENTITY)
    }

    pub fn required() -> Result<Self> {
        Self::load()?.ok_or_else(|| {
            Exit::Refused.because("this host is not enrolled; run `noderoll-agent enroll`")
        })
    }

    /// Reads the file again before changing it, since `enroll` may have replaced it while the agent ran.
    pub fn update(change: impl FnOnce(&mut Self)) -> Result<Self> {
        let mut identity = Self::required()?;
        change(&mut identity);
        state::write(IDENTITY, &identity).map(|()| identity)
    }

    /// Trusts this CA from now on, and no other.
    pub fn trust(&mut self, authority: String) {
        if let Some(fingerprint) = tls::fingerprint(&authority) {
            self.ca_sha256 = fingerprint;
            self.authority = authority;
        }
    }

    fn has_expired(&self) -> bool {
        tls::has_expired(&self.certificate)
    }

    /// Also returns the address that answered.
    pub async fn connect(&self) -> Result<(Channel, String)> {
        let host = &self.host;
        ensure!(
            !self.is_clone,
            "this machine is a copy of host {host}; run `noderoll-agent enroll`, with a token from `noderoll token create` (and `--host {host}` if it is that host)"
        );
        let addresses = [&self.coordinators[..], &self.former_coordinators].concat();
        tls::first_to_answer(&addresses, |address| {
            tls::endpoint(address, &self.authority, &self.certificate, &self.key)
        })
        .await
    }

    /// Returns advice to append to an error, if the certificate is its likely cause.
    pub fn hint(&self) -> &'static str {
        if self.has_expired() {
            "; its certificate has expired, so run `noderoll-agent enroll` again, with a new token"
        } else {
            ""
        }
    }
}

/// Returns a message for the user.
pub async fn enroll(enrollment: Enrollment) -> Result<String> {
    let Enrollment { coordinators, token, labels, allow_scripts, force } = enrollment;
    let known = if force { None } else { HostIdentity::load()?.filter(|known| !known.is_clone) };
    let coordinators: Vec<_> = coordinators.iter().map(ToString::to_string).collect();
    if let Some(known @ HostIdentity { host, .. }) = &known {
        if !is_one_installation(&coordinators, &known.ca_sha256, &token.authority).await {
            return Err(Exit::Refused.because(format!(
                "this host belongs to another coordinator, as {host}; --force gives that identity up"
            )));
        }
        if !known.has_expired() {
            let scripts = if known.allow_scripts == allow_scripts {
                ""
            } else {
                "; --force enrols it anew, with the other --allow-scripts setting"
            };
            return Ok(format!("already enrolled as host {host}; nothing changed{scripts}"));
        }
    }
    // The coordinator knows a host by its key, so reusing the key keeps the host's id.
    let key = match known.as_ref().map(|known| known.key.clone()).or(state::read(PENDING_KEY)?) {
        Some(key) => KeyPair::from_pem(&key)?,
        None => KeyPair::generate()?,
    };
    state::write_format()?;
    state::write(PENDING_KEY, &key.serialize_pem())?;
    let request = EnrolRequest {
        secret: token.secret,
        csr_pem: CertificateParams::default().serialize_request(&key)?.pem()?,
        hostname: host::hostname(),
        labels,
    };
    let (channel, _) = connect_pinned(&coordinators, &token.authority).await?;
    let granted =
        EnrolmentClient::new(channel).enrol(request).await.map_err(Exiting::from)?.into_inner();
    let identity = HostIdentity {
        host: granted.host_id,
        coordinators,
        former_coordinators: Vec::new(),
        is_clone: false,
        allow_scripts: known.as_ref().map_or(allow_scripts, |known| known.allow_scripts),
        // The token may be from before a rotation.
        ca_sha256: tls::fingerprint(&granted.authority_pem)
            .context("the coordinator sent no CA")?,
        authority: granted.authority_pem,
        certificate: granted.certificate_pem,
        key: key.serialize_pem(),
    };
    state::write(IDENTITY, &identity)?;
    state::remove(PENDING_KEY)?;
    if known.is_some() {
        return Ok(format!("enrolled as host {} again, with a new certificate", identity.host));
    }
    state::remove(crate::lease::EPOCH_FILE)?;
    let next = if force { "restart" } else { "enable --now" };
    Ok(format!("enrolled as host {}; now run `systemctl {next} noderoll-agent`", identity.host))
}

async fn connect_pinned(coordinators: &[String], ca_sha256: &str) -> Result<(Channel, String)> {
    tls::first_to_answer(coordinators, |address| {
        Ok(tls::pinned_endpoint(address, ca_sha256)?.timeout(tls::KEEPALIVE * 3))
    })
    .await
}

/// After a rotation, one coordinator can prove itself under both CAs.
async fn is_one_installation(coordinators: &[String], one_ca: &str, other_ca: &str) -> bool {
    if one_ca == other_ca {
        return true;
    }
    let Ok((_, address)) = connect_pinned(coordinators, one_ca).await else { return false };
    connect_pinned(&[address], other_ca).await.is_ok()
}
