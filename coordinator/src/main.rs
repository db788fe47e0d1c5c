use std::process::ExitCode;

use noderoll::cli::Cli;
use noderoll_proto::Exit;

// With the C library's allocator, a large rollout spends a fifth of its time on allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    noderoll_proto::tls::install_provider();
    Exit::conclude(Cli::from_arguments().run().await)
}
