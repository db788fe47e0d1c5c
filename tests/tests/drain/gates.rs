//! Gates, rollbacks, and the other limits on when a node may go.

use anyhow::Result;
use noderoll_tests::{OutageWatch, WORKERS, rollout};
use serde_json::json;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_change_that_breaks_a_gate_stops_at_the_canary_and_is_rolled_back() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        w1.sh("mkdir -p /srv/shop; echo fine >/srv/shop/healthz; systemd-run -qu shop busybox httpd -f -p 8000 -h /srv/shop")?;
        fleet.install_hook("break", "rm -f /srv/shop/healthz")?;
        fleet.install_hook("mend", "echo fine >/srv/shop/healthz")?;
        let gate = format!("gates: [{{http: {{url: 'http://{}:8000/healthz', contains: fine}}, stableFor: 1s, timeout: 4s}}]", w1.address());
        let spec = [WORKERS, "steps: [{hook: break}]", "undo: [{hook: mend}]", &gate, "onGateFailure: Rollback"];
        coordinator.apply(&rollout("shop", &spec))?.exited(1)?.mentions("RolledBack")?;
        assert_eq!((fleet.runs("break")?, fleet.runs("mend")?), (vec![1, 0, 0], vec![1, 0, 0]));
        assert!(coordinator.get("events")?.iter().any(|event| event["message"].to_string().contains("it answered 404")));
        w1.sh("systemctl stop shop")?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn rollback_by_command_takes_the_failed_node_first() -> Result<()> {
    FLEET.test(|_, fleet| {
        let coordinator = &fleet.coordinator;
        fleet.install_hook("needed", "[ $NODEROLL_NODE != w2 ]")?;
        fleet.install_hook("change", "[ $NODEROLL_NODE != w3 ]")?;
        fleet.install_hook("undo", "")?;
        let spec =
            [WORKERS, "needed: {hook: needed}", "steps: [{hook: change}]", "undo: [{hook: undo}]"];
        coordinator.apply(&rollout("back", &spec))?.exited(1)?;
        assert_eq!(coordinator.phases("back")?, ["Done", "Unneeded", "Failed"]);

        let watch = OutageWatch::start(&fleet.cluster)?;
        coordinator.expect(0, "rollback back --wait")?;
        let outages = watch.stop()?;
        assert_eq!((outages.most_at_once, outages.order), (1, vec!["w3".into(), "w1".into()]));
        assert_eq!(fleet.runs("undo")?, [1, 0, 1]);
        coordinator.apply(&rollout("back", &spec))?.exited(1)?.mentions("RolledBack")?;
        fleet.cluster.require_no_traces()
    })
}

/// As much of a storage system's own kind as its example's gate reads.
fn storage_kind(group: &str, version: &str, kind: &str, plural: &str) -> String {
    let anything = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": anything}]}})
    .to_string()
}

#[test]
#[ignore = "needs root and the lab"]
fn the_storage_examples_hold_the_rollout_while_redundancy_is_unknown_or_degraded() -> Result<()> {
    let examples = [
        (
            "longhorn",
            "longhorn-system",
            ["longhorn.io", "v1beta2", "Volume", "volumes"],
            [("attached", "degraded"), ("detached", "unknown")]
                .map(|(state, robustness)| json!({"state": state, "robustness": robustness})),
        ),
        (
            "ceph",
            "rook-ceph",
            ["ceph.rook.io", "v1", "CephCluster", "cephclusters"],
            ["HEALTH_WARN", "HEALTH_OK"].map(|word| json!({"ceph": {"health": word}})),
        ),
    ];
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        for (name, namespace, [group, version, kind, plural], [degraded, healthy]) in &examples {
            fleet.install_hook("upgrade-packages", noderoll_tests::UNTIL_RELEASED)?;
            let example = noderoll_tests::example(&format!("gate-{name}.yaml"))?;
            let example = example.replace("packages: {}", "hook: upgrade-packages");
            coordinator.begin(&example.replace("stableFor: 1m30s", "stableFor: 1s"))?;
            coordinator.wait_status(name, "w1", "the cluster does not serve")?;
            cluster.apply(&storage_kind(group, version, kind, plural))?;
            cluster.run(&format!("kubectl create namespace {namespace}; kubectl wait --for=condition=Established crd --all"))?.exited(0)?;
            cluster.run(&format!("kubectl create clusterrole {name} --verb=list --resource={plural}.{group}
                                  kubectl create clusterrolebinding {name} --clusterrole={name} --serviceaccount=kube-system:noderoll"))?.exited(0)?;
            let report = |status| {
                let metadata = json!({"name": "data", "namespace": namespace});
                cluster.apply(&json!({"apiVersion": format!("{group}/{version}"), "kind": kind, "metadata": metadata, "status": status}).to_string())
            };
            report(healthy)?;
            fleet.workers[0].wait_runs("upgrade-packages", 1)?;
            report(degraded)?;
            fleet.workers[0].write("/root/go", "")?;
            coordinator.wait_status(name, "w1", "data: its status.")?;
            assert_eq!(coordinator.phases(name)?, ["Gate", "Queued", "Queued"]);

            coordinator.expect(0, &format!("abort {name}"))?;
            report(healthy)?;
            coordinator.wait_status(name, "w1", "Done")?;
        }
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_broken_pod_network_keeps_workloads_off_the_node() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        w1.install_hook("isolate", "iptables -I FORWARD -i cni0 -j DROP")?;
        w1.install_counted_hook("healthy", "")?;
        let gates =
            "gates: [{hook: healthy}, {podNetwork: {image: 'lab.test/busybox:1'}, timeout: 2m}]";
        coordinator.begin(&rollout(
            "network",
            &["nodes: {names: [w1]}", "steps: [{hook: isolate}]", gates],
        ))?;
        coordinator.wait_status("network", "w1", "on w1 cannot reach the serving pod")?;
        assert!(cluster.is_cordoned("w1")?);

        w1.sh("iptables -D FORWARD -i cni0 -j DROP")?;
        coordinator.expect(0, "watch network")?;
        assert_eq!(w1.runs("healthy")?, 2, "before and after");
        assert_eq!(
            w1.sh("grep -rl '\"network[.]' /var/lib/noderoll-agent/steps | wc -l")?,
            "2",
            "the step and the checkpoint of its success leave a record, and probes none"
        );
        cluster.kubectl(&[
            "wait",
            "--for=delete",
            "pods",
            "-n",
            "kube-system",
            "-l",
            "noderoll/probe",
        ])?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn windows_racks_and_a_tolerated_failure() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("change", "[ $NODEROLL_NODE != w2 ]")?;
        cluster.run("kubectl label node w1 w3 rack=a; kubectl label node w2 rack=b")?.exited(0)?;
        let file = |opens: &str, closes: &str| {
            let clock = |when| lab.sh(&format!("TZ=Asia/Tokyo date -d '{when}' +%H:%M"));
            let window = format!("windows: [{{start: '{}', end: '{}', timeZone: Asia/Tokyo}}]", clock(opens)?, clock(closes)?);
            let pace = "canary: {count: 0}\n  batches: {}\n  maxUnavailable: 3\n  maxFailures: 1\n  oneAtATimeBy: rack";
            anyhow::Ok(rollout("racks", &[WORKERS, "steps: [{hook: change}]", pace, &window]))
        };
        coordinator.with_file(&["apply", "--yes"], &file("+2 hours", "+3 hours")?)?.exited(0)?.mentions("wave 1: w1, w3")?.mentions("wave 2: w2")?;
        coordinator.wait_status("racks", "w1", "the maintenance window")?;

        let watch = OutageWatch::start(cluster)?;
        coordinator.apply(&file("-1 hour", "+1 hour")?)?.exited(1)?;
        let outages = watch.stop()?;
        assert_eq!((outages.most_at_once, outages.order[2].as_str()), (2, "w2"));
        coordinator.expect(5, "skip racks w2 --wait")?;
        cluster.run("kubectl uncordon w2; kubectl label node w1 w2 w3 rack-")?.exited(0)?;
        cluster.require_no_traces()
    })
}
