//! Which nodes would be out together.

use crate::admit::budget::Budget;
use crate::admit::order::Order;
use crate::admit::pace::{self, Pace};
use crate::rollout::{Part, Rollout, Stage, Turn};
use crate::spec::{Checkpoint, Method};
use crate::{NodeName, Span, World};

/// Runs the rollout's own pacing, with every node succeeding at once.
pub(super) fn of(
    mut rollout: Rollout,
    others: &[Rollout],
    world: &World<'_>,
) -> Vec<Vec<NodeName>> {
    let spec = &mut rollout.header.spec;
    (spec.canary.soak, spec.canary.approve) = (Span::ZERO, false);
    spec.batches = spec.batches.map(|_| Checkpoint::default());
    let through_rke = spec.method != Method::InPlace
        && world.clusters.get(&spec.cluster).is_some_and(|view| view.spec.rke.is_some());
    let shared = if spec.method == Method::Add {
        usize::MAX
    } else {
        Budget::of(&spec.cluster, others, world).limit(usize::MAX)
    };

    let mut waves = Vec::new();
    loop {
        let (mut order, mut members) = (Order::of(&rollout), Vec::<(usize, &Turn)>::new());
        let (wave, mut room) = match pace::of(&rollout, world.now) {
            Pace::Open { wave, room } => (
                wave,
                room.min(
                    order
                        .capacity
                        .limit()
                        .min(shared.saturating_add_signed(order.capacity.excess()))
                        .max(1),
                ),
            ),
            Pace::Closed(_) => (0, 0),
        };
        for (place, turn) in
            rollout.turns.iter().enumerate().filter(|(_, turn)| turn.stage == Stage::Queued)
        {
            let goes_with = |(_, first): &(_, &Turn)| {
                first.domain == turn.domain
                    && !first.roles.is_server()
                    && !turn.roles.is_server()
                    && !through_rke
            };
            let has_room = !turn.part.is_paced() || room > 0;
            let must_wait = turn.part == Part::Supply
                && turn.roles.is_server()
                && rollout
                    .turns
                    .iter()
                    .any(|it| it.part == Part::Scrap && it.stage == Stage::Queued);
            if has_room
                && !must_wait
                && members.first().is_none_or(goes_with)
                && order.allows(turn, wave, false).is_ok()
            {
                order.note_start(turn);
                members.push((place, turn));
                room -= usize::from(turn.part.is_paced());
            }
        }
        let (places, names): (Vec<_>, Vec<_>) =
            members.into_iter().map(|(place, turn)| (place, turn.origin.name.clone())).unzip();
        if places.is_empty() {
            return waves;
        }
        for place in places {
            rollout.turns[place].wave = Some(wave);
            rollout.turns[place].end(false, world.now);
        }
        waves.push(names);
    }
}
