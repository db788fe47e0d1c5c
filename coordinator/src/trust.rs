//! TLS to servers whose certificates others have made: API servers and PostgreSQL.
//!
//! rustls by itself refuses two things that `openssl` makes by default, and that kubectl and psql
//! take: a self-signed certificate that is also an authority, and a client's of X.509 version 1.

use std::error::Error;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use noderoll_proto::tls;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use x509_parser::parse_x509_certificate;

/// What a server's certificate must show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    Nothing,
    /// An authority has signed it, for any name.
    Authority,
    Name,
    /// As in libpq, a certificate with no alternative names goes by its common name.
    NameOrCommonName,
}

#[derive(Debug)]
pub struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    check: Check,
    algorithms: WebPkiSupportedAlgorithms,
}

/// A client's certificate and key.
pub type Identity = Arc<CertifiedKey>;

impl Trust {
    /// `authorities` is PEM. Without it, the system's are trusted.
    pub fn new(authorities: Option<&[u8]>, check: Check) -> Result<Arc<Self>> {
        let certificates = match authorities {
            _ if check == Check::Nothing => Vec::new(),
            Some(pem) => certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        let algorithms = tls::provider().signature_verification_algorithms;
        Ok(Arc::new(Self { certificates, roots, check, algorithms }))
    }

    pub fn config(self: &Arc<Self>, identity: Option<Identity>) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(Arc::new(tls::provider()))
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::<Self>::clone(self));
        Ok(match identity {
            Some(it) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(it))),
            None => builder.with_no_client_auth(),
        })
    }
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
    ensure!(!found.is_empty(), "it holds no PEM certificate");
    Ok(found)
}

/// Both are PEM. No error quotes either.
pub fn identity(certificate: &[u8], key: &[u8]) -> Result<Identity> {
    let chain = certificates(certificate).context("cannot read the certificate")?;
    let Ok(key) = PrivateKeyDer::from_pem_slice(key) else {
        bail!("the key is not PEM, or has a passphrase; `openssl pkey` writes it without one");
    };
    let Ok(key) = tls::provider().key_provider.load_private_key(key) else {
        bail!(
            "the key is of a kind that noderoll cannot use; get a certificate for an RSA key \
             of 2048 to 4096 bits, or for a P-256, P-384 or Ed25519 key"
        );
    };
    let own = chain.first().and_then(|der| parse_x509_certificate(der).ok());
    let (_, own) = own.context("the certificate is damaged")?;
    ensure!(
        key.public_key().is_none_or(|public| public.as_ref() == own.public_key().raw),
        "the key is not that of the certificate; give the two that were made together"
    );
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.check == Check::Nothing {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(server)?;
        let (_, fields) =
            parse_x509_certificate(server).map_err(|_| CertificateError::BadEncoding)?;
        if self.certificates.iter().any(|trusted| trusted == server) {
            let (validity, now) = (fields.validity(), now.as_secs().cast_signed());
            if now < validity.not_before.timestamp() {
                return Err(CertificateError::NotValidYet.into());
            } else if now > validity.not_after.timestamp() {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let Self { roots, algorithms, .. } = self;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms.all)?;
        }
        let has_common_name = || {
            let common = fields.subject().iter_common_name().next().and_then(|it| it.as_str().ok());
            matches!(fields.subject_alternative_name(), Ok(None))
                && common.is_some_and(|common| common.eq_ignore_ascii_case(&name.to_str()))
        };
        match self.check {
            Check::Authority => {}
            Check::NameOrCommonName if has_common_name() => {}
            _ => verify_server_name(&parsed, name)?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.check == Check::Nothing {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.check == Check::Nothing {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Why a handshake failed. The caller knows which of its settings is the cure.
#[derive(Debug, thiserror::Error)]
pub enum Distrust {
    #[error("no trusted authority has signed its certificate")]
    UnknownAuthority,
    #[error("{0}")]
    OtherName(String),
    #[error("{0}")]
    Other(String),
}

impl Distrust {
    /// Returns `None` if TLS is not what failed.
    pub fn behind(error: &(dyn Error + 'static)) -> Option<Self> {
        // An I/O error leaves the error that it wraps out of its chain of sources.
        let mut chain =
            std::iter::successors(Some(error), |&it| match it.downcast_ref::<std::io::Error>() {
                Some(io) => io.get_ref().map(|inner| inner as _),
                None => it.source(),
            });
        let failure: &rustls::Error = chain.find_map(|it| it.downcast_ref())?;
        // webpki's own errors come through with no type that could be matched here.
        let is = |name: &str| format!("{failure:?}").contains(name);
        Some(match failure {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => Self::UnknownAuthority,
            rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            ) => Self::OtherName(failure.to_string()),
            _ if is("CaUsedAsEndEntity") => Self::UnknownAuthority,
            _ if is("UnsupportedCertVersion") => Self::Other(
                "its certificate is of X.509 version 1; issue it again, with a subjectAltName"
                    .into(),
            ),
            _ if is("UnsupportedSignatureAlgorithm") || is("HandshakeFailure") => {
                Self::Other(format!(
                    "{failure}; the server and its authority need TLS 1.2, SHA-2, and keys of RSA \
                 from 2048 bits, P-256, P-384 or Ed25519"
                ))
            }
            _ => Self::Other(failure.to_string()),
        })
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, date_time_ymd};

    use super::*;

    /// It is also an authority, as `openssl req -x509` makes it.
    fn self_signed(names: &[&str], last_year: i32) -> rcgen::Certificate {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let mut params = CertificateParams::new(names).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "common");
        params.not_after = date_time_ymd(last_year, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap()
    }

    #[test]
    fn a_self_signed_certificate_passes_only_as_itself_in_its_time_and_for_its_name() {
        let [named, nameless, expired] =
            [self_signed(&["db"], 4000), self_signed(&[], 4000), self_signed(&["db"], 2000)];
        for (trusted, shown, name, check, said) in [
            (&named, &named, "db", Check::Name, "passed"),
            (&named, &named, "other", Check::Name, "not valid for name"),
            (&named, &named, "other", Check::Authority, "passed"),
            (&named, &named, "common", Check::NameOrCommonName, "not valid for name"),
            (&nameless, &nameless, "common", Check::NameOrCommonName, "passed"),
            (&nameless, &nameless, "other", Check::NameOrCommonName, "not valid for name"),
            (&nameless, &nameless, "common", Check::Name, "not valid for name"),
            (&expired, &expired, "db", Check::Name, "Expired"),
            (&nameless, &named, "db", Check::Authority, "no trusted authority"),
        ] {
            let trust = Trust::new(Some(trusted.pem().as_bytes()), check).unwrap();
            let server = ServerName::try_from(name).unwrap();
            let verdict = trust.verify_server_cert(shown.der(), &[], &server, &[], UnixTime::now());
            let verdict = verdict.map_or_else(
                |cause| Distrust::behind(&std::io::Error::other(cause)).unwrap().to_string(),
                |_| "passed".into(),
            );
            assert!(verdict.contains(said), "{name} under {check:?}: {verdict}");
        }
    }
}
