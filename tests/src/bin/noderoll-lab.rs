//! Boots a server and three workers, and rejoins the workers while requests flow.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use noderoll_tests::{Fleet, Lab, Traffic, WEB, WEB_PORT, repository};

fn demo() -> Result<()> {
    let lab = Lab::start()?;
    eprintln!(
        "lab: booting a server and three workers, forming the cluster and enrolling the agents"
    );
    let fleet = Fleet::start(&lab, 3)?;
    fleet.workers.iter().try_for_each(|worker| worker.install_example_hook("show-host"))?;
    fleet.cluster.apply(WEB)?;
    fleet.cluster.wait_available("deployment/web")?;
    let traffic = Traffic::start(&lab, fleet.server.address(), WEB_PORT)?;

    let file = repository("examples/rejoin.yaml").display().to_string();
    for arguments in
        [&["get", "hosts"][..], &["apply", "--yes", "--wait", "-f", &file], &["logs", "w1"]]
    {
        println!("\n$ noderoll {}", arguments.join(" "));
        ensure!(
            fleet.coordinator.command().args(arguments).status()?.success(),
            "that failed\n{}",
            lab.report()
        );
    }
    let tally = traffic.stop()?;
    println!(
        "\nMeanwhile the Service answered {} requests, and lost {}.",
        tally.answered,
        tally.failures.len()
    );
    tally.none_lost()
}

fn main() -> ExitCode {
    demo().map_or_else(
        |cause| {
            eprintln!("error: {cause:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
