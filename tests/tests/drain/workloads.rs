//! A cluster as people run it is rolled with no settings, but one rule for its crashing service.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use noderoll_tests::{
    Fleet, LivedIn, PATIENCE, UNTIL_RELEASED, end_the_kept_lab, example, wait_for,
};
use serde_json::Value;

use crate::{FLEET, standalone};

const THE_ONE_RULE: &str =
    "  drain: {workloads: [{name: default/crashing, allowDowntime: true}]}\n";

/// Without those that only say that a workload is down while it moves.
const FINDINGS_ON_W1: [&str; 16] = [
    "Warning budget-exhausted default/crashing",
    "Warning budget-needs-operator default/pg-primary",
    "Warning budget-needs-operator kafka/events-kafka",
    "Warning budget-needs-operator longhorn-system/instance-manager-w1",
    "Warning daemon-not-ready monitoring/node-exporter",
    "Warning fits-nowhere default/per-node",
    "Warning fits-nowhere default/pg",
    "Warning fits-nowhere default/queue",
    "Warning job-fails default/backup",
    "Warning job-fails default/build",
    "Warning local-data queue-w1",
    "Warning storage-without-gate longhorn-system",
    "Warning stuck-pod default/stuck",
    "Warning stuck-pod retired/legacy-0",
    "Warning tolerates-cordon kube-system/cilium-operator",
    "Warning tolerates-cordon tigera-operator/tigera-operator",
];

fn in_a_lived_in_cluster(test: impl FnOnce(&Fleet, &LivedIn) -> Result<()>) -> Result<()> {
    FLEET.test(|_, fleet| test(fleet, &LivedIn::start(fleet)?))?;
    end_the_kept_lab();
    Ok(())
}

fn lines(findings: &Value) -> BTreeSet<String> {
    let line = |finding: &Value| {
        ["severity", "check", "object"].map(|key| finding[key].as_str().unwrap()).join(" ")
    };
    let is_downtime = |finding: &Value| {
        finding["check"] == "single-replica" || finding["check"] == "all-replicas-on-one-node"
    };
    findings.as_array().unwrap().iter().filter(|finding| !is_downtime(finding)).map(line).collect()
}

/// Applies an example as it is, with the rule as the cluster's default. Workloads shrink and go while `w1` is out.
fn roll(fleet: &Fleet, lived_in: &LivedIn, file: &str, name: &str, nodes: &[&str]) -> Result<()> {
    let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
    fleet.install_hook(
        "show-host",
        &format!("[ $NODEROLL_NODE = w1 ] || exit 0; {UNTIL_RELEASED}"),
    )?;
    coordinator.begin(&(cluster.registration() + THE_ONE_RULE))?;
    coordinator.begin(&example(file)?)?;
    // A stuck pod alone may take a minute.
    wait_for("w1 to be drained", 2 * PATIENCE, || {
        ensure!(fleet.workers[0].runs("show-host")? == 1, "{}", coordinator.expect(0, "why w1")?);
        Ok(())
    })?;

    let on_w1 = cluster.list(&[
        "pods",
        "-A",
        "--field-selector=spec.nodeName=w1",
        "-l",
        "app!=cilium-operator",
    ])?;
    let is_left = |pod: &&Value| pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet";
    let left: Vec<_> = on_w1.iter().filter(is_left).map(|pod| &pod["metadata"]["name"]).collect();
    assert_eq!(left, ["stuck", "legacy-0"]);
    cluster
        .run(
            r#"kubectl delete --wait=false deployment/preview namespace/review
                kubectl patch hpa scaled -p '{"spec": {"minReplicas": 1, "maxReplicas": 1}}'"#,
        )?
        .exited(0)?;
    cluster.wait(&["deployment", "scaled"], "to be shrunk", |scaled| {
        scaled["spec"]["replicas"] == 1
    })?;
    cluster.wait(&["deployment", "site", "-n", "review"], "to lose its pod", |site| {
        site["status"]["readyReplicas"].is_null()
    })?;
    fleet.workers[0].release_hook()?;

    // A wait for what cannot happen would otherwise last for the whole `settleTimeout`.
    for node in nodes {
        wait_for(&format!("{node} to be done"), 2 * PATIENCE, || {
            let status = coordinator.expect(0, &format!("status {name}"))?.stdout;
            ensure!(
                status.lines().any(|line| line.starts_with(node) && line.contains("Done")),
                "{status}"
            );
            Ok(())
        })?;
    }
    coordinator.expect(0, &format!("watch {name}"))?;
    cluster.require_no_traces()?;
    lived_in.wait_steady()?;
    assert_eq!(BTreeSet::from_iter(cluster.nodes_of("pair")?).len(), 2);
    assert_eq!(BTreeSet::from_iter(cluster.nodes_of("per-node")?).len(), 3);
    assert_eq!(lived_in.deeds_of("longhorn")?, ["instance-manager-w1 may go"]);
    assert_eq!(fleet.workers[0].read("/data/queue/starts")?, "queue-0\nqueue-0\n");
    for namespace in ["retired", "review"] {
        assert_eq!(cluster.get(&["namespace", namespace])?["status"]["phase"], "Terminating");
    }
    Ok(())
}

#[test]
#[ignore = "needs root and the lab"]
fn doctor_and_plan_name_its_troubles_and_the_first_rollout_goes_through() -> Result<()> {
    in_a_lived_in_cluster(|fleet, lived_in| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        let expected = BTreeSet::from(FINDINGS_ON_W1.map(str::to_owned));
        assert_eq!(lines(&standalone(cluster, "doctor w1 -o json")?.json()?), expected);
        standalone(cluster, "doctor w1")?
            .exited(0)?
            .mentions("example.com/export")?
            .mentions("allowDowntime")?
            .mentions("unhealthyPodEvictionPolicy")?;
        fleet.install_hook("show-host", "")?;
        let plan =
            coordinator.with_file(&["plan", "-o", "json"], &example("first-rollout.yaml")?)?;
        assert_eq!(lines(&plan.exited(0)?.json()?["documents"][0]["findings"]), expected);

        roll(fleet, lived_in, "first-rollout.yaml", "first", &["w1"])?;
        // Calico's heeds the drain's taint. Cilium's comes back each time, and is evicted twice more.
        assert_eq!(
            [lived_in.pods_made_by("tigera-operator")?, lived_in.pods_made_by("cilium-operator")?],
            [2, 4]
        );
        assert_eq!(lived_in.deeds_of("strimzi")?, ["rolling events-kafka-0"]);
        assert_eq!(lived_in.deeds_of("cnpg")?[1..], ["switchover from pg-1 to pg-2"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_rejoin_of_every_worker_goes_through() -> Result<()> {
    in_a_lived_in_cluster(|fleet, lived_in| {
        roll(fleet, lived_in, "rejoin.yaml", "rejoin", &["w1", "w2", "w3"])?;
        assert_eq!(fleet.runs("show-host")?, [1, 1, 1]);
        // A pod that was left on w1 may also be collected while there is no such Node.
        for deployment in ["tigera-operator", "cilium-operator"] {
            let made = lived_in.pods_made_by(deployment)?;
            assert!(made <= 6, "{deployment} has had {made} pods");
        }
        assert_eq!(
            lived_in.deeds_of("cnpg")?[1..],
            ["switchover from pg-1 to pg-2", "switchover from pg-2 to pg-1"]
        );
        assert_eq!(fleet.workers[1].read("/data/queue/starts")?, "queue-1\nqueue-1\n");
        fleet.cluster.require_back_after_restart(&fleet.workers)
    })
}
