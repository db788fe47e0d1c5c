//! Seeded clusters made of odd workloads, which a rollout must go through with only the rules that they call for.

use noderoll_engine::run::RunState;

use super::Scenario;
use crate::for_each_seed;

/// Well within any timeout, so that a wait for what cannot happen shows.
const MOST_SECONDS_FOR_A_NODE: usize = 200;
/// Of a workload, in one drain, beyond those of the pods that it had there.
const MOST_EXTRA_EVICTIONS: usize = 2;

/// The commands that make each part, with `;` between them. `A` and `B` are two nodes, and `ALL` every node.
const PARTS: [&str; 22] = [
    "deployment web on A A B; budget web minAvailable 2",
    "deployment calico on A: tolerates NoSchedule",
    "deployment cilium on A B: tolerates everything, one-per-node; budget cilium minAvailable 1",
    "deployment typha on ALL: tolerates NoSchedule, port 5473",
    "deployment glued on A: nodeName",
    "deployment metrics-server on A: emptyDir tmp-dir",
    "deployment cache on A B: memory shm, emptyDir spool, safe-to-evict-local-volumes spool",
    "deployment pair on A B: apart",
    "deployment ingress on ALL: one-per-node",
    "deployment zoned on ALL: spread",
    "deployment ledger on B: pinned",
    "deployment crashing on A B: crashing; budget crashing minAvailable 1",
    "deployment shrinking on A A B",
    "deployment doomed on A B",
    "deployment stuck on A: finalizer; kubectl delete pod stuck-1",
    "daemonset logs on ALL",
    "daemonset denied on: refused",
    "daemonset ailing on ALL: crashing",
    "cronjob backup on B: no-retry",
    "custom task on A: runs-once, never-remade",
    "custom helper on B: never-remade",
    "custom kafka on A B: moved-on-request; budget kafka minAvailable 2",
];
const RULES: &str = "{name: shop/glued, skip: true}, {name: shop/crashing, allowDowntime: true}";

#[test]
fn a_rollout_goes_through_any_mix_of_odd_workloads() {
    for_each_seed(0..300, 3..=5, |model| {
        let mut scenario = Scenario::of(model);
        let nodes: Vec<_> = scenario.nodes.keys().map(ToString::to_string).collect();
        let mut random = scenario.model.random.fork();
        for part in PARTS {
            let first = random.usize(..nodes.len());
            let second = (first + random.usize(1..nodes.len())) % nodes.len();
            let places = [
                (" ALL", nodes.join(" ")),
                (" A", nodes[first].clone()),
                (" B", nodes[second].clone()),
            ];
            let part = places
                .iter()
                .fold(part.to_owned(), |it, (mark, at)| it.replace(mark, &format!(" {at}")));
            if random.bool() {
                part.split("; ").for_each(|command| scenario.obey(command));
            }
        }
        let method = ["InPlace, steps: [{reboot: Always}]", "Rejoin"][random.usize(..2)];
        let (pace, at_once) = [("1", 1), ("2", 2), ("Auto", 2)][random.usize(..3)];
        let surge = random.bool();
        scenario.obey(&format!("apply Rollout a: method: {method}, maxUnavailable: {pace}, drain: {{surge: {surge}, workloads: [{RULES}]}}"));
        assert_eq!(scenario.coordinator.runs.len(), 1, "{:#?}", scenario.output);

        let sizes: Vec<_> = scenario.workloads.apps.values().map(|app| app.replicas).collect();
        let [shrinks_at, goes_at, restarts_at] = [(); 3].map(|()| random.usize(..20));
        for second in 0..MOST_SECONDS_FOR_A_NODE * nodes.len() {
            let has = |name| scenario.workloads.apps.contains_key(name);
            let events = [
                (second == shrinks_at && has("shrinking"), "kubectl scale shrinking 1"),
                (second == goes_at && has("doomed"), "kubectl delete doomed"),
                (second == restarts_at, "restart the coordinator"),
            ];
            events.iter().filter(|(is_due, _)| *is_due).for_each(|(_, it)| scenario.obey(it));
            scenario.pass_a_second();
            if scenario.coordinator.runs[0].state() != RunState::Running {
                break;
            }
        }
        scenario.obey("status a");
        assert_eq!(
            scenario.coordinator.runs[0].state(),
            RunState::Succeeded,
            "{:#?}",
            scenario.output
        );
        for (app, size) in scenario.workloads.apps.values().zip(sizes) {
            // The restart has each drain that was under way begin afresh.
            let most = (nodes.len() + at_once) * (size + MOST_EXTRA_EVICTIONS);
            assert!(
                app.replicas == size || ["shrinking", "doomed"].contains(&&*app.owner.name.name),
                "{}",
                app.owner
            );
            assert!(app.evictions <= most, "{} was evicted {} times", app.owner, app.evictions);
        }
        assert!(
            scenario
                .model
                .snapshot
                .nodes
                .values()
                .all(|it| it.is_serving() && it.taints.is_empty())
        );
    });
}
