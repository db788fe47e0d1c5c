//! What a file can hand to a hook, what a hook can leave on a disk, and a new CA under a running rollout.

use anyhow::Result;
use noderoll_tests::{UNTIL_RELEASED, rollout};

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_hook_gets_only_its_own_variables_and_cannot_fill_the_disk() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        let hook = |declared: &str| {
            format!(
                "#!/bin/sh -e\n# noderoll-env: {declared}\n\
                 echo \"{declared} has $NODEROLL_NODE ${{THERE-}} ${{HERE-}} ${{RSYNC_RSH-}}.\"\n\
                 yes $(seq 100) | head -c 30000000; echo the end\n"
            )
        };
        w1.install_hook("there", &hook("THERE"))?;
        coordinator.install_hook("here", &hook("HERE"))?;
        let file = |env| {
            let steps = "steps: [{hook: there}, {hook: here, runOn: Coordinator}]";
            rollout("screened", &["nodes: {names: [w1]}", steps, env])
        };
        let refused = coordinator.apply(&file("env: {THERE: a, HERE: b, RSYNC_RSH: c}"))?;
        refused.exited(3)?.mentions("`# noderoll-env: RSYNC_RSH`")?;

        coordinator.apply(&file("env: {THERE: a, HERE: b}"))?.exited(0)?;
        let logs = coordinator.expect(0, "logs w1")?.stdout;
        assert!(logs.contains("THERE has w1 a  .") && logs.contains("HERE has w1  b ."));
        assert_eq!(logs.matches("[cut at 8 MiB; its end is in").count(), 2);
        let large = "-name output -size +8M -size -10M -exec tail -qn 1 {} +";
        assert!(
            w1.sh(&format!("find /var/lib/noderoll-agent/steps {large}"))?.ends_with("the end")
        );
        assert!(lab.sh(&format!("find coordinator/steps {large}"))?.ends_with("the end"));
        coordinator.expect(0, "delete rollout screened")?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_rollout_goes_on_through_a_rotation_of_the_ca_and_a_host_that_was_off_comes_back() -> Result<()>
{
    FLEET.test(|_, fleet| {
        let (coordinator, w1, w3) = (&fleet.coordinator, &fleet.workers[0], &fleet.workers[2]);
        let has_moved = |host: &serde_json::Value| !host["status"].to_string().contains("OldCA");
        fleet.install_hook("change", "")?;
        w1.install_counted_hook("change", UNTIL_RELEASED)?;
        let spec = ["nodes: {names: [w1, w2, w3]}", "maxUnavailable: 2", "steps: [{hook: change}]"];
        coordinator.begin(&rollout("rotation", &spec))?;
        w1.wait_runs("change", 1)?;
        coordinator.expect(0, "hold w3")?;
        w3.power_off()?;

        coordinator.expect(0, "ca rotate")?;
        for host in ["cp1", "w1", "w2"] {
            coordinator.wait_host(host, "to trust the new CA", has_moved)?;
        }
        coordinator.expect(3, "ca retire")?.mentions("w3")?;
        // The cluster's Lease must still be this installation's.
        coordinator.restart()?;
        w1.release_hook()?;
        coordinator.wait_status("rotation", "w2", "Done")?;

        w3.power_on()?;
        coordinator.wait_host("w3", "to trust the new CA", has_moved)?;
        coordinator.expect(0, "ca retire")?;
        coordinator.restart()?;
        let boot_id = w3.boot_id()?;
        fleet.cluster.wait(&["node", "w3"], "to report the new boot", |seen| {
            seen["status"]["nodeInfo"]["bootID"] == boot_id.as_str()
        })?;
        fleet.cluster.wait_ready("w3")?;
        ["cp1", "w1", "w2", "w3"].iter().try_for_each(|host| coordinator.wait_connected(host))?;
        coordinator.expect(0, "release w3")?;
        coordinator.expect(0, "watch rotation")?;
        assert_eq!(fleet.runs("change")?, [1, 1, 1]);
        fleet.cluster.require_no_traces()
    })
}
