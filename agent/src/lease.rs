//! The node lease as the agent sees it: timed on its own clock, and gone after a reboot until it is renewed.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use noderoll_proto::v1::Renewal;

pub const EPOCH: &str = "epoch.json";
/// A renewal that answers an older heartbeat would have run out already.
const HEARTBEATS_KEPT: usize = 32;

#[derive(Default)]
pub struct Lease {
    /// The newest leader that has been heard.
    pub epoch: u64,
    sent: VecDeque<(u64, Duration)>,
    held: Option<(String, Duration)>,
}

/// Unlike `Instant`, it goes on while the host is suspended.
pub fn now() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_BOOTTIME)?.into())
}

impl Lease {
    pub fn after_epoch(epoch: u64) -> Self {
        Self { epoch, ..Self::default() }
    }

    /// Gives the heartbeat's sequence number.
    pub fn heartbeat(&mut self, now: Duration) -> u64 {
        let sequence = self.sent.back().map_or(1, |(last, _)| last + 1);
        self.sent.push_back((sequence, now));
        self.sent.drain(..self.sent.len().saturating_sub(HEARTBEATS_KEPT));
        sequence
    }

    /// It runs from when the heartbeat was sent, so an answer that was held up gives no extra time.
    pub fn renew(&mut self, renewal: &Renewal) {
        let sent = self.sent.iter().find(|(sequence, _)| *sequence == renewal.sequence);
        if let Some((_, sent_at)) = sent.filter(|_| renewal.epoch >= self.epoch) {
            self.epoch = renewal.epoch;
            self.held = Some((
                renewal.lease.clone(),
                sent_at.saturating_add(Duration::from_millis(renewal.lease_millis)),
            ));
        }
    }

    /// An empty `lease` asks for none.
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
        let (mut lease, at) = (Lease::after_epoch(7), Duration::from_secs);
        let sequence = lease.heartbeat(at(100));
        assert!(!lease.permits("a", 7, at(100)) && lease.permits("", 7, at(100)));
        lease.renew(&renewal(sequence, 7));
        assert!(lease.permits("a", 7, at(129)));
        assert!(!lease.permits("a", 7, at(130)) && !lease.permits("b", 7, at(101)));
    }

    #[test]
    fn an_older_leader_gets_nothing() {
        let (mut lease, at) = (Lease::after_epoch(7), Duration::from_secs);
        let sequence = lease.heartbeat(at(0));
        lease.renew(&renewal(sequence, 6));
        assert!(
            !lease.permits("a", 6, at(1))
                && !lease.permits("a", 7, at(1))
                && !lease.permits("", 6, at(1))
        );
    }
}
