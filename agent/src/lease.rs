//! The node lease as the agent sees it: timed on its own clock, and gone after a reboot until it is renewed.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use noderoll_proto::v1::Renewal;

pub const EPOCH_FILE: &str = "epoch.json";
/// A renewal that answers an older heartbeat than these would have expired already.
const HEARTBEATS_KEPT: usize = 32;

#[derive(Default)]
pub struct Lease {
    /// The epoch of the newest leader that the agent has heard from.
    pub epoch: u64,
    sent: VecDeque<(u64, Duration)>,
    held: Option<(String, Duration)>,
}

/// Unlike `Instant`, this clock keeps running while the host is suspended.
pub fn now() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_BOOTTIME)?.into())
}

impl Lease {
    pub fn after_epoch(epoch: u64) -> Self {
        Self { epoch, ..Self::default() }
    }

    /// Records that a heartbeat is being sent, and returns its sequence number.
    pub fn heartbeat(&mut self, now: Duration) -> u64 {
        let sequence = self.sent.back().map_or(1, |(last, _)| last + 1);
        self.sent.push_back((sequence, now));
        self.sent.drain(..self.sent.len().saturating_sub(HEARTBEATS_KEPT));
        sequence
    }

    /// The lease runs from when the heartbeat was sent, so a delayed answer gives no extra time.
    pub fn renew(&mut self, renewal: &Renewal) {
        let sent = self.sent.iter().find(|(sequence, _)| *sequence == renewal.sequence);
        if renewal.epoch >= self.epoch
            && let Some((_, sent_at)) = sent
        {
            self.epoch = renewal.epoch;
            let until = sent_at.saturating_add(Duration::from_millis(renewal.lease_millis));
            self.held = Some((renewal.lease.clone(), until));
        }
    }

    /// An empty `lease` means that the step needs none, and only the epoch is checked.
    pub fn permits(&self, lease: &str, epoch: u64, now: Duration) -> bool {
        epoch == self.epoch
            && (lease.is_empty()
                || self.held.as_ref().is_some_and(|(held, until)| held == lease && now < *until))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renewal(sequence: u64, epoch: u64) -> Renewal {
        Renewal { sequence, epoch, lease: "a".into(), lease_millis: 30_000 }
    }

    #[test]
    fn runs_from_the_heartbeat_and_for_one_lease_alone() {
        let mut lease = Lease::after_epoch(7);
        let at = Duration::from_secs;
        let sequence = lease.heartbeat(at(100));
        assert!(!lease.permits("a", 7, at(100)) && lease.permits("", 7, at(100)));
        lease.renew(&renewal(sequence, 7));
        assert!(lease.permits("a", 7, at(129)));
        assert!(!lease.permits("a", 7, at(130)) && !lease.permits("b", 7, at(101)));
    }

    #[test]
    fn an_older_leader_gets_nothing() {
        let mut lease = Lease::after_epoch(7);
        let at = Duration::from_secs;
        let sequence = lease.heartbeat(at(0));
        lease.renew(&renewal(sequence, 6));
        assert!(!lease.permits("a", 6, at(1)) && !lease.permits("a", 7, at(1)));
        assert!(!lease.permits("", 6, at(1)));
    }
}
