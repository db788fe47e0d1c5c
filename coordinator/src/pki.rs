//! The installation's certificate authority, and the identities that it signs.

use anyhow::{Context, Result};
use jiff::Timestamp;
use noderoll_engine::HumanDuration;
use noderoll_proto::{Exit, sha256, tls};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SubjectPublicKeyInfo,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

const YEAR: u64 = 365 * 24 * 3600;
/// The server's certificate lasts as long, since its key is made at each start and never stored.
const AUTHORITY_LIFETIME: HumanDuration = HumanDuration::seconds(30 * YEAR);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: String,
    /// Enrollment tokens pin this.
    pub fingerprint: String,
    /// The certificates of agents and users last this long.
    lifetime: HumanDuration,
}

/// A certificate and its private key, as PEM.
#[derive(Serialize, Deserialize)]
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

    pub fn fingerprint(&self) -> KeyFingerprint {
        KeyFingerprint(sha256(self.0.der_bytes()))
    }
}

impl Authority {
    /// Returns a new CA, in the form that the store keeps.
    pub fn generate() -> Result<String> {
        let key = KeyPair::generate()?;
        let mut params = params("noderoll", "noderoll CA", AUTHORITY_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(serde_json::to_string(&PemPair {
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })?)
    }

    pub fn read(stored: &str, lifetime: HumanDuration) -> Result<Self> {
        let read = || {
            let PemPair { certificate, key } = serde_json::from_str(stored).ok()?;
            let issuer =
                Issuer::from_ca_cert_pem(&certificate, KeyPair::from_pem(&key).ok()?).ok()?;
            let fingerprint = sha256(&CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?);
            Some(Self { issuer, certificate, fingerprint, lifetime })
        };
        read().context("the CA in the database is damaged; see `noderoll restore`")
    }

    /// Issues the server's certificate. The chain ends with the CA, so that a host with only a
    /// token can check the pin.
    pub fn server(&self, advertised: &[String]) -> Result<PemPair> {
        let mut params = params("noderoll", tls::SERVER_NAME, AUTHORITY_LIFETIME)?;
        params.subject_alt_names =
            CertificateParams::new([&[tls::SERVER_NAME.to_owned()], advertised].concat())?
                .subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok(PemPair {
            certificate: params.signed_by(&key, &self.issuer)?.pem() + &self.certificate,
            key: key.serialize_pem(),
        })
    }

    pub fn sign(&self, kind: PeerKind, name: &str, key: &PublicKey) -> Result<String> {
        let mut params = params(kind.organization(), name, self.lifetime)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(&key.0, &self.issuer)?.pem())
    }

    /// Returns a new certificate if this one has passed half its life.
    pub fn renew(&self, identity: &mut PeerIdentity) -> Result<Option<String>> {
        let now = Timestamp::now();
        if now.duration_until(identity.expires_at).as_secs_f64()
            > self.lifetime.duration().as_secs_f64() / 2.0
        {
            return Ok(None);
        }
        identity.expires_at = self.lifetime.after(now);
        self.sign(identity.kind, &identity.name, &identity.key).map(Some)
    }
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
            name: certificate.subject().iter_common_name().next()?.as_str().ok()?.to_owned(),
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
