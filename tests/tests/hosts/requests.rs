//! `begin`, `finish`, `fail` and `run`, as a person or a timer calls them.

use anyhow::Result;
use noderoll_tests::{PATIENCE, UNTIL_RELEASED, wait_for};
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
        w1.run("noderoll-agent finish --change disk")?
            .exited(3)?
            .mentions("has not been drained")?;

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
        cluster.wait_ready("w1")?;
        cluster.require_no_traces()?;
        cluster.require_back_after_restart([w1])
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
        coordinator.wait_status("abandoned@w2", "w2", "did not continue its request within 2s")?;

        w1.install_counted_hook("patch", &format!("{UNTIL_RELEASED}; exit 7"))?;
        let run = |program| format!("cd /etc/noderoll/hooks; noderoll-agent run --change vanishes --revision 1 -- {program}");
        w1.run(&run("patch"))?.exited(2)?.mentions("nothing was drained")?;
        w1.sh(&format!("{} >/dev/null 2>&1 & until grep -qs \"process.: $(pgrep -x patch),\" /var/lib/noderoll-agent/changes/*.started; do sleep 0.1; done; kill -KILL $!", run("./patch")))?;
        w1.run(&run("./patch"))?.exited(3)?.mentions("is in progress")?;
        w1.write("/root/go", "")?;
        wait_for("the first to end", PATIENCE, || w1.run(&run("sh -c 'exit 7'"))?.exited(1)?.mentions("exit status: 7"))?;

        w1.sh("noderoll-agent finish --change vanishes")?;
        w1.run("noderoll-agent status --change vanishes --revision 1")?.exited(1)?;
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

#[test]
#[ignore = "needs root and the lab"]
fn a_failed_request_is_over_once_a_person_has_put_the_node_back() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        let hooks = "hostRequests: {hooks: {afterJoin: {hook: refuses, runOn: Coordinator}}}";
        coordinator.install_hook("refuses", "#!/bin/sh\nexit 1")?;
        coordinator.begin(&fleet.cluster.registration_with(hooks))?;
        w1.run("noderoll-agent run --change mended -- true")?
            .exited(1)?
            .mentions("hook refuses failed")?;
        w1.run("noderoll-agent finish --change mended --reboot Always")?
            .exited(3)?
            .mentions("without --reboot")?;

        fleet.cluster.kubectl(&["uncordon", "w1"])?;
        wait_for("the request to end", PATIENCE, || {
            coordinator.expect(0, "status mended@w1")?.mentions("Aborted")
        })?;
        w1.run("noderoll-agent finish --change mended")?
            .exited(3)?
            .mentions("has not been drained")?;
        coordinator.register(&fleet.cluster).and_then(|()| fleet.cluster.require_no_traces())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_run_that_cannot_tell_whether_to_reboot_fails_its_change() -> Result<()> {
    FLEET.test(|_, fleet| {
        let w2 = &fleet.workers[1];
        w2.sh("mkdir /root/broken; ln -s /bin/false /root/broken/needs-restarting")?;
        w2.run(
            "PATH=/root/broken:$PATH noderoll-agent run --change unsure --reboot IfRequired -- true",
        )?
        .exited(1)?;
        fleet.coordinator.wait_status("unsure@w2", "w2", "cannot tell whether a reboot")?;
        w2.sh("noderoll-agent run --change unsure --reboot IfRequired -- true")?;
        fleet.cluster.require_no_traces()
    })
}
