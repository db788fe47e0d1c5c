//! The agent: it connects to the coordinator, describes its host, and runs each step once.
//!
//! A module imports only from the groups that are declared before it.

// Child processes, files, packages, addresses and systemd.
mod host;

// What the agent stores, and its right to act.
mod identity;
mod journal;
mod lease;

// Work on the host that knows no distribution.
mod cleanup;
mod etcd;

// Detecting, leaving and joining.
mod distribution;

// What it tells the coordinator.
mod connection;
mod facts;
mod health;

// What the coordinator asks of it.
mod built_in;
mod queries;
mod steps;

// The socket for the host's own requests, and the stream to the coordinator.
mod local_api;
mod session;

mod cli;

#[cfg(test)]
mod tests;

use std::process::ExitCode;

use clap::Parser;
use noderoll_proto::Exit;

fn main() -> ExitCode {
    noderoll_proto::tls::install_provider();
    Exit::conclude(run(cli::Cli::parse()))
}

fn run(cli: cli::Cli) -> anyhow::Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(cli.run());
    // Dropping the runtime would wait for its threads, and one may be stuck in a mount that hangs.
    runtime.shutdown_background();
    result
}
