//! The dates of certificates.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use x509_parser::pem::Pem;

use crate::host::files::{self, unless_absent};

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
    expiry_of(&leaf.contents).with_context(|| format!("cannot read {}", path.display()))
}

fn expiry_of(der: &[u8]) -> Result<Option<Timestamp>> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der)?;
    let end = Timestamp::from_second(certificate.validity().not_after.timestamp())?;
    Ok((!certificate.is_ca()).then_some(end))
}
