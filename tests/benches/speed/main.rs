//! The benchmarks of `docs/performance.md`. Each runs noderoll and its baselines in turn, on one lab.

mod drain;
mod eager;
mod figures;
mod idle;
mod reboot;
mod rejoin;
mod scale;
mod web;

use std::process::Command;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use noderoll_tests::{Fleet, Shared};

static FLEET: Shared<Fleet> = Shared::new(|lab| Fleet::start(lab, 3));

#[derive(Parser)]
struct Options {
    /// By default, all
    benchmarks: Vec<Benchmark>,
    /// How often each figure is taken
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The size of the larger cluster in `scale`; the smaller has a tenth of it
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u16).range(500..))]
    nodes: u16,
    /// Cargo passes it
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// An agent with nothing to do
    Idle,
    /// Six pods under a budget
    Drain,
    /// The same, with their replacements started first
    Surge,
    /// Three workers, one at a time
    Reboot,
    /// The same, each leaving and joining again
    Rejoin,
    /// A hundred pods with no budget
    Crowd,
    /// The smaller cluster of `scale`, in a real API server
    RealApi,
    /// Simulated agents and a simulated API server
    Scale,
    /// A hundred nodes in the engine's simulation
    Auto,
}

fn main() -> Result<()> {
    noderoll_proto::tls::install_provider();
    let Options { benchmarks, rounds, nodes, .. } = Options::parse();
    let nodes = usize::from(nodes);
    let is_wanted = |it: &&Benchmark| benchmarks.is_empty() || benchmarks.contains(it);
    for benchmark in Benchmark::value_variants().iter().filter(is_wanted) {
        match benchmark {
            Benchmark::Idle => FLEET.test(|_, fleet| idle::run(fleet))?,
            Benchmark::Drain => FLEET.test(|_, fleet| drain::under_a_budget(fleet, rounds))?,
            Benchmark::Surge => FLEET.test(|_, fleet| drain::with_a_surge(fleet, rounds))?,
            Benchmark::Reboot => FLEET.test(|_, fleet| reboot::run(fleet, rounds))?,
            Benchmark::Rejoin => FLEET.test(|_, fleet| rejoin::run(fleet, rounds))?,
            Benchmark::Crowd => FLEET.test(|_, fleet| drain::of_a_crowd(fleet, rounds))?,
            Benchmark::RealApi => scale::with_a_real_api(nodes / 10, rounds)?,
            Benchmark::Scale => scale::simulated([nodes / 10, nodes], rounds)?,
            Benchmark::Auto => simulate_auto()?,
        }
    }
    Ok(())
}

/// Its time is the model's, so it is a test of the engine too.
fn simulate_auto() -> Result<()> {
    let test = "test --locked --workspace --test simulation scenarios::pace -- --nocapture";
    let status = Command::new(env!("CARGO")).args(test.split(' ')).status()?;
    ensure!(status.success(), "the simulation failed");
    Ok(())
}
