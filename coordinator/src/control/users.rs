//! Letting people in, and putting them out.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use jiff::Timestamp;
use noderoll_engine::pools::Actor;
use noderoll_engine::suggest;
use noderoll_proto::{Exit, v1};
use rcgen::KeyPair;

use super::Control;
use super::commands::by;
use super::names::plain;
use super::views::time;
use crate::admin_file::AdminFile;
use crate::pki::{Holder, KeyFingerprint, PublicKey};
use crate::store::Write;
use crate::users::{Role, User};

const FIRST_ADMIN: &str = "admin";
/// Of a key's fingerprint, as `get users` shows it.
const SHORTEST_KEY: usize = 12;

impl Control {
    pub async fn create_user(&self, actor: &Actor, request: v1::UserRequest) -> Result<String> {
        let role = Role::from_str(&request.role, true)
            .map_err(|_| Exit::BadInput.because("a role is viewer, operator or admin"))?;
        self.let_in(actor, plain(&request.name)?, role, &PublicKey::requested_by(&request.csr_pem)?)
            .await
    }

    async fn let_in(
        &self,
        actor: &Actor,
        name: &str,
        role: Role,
        key: &PublicKey,
    ) -> Result<String> {
        let (user, fingerprint) =
            (User { name: name.into(), role, created_at: Timestamp::now() }, key.fingerprint());
        if let Some((known, _)) = self.users.with_key(&fingerprint) {
            return Err(
                Exit::Refused.because(format!("that key is {}'s; make another", known.name))
            );
        }
        let deed = by(
            actor,
            "",
            "",
            format!("created the {role} {name}, with the key {:.SHORTEST_KEY$}", fingerprint.0),
        );
        self.store.commit(vec![Write::User(fingerprint.clone(), user.clone()), deed]).await?;
        self.users.add(fingerprint, user);
        self.authority.sign(Holder::User, name, key)
    }

    /// Every key of a name, or one key by its fingerprint. The caller's own key stays, so that an admin is left.
    pub async fn revoke_user(
        &self,
        actor: &Actor,
        own: &KeyFingerprint,
        name: &str,
    ) -> Result<String> {
        let all = self.users.all();
        let is_meant = |(key, user): &&(KeyFingerprint, User)| {
            user.name.as_str() == name || name.len() >= SHORTEST_KEY && key.0.starts_with(name)
        };
        let (kept, revoked): (Vec<_>, Vec<_>) =
            all.iter().filter(is_meant).partition(|(key, _)| key == own);
        if revoked.is_empty() {
            let hint = suggest::hint(name, all.iter().map(|(_, user)| user.name.as_str()));
            return Err(match kept.is_empty() {
                true => Exit::BadInput
                    .because(format!("there is no user {name}{hint} (see `noderoll get users`)")),
                false => Exit::Refused
                    .because("that is your own key; make another admin, and revoke it as that one"),
            });
        }
        let said: Vec<_> = revoked
            .iter()
            .map(|(key, user)| {
                format!(
                    "revoked the {} {}, with the key {:.SHORTEST_KEY$}",
                    user.role, user.name, key.0
                )
            })
            .collect();
        let deletions = revoked.iter().map(|(key, _)| Write::DeleteUser(key.clone()));
        self.store
            .commit(deletions.chain(said.iter().map(|deed| by(actor, "", "", deed))).collect())
            .await?;
        revoked.iter().for_each(|(key, _)| self.users.revoke(key));
        Ok(said.join("\n") + if kept.is_empty() { "" } else { "\nyour own key stays" })
    }

    pub fn users(&self) -> Vec<v1::UserStatus> {
        let mut all = self.users.all();
        all.sort_by(|(_, one), (_, other)| {
            (&one.name, one.created_at).cmp(&(&other.name, other.created_at))
        });
        let shown = |(key, user): (KeyFingerprint, User)| v1::UserStatus {
            name: user.name.to_string(),
            role: user.role.to_string(),
            key_sha256: key.0,
            created_at: time(user.created_at),
        };
        all.into_iter().map(shown).collect()
    }

    /// Keeps the key of an earlier start unless it was revoked, and brings its certificate and addresses up to date.
    pub async fn write_admin_file(&self, path: &Path, coordinators: Vec<String>) -> Result<()> {
        let earlier = AdminFile::read(path).ok().and_then(|file| KeyPair::from_pem(&file.key).ok());
        let is_known = |key: &KeyPair| {
            PublicKey::of(key).is_ok_and(|it| self.users.with_key(&it.fingerprint()).is_some())
        };
        let (certificate, key) = match earlier.filter(is_known) {
            Some(key) => {
                (self.authority.sign(Holder::User, FIRST_ADMIN, &PublicKey::of(&key)?)?, key)
            }
            None => {
                let key = KeyPair::generate()?;
                (
                    self.let_in(&Actor::default(), FIRST_ADMIN, Role::Admin, &PublicKey::of(&key)?)
                        .await?,
                    key,
                )
            }
        };
        AdminFile {
            coordinators,
            authority: self.authority.certificate.clone(),
            certificate,
            key: key.serialize_pem(),
        }
        .save(path)
    }
}
