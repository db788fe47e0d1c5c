//! How many of its own nodes a rollout wants under way: the canary, then a growing window or batches.

use jiff::Timestamp;

use crate::Wait;
use crate::rollout::{Capacity, Direction, Rollout, Stage, Turn, Verdict};
use crate::spec::Checkpoint;

#[derive(Debug, PartialEq)]
pub enum Pace {
    /// This many more may start, as part of this wave.
    Open {
        wave: u32,
        room: usize,
    },
    Closed(Wait),
}

pub fn of(rollout: &Rollout, now: Timestamp) -> Pace {
    let spec = &rollout.header.spec;
    let count =
        |counted: &dyn Fn(&Turn) -> bool| paced(rollout).filter(|turn| counted(turn)).count();
    let under_way = count(&Turn::is_under_way);
    let done = count(&|turn| {
        turn.verdict() == Some(Verdict::Done)
            || turn.stage == Stage::Active && turn.memory.standing_by_since.is_some()
    });
    let limit = Capacity::of(rollout).window();
    let open = |wave, wanted: usize| match wanted.min(limit).saturating_sub(under_way) {
        0 => Pace::Closed(Wait::Turn),
        room => Pace::Open { wave, room },
    };
    if rollout.header.direction != Direction::Forward {
        return open(1, limit);
    }

    let latest = paced(rollout).filter_map(|turn| turn.wave).max().unwrap_or(0);
    if latest == 0 && spec.canary.count > 0 {
        // A canary that was skipped or quarantined has proved nothing, so another goes in its place.
        if done < spec.canary.count || under_way > 0 {
            return open(0, spec.canary.count.saturating_sub(done));
        }
        let checkpoint = Checkpoint { soak: spec.canary.soak, approve: spec.canary.approve };
        if let Some(wait) = held_at(checkpoint, 0, rollout, now) {
            return Pace::Closed(wait);
        }
    }
    let Some(checkpoint) = spec.batches else {
        // Each node that is done makes room for two, so the window doubles with every round.
        return open(1, done + spec.canary.count.max(1));
    };
    if latest > 0 && under_way > 0 {
        let left_the_batch = count(&|turn| turn.wave == Some(latest) && !turn.is_under_way());
        return open(latest, limit.saturating_sub(left_the_batch));
    }
    match (latest > 0).then(|| held_at(checkpoint, latest, rollout, now)).flatten() {
        Some(wait) => Pace::Closed(wait),
        None => open(latest + 1, limit),
    }
}

fn paced(rollout: &Rollout) -> impl Iterator<Item = &Turn> {
    rollout.turns.iter().filter(|turn| turn.part.is_paced())
}

fn held_at(checkpoint: Checkpoint, wave: u32, rollout: &Rollout, now: Timestamp) -> Option<Wait> {
    let ends = paced(rollout)
        .filter(|turn| turn.wave == Some(wave))
        .filter_map(|turn| turn.memory.standing_by_since.or(turn.ended_at));
    let until = checkpoint.soak.after(ends.max()?);
    let approve = checkpoint.approve && rollout.header.approved < Some(wave);
    if now < until {
        Some(Wait::Soak { wave, until, approve })
    } else {
        approve.then_some(Wait::Approval { wave })
    }
}
