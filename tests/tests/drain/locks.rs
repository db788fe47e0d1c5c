//! Leases, reboots and other people's cordons.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use noderoll_tests::{OutageWatch, PATIENCE, UNTIL_RELEASED, WORKERS, rollout, wait_until};

use crate::FLEET;

const NODE_LEASE: Duration = Duration::from_secs(30);

#[test]
#[ignore = "needs root and the lab"]
fn a_lease_that_expires_frees_nothing_until_a_person_writes_its_holder_off() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        fleet.install_hook("held", UNTIL_RELEASED)?;
        fleet.install_hook("next", "")?;
        let spec = [
            "nodes: {names: [w1, w2]}",
            "canary: {count: 0}",
            "steps: [{hook: held}, {hook: next}]",
        ];
        let watch = OutageWatch::start(cluster)?;
        coordinator.begin(&rollout("silent", &spec))?;
        w1.wait_runs("held", 1)?;
        w1.sh("iptables -I OUTPUT -p tcp --dport 7443 -j DROP; touch /root/go")?;
        sleep(NODE_LEASE + Duration::from_secs(5));
        assert_eq!(watch.stop()?.order, ["w1"]);

        cluster.kubectl(&["delete", "node", "w1"])?;
        let leases = coordinator.get("leases")?;
        let lease = leases.iter().find(|lease| lease["kind"] == "Node").unwrap();
        assert_eq!([&lease["name"], &lease["holder"], &lease["state"]], ["w1", "silent", "Steps"]);
        assert!(lease["since"].is_string() && lease["lastContact"].is_string());
        assert_eq!(coordinator.phases("silent")?, ["Steps", "Queued"]);

        coordinator.expect(0, "write-off w1")?;
        w1.sh("iptables -D OUTPUT -p tcp --dport 7443 -j DROP; systemctl restart kubelet")?;
        coordinator.wait_connected("w1")?;
        fleet.workers[1].write("/root/go", "")?;
        coordinator.expect(5, "watch silent")?;
        assert_eq!(fleet.runs("next")?, [0, 1, 0]);
        let by_a_person = |event: &serde_json::Value| {
            event["actor"] == "admin" && event["message"].to_string().contains("written off")
        };
        assert!(coordinator.get("events")?.iter().any(by_a_person));
        cluster.wait_ready("w1")?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn only_a_new_boot_proves_a_reboot_and_it_happens_once() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w3) = (&fleet.coordinator, &fleet.workers[2]);
        let counted = "#!/bin/sh\n[ \"$1\" != reboot ] || { echo run >>/root/reboot.runs; [ -e /root/really ] || exit 0; }\nexec /usr/bin/systemctl \"$@\"\n";
        w3.write_executable("/usr/local/sbin/systemctl", counted)?;
        w3.install_counted_hook("after", "")?;
        let spec = ["nodes: {names: [w3]}", "steps: [{reboot: Always, timeout: 3s}, {hook: after}]"];
        coordinator.apply(&rollout("reboot", &spec))?.exited(1)?.mentions("told to reboot, and did not")?;
        assert!(w3.runs("after")? == 0 && fleet.cluster.is_cordoned("w3")?);

        // A real one takes longer, and the edit reaches the step that failed.
        let patient = [spec[0], &spec[1].replace("3s", "5m")];
        coordinator.apply(&rollout("reboot", &patient))?.exited(1)?.mentions("from step 1 on")?;

        // The coordinator is away for the whole of the real one.
        let first_boot = w3.boot_id()?;
        w3.write("/root/really", "")?;
        coordinator.expect(0, "retry reboot w3")?;
        w3.wait_runs("reboot", 2)?;
        coordinator.kill()?;
        wait_until("a new boot", PATIENCE, || Ok(w3.boot_id()? != first_boot))?;
        coordinator.restart()?;
        coordinator.expect(0, "watch reboot")?;
        assert_eq!((w3.runs("reboot")?, w3.runs("after")?), (2, 1));
        w3.sh("rm /usr/local/sbin/systemctl")?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn an_administrators_cordon_counts_and_outlasts_a_rejoin() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("change", "")?;
        cluster.kubectl(&["cordon", "w2"])?;
        let file = rollout("theirs", &[WORKERS, "method: Rejoin", "steps: [{hook: change}]"]);
        coordinator.apply(&file)?.exited(4)?.mentions("w2 is cordoned")?;
        assert_eq!(fleet.runs("change")?, [0, 1, 0], "only the node that was counted already");
        assert!(cluster.is_cordoned("w2")?);
        coordinator.expect(0, "abort theirs")?;
        cluster.kubectl(&["uncordon", "w2"])?;
        cluster.require_back_after_restart([&fleet.workers[1]])?;
        cluster.require_no_traces()
    })
}
