//! A node whose pods do not recover stops the rollout, while that can still help.

use anyhow::Result;
use noderoll_tests::{UNTIL_RELEASED, Workload, rollout};
use serde_json::json;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_change_that_breaks_a_daemon_across_a_quick_reboot_fails_the_canary() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        // It looks at its host only as it starts, so it is ready until the reboot.
        let daemon = Workload::new("DaemonSet", "driver")
            .script("trap exit TERM; while [ -e /volume/broken ]; do sleep 0.5; done; httpd -f -p 8080 & wait")
            .volume(json!({"hostPath": {"path": "/data/driver", "type": "DirectoryOrCreate"}}))
            .container("readinessProbe", json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5}))
            .only_on("w1")
            .start(cluster)?;
        fleet.install_hook("change", "[ $NODEROLL_NODE != w1 ] || touch /data/driver/broken /run/reboot-required")?;
        let file = |timeout| rollout("driver", &["nodes: {names: [w1, w2]}", "steps: [{hook: change}, {reboot: IfRequired}]", timeout]);
        let boot_id = w1.boot_id()?;

        coordinator.apply(&file("verifyTimeout: 30s"))?.exited(1)?.mentions("default/driver")?;
        assert_ne!(w1.boot_id()?, boot_id);
        assert_eq!(coordinator.phases("driver")?, ["Failed", "Queued"]);
        assert!(cluster.is_cordoned("w1")?);

        w1.sh("rm /data/driver/broken")?;
        coordinator.begin(&file("verifyTimeout: 2m"))?;
        coordinator.expect(0, "retry driver w1 --wait")?;
        assert_eq!(fleet.runs("change")?, [1, 1, 0]);
        daemon.remove(cluster)?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_remove_whose_pods_turn_out_to_fit_nowhere_keeps_its_node_and_host() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, w3) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[2]);
        let guest = Workload::deployment("guest").start_on(cluster, "w3")?;
        let kubelet = || w3.sh("systemctl show --property=MainPID,UnitFileState kubelet");
        let before = (cluster.node("w3")?["metadata"]["uid"].clone(), kubelet()?);
        fleet.install_hook("held", UNTIL_RELEASED)?;
        let spec = [
            "method: Remove",
            "nodes: {names: [w3]}",
            "prepare: [{hook: held}]",
            "settleTimeout: 5s",
        ];
        coordinator.begin(&rollout("no-room", &spec))?;

        // The plan has seen room, which now goes.
        w3.wait_runs("held", 1)?;
        cluster.kubectl(&["taint", "nodes", "w1", "w2", "lab/full:NoSchedule"])?;
        w3.release_hook()?;

        coordinator.expect(1, "watch no-room")?.mentions("default/guest")?;
        assert_eq!(coordinator.phases("no-room")?, ["Failed"]);
        cluster.require_no_traces()?;
        guest.wait_ready(cluster)?;
        assert_eq!(cluster.nodes_of("guest")?, ["w3"]);
        assert_eq!((cluster.node("w3")?["metadata"]["uid"].clone(), kubelet()?), before);

        coordinator.expect(0, "abort no-room")?;
        cluster.kubectl(&["taint", "nodes", "w1", "w2", "lab/full-"])?;
        guest.remove(cluster)
    })
}
