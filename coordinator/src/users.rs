//! The people who may call the coordinator. A certificate names a key, and a user says what that
//! key may do.

use std::collections::BTreeMap;
use std::fmt;

use clap::ValueEnum;
use jiff::Timestamp;
use noderoll_engine::UserName;
use noderoll_engine::registry::Actor;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::pki::KeyFingerprint;

/// Each role may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum Role {
    /// Can only read
    Viewer,
    /// Can also start and control rollouts, and enroll hosts
    Operator,
    /// Can also manage clusters, drivers, users, backups, and other users' objects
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

/// The users by their keys. Revoking a key cancels its token, which ends its open calls.
#[derive(Default)]
pub struct Users(Mutex<BTreeMap<KeyFingerprint, (User, CancellationToken)>>);

impl Users {
    pub fn new(users: BTreeMap<KeyFingerprint, User>) -> Self {
        let users = users.into_iter().map(|(key, user)| (key, (user, CancellationToken::new())));
        Self(Mutex::new(users.collect()))
    }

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
