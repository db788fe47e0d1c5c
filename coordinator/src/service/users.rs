//! Creates, lists and revokes users.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use jiff::Timestamp;
use noderoll_engine::registry::Actor;
use noderoll_engine::text;
use noderoll_proto::{Exit, v1};
use rcgen::KeyPair;

use super::Coordinator;
use super::names::valid_name;
use crate::admin_file::AdminFile;
use crate::pki::{KeyFingerprint, PeerKind, PublicKey};
use crate::status::time;
use crate::store::{Write, audit};
use crate::users::{Role, User};

const FIRST_ADMIN: &str = "admin";
/// `get users` shows this many characters of a key's fingerprint, which are enough to revoke it.
const SHORTEST_KEY: usize = 12;

impl Coordinator {
    pub async fn create_user(&self, actor: &Actor, request: v1::UserRequest) -> Result<String> {
        let role = Role::from_str(&request.role, true)
            .map_err(|_| Exit::BadInput.because("a role is viewer, operator or admin"))?;
        self.add_user(
            actor,
            valid_name(&request.name)?,
            role,
            &PublicKey::requested_by(&request.csr_pem)?,
        )
        .await
    }

    async fn add_user(
        &self,
        actor: &Actor,
        name: &str,
        role: Role,
        key: &PublicKey,
    ) -> Result<String> {
        let user = User { name: name.into(), role, created_at: Timestamp::now() };
        let fingerprint = key.fingerprint();
        if let Some((known, _)) = self.users.with_key(&fingerprint) {
            return Err(
                Exit::Refused.because(format!("that key is {}'s; make another", known.name))
            );
        }
        let message =
            format!("created the {role} {name}, with the key {:.SHORTEST_KEY$}", fingerprint.0);
        let entry = audit(actor, "", "", message);
        self.store.commit(&[Write::User(fingerprint.clone(), user.clone()), entry]).await?;
        self.users.add(fingerprint, user);
        self.authority.sign(PeerKind::User, name, key)
    }

    /// Revokes every key of a name, or one key by its fingerprint. The caller's own key stays, so
    /// that an admin is left.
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
            let hint = text::hint(name, all.iter().map(|(_, user)| user.name.as_str()));
            return Err(if kept.is_empty() {
                Exit::BadInput
                    .because(format!("there is no user {name}{hint} (see `noderoll get users`)"))
            } else {
                Exit::Refused
                    .because("that is your own key; make another admin, and revoke it as that one")
            });
        }
        let mut said = Vec::new();
        let mut writes = Vec::new();
        for (key, User { name, role, .. }) in &revoked {
            let message =
                format!("revoked the {role} {name}, with the key {:.SHORTEST_KEY$}", key.0);
            writes.extend([Write::DeleteUser(key.clone()), audit(actor, "", "", &message)]);
            said.push(message);
        }
        self.store.commit(&writes).await?;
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

    /// Gives the file the present CA and a certificate from it, unless its key was revoked.
    pub(super) fn renew_admin_file(&self, path: &Path) -> Result<()> {
        let file = AdminFile::read(path)?;
        let key = PublicKey::of(&KeyPair::from_pem(&file.key)?)?;
        let Some((user, _)) = self.users.with_key(&key.fingerprint()) else { return Ok(()) };
        let certificate = self.authority.sign(PeerKind::User, user.name.as_str(), &key)?;
        AdminFile { authority: self.authority.certificate(), certificate, ..file }.save(path)
    }

    /// Keeps the key of an earlier start unless it was revoked, and brings its certificate and
    /// addresses up to date.
    pub async fn write_admin_file(&self, path: &Path, coordinators: Vec<String>) -> Result<()> {
        let earlier = AdminFile::read(path).ok().and_then(|file| KeyPair::from_pem(&file.key).ok());
        let is_known = |key: &KeyPair| {
            PublicKey::of(key).is_ok_and(|it| self.users.with_key(&it.fingerprint()).is_some())
        };
        let (certificate, key) = match earlier.filter(is_known) {
            Some(key) => {
                (self.authority.sign(PeerKind::User, FIRST_ADMIN, &PublicKey::of(&key)?)?, key)
            }
            None => {
                let key = KeyPair::generate()?;
                let public = PublicKey::of(&key)?;
                (self.add_user(&Actor::default(), FIRST_ADMIN, Role::Admin, &public).await?, key)
            }
        };
        AdminFile {
            coordinators,
            authority: self.authority.certificate(),
            certificate,
            key: key.serialize_pem(),
        }
        .save(path)
    }
}
