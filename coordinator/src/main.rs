use std::process::ExitCode;

use clap::Parser;
use noderoll::cli::Cli;
use noderoll_proto::Exit;

#[tokio::main]
async fn main() -> ExitCode {
    noderoll_proto::tls::install_provider();
    Exit::conclude(Cli::parse().run().await)
}
