//! Repair and `power: Cycle`, under partitions, failing fence agents and crashes.

use std::collections::{BTreeMap, BTreeSet};

use noderoll_engine::host::Mark;
use noderoll_engine::job::{AgentWork, Work};
use noderoll_engine::kube::{Node, Taint};
use noderoll_engine::lifecycle::{NodeOperation, Task};
use noderoll_engine::power::PowerAction;
use noderoll_engine::run::{Run, RunState, all_operations};
use noderoll_engine::spec::{Document, Remedy, read};
use noderoll_engine::{HostId, LeaseId, StepId};

use crate::coordinator::Coordinator;
use crate::model::Model;
use crate::{for_each_seed, guarantees};

const MOST_DOWN: usize = 2;

fn set_up(model: &mut Model) {
    let hosts: Vec<_> = model.hosts.keys().map(|it| format!("{it}: {{plug: {it}}}")).collect();
    let file = format!(
        "{{apiVersion: noderoll/v1, kind: Cluster, metadata: {{name: default}}, spec: {{
          power: {{agent: fence_model, timeout: 20s, hosts: {{{}}}}}, repair: {{after: 5s, maxDown: {MOST_DOWN}}}}}}}",
        hosts.join(", ")
    );
    let Document::Cluster(_, spec) = read(&file).unwrap().remove(0) else { unreachable!() };
    model.spec = *spec;
}

fn is_out_of_service(node: &Node) -> bool {
    node.taints.contains(&Taint::of_out_of_service())
}

/// What power must never do, worked out from the model.
#[derive(Default)]
struct Witness {
    jobs: BTreeSet<StepId>,
    /// The boot that each attempt first set out to end.
    cuts: BTreeMap<LeaseId, String>,
    tainted: BTreeSet<HostId>,
}

impl Witness {
    /// One second, with a look at what it began.
    fn watch(&mut self, coordinator: &mut Coordinator, model: &mut Model) {
        coordinator.begin_a_second(model);
        for job in coordinator.running.values().filter(|job| !self.jobs.contains(&job.id)) {
            let (host, is_cut) = (&job.host, matches!(job.work, Work::Power(_, PowerAction::Off)));
            let is_remedy = matches!(
                job.work,
                Work::Agent(_, AgentWork::RestartKubelet | AgentWork::Reboot(_))
            );
            if is_cut {
                let boot_id = &model.hosts[host].facts.boot_id;
                let first = self.cuts.entry(coordinator.leases[host].clone());
                let first = first.or_insert(boot_id.clone());
                assert_eq!(first, boot_id, "{host} is cut again after it has come back");
            }
            if job.id.as_str().starts_with("repair/") && (is_cut || is_remedy) {
                require_repairable(host, model);
            } else if is_cut {
                model.require_drained(host.as_str());
            }
        }
        self.jobs.extend(coordinator.running.keys().cloned());
        coordinator.work(model);

        let tainted = model.snapshot.nodes.values().filter(|node| is_out_of_service(node));
        let tainted: BTreeSet<HostId> = tainted.map(|node| node.name.as_str().into()).collect();
        for host in tainted.difference(&self.tainted) {
            let runs_on = model.power.unseen.contains(host.as_str());
            assert!(!runs_on, "the pods of {host} are moved while they may still run");
        }
        self.tainted = tainted;
        for name in &model.power.cut {
            let answers_for_it = |op: &NodeOperation| match op.outcome() {
                Some(outcome) if op.is_finished() => outcome.reason.contains("may be off"),
                _ => op.tasks().contains(&Task::PowerOn),
            };
            let mut own =
                all_operations(&coordinator.runs).filter(|(_, op)| op.host.as_str() == name);
            assert!(
                own.any(|(_, op)| answers_for_it(op)),
                "{name} is left off, and no one is told"
            );
        }
    }

    /// With no more faults, until every node serves and every run has ended.
    fn see_out(&mut self, coordinator: &mut Coordinator, model: &mut Model) {
        model.faulty = false;
        let is_over = |coordinator: &Coordinator, model: &Model| {
            coordinator.runs.iter().all(|run| !run.is_unfinished() && !run.has_work())
                && model.off.is_empty()
                && model.power.ailments.is_empty()
                && model.power.strays.is_empty()
        };
        for _ in 0..3000 {
            if is_over(coordinator, model) {
                break;
            }
            self.watch(coordinator, model);
        }
        coordinator.run_until(model, is_over);
        let rollouts: Vec<Run> =
            coordinator.runs.iter().filter(|run| !run.meta.is_repair()).cloned().collect();
        assert!(rollouts.iter().all(|run| run.state() == RunState::Succeeded));
        assert!(coordinator.runs.iter().all(|run| !run.has_lease()));
        guarantees::at_the_end(&rollouts, model);
    }
}

fn require_repairable(host: &HostId, model: &Model) {
    let down = model.snapshot.nodes.values().filter(|node| !node.ready).count();
    assert!(!model.snapshot.nodes[host.as_str()].ready, "{host} is repaired while it is Ready");
    assert!(down <= MOST_DOWN, "{host} is repaired while {down} nodes are down");
    assert!(!model.marks.contains(&(host.clone(), Mark::Held)), "{host} is held");
}

/// Up to two hosts fail for good. Partitions, of one host or of many, come and go.
fn weather(witness: &mut Witness, coordinator: &mut Coordinator, model: &mut Model) {
    let names: Vec<_> = model.hosts.keys().map(ToString::to_string).collect();
    let (mut partitioned, mut failures) = (Vec::new(), 0);
    for second in 0..400 {
        // Crashes come so often that a countdown would seldom end without these lulls.
        model.faulty = second % 40 >= 25;
        let name = &names[model.random.usize(..names.len())];
        match model.random.u32(..100) {
            0..3 if failures < MOST_DOWN && !model.off.contains(name) => {
                failures += 1;
                match model.random.usize(..5) {
                    cure @ 0..3 => model.sicken(name, Remedy::ON_THE_HOST[cure]),
                    _ => model.hang(name),
                }
            }
            3 => {
                let size = [1, 1, names.len() / 2][model.random.usize(..3)];
                let hit = names.iter().cycle().skip_while(|it| *it != name).take(size);
                partitioned.extend(hit.filter(|it| !model.off.contains(*it)));
                partitioned.iter().for_each(|name: &&String| model.hang(name));
            }
            4..9 => partitioned.drain(..).for_each(|name| model.reconnect(name)),
            9 => _ = model.marks.insert((name.into(), Mark::Held)),
            10..20 => model.marks.clear(),
            _ => {}
        }
        witness.watch(coordinator, model);
    }
    partitioned.into_iter().for_each(|name| model.reconnect(name));
    model.marks.clear();
}

#[test]
fn repair_keeps_every_guarantee_and_brings_each_host_back() {
    for_each_seed(0..150, 6..=9, |mut model| {
        let (mut witness, mut coordinator) = (Witness::default(), Coordinator::default());
        set_up(&mut model);
        if model.random.u32(..3) == 0 {
            model.found_etcd();
        }
        weather(&mut witness, &mut coordinator, &mut model);
        // With two of three servers down, no guard allows anything.
        if model.etcd.members.keys().filter(|it| is_failing(it, &model)).count() > 1 {
            mend_by_hand(&mut model);
        }
        witness.see_out(&mut coordinator, &mut model);
    });
}

fn is_failing(name: &String, model: &Model) -> bool {
    model.off.contains(name) || model.power.ailments.contains_key(name)
}

fn mend_by_hand(model: &mut Model) {
    for name in model.hosts.keys().map(ToString::to_string).collect::<Vec<_>>() {
        model.reconnect(&name);
        if !model.off.contains(&name) {
            model.treat(&name, Remedy::PowerCycle);
        }
    }
}

#[test]
fn a_rollout_that_cycles_the_power_shares_the_cluster_with_repair() {
    for_each_seed(0..60, 5..=7, |mut model| {
        let (mut witness, mut coordinator) = (Witness::default(), Coordinator::default());
        set_up(&mut model);
        if model.random.u32(..3) == 0 {
            model.found_etcd();
        }
        let spec = "maxUnavailable: 2, steps: [{hook: change}, {power: Cycle}]";
        coordinator.apply("Rollout", "cold", spec, &mut model).unwrap();
        model.limits.insert("cold".into(), 2);
        weather(&mut witness, &mut coordinator, &mut model);
        // Repair leaves alone what fails in a rollout's hands.
        mend_by_hand(&mut model);
        witness.see_out(&mut coordinator, &mut model);
        assert!(model.hosts.values().all(|host| host.facts.boot_id != "first"));
    });
}

#[test]
fn a_crash_at_any_task_of_a_repair_loses_nothing() {
    const TASKS: [Task; 16] = [
        Task::Cordon,
        Task::Remedy(Remedy::RestartKubelet),
        Task::AwaitRecovery(Remedy::RestartKubelet),
        Task::Remedy(Remedy::Reboot),
        Task::AwaitRecovery(Remedy::Reboot),
        Task::CheckPower,
        Task::PowerOff,
        Task::MovePods,
        Task::PowerOn,
        Task::AwaitBoot,
        Task::AwaitRecovery(Remedy::PowerCycle),
        Task::Heartbeat,
        Task::CheckMounts,
        Task::LiftOutOfService,
        Task::Uncordon,
        Task::Release,
    ];
    for_each_seed(0..64, 4..=4, |mut model| {
        let (mut witness, mut coordinator) = (Witness::default(), Coordinator::default());
        let task = TASKS[usize::try_from(model.seed).unwrap() % TASKS.len()];
        set_up(&mut model);
        model.sicken("n1", Remedy::PowerCycle);
        let is_there =
            |it: &Coordinator| it.runs.iter().any(|run| run.operations[0].task() == Some(task));
        while !is_there(&coordinator) {
            if coordinator.runs.iter().any(|run| !run.has_work()) {
                // The task took no time at all, so the host falls sick again for another try.
                coordinator = Coordinator::default();
                model.sicken("n1", Remedy::PowerCycle);
            }
            assert!(model.seconds < 5000, "it never came to {task:?}");
            witness.watch(&mut coordinator, &mut model);
        }
        model.faulty = true;
        coordinator.crash(&mut model);
        model.faulty = false;
        // While no one leads, a person may find the host off, and put it back in service.
        if model.random.bool() {
            (0..20).for_each(|_| model.pass_a_second());
            model.switch_on("n1");
            (0..60).for_each(|_| model.pass_a_second());
            coordinator.crash(&mut model);
        }
        witness.see_out(&mut coordinator, &mut model);
        assert_eq!(coordinator.runs.last().unwrap().state(), RunState::Succeeded);
    });
}
