//! The people who may call the coordinator. A certificate names a key, and these say what that key may do.

use std::collections::BTreeMap;
use std::fmt;

use clap::ValueEnum;
use jiff::Timestamp;
use noderoll_engine::UserName;
use noderoll_engine::pools::Actor;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::pki::KeyFingerprint;

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum Role {
    /// Only reads
    Viewer,
    /// Also starts and steers rollouts, and lets hosts enrol
    Operator,
    /// Also manages clusters, drivers, users, backups, and what others own
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Viewer => "viewer",
            Self::Operator => "operator",
            Self::Admin => "admin",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    pub name: UserName,
    pub role: Role,
    pub created_at: Timestamp,
}

impl User {
    pub fn actor(&self) -> Actor {
        Actor { name: self.name.clone(), is_admin: self.role == Role::Admin }
    }
}

/// Each with the token that its revocation cancels.
#[derive(Default)]
pub struct Users(Mutex<BTreeMap<KeyFingerprint, (User, CancellationToken)>>);

impl Users {
    pub fn add(&self, key: KeyFingerprint, user: User) {
        self.0.lock().insert(key, (user, CancellationToken::new()));
    }

    pub fn with_key(&self, key: &KeyFingerprint) -> Option<(User, CancellationToken)> {
        self.0.lock().get(key).cloned()
    }

    pub fn all(&self) -> Vec<(KeyFingerprint, User)> {
        self.0.lock().iter().map(|(key, (user, _))| (key.clone(), user.clone())).collect()
    }

    pub fn revoke(&self, key: &KeyFingerprint) {
        self.0.lock().remove(key).inspect(|(_, revoked)| revoked.cancel());
    }
}
