//! How long `maxUnavailable: Auto` takes over a hundred nodes, in the model's time. `tests/bench auto` prints it.

use noderoll_engine::run::RunState;

use super::Scenario;

const NODES: u64 = 100;
const REBOOT: u64 = 300;
const POD_START: u64 = 10;
/// How many pods a node has room for.
const ROOM: u64 = 20;
/// How many Deployments there are, how many replicas each has, and how many of those its budget lets go.
/// That makes 8 pods for each node.
const WORKLOADS: [(u64, u64, Option<u64>); 5] =
    [(40, 2, Some(1)), (40, 3, Some(1)), (20, 10, Some(1)), (8, 30, Some(3)), (16, 10, None)];

fn cluster(seed: u64) -> Scenario {
    let (mut scenario, mut random) = (Scenario::default(), fastrand::Rng::with_seed(seed));
    scenario.obey(&format!("nodes {NODES}"));
    scenario.obey(&format!("each node has cpu {ROOM}"));
    scenario.obey(&format!("step reboot takes {REBOOT}s"));
    let mut free = Vec::new();
    for (count, replicas, allowed) in WORKLOADS {
        for number in 0..count {
            let mut nodes = Vec::new();
            for _ in 0..replicas {
                if free.is_empty() {
                    free.extend(0..NODES);
                    random.shuffle(&mut free);
                }
                nodes.extend(free.pop().map(|node| format!("n{node}")));
            }
            let name = format!("{}{replicas}-{number}", if allowed.is_some() { "a" } else { "b" });
            let nodes: Vec<_> = nodes.iter().map(String::as_str).collect();
            scenario.deploy("deployment", &name, &nodes, &format!("cpu 1, starts-in {POD_START}"));
            if let Some(allowed) = allowed {
                scenario.set_budget(&name, (replicas - allowed) as usize);
            }
        }
    }
    scenario.obey(&format!("wait {POD_START}s"));
    scenario
}

/// The seconds that it takes, and the most nodes that are out at once.
fn reboot_all(mut scenario: Scenario, max_unavailable: &str) -> (u64, usize) {
    let spec = format!("maxUnavailable: {max_unavailable}, steps: [{{reboot: Always}}]");
    scenario.obey(&format!("apply Rollout a: {spec}"));
    let (began, mut most_out) = (scenario.model.seconds, 0);
    while scenario.coordinator.runs[0].state() == RunState::Running {
        scenario.pass_a_second();
        let snapshot = &scenario.model.snapshot;
        assert!(snapshot.budgets.values().all(|it| it.healthy >= it.needed));
        assert!(snapshot.pods.all().all(|pod| !pod.unschedulable), "a pod has no room");
        most_out = most_out.max(snapshot.nodes.values().filter(|it| it.unschedulable).count());
        scenario.skip_idle_time();
    }
    assert_eq!(scenario.coordinator.runs[0].state(), RunState::Succeeded);
    (scenario.model.seconds - began, most_out)
}

/// No schedule is shorter. The canary goes alone and then at most half at once, which makes three waves. Until the
/// second is back, pods can run only on the third, the canary and the one node that is left over. So the third has most
/// replicas of some Deployment whose budget lets them go only in turn, and its last node waits for that.
fn lower_bound() -> u64 {
    let (count, replicas, _) = WORKLOADS[2];
    let on_third_wave = (count * replicas - 2 * ROOM) / count;
    // One may be down already, and the next goes at once.
    (1 + (NODES - 1).div_ceil(NODES / 2)) * REBOOT + (on_third_wave - 2) * POD_START
}

#[test]
fn auto_is_ten_times_as_fast_as_one_at_a_time_and_near_the_shortest_schedule() {
    let [(auto, most_out), (serial, _)] = ["Auto", "1"].map(|pace| reboot_all(cluster(1), pace));
    let cell = |seconds| format!("{seconds}, ×{:.2}", seconds as f64 / auto as f64);
    println!(
        "\n| Reboot {NODES} simulated nodes | Auto | one at a time | lower bound |\n|---|---|---|---|\n\
         | Simulated seconds | {auto} | {} | {} |\n| Most nodes out at once | {most_out} | 1 | {} |\n",
        cell(serial),
        cell(lower_bound()),
        NODES / 2
    );
    assert!(auto * 10 <= serial && most_out as u64 <= NODES / 2);
    assert!((lower_bound()..=lower_bound() * 6 / 5).contains(&auto));
}
