//! What a request shows to say who makes it.

use anyhow::{Context, Result};
use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};

use crate::trust::Identity;

/// A login is renewed this long before it expires, or it could expire on its way.
pub(super) const MARGIN: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub(super) struct Login {
    pub authorization: Option<HeaderValue>,
    /// This takes the place of the kubeconfig's own client certificate.
    pub identity: Option<Identity>,
    pub expires_at: Option<Timestamp>,
}

impl Login {
    pub fn with_token(token: &str) -> Result<Self> {
        Self::with_authorization(&format!("Bearer {}", token.trim()))
    }

    pub fn with_authorization(text: &str) -> Result<Self> {
        let mut value = HeaderValue::from_str(text)
            .context("the token has a line break or a control character; copy it again")?;
        value.set_sensitive(true);
        Ok(Self { authorization: Some(value), ..Self::default() })
    }
}
