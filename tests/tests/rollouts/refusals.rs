//! What is refused before the first cordon.

use anyhow::Result;
use noderoll_tests::{OutageWatch, PATIENCE, Run, WORKERS, rollout, wait_for};

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_rollout_that_cannot_work_changes_nothing() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w3) = (&fleet.coordinator, &fleet.workers[2]);
        fleet.workers[..2].iter().try_for_each(|worker| worker.install_hook("uneven", "true"))?;
        let (watch, stored) =
            (OutageWatch::start(&fleet.cluster)?, coordinator.get("rollouts")?.len());
        let refused = |spec: &[&str], words: &str| {
            coordinator.with_file(&["plan"], &rollout("refused", spec))?.exited(3)?;
            coordinator.apply(&rollout("refused", spec))?.exited(3)?.mentions(words).map(drop)
        };
        let step = "steps: [{run: 'true'}]";
        refused(&["nodes: {selector: rack=nowhere}", step], "matches no Node")?;
        refused(&["nodes: {names: [w11]}", step], "did you mean w1?")?;
        refused(&[step], "etcd needs 1 of its 1 voters")?;
        refused(&["nodes: {names: [cp1]}", "method: Rejoin"], "only control-plane node")?;
        refused(&[WORKERS, "steps: [{hook: uneven}]"], "w3 has no hook uneven")?;
        refused(
            &[WORKERS, "steps: [{hook: absent, runOn: Coordinator}]"],
            "the coordinator has no hook",
        )?;
        refused(&["cluster: staging", step], "not registered")?;
        w3.sh("systemctl stop noderoll-agent")?;
        coordinator.wait_host("w3", "to be away", |host| host["connected"] == false)?;
        refused(&[WORKERS, step], "w3 has no connected agent")?;
        w3.sh("systemctl start noderoll-agent")?;
        coordinator.wait_connected("w3")?;

        w3.install_hook("uneven", "true")?;
        coordinator
            .with_file(&["plan"], &rollout("refused", &[WORKERS, "steps: [{hook: uneven}]"]))?
            .exited(0)?;
        assert_eq!(coordinator.get("rollouts")?.len(), stored);
        assert_eq!(watch.stop()?.most_at_once, 0);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_second_installation_touches_the_cluster_only_once_it_is_told_to_take_over() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let mut serve = lab.command("noderoll");
        serve
            .args(["serve", "--data-dir", "rival", "--listen", "127.0.0.1:7444", "--kubeconfig"])
            .arg(fleet.cluster.kubeconfig());
        let mut process = lab.spawn("rival", &mut serve)?;
        let second = |arguments: &[&str]| {
            lab.command("noderoll").args(["--config", "rival/admin.yaml"]).args(arguments).outcome()
        };
        wait_for("it to see whose the cluster is", PATIENCE, || {
            second(&["get", "clusters"])?.mentions("owned by another installation")
        })?;
        assert_eq!(second(&["get", "hosts"])?.stdout.matches("NoAgent").count(), 4);

        second(&["take-over", "default"])?.exited(0)?;
        let file = rollout("rival", &[WORKERS, "steps: [{run: 'true'}]"]);
        wait_for("the first to yield", PATIENCE, || {
            fleet
                .coordinator
                .with_file(&["plan"], &file)?
                .exited(3)?
                .mentions("noderoll take-over default")
        })?;
        process.kill()?;
        fleet.coordinator.expect(0, "take-over default")?;
        fleet.coordinator.with_file(&["plan"], &file)?.exited(0).map(drop)
    })
}
