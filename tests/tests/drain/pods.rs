//! Drained means that the pods are gone, and the right ones.

use anyhow::Result;
use noderoll_tests::{PATIENCE, Traffic, Workload, rollout, wait_until};
use serde_json::json;

use crate::{FLEET, drain_until, standalone};

/// It takes its time to stop, and then leaves a file named after it in the host's /data/stopped.
fn slow(name: &str, seconds: u32) -> Workload {
    let last_words = format!("sleep {seconds}; date +%s >/volume/{name}; exit");
    Workload::deployment(name)
        .script(&format!("trap '{last_words}' TERM; sleep 2147483647 & wait"))
        .volume(json!({"hostPath": {"path": "/data/stopped", "type": "DirectoryOrCreate"}}))
}

#[test]
#[ignore = "needs root and the lab"]
fn the_change_waits_until_none_one_or_two_slow_pods_have_stopped() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.workers.iter().try_for_each(|worker| worker.sh("rm -rf /data/stopped").map(drop))?;
        fleet.install_hook("markers", "echo found: $(ls /data/stopped 2>/dev/null).")?;
        let placed = [("one", "w2"), ("two", "w3"), ("three", "w3")];
        let started = placed.iter().map(|(name, node)| slow(name, 6).only_on(node).start(cluster));
        let workloads = started.collect::<Result<Vec<_>>>()?;

        let spec = [
            noderoll_tests::WORKERS,
            "canary: {count: 0}",
            "batches: {}",
            "maxUnavailable: 3",
            "steps: [{hook: markers}]",
        ];
        coordinator.apply(&rollout("slow", &spec))?.exited(0)?;
        for (node, found) in
            [("w1", "found: ."), ("w2", "found: one."), ("w3", "found: three two.")]
        {
            coordinator.expect(0, &format!("logs {node}"))?.mentions(found)?;
        }
        cluster.delete_all(workloads)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_pod_that_comes_back_elsewhere_under_the_same_name_is_left_alone() -> Result<()> {
    FLEET.test(|_, fleet| {
        let cluster = &fleet.cluster;
        let database = Workload::new("StatefulSet", "db")
            .budget("db", json!({"minAvailable": 1}))
            .start_on(cluster, "w1")?;
        let mut drain = drain_until(cluster, "same-name", "w1", "PodDisruptionBudget default/db")?;
        cluster.kubectl(&["delete", "pod", "db-0"])?;
        database.wait_ready(cluster)?;
        let successor = cluster.get(&["pod", "db-0"])?;
        cluster.kubectl(&["delete", "pdb", "db"])?;

        drain.wait()?.exited(0)?;
        let after = cluster.get(&["pod", "db-0"])?;
        assert_ne!(after["spec"]["nodeName"], "w1");
        assert_eq!(after["metadata"]["uid"], successor["metadata"]["uid"]);
        assert!(after["metadata"]["deletionTimestamp"].is_null());
        cluster.kubectl(&["uncordon", "w1"])?;
        database.remove(cluster)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn critical_pods_go_last_and_a_late_arrival_goes_too() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, w1) = (&fleet.cluster, &fleet.workers[0]);
        let critical = slow("critical", 0).pod("priorityClassName", json!("system-cluster-critical")).only_on("w1").start(cluster)?;
        let ordinary = slow("ordinary", 5).only_on("w1").start(cluster)?;
        let mut drain = drain_until(cluster, "tiers", "w1", "is evicted after the ordinary pods")?;
        let owner = json!([{"apiVersion": "example.com/v1", "kind": "Widget", "name": "w", "uid": "1", "controller": true}]);
        cluster.apply(&Workload::new("Pod", "late").pod("nodeName", json!("w1")).metadata("ownerReferences", owner).manifest())?;

        drain.wait()?.exited(0)?.mentions("evicting pod default/late")?;
        assert!(cluster.list(&["pods", "--field-selector=spec.nodeName=w1"])?.is_empty());
        let stopped = |name| anyhow::Ok(w1.read(&format!("/data/stopped/{name}"))?.trim().parse::<u64>()?);
        assert!(stopped("critical")? >= stopped("ordinary")?);
        cluster.delete_all([critical, ordinary])?;
        cluster.kubectl(&["uncordon", "w1"]).map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_volume_must_detach_and_an_unreachable_node_confirms_nothing() -> Result<()> {
    FLEET.test(|_, fleet| {
        let cluster = &fleet.cluster;
        let attachment = json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "a"},
            "spec": {"attacher": "example.com", "nodeName": "w1", "source": {"persistentVolumeName": "disk"}}});
        cluster.apply(&attachment.to_string())?;
        let mut drain = drain_until(cluster, "detach", "w1", "volume disk, which has yet to detach")?;
        cluster.delete(&attachment.to_string())?;
        drain.wait()?.exited(0)?;
        cluster.kubectl(&["uncordon", "w1"])?;

        // A Node with no kubelet behind it, which the cluster has given up on.
        let lost = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "lost"},
            "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        cluster.apply(&lost.to_string())?;
        let stranded = Workload::new("Pod", "stranded").pod("nodeName", json!("lost")).pod("terminationGracePeriodSeconds", json!(4));
        cluster.apply(&stranded.manifest())?;
        standalone(cluster, "drain lost --ignore-daemonsets --force --timeout=20s")?.exited(0)?.mentions("evicting pod default/stranded")?;
        let (now, stranded) = (cluster.run("date -u +%FT%TZ")?.success()?, cluster.get(&["pod", "stranded"])?);
        assert_eq!(stranded["metadata"]["deletionGracePeriodSeconds"], 4);
        assert!(stranded["metadata"]["deletionTimestamp"].as_str().unwrap() < now.as_str(), "its grace had not run out at {now}");
        cluster.run("kubectl delete node lost; kubectl delete pods -A --force --field-selector=spec.nodeName=lost")?.exited(0).map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn each_workload_gets_the_rule_that_names_it() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        let until_told = |name| format!("until [ -e /volume/{name} ]; do sleep 0.2; done");
        let on_host = json!({"hostPath": {"path": "/data/job", "type": "DirectoryOrCreate"}});
        let workloads = [
            Workload::deployment("stays"),
            Workload::new("Job", "report").script(&until_told("report")).volume(on_host.clone()).pod("restartPolicy", json!("Never")),
            Workload::new("CronJob", "backup").script(&until_told("backup")).volume(on_host).pod("restartPolicy", json!("Never")),
            Workload::deployment("cache").volume(json!({"emptyDir": {}})),
            Workload::deployment("guarded").budget("guarded", json!({"maxUnavailable": 0})),
        ];
        let workloads = noderoll_tests::in_parallel(workloads, |workload| workload.only_on("w1").start(cluster))?;
        let before = cluster.uids_of("stays")?;
        let file = |rules| rollout("rules", &["nodes: {names: [w1]}", "steps: [{run: 'true'}]", rules]);
        coordinator.apply(&file(""))?.exited(3)?.mentions("empty-dir: default/cache")?.mentions("budget-never-allows: default/guarded")?;

        let misspelt = file("drain: {workloads: [{name: default/bakcup, waitForCompletion: true}]}");
        coordinator.with_file(&["plan"], &misspelt)?.mentions("Warning rule-matches-nothing: default/bakcup")?;

        coordinator.begin(&file(
            "drain: {workloads: [{name: default/backup, waitForCompletion: true},
             {name: default/stays, skip: true}, {name: default/report, waitForCompletion: true},
             {name: default/cache, deleteEmptyDirData: true}, {name: default/guarded, allowDowntime: true}]}",
        ))?;
        coordinator.wait_status("rules", "w1", "is allowed to run to completion")?;
        let labels = &cluster.node("w1")?["metadata"]["labels"];
        assert!(labels["node.kubernetes.io/exclude-from-external-load-balancers"].is_string());
        for (name, job) in [("report", "report"), ("backup", "backup-1")] {
            assert!(cluster.is_cordoned("w1")?);
            w1.write(&format!("/data/job/{name}"), "")?;
            cluster.wait(&["job", job], "to succeed at its first try", |job| job["status"]["succeeded"] == 1 && job["status"]["failed"].is_null())?;
        }
        coordinator.expect(0, "watch rules")?;
        assert_eq!(cluster.uids_of("stays")?, before);
        assert!(cluster.node("w1")?["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"].is_null());
        cluster.delete_all(workloads)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_single_replica_loses_no_request_under_surge() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "wiki"},
            "spec": {"type": "NodePort", "selector": {"app": "wiki"}, "ports": [{"port": 8080, "nodePort": 30081}]}});
        let wiki = Workload::deployment("wiki")
            .script("trap exit TERM; sleep 5; hostname >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait")
            .container("readinessProbe", json!({"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5}))
            .container("lifecycle", json!({"preStop": {"sleep": {"seconds": 3}}}))
            .budget("wiki", json!({"minAvailable": 1}))
            .with(service)
            .start_on(cluster, "w1")?;
        let autoscaler = json!({"apiVersion": "autoscaling/v1", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "scaled"},
            "spec": {"maxReplicas": 1, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "scaled"}}});
        let scaled = Workload::deployment("scaled").with(autoscaler).start_on(cluster, "w1")?;
        let traffic = Traffic::start(lab, fleet.server.address(), 30081)?;

        // A drain that is told to end puts the Deployment back.
        let mut drain = cluster.command("noderoll");
        drain.args(["drain", "w1", "--ignore-daemonsets", "--surge-single-replicas", "--pod-selector=app=wiki"]);
        let mut drain = lab.spawn("surge", &mut drain)?;
        drain.wait_for("waits for a second replica")?;
        drain.signal(nix::sys::signal::Signal::SIGTERM)?;
        drain.wait()?.exited(1)?.mentions("interrupted")?;
        assert_eq!(cluster.get(&["deployment", "wiki"])?["spec"]["replicas"], 1);

        let file = rollout("surge", &["nodes: {names: [w1]}", "steps: [{run: 'true'}]", "drain: {singleReplica: Surge}"]);
        coordinator.apply(&file)?.exited(0)?.mentions("surge-ruled-out: default/scaled")?;
        traffic.stop()?.none_lost()?;
        let after = cluster.get(&["deployment", "wiki"])?;
        assert_eq!(after["spec"]["replicas"], 1);
        assert!(!after["metadata"].to_string().contains("noderoll"));
        wait_until("one pod, elsewhere", PATIENCE, || Ok(matches!(&cluster.nodes_of("wiki")?[..], [node] if node != "w1")))?;
        cluster.delete_all([wiki, scaled])
    })
}
