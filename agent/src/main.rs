//! The agent: it dials the coordinator, describes its host, and runs each step once.

mod cleanup;
mod cli;
mod contact;
mod disk;
mod distribution;
mod enrolment;
mod etcd;
mod facts;
mod journal;
mod lease;
mod link;
mod questions;
mod requests;
mod state;
mod steps;
mod system;
mod systemd;

use std::process::ExitCode;

use clap::Parser;
use noderoll_proto::Exit;

fn main() -> ExitCode {
    noderoll_proto::tls::install_provider();
    let cli = cli::Cli::parse();
    Exit::conclude(
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(Into::into)
            .and_then(|runtime| {
                let result = runtime.block_on(cli.run());
                // A thread may be stuck in a mount that hangs.
                runtime.shutdown_background();
                result
            }),
    )
}
