//! Encrypts what the coordinator leaves in its database or in an agent's journal.

use anyhow::{Context, Result, anyhow};
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::{HostId, RunId, StepId};
use noderoll_proto::{random, v1};
use prost::Message;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;

/// Seals values with the installation's key. A value opens only for the host that it was sealed
/// for.
pub struct Sealer {
    key: LessSafeKey,
    derivation_key: hmac::Key,
}

impl Sealer {
    /// Returns a new key, in the form that the store keeps.
    pub fn generate_key() -> Result<String> {
        Ok(hex::encode(random::<32>()?))
    }

    pub fn new(key: &str) -> Result<Self> {
        let bytes = hex::decode(key).unwrap_or_default();
        let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes).ok();
        Ok(Self {
            key: LessSafeKey::new(key.context("the encryption key in the database is damaged")?),
            derivation_key: hmac::Key::new(hmac::HMAC_SHA256, &bytes),
        })
    }

    /// Derives a secret for a step, so that a restarted coordinator has it without storing it.
    pub fn secret_for(&self, step: &StepId) -> String {
        hex::encode(hmac::sign(&self.derivation_key, step.as_str().as_bytes()))
    }

    pub fn seal(&self, host: &HostId, settings: &v1::Settings) -> Result<Vec<u8>> {
        self.encrypt(host.as_str(), settings.encode_to_vec())
    }

    pub fn unseal(&self, host: &HostId, sealed: Vec<u8>) -> Result<v1::Settings> {
        let plain =
            self.decrypt(host.as_str(), sealed).context("its saved settings are damaged")?;
        Ok(v1::Settings::decode(&*plain)?)
    }

    /// Seals an operation for its host's journal. The host can neither read nor forge the result.
    pub fn seal_checkpoint(&self, run: &RunId, op: &NodeOperation) -> Result<Vec<u8>> {
        self.encrypt(&format!("{run} {}", op.host), serde_json::to_vec(op)?)
    }

    pub fn unseal_checkpoint(
        &self,
        run: &RunId,
        host: &HostId,
        sealed: Vec<u8>,
    ) -> Result<Option<NodeOperation>> {
        let text = self.decrypt(&format!("{run} {host}"), sealed);
        Ok(text.map(|text| serde_json::from_slice(&text)).transpose()?)
    }

    fn encrypt(&self, context: &str, mut text: Vec<u8>) -> Result<Vec<u8>> {
        let random = random::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(random);
        let done = self.key.seal_in_place_append_tag(nonce, Aad::from(context), &mut text);
        done.map_err(|_| anyhow!("it is too long to encrypt"))?;
        Ok([&random[..], &text].concat())
    }

    fn decrypt(&self, context: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk_mut()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        Some(self.key.open_in_place(nonce, Aad::from(context), rest).ok()?.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_settings_hide_their_secrets_and_open_for_their_own_host_alone() {
        let key = Sealer::generate_key().unwrap();
        let file = v1::File { content: b"token: hunter2".to_vec(), ..Default::default() };
        let settings = v1::Settings { files: vec![file], ..Default::default() };
        let sealed = Sealer::new(&key).unwrap().seal(&"a".into(), &settings).unwrap();
        assert!(!String::from_utf8_lossy(&sealed).contains("hunter2"));

        let reopened = Sealer::new(&key).unwrap();
        assert_eq!(reopened.unseal(&"a".into(), sealed.clone()).unwrap(), settings);
        assert!(reopened.unseal(&"b".into(), sealed).is_err());
    }
}
