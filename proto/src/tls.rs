//! How a client reaches the coordinator: with a certificate, or with only a token's pin of the CA.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Error, Identity};

use crate::Address;

/// The CA signs this name for the coordinator alone, so the coordinator's address is free to change.
pub const SERVER_NAME: &str = "coordinator.noderoll";

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// How often each end pings the other, and how long it waits: a cut link is noticed within twice this.
pub const KEEPALIVE: Duration = Duration::from_secs(10);

/// Each address gets this long to itself, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);

/// Call first thing in `main`, and in a test that uses TLS.
pub fn install_provider() {
    // It fails only when one is installed already.
    let _ = provider().install_default();
}

#[expect(deprecated, reason = "the other provider, aws-lc, needs more than a C compiler to build")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The coordinator, for a client that has a certificate. All three are PEM.
pub fn endpoint(
    address: &Address,
    authority: &str,
    certificate: &str,
    key: &str,
) -> Result<Endpoint, Error> {
    let tls = config()
        .ca_certificate(Certificate::from_pem(authority))
        .identity(Identity::from_pem(certificate, key));
    plain(address)?.tls_config(tls)
}

/// The coordinator, for a host that has only a token: the server must show the CA with this fingerprint.
pub fn pinned_endpoint(address: &Address, authority_sha256: &str) -> Result<Endpoint, Error> {
    let algorithms = provider().signature_verification_algorithms;
    plain(address)?.tls_config_with_verifier(
        config(),
        Arc::new(Pin { sha256: authority_sha256.to_owned(), algorithms }),
    )
}

/// The first coordinator to answer, with its address. Only the leader listens, and one that hangs holds up no other.
pub async fn first_to_answer(
    addresses: &[String],
    endpoint: impl Fn(&Address) -> Result<Endpoint, Error>,
) -> anyhow::Result<(Channel, String)> {
    let (mut untried, mut attempts, mut failures) =
        (addresses.iter(), FuturesUnordered::new(), Vec::new());
    loop {
        if let Some(address) = untried.next() {
            let endpoint = endpoint(&address.parse()?)?;
            attempts.push(async move { (endpoint.connect().await, address) });
        }
        match tokio::time::timeout(HEAD_START, attempts.next()).await {
            Ok(Some((Ok(channel), address))) => return Ok((channel, address.clone())),
            Ok(Some((Err(cause), address))) => {
                failures.push(format!("{address}: {}", anyhow::anyhow!(cause).root_cause()))
            }
            Ok(None) => anyhow::bail!("cannot reach the coordinator ({})", failures.join("; ")),
            Err(_) => {}
        }
    }
}

/// The SHA-256 by which a token pins this certificate. `None` if the text is not one.
pub fn fingerprint(certificate: &str) -> Option<String> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok()?;
    pem.parse_x509().is_ok().then(|| crate::sha256(&pem.contents))
}

pub fn has_expired(certificate: &str) -> bool {
    let pem = x509_parser::pem::parse_x509_pem(certificate.as_bytes());
    pem.is_ok_and(|(_, pem)| {
        pem.parse_x509().is_ok_and(|it| {
            it.validity().not_after.timestamp() <= UnixTime::now().as_secs().cast_signed()
        })
    })
}

fn config() -> ClientTlsConfig {
    ClientTlsConfig::new().domain_name(SERVER_NAME).timeout(CONNECT_DEADLINE)
}

fn plain(address: &Address) -> Result<Endpoint, Error> {
    Ok(Endpoint::from_shared(format!("https://{address}"))?
        .connect_timeout(CONNECT_DEADLINE)
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE))
}

#[derive(Debug)]
struct Pin {
    sha256: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let authority = chain
            .iter()
            .find(|certificate| crate::sha256(certificate) == self.sha256)
            .ok_or_else(|| {
                rustls::Error::General(
                    "this is not the coordinator that made the token; check the address".into(),
                )
            })?;
        let mut roots = RootCertStore::empty();
        roots.add(authority.clone().into_owned())?;
        WebPkiServerVerifier::builder_with_provider(Arc::new(roots), Arc::new(provider()))
            .build()
            .map_err(|cause| rustls::Error::General(cause.to_string()))?
            .verify_server_cert(server, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
