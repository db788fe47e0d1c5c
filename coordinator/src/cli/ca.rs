//! `ca rotate` and `ca retire`.

use anyhow::Result;
use clap::Subcommand;
use noderoll_proto::Exit;
use noderoll_proto::v1::Nothing;

use super::client::{Remote, print_reply};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Make a new CA. Hosts and users move to it as they connect, and rollouts go on
    Rotate,
    /// Stop accepting the former CAs, once every host has moved
    Retire,
}

impl Command {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        let mut client = remote.connect().await?;
        let exit = print_reply(match self {
            Self::Rotate => client.rotate_authority(Nothing {}).await,
            Self::Retire => client.retire_authority(Nothing {}).await,
        })?;
        remote.renew(&mut client).await.map(|()| exit)
    }
}
