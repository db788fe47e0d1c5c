//! What an agent costs a host on which nothing happens.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use noderoll_tests::{Fleet, Host, built_program, in_parallel};

use crate::figures::Figures;

/// Four rounds of its slowest chore.
const WATCHED_FOR: Duration = Duration::from_secs(60);
const MIB: f64 = (1 << 20) as f64;

pub fn run(fleet: &Fleet) -> Result<()> {
    let mut figures = Figures::new("An idle agent, on each of 3 workers", &["noderoll-agent"]);
    for (share, resident) in in_parallel(&fleet.workers, watch)? {
        figures.note("Percent of a core", 0, share * 100.0);
        figures.note("MiB resident", 0, resident / MIB);
    }
    figures.note("MiB on disk", 0, built_program("noderoll-agent")?.metadata()?.len() as f64 / MIB);
    figures.print();
    Ok(())
}

/// Its share of a core, with the programs that it ran, and its bytes of memory.
fn watch(host: &Host) -> Result<(f64, f64)> {
    let process = host.sh("systemctl show --value --property MainPID noderoll-agent")?;
    let read = |program: &str, file: &str| {
        anyhow::Ok(host.sh(&format!("awk '{program}' /proc/{process}/{file}"))?.parse::<f64>()?)
    };
    let ticks = || read("{ print $14 + $15 + $16 + $17 }", "stat");
    let before = ticks()?;
    sleep(WATCHED_FOR);
    let seconds = (ticks()? - before) / procfs::ticks_per_second() as f64;
    Ok((seconds / WATCHED_FOR.as_secs_f64(), read("/^VmRSS/ { print $2 }", "status")? * 1024.0))
}
