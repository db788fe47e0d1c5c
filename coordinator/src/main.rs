use std::process::ExitCode;

use clap::Parser;
use noderoll::cli::Cli;
use noderoll_proto::Exit;

// The C library's allocator keeps an arena for each thread, and ticks move between threads.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    noderoll_proto::tls::install_provider();
    Exit::conclude(Cli::parse().run().await)
}
