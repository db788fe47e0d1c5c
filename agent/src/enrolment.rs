//! How a host gets its identity, and keeps it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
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
    /// The one that answered last comes first.
    pub coordinators: Vec<String>,
    pub allow_scripts: bool,
    authority_sha256: String,
    authority: String,
    certificate: String,
    key: String,
}

pub struct Application {
    pub coordinator: Address,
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

    pub fn save(&self) -> Result<()> {
        state::write(IDENTITY, self)
    }

    pub async fn connect(&self, address: &str) -> Result<Channel> {
        let endpoint =
            tls::endpoint(&address.parse()?, &self.authority, &self.certificate, &self.key)?;
        endpoint
            .connect()
            .await
            .map_err(|cause| anyhow!("cannot reach {address}: {}", anyhow!(cause).root_cause()))
    }
}

/// Says what it did.
pub async fn enrol(
    Application { coordinator, token, labels, allow_scripts, force }: Application,
) -> Result<String> {
    match if force { None } else { Identity::load()? } {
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
    let key = match state::read::<String>(PENDING_KEY)? {
        Some(key) => KeyPair::from_pem(&key)?,
        None => KeyPair::generate()?,
    };
    state::write(PENDING_KEY, &key.serialize_pem())?;
    let request = EnrolRequest {
        secret: token.secret,
        csr_pem: CertificateParams::default().serialize_request(&key)?.pem()?,
        hostname: facts::hostname(),
        labels,
    };
    let endpoint =
        tls::pinned_endpoint(&coordinator, &token.authority)?.timeout(tls::KEEPALIVE * 3);
    let channel =
        endpoint.connect().await.map_err(|cause| anyhow!("{}", anyhow!(cause).root_cause()));
    let mut client = EnrolmentClient::new(
        channel.with_context(|| format!("cannot reach the coordinator at {coordinator}"))?,
    );
    let granted = client.enrol(request).await.map_err(Exiting::from)?.into_inner();
    let identity = Identity {
        host: granted.host_id,
        coordinators: vec![coordinator.to_string()],
        allow_scripts,
        authority_sha256: token.authority,
        authority: granted.authority_pem,
        certificate: granted.certificate_pem,
        key: key.serialize_pem(),
    };
    identity.save()?;
    state::remove(PENDING_KEY)?;
    state::remove(crate::lease::EPOCH)?;
    let next = if force {
        "systemctl restart noderoll-agent"
    } else {
        "systemctl enable --now noderoll-agent"
    };
    Ok(format!("enrolled as host {}; now run `{next}`", identity.host))
}
