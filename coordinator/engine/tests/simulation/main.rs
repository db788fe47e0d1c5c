//! Seeded runs of the real engine against a model of a cluster, with faults, checking the guarantees after every tick.
//!
//! A failure names its seed, and `NODEROLL_SEED=N` replays it.

#![cfg(test)]

mod coordinator;
mod guarantees;
mod model;
mod pools;

use noderoll_engine::rollout::State;

use self::coordinator::Coordinator;
use self::model::Model;

const SEEDS: u64 = 200;
/// Of the model's seconds.
const FAULTS_LAST: u32 = 150;

fn for_each_seed(seeds: u64, simulate: fn(Model)) {
    let only = std::env::var("NODEROLL_SEED").ok().map(|seed| seed.parse().unwrap());
    let seeds = only.map_or(0..seeds, |seed| seed..seed + 1);
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| {
        for share in (0..threads).map(|first| seeds.clone().skip(first).step_by(threads)) {
            scope.spawn(move || {
                for seed in share {
                    assert!(
                        std::panic::catch_unwind(|| simulate(Model::new(seed))).is_ok(),
                        "seed {seed} fails"
                    );
                }
            });
        }
    });
}

fn weather_faults(coordinator: &mut Coordinator, model: &mut Model) {
    model.faulty = true;
    (0..FAULTS_LAST).for_each(|_| coordinator.live_a_second(model));
}

#[test]
fn the_guarantees_hold_through_crashes_failures_and_meddling() {
    for_each_seed(SEEDS, |mut model| {
        let mut coordinator = Coordinator::default();
        for name in &["first", "second"][..model.random.usize(1..=2)] {
            let random = &mut model.random;
            let method = ["InPlace", "Rejoin"][random.usize(..2)];
            let limit = ["1", "2", "3", "50%"][random.usize(..4)];
            let pace = ["canary: {count: 0}", "canary: {soak: 5s}", "batches: {soak: 3s}"]
                [random.usize(..3)];
            let spec = format!(
                "method: {method}, maxUnavailable: {limit}, {pace}, steps: [{{hook: change}}, {{reboot: Always}}]"
            );
            coordinator.apply("Rollout", name, &spec, &mut model).unwrap();
        }
        weather_faults(&mut coordinator, &mut model);
        coordinator.run_until(&mut model, |it, _| {
            it.rollouts.iter().all(|rollout| rollout.state() == State::Succeeded)
        });
        guarantees::at_the_end(&coordinator.rollouts, &model);
    });
}
