//! The lab itself: what the other tests take for granted.

use anyhow::Result;
use noderoll_tests::{Fleet, OutageWatch, PATIENCE, Traffic, WEB, WEB_PORT, alone, wait_until};

#[test]
#[ignore = "needs root and the lab"]
fn hosts_reboot_lose_power_and_are_wiped() -> Result<()> {
    alone(|lab| {
        let host = lab.boot("h1", 21)?;
        host.write("/etc/kept", "text")?;
        let (machine_id, first_boot) = (host.read("/etc/machine-id")?, host.boot_id()?);
        host.sh("systemctl start docker; docker load -i /opt/images/busybox.tar; docker run --rm lab.test/busybox:1 true")?;

        // A command that is still running holds nothing up.
        host.run("systemctl reboot; sleep infinity")?;
        wait_until("a new boot id", PATIENCE, || Ok(host.boot_id()? != first_boot))?;
        host.power_off()?;
        assert!(host.exists("/etc/kept").is_err());
        host.power_on()?;
        assert_eq!(host.read("/etc/kept")?, "text");
        assert_eq!(host.read("/etc/machine-id")?, machine_id);

        host.wipe()?;
        assert!(!host.exists("/etc/kept")?);
        assert_ne!(host.read("/etc/machine-id")?, machine_id);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn nothing_on_a_host_sees_its_power_go() -> Result<()> {
    let witness = "import socket
systemd = socket.socket(socket.AF_UNIX)
systemd.connect('/run/systemd/private')
seen = open('/seen', 'wb', buffering=0)
try: systemd.recv(1)
finally: seen.write(b'systemd ended first')";
    alone(|lab| {
        let host = lab.boot("h1", 21)?;
        host.write("/witness.py", witness)?;
        for _ in 0..3 {
            host.sh("rm -f /seen; systemd-run --nice=-20 python3 /witness.py")?;
            wait_until("the witness to listen", PATIENCE, || host.exists("/seen"))?;
            host.power_off()?;
            host.power_on()?;
            assert_eq!(host.read("/seen")?, "");
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn lost_requests_and_nodes_that_are_out_are_noticed() -> Result<()> {
    alone(|lab| {
        let (cluster, workers) = Fleet::without_noderoll(lab, 2)?;
        cluster.apply(WEB)?;
        cluster.wait_available("deployment/web")?;
        let traffic = Traffic::start(lab, cluster.server().address(), WEB_PORT)?;
        let watch = OutageWatch::start(&cluster)?;

        cluster.kubectl(&["cordon", workers[1].name()])?;
        cluster.kubectl(&["cordon", workers[0].name()])?;
        cluster.kubectl(&["delete", "deployment/web", "--cascade=foreground"])?;

        let (tally, outages) = (traffic.stop()?, watch.stop()?);
        assert!(tally.answered > 0 && !tally.failures.is_empty(), "{tally:?}");
        assert_eq!(outages.most_at_once, 2);
        assert_eq!(outages.order, ["w2", "w1"]);
        Ok(())
    })
}
