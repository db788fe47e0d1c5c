//! Pools: capacity holds, no machine is leaked, and auto-replace spares what it should.

use std::ops::RangeInclusive;

use noderoll_engine::HumanDuration;
use noderoll_engine::draft::{Intent, PoolCommand};
use noderoll_engine::job::{Report, Reports, Work};
use noderoll_engine::kube::Node;
use noderoll_engine::reconcile::reconcile;
use noderoll_engine::registry::MachineStatus;
use noderoll_engine::run::{Run, RunState};

use crate::coordinator::Coordinator;
use crate::model::Model;
use crate::{for_each_seed, weather_faults};

const SEEDS: u64 = 100;
const NODES: RangeInclusive<usize> = 3..=8;
const SPARES: usize = 12;

/// The pool `p`, from the template `v1`. Its driver makes machines or lends them, as the seed has it.
fn with_a_pool(count: usize, more: &str, model: &mut Model) -> Coordinator {
    let (mut coordinator, driver) =
        (Coordinator::default(), ["inventory", "vms"][model.random.usize(..2)]);
    (0..SPARES).for_each(|number| model.boot(&format!("s{number}").into(), &format!("s{number}")));
    coordinator.apply("NodeDriver", "vms", "program: /vms", model).unwrap();
    for version in ["v1", "v2"] {
        coordinator
            .apply(
                "NodeTemplate",
                version,
                &format!("driver: {driver}, labels: {{version: {version}}}"),
                model,
            )
            .unwrap();
    }
    coordinator
        .apply("NodePool", "p", &format!("template: v1, count: {count}, {more}"), model)
        .unwrap();
    settle(&mut coordinator, "v1", count, model);
    model.fewest_in_service = Some(count);
    coordinator
}

fn in_service<'a>(model: &'a Model, version: &str) -> Vec<&'a str> {
    let nodes = model.snapshot.nodes.values().filter(|node| node.is_serving());
    nodes
        .filter(|node| node.labels.get("version").is_some_and(|it| it.starts_with(version)))
        .map(|node| node.name.as_str())
        .collect()
}

/// Until the pool is `count` nodes of `version`, and nothing else is left of it.
fn settle(coordinator: &mut Coordinator, version: &str, count: usize, model: &mut Model) {
    coordinator.run_until(model, |it, model| {
        !it.runs.iter().any(Run::is_unfinished) && in_service(model, version).len() == count
    });
    let nodes = model.snapshot.nodes.values().filter(|node| !node.name.as_str().starts_with('n'));
    assert!(nodes.clone().all(|node| node.taints.is_empty()), "{:#?}", model.snapshot.nodes);
    assert_eq!(
        (
            nodes.count(),
            model.registry.machines.keys().filter(|host| !model.registry.is_revoked(host)).count()
        ),
        (count, count)
    );
    assert!(
        model.registry.machines.values().all(|machine| machine.status != MachineStatus::Retiring)
    );
    let mut made = model.hosts.keys().filter(|host| host.as_str().starts_with("h-"));
    assert!(made.all(|host| model.registry.machines.contains_key(host)), "a machine is leaked");
}

/// Starts a change, and gives the version of the nodes that it should end with.
fn change(coordinator: &mut Coordinator, count: usize, model: &mut Model) -> &'static str {
    let pace = [
        "rollout: {maxSurge: 1}",
        "rollout: {maxSurge: 2}",
        "blueGreen: {soak: 9s}",
        "blueGreen: {batchSize: 2, soak: 0s}",
    ][model.random.usize(..4)];
    let (kind, name, spec, version) = match model.random.usize(..3) {
        0 => ("NodePool", "p", format!("template: v2, count: {count}, {pace}"), "v2"),
        1 => ("NodePool", "q", format!("template: v2, count: {count}, replaces: p, {pace}"), "v2"),
        _ => (
            "Rollout",
            "r",
            format!("nodes: {{pool: p}}, method: Rejoin, maxSurge: {}", model.random.usize(1..3)),
            "v1",
        ),
    };
    coordinator.apply(kind, name, &spec, model).map(|()| version).unwrap()
}

#[test]
fn a_migration_or_a_surge_never_has_fewer_nodes_in_service() {
    for_each_seed(0..SEEDS, NODES, |mut model| {
        let count = model.random.usize(1..=4);
        let mut coordinator = with_a_pool(count, "", &mut model);
        let version = change(&mut coordinator, count, &mut model);
        coordinator.run_until(&mut model, |it, _| !it.runs.iter().any(Run::is_unfinished));
        assert_eq!(model.fewest_in_service, Some(count));
        settle(&mut coordinator, version, count, &mut model);
    });
}

#[test]
fn no_machine_is_leaked_through_crashes_and_failures() {
    for_each_seed(0..SEEDS, NODES, |mut model| {
        let count = model.random.usize(1..=4);
        let mut coordinator = with_a_pool(count, "", &mut model);
        let version = change(&mut coordinator, count, &mut model);
        weather_faults(&mut coordinator, &mut model);
        settle(&mut coordinator, version, count, &mut model);

        let pool = model.registry.pools.keys().next().unwrap().clone();
        coordinator.propose(&[Intent::Pool(pool, PoolCommand::Delete)], &mut model).unwrap();
        weather_faults(&mut coordinator, &mut model);
        settle(&mut coordinator, version, 0, &mut model);
        assert!(model.registry.pools.is_empty());
    });
}

#[test]
fn a_rollback_during_the_soak_ends_with_the_old_nodes() {
    for_each_seed(0..SEEDS, NODES, |mut model| {
        let (count, name) = (model.random.usize(1..=4), ["p", "q"][model.random.usize(..2)]);
        let mut coordinator = with_a_pool(count, "", &mut model);
        let old = in_service(&model, "v1").join(" ");
        let spec = format!("template: v2, count: {count}, replaces: p, blueGreen: {{soak: 9h}}");
        coordinator.apply("NodePool", name, &spec, &mut model).unwrap();
        let drained = model.random.usize(1..=count);
        coordinator
            .run_until(&mut model, |_, model| in_service(model, "v1").len() <= count - drained);
        coordinator
            .propose(&[Intent::Pool(name.into(), PoolCommand::RollBack)], &mut model)
            .unwrap();
        settle(&mut coordinator, "v1", count, &mut model);
        assert_eq!(
            (in_service(&model, "v1").join(" "), model.fewest_in_service),
            (old, Some(count))
        );
        assert!(
            model
                .registry
                .pools
                .iter()
                .map(|(name, pool)| (name.as_str(), pool.spec.template.as_str()))
                .eq([("p", "v1")])
        );
    });
}

#[test]
fn only_a_lone_node_that_stays_dead_is_replaced() {
    for_each_seed(0..SEEDS, NODES, |mut model| {
        let mut coordinator = with_a_pool(4, "autoReplace: {after: 30s, maxDown: 1}", &mut model);
        let old: Vec<_> = in_service(&model, "v1").into_iter().map(str::to_owned).collect();
        let mut outage = |nodes: &[String], seconds, model: &mut Model| {
            model.off = nodes.iter().cloned().collect();
            (0..seconds).for_each(|_| coordinator.live_a_second(model));
            coordinator.runs.len() > 1
        };
        assert!(
            !outage(&old[..1], 5, &mut model) && !outage(&[], 60, &mut model),
            "it came back in time"
        );
        assert!(!outage(&old[..2], 200, &mut model), "two failed together");
        assert!(
            !outage(&old[..1], 29, &mut model),
            "its countdown began before the other was back"
        );
        let held = model.host(&old[0]).id.clone();
        model.marks.insert((held, noderoll_engine::host::Mark::Held));
        assert!(!outage(&old[..1], 99, &mut model), "it is held");
        model.marks.clear();
        assert!(outage(&old[..1], 1, &mut model));
        weather_faults(&mut coordinator, &mut model);
        settle(&mut coordinator, "v1", 4, &mut model);

        // If it could not be deleted, it returns, or a person has the driver try again.
        let revoked =
            model.registry.machines.values().find(|machine| machine.name.as_str() == old[0]);
        if revoked.is_some_and(|it| it.has_driver)
            && (model.random.bool() || model.hosts.values().all(|it| it.facts.hostname != old[0]))
        {
            let order = PoolCommand::DeleteMachines(vec![old[0].clone()], Vec::new());
            coordinator.propose(&[Intent::Pool("p".into(), order)], &mut model).unwrap();
        } else {
            model.off.clear();
        }
        coordinator.run_until(&mut model, |_, model| model.registry.machines.len() == 4);
        assert!(model.hosts.values().all(|host| host.facts.hostname != old[0]));
    });
}

#[test]
fn a_node_that_is_due_is_spared_by_what_has_changed_since() {
    let closed = "rollout: {windows: [{start: '22:00', end: '23:00', timeZone: UTC}]}";
    let changes: [fn(&mut Model, &[String]); 3] = [
        |model, nodes| model.snapshot.nodes.get_mut(nodes[0].as_str()).unwrap().ready = true,
        |model, nodes| model.snapshot.nodes.get_mut(nodes[1].as_str()).unwrap().unreachable = true,
        |model, _| {
            model.registry.pools.get_mut("p").unwrap().spec.auto_replace.after = HumanDuration::ZERO
        },
    ];
    for change in changes {
        let mut model = Model::new(0, NODES);
        let mut coordinator = with_a_pool(3, "", &mut model);
        let nodes: Vec<_> = in_service(&model, "v1").into_iter().map(str::to_owned).collect();
        let spec =
            format!("template: v1, count: 3, autoReplace: {{after: 1s, maxDown: 1}}, {closed}");
        coordinator.apply("NodePool", "p", &spec, &mut model).unwrap();
        model.off.insert(nodes[0].clone());
        coordinator.run_until(&mut model, |it, _| it.runs.len() == 2);

        change(&mut model, &nodes);
        model.now = HumanDuration::minutes(22 * 60).after(model.now);
        let effects = reconcile(&mut coordinator.runs, &model.observed(), &Default::default());
        let jobs: Vec<_> = effects.standing.jobs().cloned().collect();
        assert_eq!(
            (jobs, coordinator.runs.len(), coordinator.runs[1].state()),
            (vec![], 2, RunState::Succeeded)
        );
    }
}

#[test]
fn a_migration_goes_on_past_a_skipped_machine_and_a_quarantined_one_is_made_up_for() {
    let mut model = Model::new(0, NODES);
    let mut coordinator = with_a_pool(3, "", &mut model);
    coordinator.apply("NodePool", "p", "template: v2, count: 3", &mut model).unwrap();
    let skipped = coordinator.runs[1].operations[0].from.name.clone();
    coordinator.steer(1, |run| run.skip(skipped.as_str(), &model.observed()).unwrap());
    coordinator.run_until(&mut model, |_, model| {
        model.registry.machines.len() == 3 && in_service(model, "v2").len() == 2
    });

    let old = in_service(&model, "v1")[0].to_owned();
    coordinator.steer(1, |run| run.skip(&old, &model.observed()).unwrap());
    let node = model.snapshot.nodes.get_mut(old.as_str()).unwrap();
    node.unschedulable = true;
    node.labels.insert("noderoll/upgrade-status".into(), "Quarantined".into());
    coordinator.run_until(&mut model, |_, model| in_service(model, "v2").len() == 3);
}

#[test]
fn a_node_with_a_volume_and_a_server_are_spared_unless_allowed() {
    let reasons: [fn(&mut Node); 2] = [
        |node| node.volumes_attached = ["disk".to_owned()].into_iter().collect(),
        |node| drop(node.labels.insert("node-role.kubernetes.io/etcd".into(), String::new())),
    ];
    for (allowance, reason) in ["allowVolumes", "allowServers"].into_iter().zip(reasons) {
        let mut model = Model::new(0, NODES);
        let mut coordinator = with_a_pool(1, "autoReplace: {after: 1s}", &mut model);
        let node = in_service(&model, "v1")[0].to_owned();
        reason(model.snapshot.nodes.get_mut(node.as_str()).unwrap());
        model.off.insert(node);
        (0..60).for_each(|_| coordinator.live_a_second(&mut model));
        assert_eq!(coordinator.runs.len(), 1);
        let spec = format!("template: v1, count: 1, autoReplace: {{after: 1s, {allowance}: true}}");
        coordinator.apply("NodePool", "p", &spec, &mut model).unwrap();
        coordinator.live_a_second(&mut model);
        assert_eq!(coordinator.runs.len(), 2);
    }
}

#[test]
fn a_pool_that_fills_up_tries_a_failing_driver_only_so_often() {
    let mut model = Model::new(0, NODES);
    let mut coordinator = Coordinator::default();
    coordinator.apply("NodeDriver", "vms", "program: /vms", &mut model).unwrap();
    coordinator.apply("NodeTemplate", "v1", "driver: vms", &mut model).unwrap();
    coordinator
        .apply("NodePool", "p", "template: v1, count: 0, autoReplace: {maxAttempts: 4}", &mut model)
        .unwrap();
    model.registry.scale(&"p".into(), 1).unwrap();
    let (mut reports, mut attempts) = (Reports::new(), 0);
    for _ in 0..200 {
        model.now = HumanDuration::minutes(1).after(model.now);
        let effects = reconcile(&mut coordinator.runs, &model.observed(), &reports);
        for job in effects.standing.jobs().cloned() {
            let is_creation = matches!(job.work, Work::Provision(_));
            attempts += usize::from(is_creation);
            reports.insert(
                job.id,
                if is_creation { Report::failed("no room") } else { Report::Succeeded },
            );
        }
    }
    assert_eq!(
        (attempts, coordinator.runs.len(), coordinator.runs[0].state()),
        (4, 1, RunState::Halted)
    );
}

#[test]
fn new_labels_and_taints_reach_existing_nodes_only_when_asked() {
    let mut model = Model::new(0, NODES);
    let mut coordinator = with_a_pool(1, "", &mut model);
    let (node, driver) = (
        in_service(&model, "v1")[0].to_owned(),
        model.registry.templates["v1"].spec.driver.clone(),
    );
    let taint = "taints: [{key: gpu, effect: NoSchedule}]";
    coordinator
        .apply(
            "NodeTemplate",
            "v1",
            &format!("driver: {driver}, labels: {{version: v1b}}"),
            &mut model,
        )
        .unwrap();
    for (more, label, taints) in [
        (taint.to_owned(), "v1", 0),
        (format!("{taint}, updateExisting: true"), "v1b", 1),
        ("updateExisting: true".into(), "v1b", 0),
    ] {
        coordinator
            .apply("NodePool", "p", &format!("template: v1, count: 1, {more}"), &mut model)
            .unwrap();
        coordinator.run_until(&mut model, |_, _| true);
        let node = &model.snapshot.nodes[node.as_str()];
        assert_eq!((node.labels["version"].as_str(), node.taints.len()), (label, taints));
    }
}
