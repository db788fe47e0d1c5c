//! The power of the lab's hosts.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use noderoll_tests::{Fleet, Lab, METRICS, PATIENCE, Workload, alone, rollout, wait_for};
use serde_json::json;

use crate::controllers::{self, PASSWORD};

fn set_up(lab: &Lab, fleet: &Fleet, settings: &str) -> Result<()> {
    let credential = lab.write("bmc.yaml", controllers::credential())?;
    fleet.coordinator.expect(0, &format!("credential set bmc -f {}", credential.display()))?;
    fleet.coordinator.begin(&fleet.cluster.registration_with(settings))
}

/// Gives when the repair began, which is when the countdown ended.
fn wait_repaired(fleet: &Fleet, node: &str) -> Result<Timestamp> {
    wait_for(&format!("the repair of {node}"), PATIENCE * 3, || {
        let status =
            fleet.coordinator.expect(0, &format!("status repair/{node} -o json"))?.json()?;
        ensure!(status["state"] == "Succeeded", "{status}");
        Ok(status["appliedAt"].as_str().context("it has no time")?.parse()?)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_host_that_is_cut_off_is_fenced_before_its_pod_moves() -> Result<()> {
    alone(|lab| {
        let fleet = Fleet::start(lab, 2)?;
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        let ports = [("w1", 6231), ("w2", 6232)];
        let _controllers =
            ports.map(|(host, port)| controllers::wire_to_ipmi(lab, host, port).unwrap());
        let writer =
            Workload::new("StatefulSet", "db").volume(json!({"hostPath": {"path": "/data"}}));
        let writer = writer.script("while :; do date +%s >>/volume/beats; sleep 0.2; done");
        let writer = writer.start_on(cluster, "w1")?;
        set_up(
            lab,
            &fleet,
            &format!("{}\n  repair: {{after: 5s}}", controllers::ipmi_power(&ports)),
        )?;

        coordinator.expect(0, "get hosts -o wide")?.mentions(" On")?;
        lab.sh("ip link set vb-w1 down")?;
        let cut_off_at = Timestamp::now().as_second();
        let due_at = wait_repaired(&fleet, "w1")?;
        writer.wait_ready(cluster)?;
        assert_eq!(cluster.nodes_of("db")?, ["w2"]);
        let last_old: i64 = lab.sh("tail -n 1 disks/w1/data/beats")?.parse()?;
        let first_new: i64 = lab.sh("head -n 1 disks/w2/data/beats")?.parse()?;
        assert!(cut_off_at + 20 < last_old, "the old pod did not run on behind the cut link");
        assert!(last_old < first_new, "the two pods ran at once");
        let made_at = &cluster.get(&["pod", "db-0"])?["metadata"]["creationTimestamp"];
        let made_at: Timestamp = made_at.as_str().unwrap().parse()?;
        println!(
            "the new pod was made {:#} after the countdown's end",
            made_at.duration_since(due_at)
        );
        assert_eq!(lab.sh("cat switched")?, "w1 off\nw1 on");
        assert!(!cluster.node("w1")?.to_string().contains("out-of-service"));

        // A kubelet that has only stopped needs no more than a restart.
        let boot_id = fleet.workers[1].boot_id()?;
        fleet.workers[1].sh("systemctl stop kubelet")?;
        wait_repaired(&fleet, "w2")?;
        assert_eq!(fleet.workers[1].boot_id()?, boot_id);
        coordinator.expect(0, "report repair/w2")?.mentions("RestartKubelet")?;

        let metrics = lab.run(&format!("curl -fsS {METRICS}/metrics"))?;
        let metrics =
            metrics.mentions(r#"noderoll_node_repairs{cluster="default",node="w1"} 1"#)?;
        let metrics =
            metrics.mentions(r#"noderoll_host_power{cluster="default",node="w1",state="On"} 1"#)?;
        metrics.mentions(r#"noderoll_repair_stopped{cluster="default"} 0"#)?;
        let logs = coordinator.expect(0, "logs w1")?.mentions("action off")?.stdout;
        assert!(!(logs + &coordinator.log()?).contains(PASSWORD));
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_redfish_cycles_a_host_rescues_a_reboot_and_catches_a_wrong_entry() -> Result<()> {
    alone(|lab| {
        let fleet = Fleet::start(lab, 2)?;
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        let (power, _emulator) = controllers::wire_to_redfish(lab, &["w1", "w2"])?;
        set_up(lab, &fleet, &power)?;
        let on_w1 = |name, steps| rollout(name, &["nodes: {names: [w1]}", steps]);
        let switched = || lab.sh("cat switched; rm switched");

        let boot_id = w1.boot_id()?;
        let cold = on_w1("cold", "steps: [{power: Cycle}]");
        coordinator.apply(&cold)?.exited(0)?.mentions("power On: w1")?;
        assert_ne!(w1.boot_id()?, boot_id);
        assert_eq!(switched()?, "w1 off\nw1 on");

        // This unit is stopped after the agent, and never ends.
        w1.sh("systemd-run -q -p Before=noderoll-agent.service -p TimeoutStopSec=infinity -p 'ExecStop=/bin/sleep infinity' sleep infinity")?;
        coordinator.apply(&on_w1("hung", "steps: [{reboot: Always, timeout: 20s}]"))?.exited(0)?;
        assert_eq!(switched()?, "w1 off\nw1 on");
        fleet.cluster.require_no_traces()?;

        let removal =
            rollout("gone", &["method: Remove", "nodes: {names: [w1]}", "confirmedOff: [w1]"]);
        coordinator.apply(&removal)?.exited(3)?.mentions("but its power is on")?;

        let swapped = power.replace("w1:", "was1:").replace("w2:", "w1:").replace("was1:", "w2:");
        set_up(lab, &fleet, &swapped)?;
        let wrong = coordinator.apply(&on_w1("wrong", "steps: [{power: Cycle}]"))?.exited(1)?;
        wrong.mentions("still answers after its power was cut")?;
        assert_eq!(switched()?, "w2 off\nw2 on");
        Ok(())
    })
}
