//! `maxUnavailable: Auto` and `drain.surge`, while requests flow.

use anyhow::Result;
use noderoll_tests::{
    Fleet, OutageWatch, Traffic, WEB, WEB_PORT, WORKERS, Workload, alone, rollout,
};
use serde_json::json;

use crate::{FLEET, standalone};

#[test]
#[ignore = "needs root and the lab"]
fn slow_auto_takes_one_of_four_full_workers_at_a_time_and_two_of_four_light_ones() -> Result<()> {
    alone(|lab| {
        let Fleet { cluster, coordinator, server, .. } = &Fleet::start(lab, 4)?;
        cluster.apply(WEB)?;
        // Its budget would keep any two nodes apart.
        cluster
            .run("kubectl delete pdb --all; kubectl scale deployment web --replicas=8")?
            .exited(0)?;
        cluster.wait_available("deployment/web")?;
        let cpus: u64 =
            cluster.node("w1")?["status"]["allocatable"]["cpu"].as_str().unwrap().parse()?;
        let requests = json!({"requests": {"cpu": format!("{}m", cpus * 280)}});
        let load = Workload::deployment("load")
            .replicas(8)
            .container("resources", requests)
            .start(cluster)?;
        let traffic = Traffic::start(lab, server.address(), WEB_PORT)?;
        let most_at_once = |name| {
            let outages = OutageWatch::start(cluster)?;
            let file =
                rollout(name, &[WORKERS, "maxUnavailable: Auto", "steps: [{run: sleep 10}]"]);
            coordinator.apply(&file)?.exited(0)?;
            anyhow::Ok(outages.stop()?.most_at_once)
        };
        assert_eq!(most_at_once("full")?, 1);
        load.remove(cluster)?;
        assert_eq!(most_at_once("light")?, 2);
        traffic.stop()?.none_lost()?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_surge_keeps_every_replica_ready_and_gives_way_to_a_quota() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let cluster = &fleet.cluster;
        let probe =
            json!({"exec": {"command": ["true"]}, "initialDelaySeconds": 2, "periodSeconds": 1});
        let shop = Workload::deployment("shop").replicas(3).container("readinessProbe", probe);
        let shop = shop.budget("shop", json!({"maxUnavailable": 1})).start_on(cluster, "w1")?;
        let mut watch = cluster.command("kubectl");
        watch.args([
            "get",
            "deployment",
            "shop",
            "--watch",
            "-o",
            r#"jsonpath={.status.readyReplicas}{"\n"}"#,
        ]);
        let ready = lab.spawn("ready", &mut watch)?;
        ready.wait_for("3")?;
        let drain = |node: &str| {
            standalone(cluster, &format!("drain {node} --surge --ignore-daemonsets --timeout=90s"))?
                .exited(0)
        };
        let is_put_back = || {
            let deployment = cluster.get(&["deployment", "shop"])?;
            anyhow::Ok(
                deployment["spec"]["replicas"] == 3
                    && !deployment["metadata"].to_string().contains("noderoll"),
            )
        };
        drain("w1")?.mentions("deployment default/shop scaled to 6")?;
        let counts = ready.log()?;
        assert!(counts.lines().all(|it| it.parse().is_ok_and(|ready: u8| ready >= 3)), "{counts}");
        assert!(is_put_back()?);

        cluster
            .run("kubectl uncordon w1; kubectl create quota pods --hard=count/pods=3")?
            .exited(0)?;
        // A quota refuses nothing until its controller has counted.
        cluster
            .run("kubectl wait quota/pods --for=jsonpath={.status.used.count/pods}=3")?
            .exited(0)?;
        let node = cluster.nodes_of("shop")?.remove(0);
        let said = drain(&node)?.mentions("scaled back")?.mentions("evicting")?.stdout;
        assert!(said.find("scaled back") < said.find("evicting"), "{said}");
        assert!(is_put_back()?);
        cluster.run(&format!("kubectl uncordon {node}; kubectl delete quota pods"))?.exited(0)?;
        shop.remove(cluster)
    })
}
