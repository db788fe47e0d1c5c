//! The first start of a joining service, which is given up only if the service keeps failing.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::service::Service;
use crate::host::command::Command;
use crate::host::files;
use crate::host::redact::redact;
use crate::host::systemd::{self, systemctl};
use crate::journal::Log;

/// Importing air-gap images takes minutes on a slow disk.
const START_DEADLINE: Duration = Duration::from_secs(10 * 60);
/// The service also exits and restarts on transient errors, so it is given up only after failing for this long.
const FAILING_DEADLINE: Duration = Duration::from_secs(90);
/// Only log lines this recent count. A service that keeps failing repeats itself every five seconds or so.
const RECENT: Duration = Duration::from_secs(20);
const FAILURES: [&str; 5] = [
    "level=fatal",
    "Node password rejected",
    "CA hash does not match",
    "401 Unauthorized",
    // systemd logs this for an exit that the program itself did not explain.
    "Failed with result",
];
const STATE_POLL: Duration = Duration::from_millis(250);
const JOURNAL_POLL: Duration = Duration::from_secs(3);
const LINES_SHOWN: usize = 15;

/// Starts the service with these extra arguments, and leaves it enabled without them.
///
/// A server that fails is left running, with the arguments. Its etcd member may be promoted at any moment,
/// and only the coordinator's guard can say whether the cluster would survive its stop.
pub async fn first(service: &Service, arguments: &[String], log: &Log) -> Result<()> {
    let unit = &service.unit;
    let name = service.unit.service();
    files::write(unit.temporary_drop_in(), 0o644, unit.with_arguments(arguments))?;
    systemd::reload().await?;
    if service.is_server() {
        // A voter must come back from a power cut by itself.
        systemctl(["enable", &name]).await?;
    }
    log.say(format!("starting {name}"));
    let started = start(service, log).await;
    match &started {
        Ok(()) => systemctl(["enable", "--no-reload", &name]).await?,
        Err(_) if service.is_server() => {
            log.say(format!("{name} is left as it is, since its etcd member may vote"));
            return started;
        }
        Err(_) => systemctl(["stop", &name]).await?,
    };
    files::remove_file(&unit.temporary_drop_in())?;
    systemd::reload().await?;
    started
}

async fn start(service: &Service, log: &Log) -> Result<()> {
    let name = service.unit.service();
    let began = Instant::now();
    let began_at = Timestamp::now();
    // The unit has no start timeout, so `systemctl` could otherwise wait forever.
    systemctl(["start", "--no-block", &name]).await?;
    let mut streak = FailureStreak::default();
    let mut read_at = began;
    loop {
        let state = systemctl(["show", "--property=ActiveState,Job", &name]).await?;
        let says = |line| state.lines().any(|it| it == line);
        if says("ActiveState=active") && service.node_name().is_some() {
            return Ok(());
        }
        let has_job = !says("Job=") && !says("Job=0");
        let mut is_over = !has_job && (says("ActiveState=failed") || says("ActiveState=inactive"));
        if read_at.elapsed() >= JOURNAL_POLL {
            read_at = Instant::now();
            let recent = journal(&name, began_at.max(Timestamp::now() - RECENT)).await?;
            is_over |= streak.has_lasted_too_long(began.elapsed(), last_failure(&recent).is_some());
        }
        if is_over || began.elapsed() >= START_DEADLINE {
            break;
        }
        sleep(STATE_POLL).await;
    }
    let end = end_of(&journal(&name, began_at).await?);
    log.say(&end);
    let cause = last_failure(&end).or(end.lines().last()).unwrap_or("its journal is empty");
    bail!("{name} did not start: {cause}")
}

/// `--lines` is not used, since before systemd 254 it gives the first lines after `--since`, and not the last.
async fn journal(unit: &str, since: Timestamp) -> Result<String> {
    let since = format!("--since=@{}", since.as_second());
    Command::new("journalctl").args(["--quiet", "--output=cat", "--unit", unit, &since]).run().await
}

/// Viewers and the webhook get these lines too, and the service may have logged its token or its datastore's URL.
fn end_of(journal: &str) -> String {
    let earlier = journal.lines().count().saturating_sub(LINES_SHOWN);
    journal.lines().skip(earlier).map(redact).collect::<Vec<_>>().join("\n")
}

/// Prefers the program's own message to systemd's.
fn last_failure(journal: &str) -> Option<&str> {
    FAILURES.iter().find_map(|words| journal.lines().rfind(|line| line.contains(words)))
}

/// Holds the time since which the service has been failing without a break.
#[derive(Default)]
struct FailureStreak(Option<Duration>);

impl FailureStreak {
    fn has_lasted_too_long(&mut self, now: Duration, is_failing: bool) -> bool {
        self.0 = is_failing.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now - since >= FAILING_DEADLINE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the second at which a start that fails at these seconds is given up.
    fn given_up(failures: &[u64]) -> Option<u64> {
        let mut streak = FailureStreak::default();
        (0..START_DEADLINE.as_secs()).find(|now| {
            let is_failing = failures.iter().any(|at| (*at..at + RECENT.as_secs()).contains(now));
            streak.has_lasted_too_long(Duration::from_secs(*now), is_failing)
        })
    }

    #[test]
    fn a_failed_start_shows_its_cause_and_no_secret() {
        let end = end_of("level=fatal msg=\"no route to postgres://k3s:hunter2@db/k3s\"\nexited");
        assert_eq!(last_failure(&end), Some("level=fatal msg=\"no route to [redacted]\""));
    }

    #[test]
    fn only_a_failure_that_goes_on_ends_a_start() {
        assert_eq!(given_up(&[2, 7, 12]), None);
        assert_eq!(given_up(&[2, 7, 100, 200, 300]), None);
        assert_eq!(given_up(&(10..600).step_by(6).collect::<Vec<_>>()), Some(100));
    }
}
