//! Each method does what it says, and the cluster's workloads do not notice.

use anyhow::Result;
use noderoll_tests::{
    OutageWatch, Traffic, WEB, WEB_PORT, WORKERS, Workload, in_parallel, rollout,
};
use serde_json::json;

use crate::FLEET;

const NOTHING_OF_THE_NODE: &str = r#"
[ -z "$(ctr -n k8s.io containers list -q)" ] || { echo "a container is left"; exit 1; }
! pgrep -x kubelet && ! pgrep -f containerd-shim-runc-v[2] && ! ip link show cni0 2>/dev/null || exit 1
for path in /var/lib/kubelet /var/lib/cni /etc/kubernetes/kubelet.conf /etc/cni/net.d/10-pods.conflist; do
  [ ! -e $path ] || { echo "$path is left"; exit 1; }
done
echo "$NODEROLL_ROLLOUT has $NODEROLL_NODE bare"
"#;

#[test]
#[ignore = "needs root and the lab"]
fn a_rejoin_loses_no_request_and_brings_each_node_back_as_it_was() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("bare", NOTHING_OF_THE_NODE)?;
        cluster.run("kubectl label node w1 w2 w3 rack=r4 node-role.kubernetes.io/storage=
                     kubectl annotate node w1 w2 w3 example.com/owner='team a'
                     kubectl taint node w1 w2 w3 disk=slow:PreferNoSchedule")?.exited(0)?;
        cluster.apply(WEB)?;
        cluster.wait_available("deployment/web")?;
        let before = cluster.list(&["nodes", "w1", "w2", "w3"])?;
        let (traffic, outages) = (Traffic::start(lab, fleet.server.address(), WEB_PORT)?, OutageWatch::start(cluster)?);

        let file = rollout("rejoin", &[WORKERS, "method: Rejoin", "steps: [{hook: bare}]"]);
        coordinator.apply(&file)?.exited(0)?.mentions("w2 Drain")?;

        traffic.stop()?.none_lost()?;
        let outages = outages.stop()?;
        assert_eq!((outages.most_at_once, outages.order), (1, vec!["w1".into(), "w2".into(), "w3".into()]));
        assert_eq!(fleet.runs("bare")?, [1, 1, 1]);
        for (before, after) in before.iter().zip(cluster.list(&["nodes", "w1", "w2", "w3"])?) {
            assert_ne!(after["metadata"]["uid"], before["metadata"]["uid"]);
            assert_eq!(after["metadata"]["labels"], before["metadata"]["labels"]);
            assert_eq!(after["metadata"]["annotations"]["example.com/owner"], "team a");
            assert_eq!(after["spec"]["taints"], json!([{"key": "disk", "value": "slow", "effect": "PreferNoSchedule"}]));
        }
        cluster.require_no_traces()?;
        fleet.workers[0].run("grep -rs noderoll/joining /var/lib/kubelet/*.{env,yaml} /etc/default /etc/kubernetes")?.exited(1)?;
        assert_eq!(cluster.list(&["secrets", "-n", "kube-system", "--field-selector=type=bootstrap.kubernetes.io/token"])?.len(), 1, "only the lab's own");
        coordinator.expect(0, "logs w3")?.mentions("rejoin has w3 bare")?;

        coordinator.apply(&file)?.exited(0)?.mentions("run 1 was applied at")?;
        assert_eq!(fleet.runs("bare")?, [1, 1, 1]);
        cluster.kubectl(&["taint", "node", "w1", "w2", "w3", "disk-"])?;
        cluster.delete(WEB)?;
        cluster.require_back_after_restart(&fleet.workers)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_daemon_with_no_tolerations_and_a_pod_that_fits_nowhere_else_come_back() -> Result<()> {
    FLEET.test(|_, fleet| {
        let cluster = &fleet.cluster;
        cluster.kubectl(&["label", "node", "w2", "gpu=yes"])?;
        let slow =
            json!({"exec": {"command": ["true"]}, "initialDelaySeconds": 4, "periodSeconds": 1});
        let daemon = Workload::new("DaemonSet", "plain")
            .replicas(3)
            .container("readinessProbe", slow.clone())
            .start(cluster)?;
        let pinned = Workload::deployment("pinned")
            .pod("nodeSelector", json!({"gpu": "yes"}))
            .container("readinessProbe", slow)
            .start(cluster)?;

        let file = rollout("pinned", &["nodes: {names: [w2]}", "method: Rejoin"]);
        fleet.coordinator.apply(&file)?.exited(0)?.mentions("fits on no other node")?;

        // With no waiting here: the rollout must not have ended before they were ready.
        let on_w2 = cluster.list(&["pods", "--field-selector=spec.nodeName=w2"])?;
        let ready: Vec<_> = on_w2
            .iter()
            .map(|pod| {
                json!([
                    pod["metadata"]["labels"]["app"],
                    pod["status"]["containerStatuses"][0]["ready"]
                ])
            })
            .collect();
        assert_eq!(ready, [json!(["pinned", true]), json!(["plain", true])]);
        cluster.require_no_traces()?;
        daemon.remove(cluster).and(pinned.remove(cluster))?;
        cluster.require_back_after_restart([&fleet.workers[1]])
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn in_place_reboots_only_the_hosts_that_ask_for_it() -> Result<()> {
    FLEET.test(|_, fleet| {
        let boot_ids = || in_parallel(&fleet.workers, |worker| worker.boot_id());
        let (before, node) = (boot_ids()?, fleet.cluster.node("w1")?);
        let patch = r#"{run: "[ $NODEROLL_NODE != w1 ] || touch /run/reboot-required"}"#;
        let steps = format!("steps: [{patch}, {{reboot: IfRequired}}]");
        fleet
            .coordinator
            .apply(&rollout("patch", &["nodes: {names: [w1, w2]}", "canary: {count: 0}", &steps]))?
            .exited(0)?;

        let (after, same_node) = (boot_ids()?, fleet.cluster.node("w1")?);
        assert!(after[0] != before[0] && after[1..] == before[1..]);
        assert_eq!(same_node["metadata"]["uid"], node["metadata"]["uid"]);
        assert_eq!(same_node["status"]["nodeInfo"]["bootID"], after[0]);
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_blank_host_is_added_and_then_removed() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (cluster, coordinator, host) =
            (&fleet.cluster, &fleet.coordinator, lab.boot("w4", 24)?);
        coordinator.enrol(&host, &["--label=batch=new"])?;
        coordinator
            .apply(&rollout(
                "script",
                &["method: Add", "nodes: {names: [w4]}", "steps: [{run: id}]"],
            ))?
            .exited(3)?
            .mentions("--allow-scripts")?;

        coordinator
            .apply(&rollout("add", &["method: Add", "nodes: {selector: batch=new}"]))?
            .exited(0)?;
        assert_eq!(coordinator.host("w4")?["node"], "w4");
        cluster.require_no_traces()?;
        cluster.require_back_after_reboot(&host, "w4")?;
        let pod = Workload::deployment("guest").start_on(cluster, "w4")?;

        coordinator
            .apply(&rollout("remove", &["method: Remove", "nodes: {names: [w4]}"]))?
            .exited(0)?;
        assert_eq!(cluster.list(&["nodes"])?.len(), 4);
        assert!(matches!(&cluster.nodes_of("guest")?[..], [node] if node != "w4"));
        assert_eq!(
            host.sh("noderoll-agent scan -o json; systemctl is-enabled kubelet || true")?,
            "[]\ndisabled"
        );
        assert_eq!(coordinator.host("w4")?["status"], json!(["Spare"]));

        coordinator.expect(0, "delete host w4")?;
        host.power_off()?;
        pod.remove(cluster)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_custom_cluster_leaves_and_joins_through_the_operators_hooks() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, w3) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[2]);
        let file =
            rollout("custom", &["nodes: {names: [w3]}", "method: Rejoin", "steps: [{hook: bare}]"]);
        w3.install_counted_hook("bare", NOTHING_OF_THE_NODE)?;
        coordinator.begin(&cluster.registration_with("custom: {leave: leave, join: join}"))?;
        coordinator.apply(&file)?.exited(3)?.mentions("w3 has no hook leave")?;

        w3.install_counted_hook("leave", "kubeadm reset --force")?;
        w3.install_counted_hook("join", &cluster.join_command())?;
        coordinator
            .apply(&(file.clone() + "  uninstall: Script\n"))?
            .exited(3)?
            .mentions("leaves by a hook")?;
        let before = cluster.node("w3")?;
        coordinator.apply(&file)?.exited(0)?;
        let after = cluster.node("w3")?;
        assert_eq!([w3.runs("leave")?, w3.runs("bare")?, w3.runs("join")?], [1, 1, 1]);
        assert_ne!(after["metadata"]["uid"], before["metadata"]["uid"]);
        assert_eq!(after["metadata"]["labels"], before["metadata"]["labels"]);
        coordinator.register(cluster)?;
        cluster.require_back_after_restart([w3])?;
        cluster.require_no_traces()
    })
}
