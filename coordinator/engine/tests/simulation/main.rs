//! Seeded runs of the real engine against a model of a cluster, with faults, checking the guarantees after every pass.
//!
//! A failure names its seed, and `NODEROLL_SEED=N` replays it.

#![cfg(test)]

mod callers;
mod coordinator;
mod etcd;
mod guarantees;
mod model;
mod pools;
mod power;
mod repairs;
mod scenarios;

use std::ops::{Range, RangeInclusive};

use noderoll_engine::HumanDuration;
use noderoll_engine::kube::Node;
use noderoll_engine::lifecycle::Control;
use noderoll_engine::reconcile::reconcile;
use noderoll_engine::run::{Run, RunState};

use self::coordinator::Coordinator;
use self::model::Model;

const SMALL: RangeInclusive<usize> = 3..=12;
/// Of the model's seconds.
const FAULTS_LAST: u32 = 150;

fn for_each_seed(seeds: Range<u64>, nodes: RangeInclusive<usize>, simulate: fn(Model)) {
    let only = std::env::var("NODEROLL_SEED").ok().map(|seed| seed.parse().unwrap());
    let (seeds, nodes) = (only.map_or(seeds, |seed| seed..seed + 1), &nodes);
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| {
        for share in (0..threads).map(|first| seeds.clone().skip(first).step_by(threads)) {
            scope.spawn(move || {
                let fails = |seed: &u64| {
                    std::panic::catch_unwind(|| simulate(Model::new(*seed, nodes.clone()))).is_err()
                };
                let failed: Vec<_> = share.filter(fails).take(5).collect();
                assert!(failed.is_empty(), "the seeds {failed:?} fail");
            });
        }
    });
}

fn weather_faults(coordinator: &mut Coordinator, model: &mut Model) {
    model.faulty = true;
    (0..FAULTS_LAST).for_each(|_| coordinator.live_a_second(model));
}

/// One or two, each over every node.
fn start_rollouts(coordinator: &mut Coordinator, model: &mut Model) {
    let nodes = model.hosts.len();
    for name in &["first", "second"][..model.random.usize(1..=2)] {
        let random = &mut model.random;
        let method = ["InPlace", "Rejoin"][random.usize(..2)];
        let limits = [
            ("1", 1),
            ("2", 2),
            ("3", 3),
            ("34%", nodes * 34 / 100),
            ("50%", nodes / 2),
            ("Auto", nodes / 2),
        ];
        let (written, limit) =
            limits[random.usize(if SMALL.contains(&nodes) { 0..6 } else { 3..6 })];
        let pace =
            ["canary: {count: 0}", "canary: {soak: 5s}", "batches: {soak: 3s}"][random.usize(..3)];
        let prepare = ["", "prepare: [{hook: fetch}],"][random.usize(..2)];
        let spec = format!(
            "method: {method}, maxUnavailable: {written}, {pace}, {prepare} steps: [{{hook: change}}, {{reboot: Always}}]"
        );
        coordinator.apply("Rollout", name, &spec, model).unwrap();
        model.limits.insert((*name).into(), limit);
    }
}

fn finish(coordinator: &mut Coordinator, model: &mut Model) {
    let is_done = |run: &Run| {
        if run.meta.request().is_some() {
            !run.has_work()
        } else {
            run.state() == RunState::Succeeded
        }
    };
    coordinator
        .run_until(model, |it, model| it.runs.iter().all(is_done) && model.requests.is_empty());
    guarantees::at_the_end(&coordinator.runs, model);
}

fn everything_at_once(mut model: Model) {
    let mut coordinator = Coordinator::default();
    if model.random.u32(..3) == 0 {
        model.found_etcd();
    }
    start_rollouts(&mut coordinator, &mut model);
    model.hire_callers();
    weather_faults(&mut coordinator, &mut model);
    finish(&mut coordinator, &mut model);
}

#[test]
fn the_guarantees_hold_through_crashes_failures_and_meddling() {
    for_each_seed(0..300, SMALL, everything_at_once);
}

#[test]
#[ignore = "takes a minute or two"]
fn they_hold_for_ten_thousand_seeds() {
    for_each_seed(0..10_000, SMALL, everything_at_once);
}

#[test]
#[ignore = "takes a minute or two"]
fn they_hold_for_five_hundred_nodes() {
    for_each_seed(0..20, 500..=500, everything_at_once);
}

#[test]
fn a_follow_up_only_does_early_what_the_next_pass_would_do() {
    for_each_seed(0..40, SMALL, |mut model| {
        let (mut coordinator, mut moved) = (Coordinator::default(), 0);
        start_rollouts(&mut coordinator, &mut model);
        model.faulty = true;
        for _ in 0..FAULTS_LAST {
            coordinator.begin_a_second(&mut model);
            coordinator.work(&mut model);
            let plain = coordinator.runs.clone();
            coordinator.follow_up(&mut model);
            moved += usize::from(plain != coordinator.runs);
            let [plain, early] = [plain, coordinator.runs.clone()].map(|mut runs| {
                let standing =
                    reconcile(&mut runs, &model.observed(), &coordinator.reports).standing;
                (runs, standing.jobs().cloned().collect::<Vec<_>>(), standing.waits)
            });
            assert_eq!(plain, early);
        }
        assert!(moved > 0);
    });
}

#[test]
fn a_large_wave_starts_over_several_passes_that_follow_by_themselves() {
    for_each_seed(0..2, 100..=100, |mut model| {
        let mut coordinator = Coordinator::default();
        let spec = "maxUnavailable: 70, canary: {count: 0}, batches: {}, steps: [{hook: change}]";
        coordinator.apply("Rollout", "r", spec, &mut model).unwrap();
        model.limits.insert("r".into(), 70);
        let started = [(); 4].map(|()| {
            coordinator.reconcile(&mut model);
            let in_first_wave =
                coordinator.runs[0].active_operations().filter(|op| op.wave == Some(1));
            (in_first_wave.count(), coordinator.wake_at == Some(model.now))
        });
        assert_eq!(started, [(32, true), (64, true), (70, false), (70, false)]);
    });
}

#[test]
fn a_member_that_dies_while_the_coordinator_is_down_holds_back_a_step_that_was_passed() {
    for_each_seed(0..40, SMALL, |mut model| {
        let mut coordinator = Coordinator::default();
        model.found_etcd();
        coordinator
            .apply("Rollout", "r", "nodes: {names: [n0]}, steps: [{hook: change}]", &mut model)
            .unwrap();
        while !coordinator.runs[0].has_changed_a_host() {
            assert!(model.seconds < 100);
            coordinator.live_a_second(&mut model);
        }
        let runs = model.hook_runs.len();

        model.installation("n1").running = false;
        (0..10).for_each(|_| model.pass_a_second());
        coordinator.crash(&mut model);
        (0..30).for_each(|_| coordinator.live_a_second(&mut model));
        assert_eq!(model.hook_runs.len(), runs);

        model.installation("n1").running = true;
        coordinator.run_until(&mut model, |it, _| it.runs[0].state() == RunState::Succeeded);
    });
}

#[test]
fn after_a_restart_a_node_keeps_its_place_while_its_agent_may_be_on_its_way_back() {
    for_each_seed(0..20, 5..=5, |mut model| {
        let (mut coordinator, returns) = (Coordinator::default(), model.random.bool());
        let spec = "maxUnavailable: 2, steps: [{hook: change}]";
        coordinator.apply("Rollout", "r", spec, &mut model).unwrap();
        model.now = HumanDuration::minutes(5).after(model.now);
        coordinator.crash(&mut model);
        let mut begun_after = |seconds, is_connected| {
            for _ in 0..seconds {
                model.pass_a_second();
                model.hosts.get_mut("n0").unwrap().connected = is_connected;
                coordinator.reconcile(&mut model);
            }
            let begun = coordinator.runs[0].active_operations();
            begun.map(|op| op.host.to_string()).collect::<Vec<_>>()
        };
        assert!(begun_after(13, false).is_empty());
        assert_eq!(begun_after(4, returns), [if returns { "n0" } else { "n1" }]);
    });
}

#[test]
fn a_replacement_ends_with_the_new_host_in_the_old_ones_place() {
    for_each_seed(0..200, SMALL, |mut model| {
        let mut coordinator = Coordinator::default();
        model.boot(&"spare".into(), "spare");
        model.racks.insert("spare".into(), "n0".into());
        coordinator
            .apply(
                "Rollout",
                "swap",
                "method: Replace, overrides: {n0: {replacement: spare}}",
                &mut model,
            )
            .unwrap();
        model.limits.insert("swap".into(), 1);
        weather_faults(&mut coordinator, &mut model);
        coordinator.run_until(&mut model, |it, model| {
            it.runs[0].state() == RunState::Succeeded && model.snapshot.nodes["spare"].is_serving()
        });
        assert!(!model.snapshot.nodes.contains_key("n0"));
    });
}

#[test]
fn a_coordinator_restored_from_an_old_backup_runs_no_hook_again() {
    for_each_seed(0..500, SMALL, |mut model| {
        let mut coordinator = Coordinator::default();
        start_rollouts(&mut coordinator, &mut model);
        let live = |coordinator: &mut Coordinator, model: &mut Model| {
            (0..model.random.u32(..100)).for_each(|_| coordinator.live_a_second(model))
        };
        live(&mut coordinator, &mut model);
        let backup = coordinator.runs.clone();
        live(&mut coordinator, &mut model);
        coordinator.restore(backup, &mut model);
        finish(&mut coordinator, &mut model);
        assert!(model.hook_runs.values().all(|runs| runs.len() == 1), "{:?}", model.hook_runs);
    });
}

#[test]
fn pods_are_steered_from_the_nodes_to_come_only_while_the_rollout_moves() {
    for_each_seed(0..40, 5..=5, |mut model| {
        let (mut coordinator, steers) = (Coordinator::default(), model.random.bool());
        let spec = format!("steps: [{{hook: change}}], drain: {{steerPods: {steers}}}");
        coordinator.apply("Rollout", "r", &spec, &mut model).unwrap();
        let mut shunned_after_a_while = |coordinator: &mut Coordinator| {
            // Its agent is away, so the first node is under way for as long as we like.
            while !coordinator.runs[0].has_changed_a_host() {
                assert!(model.seconds < 100);
                coordinator.live_a_second(&mut model);
            }
            model.off.insert("n0".into());
            (0..30).for_each(|_| coordinator.live_a_second(&mut model));
            let is_shunned =
                |node: &&Node| node.taints.iter().any(|it| it.key == "noderoll/upcoming");
            let nodes = model.snapshot.nodes.values().filter(is_shunned);
            nodes.map(|node| node.name.to_string()).collect::<Vec<_>>()
        };
        let to_come = if steers { &["n1", "n2", "n3", "n4"][..] } else { &[] };
        assert_eq!(shunned_after_a_while(&mut coordinator), to_come);
        coordinator.steer(0, |run| run.meta.control = Control::Paused);
        assert!(shunned_after_a_while(&mut coordinator).is_empty());
    });
}
