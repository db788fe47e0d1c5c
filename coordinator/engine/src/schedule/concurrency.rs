//! How many of its own nodes a run wants under way: the canary, and then a growing window or batches.

use jiff::Timestamp;

use super::Census;
use crate::Wait;
use crate::lifecycle::{Direction, NodeOperation};
use crate::run::Run;
use crate::spec::WavePause;

#[derive(Debug, PartialEq)]
pub(crate) enum Concurrency {
    /// This many more may start, as part of this wave.
    Open {
        wave: u32,
        room: usize,
    },
    Closed(Wait),
}

impl Concurrency {
    pub fn of(run: &Run, census: &Census, now: Timestamp) -> Self {
        let (spec, limit) = (&run.meta.spec, census.capacity(run).window());
        let Census { under_way, done, latest_wave: latest, .. } = *census;
        let open = |wave, wanted: usize| {
            let mut open = Self::Open { wave, room: wanted.min(limit) };
            open.take(under_way);
            open
        };
        if run.meta.direction != Direction::Forward {
            return open(1, limit);
        }
        if latest == 0 && spec.canary.count > 0 {
            // A canary that was skipped or quarantined has proved nothing, so another goes in its place.
            if done < spec.canary.count || under_way > 0 {
                return open(0, spec.canary.count.saturating_sub(done));
            }
            let pause = WavePause { soak: spec.canary.soak, approve: spec.canary.approve };
            if let Some(wait) = wait_after(0, pause, run, now) {
                return Self::Closed(wait);
            }
        }
        match spec.batches {
            None if spec.paces_itself() => open(1, limit),
            // Each node that is done makes room for two, so the window doubles with every round.
            None => open(1, done + spec.canary.count.max(1)),
            Some(_) if latest == 0 => open(1, limit),
            Some(_) if under_way > 0 => {
                let over = paced(run).filter(|op| op.wave == Some(latest) && !op.is_under_way());
                open(latest, limit.saturating_sub(over.count()))
            }
            Some(pause) => wait_after(latest, pause, run, now)
                .map_or_else(|| open(latest + 1, limit), Self::Closed),
        }
    }

    pub fn take(&mut self, count: usize) {
        match self {
            Self::Open { room, .. } if *room > count => *room -= count,
            Self::Open { .. } => *self = Self::Closed(Wait::Queue),
            Self::Closed(_) => {}
        }
    }
}

fn paced(run: &Run) -> impl Iterator<Item = &NodeOperation> {
    run.operations.iter().filter(|op| op.action.is_paced())
}

fn wait_after(wave: u32, pause: WavePause, run: &Run, now: Timestamp) -> Option<Wait> {
    let members = paced(run).filter(|op| op.wave == Some(wave));
    let until =
        pause.soak.after(members.filter_map(|op| op.soaking_since.or(op.finished_at())).max()?);
    let approve = pause.approve && run.meta.approved < Some(wave);
    if now < until {
        Some(Wait::Soak { wave, until, approve })
    } else {
        approve.then_some(Wait::Approval { wave })
    }
}
