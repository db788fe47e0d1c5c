//! `user create`: a configuration file for another person. Its key is made here, and the coordinator never sees it.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use noderoll_proto::terminal::say;
use noderoll_proto::{Exit, v1};
use rcgen::{CertificateParams, KeyPair};

use super::client::{Coordinator, answer};
use crate::admin_file::AdminFile;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a file like admin.yaml, for a person's NODEROLL_CONFIG
    Create {
        name: String,
        /// An admin also manages clusters, drivers, users, and what others own
        #[arg(long, default_value = "operator", value_parser = ["operator", "admin"])]
        role: String,
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
}

impl Command {
    pub async fn run(self, coordinator: &Coordinator) -> Result<Exit> {
        let Self::Create { name, role, out } = self;
        if out.try_exists()? {
            return Err(
                Exit::Refused.because(format!("{} exists; name another file", out.display()))
            );
        }
        let key = KeyPair::generate()?;
        let csr_pem = CertificateParams::default().serialize_request(&key)?.pem()?;
        let request = v1::UserRequest { name: name.clone(), admin: role == "admin", csr_pem };
        let certificate =
            answer(coordinator.connect().await?.create_user(request).await)?.certificate_pem;
        AdminFile { certificate, key: key.serialize_pem(), ..coordinator.file()? }.save(&out)?;
        say(format!("wrote {}, for the {role} {name}", out.display()));
        Ok(Exit::Done)
    }
}
