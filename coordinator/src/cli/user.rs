//! `user create` and `user revoke`. A new key is made here, and the coordinator never sees it.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use noderoll_proto::terminal::say;
use noderoll_proto::{Exit, v1};
use rcgen::{CertificateParams, KeyPair};

use super::client::{Remote, answer, print_reply};
use crate::admin_file::AdminFile;
use crate::users::Role;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Create a user, and write the file for their NODEROLL_CONFIG
    Create {
        /// The user's name
        name: String,
        /// What the user may do
        #[arg(long, default_value = "operator")]
        role: Role,
        /// The file to create
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Revoke all of a user's keys, or one key by its fingerprint. Their open calls are closed
    Revoke {
        /// The user's name, or a key from `get users`
        name: String,
    },
}

impl Command {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        let (name, role, out) = match self {
            Self::Create { name, role, out } => (name, role, out),
            Self::Revoke { name } => {
                return print_reply(remote.connect().await?.revoke_user(v1::Name { name }).await);
            }
        };
        if out.try_exists()? {
            return Err(
                Exit::Refused.because(format!("{} exists; name another file", out.display()))
            );
        }
        let key = KeyPair::generate()?;
        let csr_pem = CertificateParams::default().serialize_request(&key)?.pem()?;
        let request = v1::UserRequest { name: name.clone(), role: role.to_string(), csr_pem };
        let issued = answer(remote.connect().await?.create_user(request).await)?;
        AdminFile { key: key.serialize_pem(), ..remote.file()? }.with(issued).save(&out)?;
        say(format!("wrote {}, for the {role} {name}", out.display()));
        Ok(Exit::Done)
    }
}
