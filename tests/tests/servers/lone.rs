//! The programs as people install them: from git, and from packages on the only host of a cluster.

use std::fs;
use std::process::Command;

use anyhow::Result;
use noderoll_tests::{
    Cluster, Fleet, PATIENCE, Run, alone, example, repository, rollout, wait_for,
};

#[test]
#[ignore = "needs root and the lab"]
fn slow_installed_from_a_git_url_it_runs_a_rollout() -> Result<()> {
    let root = tempfile::tempdir()?;
    let mut install = Command::new(env!("CARGO"));
    install.args([
        "install",
        "--debug",
        "--locked",
        "--git",
        &format!("file://{}", repository("").display()),
        "noderoll",
        "noderoll-agent",
    ]);
    install
        .env("CARGO_TARGET_DIR", root.path().join("target"))
        .arg("--root")
        .arg(root.path())
        .current_dir(root.path())
        .succeed()?;
    alone(|lab| {
        lab.sh(&format!("cp --remove-destination {}/bin/* programs", root.path().display()))?;
        let fleet = Fleet::start(lab, 1)?;
        fleet.workers[0].install_example_hook("show-host")?;
        fleet.coordinator.apply(&example("rejoin.yaml")?)?.exited(0)?;
        fleet.cluster.require_back_after_restart(&fleet.workers)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn the_only_server_is_rebooted_by_a_coordinator_on_that_host() -> Result<()> {
    alone(|lab| {
        let host = lab.boot("cp1", 11)?;
        let cluster = Cluster::form(lab, &host, &[])?;
        lab.offer_packages()?;
        host.write("/root/kubeconfig", fs::read(cluster.coordinators_kubeconfig())?)?;
        host.sh("dpkg -i /opt/noderoll/packages/*.deb
                 install -m 640 -g noderoll /root/kubeconfig /etc/noderoll/kubeconfig
                 echo NODEROLL_OPTIONS=--kubeconfig=/etc/noderoll/kubeconfig >>/etc/default/noderoll
                 systemctl -q enable --now noderoll
                 NODEROLL_TOKEN=$(noderoll token create) noderoll-agent enroll --coordinator 127.0.0.1
                 systemctl -q enable --now noderoll-agent")?;
        host.install_hook("held", "id -un >>/tmp/runs; ! touch /etc/noderoll/x || exit 1; until [ -e /tmp/go ]; do sleep 0.2; done")?;
        wait_for("the agent", PATIENCE, || host.run("noderoll get hosts")?.mentions(" connected"))?;
        let apply = |spec: &[&str]| {
            host.write("/root/plan.yaml", rollout("reboot", spec))?;
            host.run("noderoll apply --yes -f /root/plan.yaml")
        };
        let (reboot, boot) =
            ("steps: [{hook: held, runOn: Coordinator}, {reboot: Always}]", host.boot_id()?);
        apply(&["method: Rejoin"])?
            .exited(3)?
            .mentions("can only be changed in place")?
            .mentions("the coordinator runs on cp1")?;
        apply(&[reboot])?.exited(3)?.mentions("allowControlPlaneDowntime")?;
        apply(&[reboot, "allowControlPlaneDowntime: true"])?.exited(0)?;

        // Both packages are upgraded while the coordinator runs a hook.
        wait_for("the hook", PATIENCE, || host.read("/tmp/runs"))?;
        let process = || host.sh("systemctl show --value --property=MainPID noderoll");
        let before = process()?;
        host.sh("dpkg -i /opt/noderoll/packages/*.deb")?;
        assert!(process()? != before && host.read("/tmp/runs")? == "noderoll\n");
        host.write("/tmp/go", "")?;
        wait_for("the rollout to finish", PATIENCE * 2, || {
            host.run("noderoll status reboot")?.mentions("Succeeded")
        })?;
        assert_ne!(host.boot_id()?, boot);
        assert_eq!(host.sh("journalctl -q --list-boots | wc -l")?, "2");
        host.run("journalctl -o cat NODEROLL_ROLLOUT=reboot NODEROLL_NODE=cp1")?
            .mentions("Drain")?;
        cluster.require_no_traces()
    })
}
