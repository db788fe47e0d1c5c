//! The example manifest, under Debian's `puppet apply`.

use anyhow::Result;
use noderoll_tests::{OutageWatch, example, rollout};

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn three_runs_drain_the_host_once_and_share_a_rollouts_budget() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w2, watch) =
            (&fleet.coordinator, &fleet.workers[1], OutageWatch::start(&fleet.cluster)?);
        w2.write("/root/change.pp", example("puppet/change.pp")?)?;
        let puppet =
            |code| w2.run("puppet apply --detailed-exitcodes /root/change.pp")?.exited(code);
        let containerd = || w2.sh("systemctl show --value --property=MainPID containerd");
        let (swap, before) = (
            |name, node| rollout(name, &[node, "steps: [{manual: Swap the disk}]"]),
            containerd()?,
        );
        coordinator.apply(&swap("swap", "nodes: {names: [w1]}"))?.exited(4)?;

        puppet(4)?.mentions("returned 4")?;
        w2.run("noderoll-agent status --change containerd")?.exited(1)?.mentions("Queued")?;
        coordinator.expect(0, "approve swap --wait")?;
        coordinator.wait_status("containerd@w2", "w2", "the host to continue its request")?;
        assert!(!fleet.cluster.is_cordoned("w2")? && containerd()? == before);

        puppet(2)?;
        let after = containerd()?;
        puppet(0)?;
        assert!(after != before && containerd()? == after);
        let is_a_drain = |event: &&serde_json::Value| {
            event["rollout"] == "containerd@w2" && event["message"] == "Drain"
        };
        assert_eq!(coordinator.get("events")?.iter().filter(is_a_drain).count(), 1);

        // The other way round: a rollout waits for a host that has the slot.
        w2.sh("noderoll-agent begin --change by-hand")?;
        coordinator.begin(&swap("second-swap", "nodes: {names: [w3]}"))?;
        coordinator.wait_status("second-swap", "w3", "w2 is being changed by by-hand@w2")?;
        w2.sh("noderoll-agent finish --change by-hand")?;
        coordinator.expect(4, "watch second-swap")?;
        coordinator.expect(0, "approve second-swap --wait")?;
        assert_eq!(watch.stop()?.most_at_once, 1);
        fleet.cluster.require_no_traces()
    })
}
