//! The first start of a joining service, judged by how it is doing now.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::service::Service;
use crate::journal::Log;
use crate::{disk, system};

/// Importing air-gap images takes minutes on a slow disk.
const START_DEADLINE: Duration = Duration::from_secs(10 * 60);
/// The service exits, or is turned away, on passing faults too, and then tries again. It is given up once that has gone on for this long.
const FAILING_DEADLINE: Duration = Duration::from_secs(90);
/// Older lines say nothing of the present. A service that keeps failing repeats itself every five seconds or so.
const RECENT: Duration = Duration::from_secs(20);
const FAILURES: [&str; 5] = [
    "level=fatal",
    "Node password rejected",
    "CA hash does not match",
    "401 Unauthorized",
    // From systemd, for an exit that the program itself did not explain.
    "Failed with result",
];
const STATE_PAUSE: Duration = Duration::from_millis(250);
const JOURNAL_PAUSE: Duration = Duration::from_secs(3);
const LINES_SHOWN: usize = 15;

/// Starts the service with these extra arguments, and leaves it enabled without them.
///
/// A server that fails is left running, with the arguments. Its etcd member may be promoted at any moment,
/// and only the coordinator's guard can say whether the cluster would survive its stop.
pub async fn first(service: &Service, arguments: &[String], log: &Log) -> Result<()> {
    let (unit, name) = (&service.unit, service.unit.service());
    disk::write(&disk::file(&unit.passing_drop_in(), 0o644, unit.with_arguments(arguments)))?;
    system::systemctl(["daemon-reload"]).await?;
    if service.is_server() {
        // A voter must come back from a power cut by itself.
        system::systemctl(["enable", &name]).await?;
    }
    log.say(format!("starting {name}"));
    let started = start(service, log).await;
    match &started {
        Ok(()) => system::systemctl(["enable", "--no-reload", &name]).await?,
        Err(_) if service.is_server() => {
            log.say(format!("{name} is left as it is, since its etcd member may vote"));
            return started;
        }
        Err(_) => system::systemctl(["stop", &name]).await?,
    }
    system::remove_file(&unit.passing_drop_in())?;
    system::systemctl(["daemon-reload"]).await?;
    started
}

async fn start(service: &Service, log: &Log) -> Result<()> {
    let (name, began, began_at) = (service.unit.service(), Instant::now(), Timestamp::now());
    // Its unit would keep `systemctl` waiting for ever.
    system::systemctl(["start", "--no-block", &name]).await?;
    let (mut streak, mut read_at) = (Streak::default(), began);
    loop {
        let state = system::run("systemctl", ["show", "--property=ActiveState,Job", &name]).await?;
        let says = |line| state.lines().any(|it| it == line);
        if says("ActiveState=active") && service.node_name().is_some() {
            return Ok(());
        }
        let has_job = !says("Job=") && !says("Job=0");
        let mut is_over = !has_job && (says("ActiveState=failed") || says("ActiveState=inactive"));
        if read_at.elapsed() >= JOURNAL_PAUSE {
            read_at = Instant::now();
            let recent = journal(&name, began_at.max(Timestamp::now() - RECENT)).await?;
            is_over |= streak.is_hopeless(began.elapsed(), last_failure(&recent).is_some());
        }
        if is_over || began.elapsed() >= START_DEADLINE {
            break;
        }
        sleep(STATE_PAUSE).await;
    }
    let journal = journal(&name, began_at).await?;
    let lines: Vec<_> = journal.lines().collect();
    let end = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
    log.say(&end);
    let cause = last_failure(&end).or(end.lines().last()).unwrap_or("its journal is empty");
    bail!("{name} did not start: {cause}")
}

/// It takes no `--lines`, which beside `--since` gives the first lines and not the last before systemd 254.
async fn journal(unit: &str, since: Timestamp) -> Result<String> {
    let since = format!("--since=@{}", since.as_second());
    system::run("journalctl", ["--quiet", "--output=cat", "--unit", unit, &since]).await
}

/// The program's own words come before systemd's.
fn last_failure(journal: &str) -> Option<&str> {
    FAILURES.iter().find_map(|words| journal.lines().rfind(|line| line.contains(words)))
}

/// Since when the service has been failing without a break.
#[derive(Default)]
struct Streak(Option<Duration>);

impl Streak {
    fn is_hopeless(&mut self, now: Duration, is_failing: bool) -> bool {
        self.0 = is_failing.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now - since >= FAILING_DEADLINE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a start that fails at these seconds is given up.
    fn given_up(failures: &[u64]) -> Option<u64> {
        let mut streak = Streak::default();
        (0..START_DEADLINE.as_secs()).find(|now| {
            let is_failing = failures.iter().any(|at| (*at..at + RECENT.as_secs()).contains(now));
            streak.is_hopeless(Duration::from_secs(*now), is_failing)
        })
    }

    #[test]
    fn only_a_failure_that_goes_on_ends_a_start() {
        assert_eq!(given_up(&[2, 7, 12]), None);
        assert_eq!(given_up(&[2, 7, 100, 200, 300]), None);
        assert_eq!(given_up(&(10..600).step_by(6).collect::<Vec<_>>()), Some(100));
    }
}
