//! The dates of certificates.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::tls::TlsInfo;
use x509_parser::pem::Pem;

use crate::host::files::{self, unless_absent};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);

/// Reads a PEM file or a kubeconfig. `None` if it is missing, holds no certificate, or holds an authority's.
pub fn expiry(path: &Path) -> Result<Option<Timestamp>> {
    let pem = if path.extension().is_some_and(|end| end == "conf") {
        let data = &files::read_yaml(path)["users"][0]["user"]["client-certificate-data"];
        data.as_str().and_then(|data| BASE64_STANDARD.decode(data).ok())
    } else {
        unless_absent(fs::read(path), path)?
    };
    let pem = pem.unwrap_or_default();
    let leaf =
        Pem::iter_from_buffer(&pem).map_while(Result::ok).find(|it| it.label == "CERTIFICATE");
    let Some(leaf) = leaf else { return Ok(None) };
    let (end, is_authority) =
        read(&leaf.contents).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((!is_authority).then_some(end))
}

/// The date of the certificate that is served at `HOST:PORT`. No secret is sent there, so it need not be trusted.
pub async fn served_expiry(address: &str) -> Result<Timestamp> {
    let client = reqwest::Client::builder().no_proxy().timeout(HANDSHAKE_DEADLINE);
    let client = client.danger_accept_invalid_certs(true).tls_info(true).build()?;
    let response = client.get(format!("https://{address}/healthz")).send().await?;
    let served = response.extensions().get::<TlsInfo>().and_then(TlsInfo::peer_certificate);
    Ok(read(served.context("it serves no certificate")?)?.0)
}

/// Returns when it expires, and whether it is an authority's.
fn read(der: &[u8]) -> Result<(Timestamp, bool)> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der)?;
    let end = Timestamp::from_second(certificate.validity().not_after.timestamp())?;
    Ok((end, certificate.is_ca()))
}
