//! `admin.yaml`: where the coordinator is, and the certificate that the CLI shows it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use noderoll_proto::{files, v1};
use serde::{Deserialize, Serialize};

pub const NAME: &str = "admin.yaml";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdminFile {
    /// The CLI tries these addresses in order.
    pub coordinators: Vec<String>,
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl AdminFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        // The parser's own message would quote the key.
        serde_saphyr::from_str(&text).map_err(|fault| {
            let line = fault.location().map_or(1, |place| place.line());
            anyhow!(
                "{}:{line}: this is not the admin.yaml that `noderoll serve` writes",
                path.display()
            )
        })
    }

    /// Takes the certificate and the CA, as far as the coordinator has sent them.
    pub fn with(self, issued: v1::NewUser) -> Self {
        let newer = |new: String, old| if new.is_empty() { old } else { new };
        Self {
            certificate: newer(issued.certificate_pem, self.certificate),
            authority: newer(issued.authority_pem, self.authority),
            ..self
        }
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        Ok(files::replace(path, serde_saphyr::to_string(self)?.as_bytes(), 0o600)?)
    }
}
