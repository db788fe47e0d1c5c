//! Where evicted pods go, and what `status` makes of the time left.

use std::collections::BTreeSet;

use anyhow::Result;
use noderoll_tests::{UNTIL_RELEASED, Workload, rollout};
use serde_json::json;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn evicted_pods_go_to_a_node_that_is_done_and_status_says_what_is_left() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, [w1, w2, w3]) =
            (&fleet.cluster, &fleet.coordinator, [0, 1, 2].map(|place| &fleet.workers[place]));
        let theirs = json!({"key": "disk", "effect": "PreferNoSchedule", "timeAdded": "2026-01-01T00:00:00Z"});
        let set_taints = |taints| cluster.kubectl(&["patch", "node", "w3", "-p", &json!({"spec": {"taints": taints}}).to_string()]);
        // It tolerates that taint, so only ours can keep it from spreading over both other workers.
        let crowd = Workload::deployment("crowd").replicas(4).pod("tolerations", json!([{"key": "disk", "operator": "Exists"}]));
        let crowd = crowd.start_on(cluster, "w2")?;
        set_taints(json!([theirs]))?;
        fleet.install_hook("held", UNTIL_RELEASED)?;
        coordinator.begin(&rollout("steer", &["nodes: {names: [w1, w2, w3]}", "steps: [{hook: held}]", "drain: {steerPods: true}"]))?;
        let seconds_left = || anyhow::Ok(coordinator.expect(0, "status steer -o json")?.json()?["secondsLeft"].as_u64());

        w1.wait_runs("held", 1)?;
        let both = json!([theirs, {"key": "noderoll/upcoming", "effect": "PreferNoSchedule"}]);
        cluster.wait(&["node", "w3"], "to be shunned", |node| node["spec"]["taints"] == both)?;
        assert_eq!(seconds_left()?, None);

        w1.write("/root/go", "")?;
        w2.wait_runs("held", 1)?;
        assert_eq!(cluster.nodes_of("crowd")?, ["w1"; 4]);
        assert!(seconds_left()?.is_some());
        coordinator.expect(0, "status steer")?.mentions("1/3 nodes done, about ")?;

        [w2, w3].iter().try_for_each(|host| host.write("/root/go", ""))?;
        coordinator.expect(0, "watch steer")?;
        assert_eq!((seconds_left()?, &cluster.node("w3")?["spec"]["taints"]), (None, &json!([theirs])));
        set_taints(json!(null))?;
        crowd.remove(cluster)?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn by_default_replicas_that_would_rather_be_apart_stay_apart() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, [w1, w2]) = (&fleet.cluster, &fleet.coordinator, [0, 1].map(|place| &fleet.workers[place]));
        let pair = |name: &str| {
            let twin = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": name}}});
            let apart = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": twin}]});
            Workload::deployment(name).replicas(2).pod("affinity", json!({"podAntiAffinity": apart}))
        };
        let nodes_of = |name| cluster.nodes_of(name).map(|nodes| BTreeSet::from_iter(nodes).into_iter().collect::<Vec<_>>());
        cluster.kubectl(&["cordon", "w2"])?;
        let moved = pair("moved").start(cluster)?;
        cluster.kubectl(&["uncordon", "w2"])?;
        assert_eq!(nodes_of("moved")?, ["w1", "w3"]);
        fleet.install_hook("held", UNTIL_RELEASED)?;
        coordinator.begin(&rollout("apart", &["nodes: {names: [w1, w2]}", "steps: [{hook: held}]"]))?;

        // Steering would now keep pods off w2, and leave them only w3.
        w1.wait_runs("held", 1)?;
        let made = pair("made").start(cluster)?;
        moved.wait_ready(cluster)?;
        assert_eq!([nodes_of("moved")?, nodes_of("made")?], [["w2", "w3"]; 2]);
        let draining = json!({"key": "noderoll/draining", "effect": "PreferNoSchedule"});
        assert!(cluster.node("w1")?["spec"]["taints"].as_array().unwrap().contains(&draining));

        [w1, w2].iter().try_for_each(|host| host.write("/root/go", ""))?;
        coordinator.expect(0, "watch apart")?;
        assert_eq!([nodes_of("moved")?, nodes_of("made")?], [["w1", "w3"]; 2]);
        cluster.delete_all([moved, made])?;
        cluster.require_no_traces()
    })
}
