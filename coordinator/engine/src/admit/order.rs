//! Which kinds of host go before which: a worker as the canary, the servers, the other workers, and our own host.

use crate::rollout::{Capacity, Direction, Rollout, Stage, Turn, Verdict};
use crate::{HostId, Wait};

pub struct Order<'a> {
    rollout: &'a Rollout,
    /// The lowest rank that has yet to end: while the canary is wanted, and afterwards.
    lowest: [Option<u8>; 2],
    /// Replacements of which one half has begun, and the other has not ended.
    open_pairs: usize,
    pub capacity: Capacity<'a>,
}

impl<'a> Order<'a> {
    pub fn of(rollout: &'a Rollout) -> Self {
        let open = || {
            rollout.turns.iter().filter(|turn| turn.stage != Stage::Ended && turn.part.is_paced())
        };
        let lowest =
            [true, false].map(|canary| open().map(|turn| rank(rollout, turn, canary)).min());
        let has_begun =
            |host: &HostId| partner(rollout, host).is_some_and(|first| first.wave.is_some());
        let open_pairs = open().filter(|turn| turn.after.as_ref().is_some_and(has_begun)).count();
        Self { rollout, lowest, open_pairs, capacity: Capacity::of(rollout) }
    }

    /// A worker that is `ailing` may hold the slot that a server waits for, and so need not wait for the servers.
    pub fn allows(&self, turn: &Turn, wave: u32, ailing: bool) -> Result<(), Wait> {
        self.capacity.allows(turn, ailing)?;
        if !turn.part.is_paced() {
            return Ok(());
        }
        let (header, canary) = (&self.rollout.header, wave == 0);
        if let Some(first) = turn.after.as_ref().and_then(|host| partner(self.rollout, host)) {
            return match first.verdict().filter(|_| first.stage == Stage::Ended) {
                Some(Verdict::Done) => Ok(()),
                ended => Err(Wait::Partner {
                    node: first.origin.name.clone(),
                    stopped_short: ended.is_some(),
                }),
            };
        }
        let may_jump =
            ailing && !turn.roles.is_server() && header.spec.kubernetes_version.is_none();
        let is_next = Some(rank(self.rollout, turn, canary)) == self.lowest[usize::from(!canary)];
        let most_pairs = if turn.roles.is_server() { 1 } else { self.capacity.window() };
        let unordered = turn.wave.is_some() || header.direction != Direction::Forward;
        if unordered || (is_next || may_jump) && self.open_pairs < most_pairs {
            Ok(())
        } else {
            Err(Wait::Turn)
        }
    }

    pub fn note_start(&mut self, turn: &Turn) {
        self.capacity.note_start(turn);
        let leads = |other: &Turn| other.after.as_ref() == Some(&turn.host);
        self.open_pairs += usize::from(turn.wave.is_none() && self.rollout.turns.iter().any(leads));
    }
}

fn partner<'a>(rollout: &'a Rollout, host: &HostId) -> Option<&'a Turn> {
    rollout.turns.iter().find(|turn| turn.host == *host)
}

fn rank(rollout: &Rollout, turn: &Turn, canary: bool) -> u8 {
    turn.rank(rollout.header.spec.kubernetes_version.is_some(), canary)
}

impl Turn {
    /// With a new version the servers must all go first, even the one that the coordinator runs on.
    pub(crate) fn rank(&self, upgrades: bool, canary: bool) -> u8 {
        match (self.roles.is_server(), self.hosts_coordinator) {
            (false, false) if canary && !upgrades => 0,
            (true, false) => 1,
            (true, true) if upgrades => 2,
            (false, false) => 3,
            (_, true) => 4,
        }
    }
}
