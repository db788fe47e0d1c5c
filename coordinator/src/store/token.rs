//! Enrollment tokens. The store keeps only the hash of a token's secret.

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::{HostId, HumanDuration};
use noderoll_proto::{Token, sha256};

pub struct StoredToken {
    pub sha256: String,
    pub expires_at: Timestamp,
    pub uses_left: Option<u32>,
    pub host: Option<HostId>,
}

impl StoredToken {
    /// Returns the name by which a token with this secret is listed. It gives nothing away.
    pub fn id_of(token: &Token) -> String {
        id(&sha256(token.secret.as_bytes()))
    }

    pub fn id(&self) -> String {
        id(&self.sha256)
    }

    /// Returns a new token and its record. A token for a given host can be used only once.
    pub fn generate(
        ca_fingerprint: &str,
        ttl: HumanDuration,
        uses: Option<u32>,
        host: Option<HostId>,
    ) -> Result<(Token, Self)> {
        let token = Token::generate(ca_fingerprint.to_owned())?;
        let sha256 = sha256(token.secret.as_bytes());
        let uses_left = if host.is_some() { Some(1) } else { uses };
        Ok((token, Self { sha256, expires_at: ttl.after(Timestamp::now()), uses_left, host }))
    }
}

fn id(sha256: &str) -> String {
    format!("{sha256:.12}")
}
