//! What hosts lend to each other or leave with us: settings, which are sealed, and programs and images, which are cached.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use noderoll_engine::rollout::Turn;
use noderoll_engine::{HostId, RunId, StepId};
use noderoll_proto::random;
use noderoll_proto::v1::{self, answer::Answer, question::About};
use parking_lot::Mutex;
use prost::Message;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::{digest, hmac};
use tokio::io::AsyncWriteExt;

use crate::hub::Hub;

pub struct Vault {
    key: LessSafeKey,
    source: hmac::Key,
    cache: PathBuf,
    /// What each joining host may fetch, and from whom.
    offers: Mutex<HashMap<HostId, (HostId, Vec<v1::Artifact>)>>,
}

impl Vault {
    /// A new key, as the store keeps it.
    pub fn generate_key() -> Result<String> {
        Ok(hex::encode(random::<32>()?))
    }

    pub fn open(directory: &Path, key: &str) -> Result<Self> {
        let bytes = hex::decode(key).unwrap_or_default();
        let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes)
            .ok()
            .context("the vault's key in the database is damaged")?;
        Ok(Self {
            key: LessSafeKey::new(key),
            source: hmac::Key::new(hmac::HMAC_SHA256, &bytes),
            cache: directory.join("artifacts"),
            offers: Mutex::default(),
        })
    }

    /// A secret that a restarted coordinator knows again, though it is stored nowhere.
    pub fn secret_for(&self, step: &StepId) -> String {
        hex::encode(hmac::sign(&self.source, step.as_str().as_bytes()))
    }

    /// It opens only for the same host.
    pub fn seal(&self, host: &HostId, settings: &v1::Settings) -> Result<Vec<u8>> {
        self.encrypt(host.as_str(), settings.encode_to_vec())
    }

    pub fn unseal(&self, host: &HostId, sealed: Vec<u8>) -> Result<v1::Settings> {
        let plain =
            self.decrypt(host.as_str(), sealed).context("its saved settings are damaged")?;
        Ok(v1::Settings::decode(&*plain)?)
    }

    /// For the host's journal. The host can neither read it nor make one up.
    pub fn memo(&self, run: &RunId, turn: &Turn) -> Result<Vec<u8>> {
        self.encrypt(&format!("{run} {}", turn.host), serde_json::to_vec(turn)?)
    }

    pub fn recall(&self, run: &RunId, host: &HostId, memo: Vec<u8>) -> Option<Turn> {
        serde_json::from_slice(&self.decrypt(&format!("{run} {host}"), memo)?).ok()
    }

    fn encrypt(&self, context: &str, mut text: Vec<u8>) -> Result<Vec<u8>> {
        let nonce = random::<NONCE_LEN>()?;
        let done = self.key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(context),
            &mut text,
        );
        done.map_err(|_| anyhow!("it is too long to encrypt"))?;
        Ok([&nonce[..], &text].concat())
    }

    fn decrypt(&self, context: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk_mut()?;
        Some(
            self.key
                .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), rest)
                .ok()?
                .to_vec(),
        )
    }

    pub fn offer(&self, joiner: &HostId, lender: &HostId, artifacts: Vec<v1::Artifact>) {
        self.offers.lock().insert(joiner.clone(), (lender.clone(), artifacts));
    }

    /// The cached copy of a file that was offered to `joiner`.
    pub async fn offered(&self, hub: &Hub, joiner: &HostId, path: &str) -> Result<PathBuf> {
        let find = |(lender, artifacts): &(HostId, Vec<v1::Artifact>)| {
            Some((lender.clone(), artifacts.iter().find(|artifact| artifact.path == path)?.clone()))
        };
        let (lender, artifact) = self
            .offers
            .lock()
            .get(joiner)
            .and_then(find)
            .with_context(|| format!("{path} was not offered to this host"))?;
        self.fetch(hub, &lender, &artifact).await
    }

    pub async fn fetch(
        &self,
        hub: &Hub,
        lender: &HostId,
        artifact: &v1::Artifact,
    ) -> Result<PathBuf> {
        let cached = self.cache.join(hex::encode(hex::decode(&artifact.sha256)?));
        if cached.is_file() {
            return Ok(cached);
        }
        tokio::fs::create_dir_all(&self.cache).await?;
        let (file, draft) = tempfile::NamedTempFile::new_in(&self.cache)?.into_parts();
        let (mut file, mut digest, mut offset) =
            (tokio::fs::File::from_std(file), digest::Context::new(&digest::SHA256), 0);
        while offset < artifact.size {
            match hub
                .ask(
                    lender,
                    About::Artifact(v1::ReadArtifact { path: artifact.path.clone(), offset }),
                )
                .await?
            {
                Answer::Chunk(v1::Chunk { data }) if !data.is_empty() => {
                    digest.update(&data);
                    file.write_all(&data).await?;
                    offset += data.len() as u64;
                }
                _ => bail!("{} has become shorter on the host that has it", artifact.path),
            }
        }
        ensure!(
            hex::encode(digest.finish()) == artifact.sha256,
            "{} has changed on the host that has it",
            artifact.path
        );
        file.sync_all().await?;
        draft.persist(&cached)?;
        Ok(cached)
    }

    /// For when no host is out of its cluster.
    pub fn empty(&self) -> Result<()> {
        self.offers.lock().clear();
        match std::fs::remove_dir_all(&self.cache) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(cause).with_context(|| format!("cannot empty {}", self.cache.display()))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_settings_hide_their_secrets_and_open_for_their_own_host_alone() {
        let (directory, key) = (tempfile::tempdir().unwrap(), Vault::generate_key().unwrap());
        let file = v1::File { content: b"token: hunter2".to_vec(), ..Default::default() };
        let settings = v1::Settings { files: vec![file], ..Default::default() };
        let sealed =
            Vault::open(directory.path(), &key).unwrap().seal(&"a".into(), &settings).unwrap();
        assert!(!String::from_utf8_lossy(&sealed).contains("hunter2"));

        let reopened = Vault::open(directory.path(), &key).unwrap();
        assert_eq!(reopened.unseal(&"a".into(), sealed.clone()).unwrap(), settings);
        assert!(reopened.unseal(&"b".into(), sealed).is_err());
    }
}
