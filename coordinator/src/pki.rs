//! The installation's certificate authority, and the identities that it signs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use noderoll_engine::HostId;
use noderoll_engine::pools::Actor;
use noderoll_proto::{Exit, files, sha256, tls};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const AUTHORITY_YEARS: i32 = 30;
const CERTIFICATE_YEARS: i32 = 10;
const AGENT: &str = "noderoll-agent";
const OPERATOR: &str = "noderoll-operator";
const ADMIN: &str = "noderoll-admin";

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: String,
    /// What a token pins.
    pub fingerprint: String,
}

/// A certificate and its private key, as PEM.
pub struct Credentials {
    pub certificate: String,
    pub key: String,
}

/// Who a verified client certificate says that its holder is.
pub enum Identity {
    Agent { host: HostId, key: KeyFingerprint },
    Operator(Actor),
}

/// The SHA-256 of a public key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyFingerprint(pub String);

/// The one thing that is taken from a signing request. All else in it is the requester's say-so.
pub struct RequestedKey(rcgen::PublicKey);

impl RequestedKey {
    pub fn from_pem(request: &str) -> Result<Self> {
        let request = CertificateSigningRequestParams::from_pem(request).map_err(|cause| {
            Exit::BadInput.because(format!("the signing request is bad: {cause}"))
        })?;
        Ok(Self(request.public_key))
    }

    pub fn fingerprint(&self) -> KeyFingerprint {
        KeyFingerprint(sha256(self.0.der_bytes()))
    }
}

impl Authority {
    /// Makes it on the first start. The certificate is written last, so without one nothing was ever signed.
    pub fn open(directory: &Path) -> Result<Self> {
        let (certificate_path, key_path) = (directory.join("ca.crt"), directory.join("ca.key"));
        if !certificate_path.try_exists()? {
            let key = KeyPair::generate()?;
            let mut params = params("noderoll", "noderoll CA", AUTHORITY_YEARS);
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            files::replace(&key_path, key.serialize_pem().as_bytes(), 0o600)?;
            files::replace(&certificate_path, params.self_signed(&key)?.pem().as_bytes(), 0o644)?;
        }
        let load = || {
            let certificate = fs::read_to_string(&certificate_path)?;
            let issuer = Issuer::from_ca_cert_pem(
                &certificate,
                KeyPair::from_pem(&fs::read_to_string(&key_path)?)?,
            )?;
            let fingerprint = sha256(&CertificateDer::from_pem_slice(certificate.as_bytes())?);
            anyhow::Ok(Self { issuer, certificate, fingerprint })
        };
        load().with_context(|| {
            format!(
                "cannot read ca.crt and ca.key in {}; restore them from a backup",
                directory.display()
            )
        })
    }

    /// Its chain ends with the CA, so that a host with only a token can check the pin.
    pub fn server(&self, advertised: &[String]) -> Result<Credentials> {
        let mut params = params("noderoll", tls::SERVER_NAME, CERTIFICATE_YEARS);
        params.subject_alt_names =
            CertificateParams::new([&[tls::SERVER_NAME.to_owned()], advertised].concat())?
                .subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok(Credentials {
            certificate: params.signed_by(&key, &self.issuer)?.pem() + &self.certificate,
            key: key.serialize_pem(),
        })
    }

    pub fn admin(&self, name: &str) -> Result<Credentials> {
        let key = KeyPair::generate()?;
        Ok(Credentials { certificate: self.client(ADMIN, name, &key)?, key: key.serialize_pem() })
    }

    pub fn user(&self, user: &Actor, key: &RequestedKey) -> Result<String> {
        self.client(if user.is_admin { ADMIN } else { OPERATOR }, user.name.as_str(), &key.0)
    }

    pub fn agent(&self, host: &HostId, key: &RequestedKey) -> Result<String> {
        self.client(AGENT, host.as_str(), &key.0)
    }

    fn client(&self, role: &str, name: &str, key: &impl PublicKeyData) -> Result<String> {
        let mut params = params(role, name, CERTIFICATE_YEARS);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

fn params(role: &str, name: &str, years: i32) -> CertificateParams {
    let year = i32::from(jiff::Zoned::now().year());
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, role);
    params.distinguished_name.push(DnType::CommonName, name);
    // Far enough back for a freshly installed host whose clock has not been set.
    (params.not_before, params.not_after) =
        (rcgen::date_time_ymd(year - 1, 1, 1), rcgen::date_time_ymd(year + years, 12, 31));
    params
}

impl Identity {
    /// TLS has checked the chain already.
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let name = certificate.subject().iter_common_name().next()?.as_str().ok()?;
        let key = KeyFingerprint(sha256(&certificate.public_key().subject_public_key.data));
        match certificate.subject().iter_organization().next()?.as_str().ok()? {
            AGENT => Some(Self::Agent { host: name.into(), key }),
            role @ (ADMIN | OPERATOR) => {
                Some(Self::Operator(Actor { name: name.into(), is_admin: role == ADMIN }))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_to_be_an_admin_and_a_ca_gets_an_agents_certificate() {
        let directory = tempfile::tempdir().unwrap();
        let mut asked = params(ADMIN, "admin", 100);
        asked.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        asked.subject_alt_names =
            CertificateParams::new([tls::SERVER_NAME.to_owned()]).unwrap().subject_alt_names;
        let request =
            asked.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
        let requested = RequestedKey::from_pem(&request).unwrap();

        let signed =
            Authority::open(directory.path()).unwrap().agent(&"h1".into(), &requested).unwrap();
        let signed = CertificateDer::from_pem_slice(signed.as_bytes()).unwrap();
        assert!(
            matches!(Identity::of(&signed), Some(Identity::Agent { host, key }) if host.as_str() == "h1" && key == requested.fingerprint())
        );
        let (_, parsed) = x509_parser::parse_x509_certificate(&signed).unwrap();
        assert!(!parsed.is_ca() && parsed.subject_alternative_name().unwrap().is_none());
    }
}
