//! The installation's certificate authority, and the identities that it signs.
//!
//! At a rotation the old CA signs the new one's key, and its own key is dropped. The server shows that signature, so
//! whoever still trusts the old CA can connect, and is then given the new one. The former CAs' certificates are
//! accepted until they are retired. That lets no one else in, since a caller's key must also be in the store.

use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use noderoll_engine::HumanDuration;
use noderoll_proto::{Exit, random, sha256, tls};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SubjectPublicKeyInfo,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use tokio::sync::watch;

const YEAR: u64 = 365 * 24 * 3600;
/// The server's certificate lasts as long, since its key is made at each start and never stored.
const AUTHORITY_LIFETIME: HumanDuration = HumanDuration::seconds(30 * YEAR);
/// Each former CA adds a link to the server's chain, and clients follow only a few.
const MOST_FORMER: usize = 4;
const FIRST_NAME: &str = "noderoll CA";

/// A handle to the CA. Every clone sees a rotation.
#[derive(Clone)]
pub struct Authority {
    /// The fingerprint of the first CA. It names the installation, and outlasts every rotation.
    pub installation: String,
    /// The certificates of agents and users last this long.
    lifetime: HumanDuration,
    current: watch::Sender<Arc<Current>>,
}

struct Current {
    issuer: Issuer<'static, KeyPair>,
    name: String,
    fingerprint: String,
    stored: Stored,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    certificate: String,
    key: String,
    /// This is set at the first rotation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    installation: Option<String>,
    /// The newest comes first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    former: Vec<Former>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Former {
    certificate: String,
    /// The certificate that it gave to the key of the next CA.
    successor: String,
}

/// A certificate and its private key, as PEM.
pub struct PemPair {
    pub certificate: String,
    pub key: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PeerKind {
    Agent,
    User,
}

/// What a verified client certificate says. The caller must still check that its key has not been
/// revoked.
pub struct PeerIdentity {
    pub kind: PeerKind,
    pub name: String,
    pub key: PublicKey,
    expires_at: Timestamp,
    /// The common name of the CA that signed it.
    issuer: String,
}

/// The SHA-256 of a public key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyFingerprint(pub String);

pub struct PublicKey(SubjectPublicKeyInfo);

impl PublicKey {
    pub fn of(key: &impl PublicKeyData) -> Result<Self> {
        Ok(Self(SubjectPublicKeyInfo::from_der(&key.subject_public_key_info())?))
    }

    /// Takes only the key from a signing request, since nothing else in it can be trusted.
    pub fn requested_by(request: &str) -> Result<Self> {
        let key = CertificateSigningRequestParams::from_pem(request)
            .map_err(Into::into)
            .and_then(|it| Self::of(&it.public_key));
        key.map_err(|cause| Exit::BadInput.because(format!("the signing request is bad: {cause}")))
    }

    /// Returns the key that signed `proof`, if the proof was made for this signing request.
    pub fn vouching_for(request: &str, proof: &str) -> Option<Self> {
        let proof = CertificateSigningRequestParams::from_pem(proof).ok()?;
        let named = proof.params.distinguished_name.get(&DnType::CommonName)?;
        if *named != sha256(request.as_bytes()).into() {
            return None;
        }
        Self::of(&proof.public_key).ok()
    }

    pub fn fingerprint(&self) -> KeyFingerprint {
        KeyFingerprint(sha256(self.0.der_bytes()))
    }
}

impl Authority {
    /// Returns a new CA, in the form that the store keeps.
    pub fn generate() -> Result<String> {
        let key = KeyPair::generate()?;
        Ok(serde_json::to_string(&Stored {
            certificate: authority_params(FIRST_NAME)?.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
            installation: None,
            former: Vec::new(),
        })?)
    }

    pub fn read(stored: &str, lifetime: HumanDuration) -> Result<Self> {
        let current = Current::read(stored)?;
        let installation = current.stored.installation.as_ref().unwrap_or(&current.fingerprint);
        Ok(Self {
            installation: installation.clone(),
            lifetime,
            current: watch::Sender::new(Arc::new(current)),
        })
    }

    fn current(&self) -> Arc<Current> {
        Arc::clone(&self.current.borrow())
    }

    pub fn certificate(&self) -> String {
        self.current().stored.certificate.clone()
    }

    /// Enrollment tokens pin this.
    pub fn fingerprint(&self) -> String {
        self.current().fingerprint.clone()
    }

    pub fn has_former(&self) -> bool {
        !self.current().stored.former.is_empty()
    }

    /// Whether a host that reports this fingerprint has yet to follow a rotation.
    pub fn is_ahead_of(&self, trusted: Option<&str>) -> bool {
        self.has_former() && trusted != Some(&self.fingerprint())
    }

    /// Returns the certificates of the CAs whose clients are accepted.
    pub fn accepted(&self) -> String {
        let Stored { certificate, former, .. } = &self.current().stored;
        former.iter().fold(certificate.clone(), |all, former| all + &former.certificate)
    }

    /// Returns the next CA, in the form that the store keeps. It takes effect with [`Self::adopt`].
    pub fn rotated(&self) -> Result<String> {
        let Current { issuer, stored, .. } = &*self.current();
        if stored.former.len() >= MOST_FORMER {
            return Err(Exit::Refused.because(format!(
                "{MOST_FORMER} former CAs are still accepted; run `noderoll ca retire` first"
            )));
        }
        let key = KeyPair::generate()?;
        let mut params =
            authority_params(&format!("{FIRST_NAME} {}", hex::encode(random::<4>()?)))?;
        let certificate = params.self_signed(&key)?.pem();
        // After further rotations, more CAs follow this one in the chain.
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let successor = params.signed_by(&key, issuer)?.pem();
        let mut former = stored.former.clone();
        former.insert(0, Former { certificate: stored.certificate.clone(), successor });
        let installation = Some(self.installation.clone());
        let key = key.serialize_pem();
        Ok(serde_json::to_string(&Stored { certificate, key, installation, former })?)
    }

    /// Returns this CA without the former ones, in the form that the store keeps.
    pub fn without_former(&self) -> Result<String> {
        Ok(serde_json::to_string(&Stored { former: Vec::new(), ..self.current().stored.clone() })?)
    }

    /// Call this once the store has it, or a crash would strand those who were given it.
    pub fn adopt(&self, stored: &str) -> Result<()> {
        self.current.send_replace(Arc::new(Current::read(stored)?));
        Ok(())
    }

    /// Returns a future that ends at the next [`Self::adopt`] after this call.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.current.subscribe();
        async move { changes.changed().await.unwrap_or_default() }
    }

    /// Issues the server's certificate. The chain has each CA's own certificate too, so that a host
    /// with only a token can check the pin.
    pub fn server(&self, advertised: &[String]) -> Result<PemPair> {
        let Current { issuer, stored, .. } = &*self.current();
        let mut params = params("noderoll", tls::SERVER_NAME, AUTHORITY_LIFETIME)?;
        params.subject_alt_names =
            CertificateParams::new([&[tls::SERVER_NAME.to_owned()], advertised].concat())?
                .subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let mut certificate = params.signed_by(&key, issuer)?.pem();
        certificate.extend(stored.former.iter().map(|former| former.successor.as_str()));
        Ok(PemPair { certificate: certificate + &self.accepted(), key: key.serialize_pem() })
    }

    pub fn sign(&self, kind: PeerKind, name: &str, key: &PublicKey) -> Result<String> {
        let mut params = params(kind.organization(), name, self.lifetime)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(&key.0, &self.current().issuer)?.pem())
    }

    /// Returns a new certificate if this one has passed half its life, or is from a former CA.
    pub fn renew(&self, identity: &mut PeerIdentity) -> Result<Option<String>> {
        let now = Timestamp::now();
        let issuer = self.current().name.clone();
        let is_young = now.duration_until(identity.expires_at).as_secs_f64()
            > self.lifetime.duration().as_secs_f64() / 2.0;
        if is_young && identity.issuer == issuer {
            return Ok(None);
        }
        identity.expires_at = self.lifetime.after(now);
        identity.issuer = issuer;
        self.sign(identity.kind, &identity.name, &identity.key).map(Some)
    }
}

impl Current {
    fn read(stored: &str) -> Result<Self> {
        let read = || {
            let stored: Stored = serde_json::from_str(stored).ok()?;
            let Stored { certificate, key, .. } = &stored;
            let issuer =
                Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key).ok()?).ok()?;
            let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok()?;
            let name = common_name(pem.parse_x509().ok()?.subject())?;
            Some(Self { issuer, name, fingerprint: tls::fingerprint(certificate)?, stored })
        };
        read().context(
            "the CA in the database is damaged; restore a backup; see `noderoll restore --help`",
        )
    }
}

fn common_name(name: &x509_parser::x509::X509Name<'_>) -> Option<String> {
    Some(name.iter_common_name().next()?.as_str().ok()?.to_owned())
}

fn authority_params(name: &str) -> Result<CertificateParams> {
    let mut params = params("noderoll", name, AUTHORITY_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

fn params(organization: &str, name: &str, lifetime: HumanDuration) -> Result<CertificateParams> {
    let now = Timestamp::now();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, organization);
    params.distinguished_name.push(DnType::CommonName, name);
    // A freshly installed host's clock may be far behind.
    params.not_before = OffsetDateTime::from_unix_timestamp(now.as_second() - YEAR.cast_signed())?;
    params.not_after = OffsetDateTime::from_unix_timestamp(lifetime.after(now).as_second())?;
    Ok(params)
}

impl PeerKind {
    fn organization(self) -> &'static str {
        match self {
            Self::Agent => "noderoll-agent",
            Self::User => "noderoll-user",
        }
    }
}

impl PeerIdentity {
    /// TLS has checked the chain already.
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let organization = certificate.subject().iter_organization().next()?.as_str().ok()?;
        Some(Self {
            kind: [PeerKind::Agent, PeerKind::User]
                .into_iter()
                .find(|it| it.organization() == organization)?,
            name: common_name(certificate.subject())?,
            issuer: common_name(certificate.issuer())?,
            key: PublicKey(SubjectPublicKeyInfo::from_der(certificate.public_key().raw).ok()?),
            expires_at: Timestamp::from_second(certificate.validity().not_after.timestamp())
                .ok()?,
        })
    }

    /// TLS checks expiry only when a connection is made, and a connection can outlast its
    /// certificate.
    pub fn has_expired(&self) -> bool {
        self.expires_at < Timestamp::now()
    }
}

#[cfg(test)]
mod tests {
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;

    use super::*;

    fn parsed(pem: &str) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
    }

    #[test]
    fn a_request_to_be_a_user_and_a_ca_gets_an_agents_certificate() {
        let mut asked = params(PeerKind::User.organization(), "admin", AUTHORITY_LIFETIME).unwrap();
        asked.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        asked.subject_alt_names =
            CertificateParams::new([tls::SERVER_NAME.to_owned()]).unwrap().subject_alt_names;
        let request =
            asked.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
        let requested = PublicKey::requested_by(&request).unwrap();

        let authority =
            Authority::read(&Authority::generate().unwrap(), HumanDuration::minutes(60)).unwrap();
        let signed = parsed(&authority.sign(PeerKind::Agent, "h1", &requested).unwrap());

        let identity = PeerIdentity::of(&signed).unwrap();
        assert_eq!(
            (identity.kind, &*identity.name, identity.key.fingerprint()),
            (PeerKind::Agent, "h1", requested.fingerprint())
        );
        let (_, parsed) = x509_parser::parse_x509_certificate(&signed).unwrap();
        assert!(!parsed.is_ca() && parsed.subject_alternative_name().unwrap().is_none());
    }

    #[test]
    fn a_certificate_is_renewed_once_and_only_past_half_its_life() {
        let stored = Authority::generate().unwrap();
        let lasting = |minutes| Authority::read(&stored, HumanDuration::minutes(minutes)).unwrap();
        let key = PublicKey::of(&KeyPair::generate().unwrap()).unwrap();
        let mut identity =
            PeerIdentity::of(&parsed(&lasting(60).sign(PeerKind::User, "ops", &key).unwrap()))
                .unwrap();

        assert_eq!(lasting(110).renew(&mut identity).unwrap(), None);
        let renewed =
            PeerIdentity::of(&parsed(&lasting(130).renew(&mut identity).unwrap().unwrap()))
                .unwrap();
        assert_eq!((renewed.kind, renewed.key.fingerprint()), (PeerKind::User, key.fingerprint()));
        assert_eq!(lasting(130).renew(&mut identity).unwrap(), None);
    }
}
