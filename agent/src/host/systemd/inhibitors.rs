//! The locks by which programs ask systemd not to shut the host down. `systemctl reboot` ignores them in a service.

use anyhow::{Context, Result};

use crate::host::command::Command;
use crate::host::files::entries;

/// logind has files here for each lock, so a host without any needs neither logind nor D-Bus to be well.
const LOCKS: &str = "/run/systemd/inhibit";

/// Describes each lock that blocks a shutdown. One that only delays it is left to logind.
pub async fn blocking_shutdown() -> Result<Vec<String>> {
    if entries(LOCKS)?.is_empty() {
        return Ok(Vec::new());
    }
    let logind =
        ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"];
    let reply = Command::new("busctl").arg("call").args(logind).arg("ListInhibitors").run().await;
    let reply = reply.context("cannot tell who holds systemd's inhibitor locks")?;
    blockers(&reply).with_context(|| format!("cannot read systemd's inhibitor locks: {reply}"))
}

/// The reply is its type, the number of locks, and then six fields for each.
fn blockers(reply: &str) -> Option<Vec<String>> {
    let words = shlex::split(reply)?;
    let describe = |lock: &[String]| {
        let [what, who, why, mode, _, process] = lock else { return None };
        let blocks = mode.starts_with("block") && what.split(':').any(|it| it == "shutdown");
        blocks.then(|| format!("{who} (process {process}: {why})"))
    };
    Some(words.get(2..)?.chunks(6).filter_map(describe).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lock_that_blocks_a_shutdown_counts() {
        let reply = r#"a(ssssuu) 3 "shutdown" "kubelet" "" "delay" 0 7 "sleep" "player" "a film" "block" 1000 8 "shutdown:idle" "backup" "the \"nightly\" run" "block" 0 9"#;
        assert_eq!(blockers(reply).unwrap(), [r#"backup (process 9: the "nightly" run)"#]);
        assert_eq!(blockers("a(ssssuu) 0\n").unwrap(), [""; 0]);
    }
}
