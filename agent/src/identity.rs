//! The host's identity: its id, key and certificate, and the enrollment by which it gets them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use noderoll_proto::terminal::remark;
use noderoll_proto::v1::enrolment_client::EnrolmentClient;
use noderoll_proto::v1::{EnrolRequest, EnrolResponse, FormerIdentity};
use noderoll_proto::{Address, Exit, Exiting, Token, sha256, tls};
use rcgen::{CertificateParams, DnType, KeyPair};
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
    /// The labels that `enroll` last sent, so that sending the same again needs no valid token. The first release kept
    /// no record of them.
    #[serde(rename = "labels", default, skip_serializing_if = "Option::is_none")]
    labels: Option<BTreeMap<String, String>>,
}

pub struct Enrollment {
    pub coordinators: Vec<Address>,
    pub token: Token,
    pub labels: BTreeMap<String, String>,
    pub allow_scripts: bool,
    /// Gives up any key that the host has. The coordinator that knew that key lets the host keep its id.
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
    let is_own = |identity: &HostIdentity| !identity.is_clone;
    if enrollment.force {
        // A file that cannot be read is one of the reasons to use --force.
        let former = HostIdentity::load().unwrap_or_default().filter(is_own);
        return enrollment.with_new_key(former).await;
    }
    match HostIdentity::load()?.filter(is_own) {
        Some(known) => enrollment.again(known).await,
        None => enrollment.with_new_key(None).await,
    }
}

impl Enrollment {
    async fn with_new_key(&self, former: Option<HostIdentity>) -> Result<String> {
        let key = match state::read::<String>(PENDING_KEY)? {
            Some(key) => KeyPair::from_pem(&key)?,
            None => KeyPair::generate()?,
        };
        state::write_format()?;
        state::write(PENDING_KEY, &key.serialize_pem())?;
        let former_key = former.as_ref().and_then(|it| KeyPair::from_pem(&it.key).ok());
        let granted = self.ask(&key, former_key).await?;
        let host = self.save(granted, &key, self.allow_scripts)?;
        state::remove(PENDING_KEY)?;
        state::remove(crate::lease::EPOCH_FILE)?;
        let next = if self.force { "restart" } else { "enable --now" };
        let again =
            if former.is_some_and(|it| it.host == host) { " again, with a new key" } else { "" };
        Ok(format!("enrolled as host {host}{again}; now run `systemctl {next} noderoll-agent`"))
    }

    /// The coordinator knows a host by its key, so reusing the key keeps the host's id.
    async fn again(&self, known: HostIdentity) -> Result<String> {
        let host = &known.host;
        if !is_one_installation(&self.addresses(), &known.ca_sha256, &self.token.authority).await {
            return Err(Exit::Refused.because(format!(
                "this host belongs to another coordinator, as {host}; --force discards that identity"
            )));
        }
        let key = KeyPair::from_pem(&known.key)?;
        if known.has_expired() {
            let host = self.save(self.ask(&key, None).await?, &key, known.allow_scripts)?;
            return Ok(format!("enrolled as host {host} again, with a new certificate"));
        }
        let mut change = "nothing changed";
        if !self.labels.is_empty() && known.labels.as_ref() != Some(&self.labels) {
            match self.ask(&key, None).await {
                Ok(granted) if granted.host_id != *host => {
                    let id = self.save(granted, &key, known.allow_scripts)?;
                    return Ok(format!("host {host} had been deleted; enrolled as host {id}"));
                }
                Ok(_) => {
                    HostIdentity::update(|identity| identity.labels = Some(self.labels.clone()))?;
                    change = "its labels are set";
                }
                // These may be the very labels that it has, from a boot script with an old token.
                Err(cause) if known.labels.is_none() => {
                    remark(format!("warning: cannot send the labels: {cause:#}"));
                }
                Err(cause) => return Err(cause.context("cannot change the labels")),
            }
        }
        let scripts = if known.allow_scripts == self.allow_scripts {
            ""
        } else {
            "; --force enrols it anew, with the other --allow-scripts setting"
        };
        Ok(format!("already enrolled as host {host}; {change}{scripts}"))
    }

    async fn ask(&self, key: &KeyPair, former_key: Option<KeyPair>) -> Result<EnrolResponse> {
        let csr_pem = CertificateParams::default().serialize_request(key)?.pem()?;
        let request = EnrolRequest {
            secret: self.token.secret.clone(),
            former: former_key.map(|key| prove(&key, &csr_pem)).transpose()?,
            csr_pem,
            hostname: host::hostname(),
            labels: self.labels.clone(),
        };
        let (channel, _) = connect_pinned(&self.addresses(), &self.token.authority).await?;
        Ok(EnrolmentClient::new(channel).enrol(request).await.map_err(Exiting::from)?.into_inner())
    }

    /// Returns the host's id.
    fn save(&self, granted: EnrolResponse, key: &KeyPair, allow_scripts: bool) -> Result<String> {
        let identity = HostIdentity {
            host: granted.host_id,
            coordinators: self.addresses(),
            former_coordinators: Vec::new(),
            is_clone: false,
            allow_scripts,
            // The token may be from before a rotation.
            ca_sha256: tls::fingerprint(&granted.authority_pem)
                .context("the coordinator sent no CA")?,
            authority: granted.authority_pem,
            certificate: granted.certificate_pem,
            key: key.serialize_pem(),
            labels: Some(self.labels.clone()),
        };
        state::write(IDENTITY, &identity).map(|()| identity.host)
    }

    fn addresses(&self) -> Vec<String> {
        self.coordinators.iter().map(ToString::to_string).collect()
    }
}

/// Shows that this host has `former_key`. The proof names the new request, so it is of no use with any other.
fn prove(former_key: &KeyPair, new_request: &str) -> Result<FormerIdentity> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, sha256(new_request.as_bytes()));
    Ok(FormerIdentity {
        csr_pem: params.serialize_request(former_key)?.pem()?,
        machine_id: host::machine_id(),
        hardware_id: host::hardware_id(),
        boot_id: host::boot_id()?,
    })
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
