//! A cluster of one host, which runs the coordinator too.

use std::fs;

use anyhow::Result;
use noderoll_tests::{Cluster, PATIENCE, alone, repository, rollout, wait_for};

#[test]
#[ignore = "needs root and the lab"]
fn the_only_server_is_rebooted_by_a_coordinator_on_that_host() -> Result<()> {
    alone(|lab| {
        let host = lab.boot("cp1", 11)?;
        let cluster = Cluster::form(lab, &host, &[])?;
        host.install_agent()?;
        host.write(
            "/etc/systemd/system/noderoll.service",
            fs::read(repository("systemd/noderoll.service"))?,
        )?;
        host.sh("ln -s /opt/noderoll/noderoll /usr/local/bin
                 echo NODEROLL_OPTIONS=--kubeconfig=/etc/kubernetes/admin.conf >/etc/default/noderoll
                 systemctl -q enable --now noderoll
                 NODEROLL_TOKEN=$(noderoll token create) noderoll-agent enroll --coordinator 127.0.0.1
                 systemctl -q enable --now noderoll-agent")?;
        wait_for("the agent", PATIENCE, || host.run("noderoll get hosts")?.mentions("connected"))?;
        let apply = |spec: &[&str]| {
            host.write("/root/plan.yaml", rollout("reboot", spec))?;
            host.run("noderoll apply --yes -f /root/plan.yaml")
        };
        let (reboot, boot) = ("steps: [{reboot: Always}]", host.boot_id()?);
        apply(&["method: Rejoin"])?
            .exited(3)?
            .mentions("never wiped")?
            .mentions("the coordinator runs on cp1")?;
        apply(&[reboot])?.exited(3)?.mentions("allowControlPlaneDowntime")?;
        apply(&[reboot, "allowControlPlaneDowntime: true"])?.exited(0)?;

        wait_for("the rollout to finish", PATIENCE * 2, || {
            host.run("noderoll status reboot")?.mentions("Succeeded")
        })?;
        assert_ne!(host.boot_id()?, boot);
        assert_eq!(host.sh("journalctl -q --list-boots | wc -l")?, "2");
        cluster.require_no_traces()
    })
}
