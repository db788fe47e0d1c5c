//! `begin`, `finish`, `fail` and `run`, as a person or a timer calls them.

use anyhow::Result;
use noderoll_tests::{PATIENCE, wait_for};
use serde_json::json;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_lease_is_given_again_after_a_reboot_and_not_without_a_coordinator() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, [w1, w2, _]) =
            (&fleet.cluster, &fleet.coordinator, &fleet.workers[..])
        else {
            panic!("three workers")
        };
        let begin = "noderoll-agent begin --change disk --method Rejoin -o json";
        w1.run(&format!("setpriv --reuid=nobody {begin}"))?.exited(3)?.mentions("only root")?;
        w1.run("noderoll-agent begin --change 'a b'")?.exited(2)?;
        w1.run("noderoll-agent finish --change disk")?.exited(3)?.mentions("not held")?;

        let first = w1.run(begin)?.exited(0)?.json()?;
        assert!(first["changed"] == true && cluster.node("w1").is_err());
        w1.power_off().and_then(|()| w1.power_on())?;
        let second = w1.run(begin)?.exited(0)?.json()?;
        assert_eq!([&second["lease"], &second["changed"]], [&first["lease"], &json!(false)]);

        coordinator.kill()?;
        w2.run("noderoll-agent begin --change disk")?.exited(3)?;
        w1.run("noderoll-agent status")?.mentions("disk: Held")?.mentions("kubectl uncordon w1")?;
        coordinator.restart()?;
        w1.sh("noderoll-agent finish --change disk; noderoll-agent status --change disk")?;
        cluster.wait_ready("w1").and_then(|()| cluster.require_no_traces())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_holder_that_vanishes_stays_counted_and_an_abandoned_request_expires() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, [w1, w2, _]) = (&fleet.coordinator, &fleet.workers[..]) else {
            panic!("three workers")
        };
        w1.sh("noderoll-agent begin --change vanishes --hold 2s")?;
        coordinator.expect(1, "watch vanishes@w1")?;
        assert!(fleet.cluster.is_cordoned("w1")?);

        w2.run("noderoll-agent begin --change abandoned --hold 2s --no-wait")?
            .exited(4)?
            .mentions("w1 failed in vanishes@w1")?;
        coordinator.wait_status("abandoned@w2", "w2", "did not return within 2s")?;

        w1.run("noderoll-agent run --change vanishes -- sh -c 'exit 7'")?
            .exited(1)?
            .mentions("exit status: 7")?;
        w1.sh("noderoll-agent run --change vanishes -- true")?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn the_timer_reboots_a_host_only_when_its_os_asks() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w3) = (&fleet.coordinator, &fleet.workers[2]);
        let boot = w3.boot_id()?;
        w3.sh("systemctl start noderoll-reboot.service")?;
        coordinator.expect(2, "status reboot@w3")?;

        w3.sh("touch /run/reboot-required; mkdir /run/systemd/system/noderoll-reboot.timer.d
               printf '[Timer]\\nOnActiveSec=1\\nRandomizedDelaySec=0\\nAccuracySec=1\\n' >/run/systemd/system/noderoll-reboot.timer.d/soon.conf
               systemctl daemon-reload; systemctl start noderoll-reboot.timer")?;
        wait_for("the timer", PATIENCE, || coordinator.expect(0, "status reboot@w3"))?;
        coordinator.expect(0, "watch reboot@w3")?;
        assert_ne!(w3.boot_id()?, boot);
        fleet.cluster.require_no_traces()
    })
}
