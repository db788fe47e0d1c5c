//! Either program may die at any moment, and the rollout goes on.

use anyhow::Result;
use noderoll_tests::{OutageWatch, PATIENCE, UNTIL_RELEASED, WEB, WORKERS, rollout, wait_until};

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn slow_kill_9_of_each_program_in_the_middle_of_a_rejoin() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, [w1, w2, w3]) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[..]) else { panic!("three workers") };
        fleet.install_hook("held", UNTIL_RELEASED)?;
        cluster.apply(WEB)?;
        cluster.wait_available("deployment/web")?;
        let watch = OutageWatch::start(cluster)?;
        coordinator.begin(&rollout("killed", &[WORKERS, "method: Rejoin", "steps: [{hook: held}]"]))?;

        // The coordinator: just after a cordon, and while a hook ends that it will have to ask about.
        wait_until("the cordon", PATIENCE, || cluster.is_cordoned("w1"))?;
        coordinator.restart()?;
        w1.wait_runs("held", 1)?;
        coordinator.kill()?;
        w1.release_hook()?;
        coordinator.restart()?;

        // The agent: under a hook, and under `kubeadm join`.
        w2.wait_runs("held", 1)?;
        w2.kill_agent()?;
        w2.sh("touch /root/go; timeout 100 sh -c 'until pgrep -f \"kubeadm joi[n]\"; do sleep 0.02; done'")?;
        w2.kill_agent()?;

        // Both, as the Node is about to appear.
        w3.wait_runs("held", 1)?;
        w3.sh("touch /root/go; timeout 100 sh -c 'until pgrep -x kubelet; do sleep 0.02; done'")?;
        coordinator.kill().and(w3.kill_agent())?;
        coordinator.restart()?;

        coordinator.expect(0, "watch killed")?;
        assert_eq!((fleet.runs("held")?, watch.stop()?.most_at_once), (vec![1, 1, 1], 1));
        for node in ["w1", "w2"] {
            let logs = coordinator.expect(0, &format!("logs {node}"))?.stdout;
            assert_eq!(logs.split_once("killed: hook held").unwrap().1.matches("released").count(), 1);
        }
        cluster.require_no_traces()?;
        cluster.delete(WEB)?;
        cluster.require_back_after_restart(&fleet.workers)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_hook_cut_short_by_a_power_cut_runs_again_only_if_it_may() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w2) = (&fleet.coordinator, &fleet.workers[1]);
        w2.install_counted_hook("safe", UNTIL_RELEASED)?;
        w2.install_counted_hook("delicate", UNTIL_RELEASED)?;
        coordinator.begin(&rollout(
            "power",
            &["nodes: {names: [w2]}", "steps: [{hook: safe, rerunnable: true}, {hook: delicate}]"],
        ))?;
        let power_cut = || w2.power_off().and_then(|()| w2.power_on());

        w2.wait_runs("safe", 1)?;
        power_cut()?;
        w2.wait_runs("safe", 2)?;
        w2.write("/root/go", "")?;
        w2.wait_runs("delicate", 1)?;
        power_cut()?;
        coordinator.expect(1, "watch power")?.mentions("is unknown")?;
        assert!(w2.runs("delicate")? == 1 && fleet.cluster.is_cordoned("w2")?);

        w2.write("/root/go", "")?;
        coordinator.expect(0, "retry power w2 --wait")?;
        assert_eq!((w2.runs("safe")?, w2.runs("delicate")?), (2, 2));
        fleet.cluster.require_no_traces()
    })
}
