//! The lived-in cluster: the workloads of `lab/manifests/lived-in.yaml`, and their operators.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{Cluster, Fleet, GATEWAY, PATIENCE, Process, in_parallel, repository, wait_for};

const MANIFEST: &str = include_str!("../lab/manifests/lived-in.yaml");

/// It cannot be undone, so a test that starts it ends its lab.
pub struct LivedIn {
    cluster: Cluster,
    operators: Process,
    pods: Process,
}

impl LivedIn {
    /// Every pod that is free to choose its node starts on `w1`.
    pub fn start(fleet: &Fleet) -> Result<Self> {
        let (cluster, lab) = (&fleet.cluster, fleet.cluster.lab());
        in_parallel(&fleet.workers, |worker| worker.sh("mkdir /data/queue"))?;
        let authority = lab.sh(&format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=operators -addext subjectAltName=IP:{GATEWAY} \
               -keyout operators.key -out operators.crt 2>/dev/null
             base64 -w0 operators.crt"
        ))?;
        let webhook = format!("{GATEWAY}:9445");
        let mut operators = cluster.command(repository("tests/standins/operators"));
        let operators =
            lab.spawn("operators", operators.args([&webhook, "operators.crt", "operators.key"]))?;
        let mut watch = cluster.command("kubectl");
        watch.args(["get", "pods", "--all-namespaces", "--watch", "--output=name"]);
        let pods = lab.spawn("pods", &mut watch)?;

        cluster.kubectl(&["taint", "nodes", "cp1", "w2", "w3", "lab/placing:PreferNoSchedule"])?;
        // The taint alone would be outweighed for a pod that both avoids its twin and spreads by default.
        cluster.kubectl(&["cordon", "w2", "w3"])?;
        cluster
            .apply(&MANIFEST.replace("@WEBHOOK@", &webhook).replace("@AUTHORITY@", &authority))?;
        cluster.kubectl(&["create", "job", "backup-1", "--from=cronjob/backup"])?;
        let stuck = ["pods", "-A", "-l", "app in (stuck,legacy)"];
        cluster.wait(&stuck, "to run", |pods| count(pods, is_ready) == 2)?;
        cluster.run("kubectl delete --wait=false pod/stuck namespace/retired")?.exited(0)?;
        let free = "app in (tigera-operator,cilium-operator,pair,ingress,cache,scaled,preview,site,crashing,backup,kafka)";
        cluster.wait(&["pods", "-A", "-l", free], "to be on w1", |pods| {
            count(pods, |pod| pod["spec"]["nodeName"] == "w1") == 14
        })?;
        cluster.kubectl(&["uncordon", "w2", "w3"])?;
        cluster.kubectl(&["taint", "nodes", "cp1", "w2", "w3", "lab/placing-"])?;

        // The kubelet takes the grace away once a pod has stopped.
        cluster.wait(&stuck, "to stop", |pods| {
            count(pods, |pod| pod["metadata"]["deletionGracePeriodSeconds"] == 0) == 2
        })?;
        let lived_in = Self { cluster: cluster.clone(), operators, pods };
        lived_in.wait_steady()?;
        Ok(lived_in)
    }

    /// Waits until every pod that can be ready is, and each budget has counted its pods.
    pub fn wait_steady(&self) -> Result<()> {
        wait_for("the lived-in cluster to be steady", PATIENCE, || {
            let unready = self.unready()?;
            ensure!(unready.is_empty(), "these are not ready: {unready:?}");
            let budgets = self.cluster.list(&["pdb", "-A"])?;
            let healthy: Vec<_> =
                budgets.iter().map(|budget| &budget["status"]["currentHealthy"]).collect();
            ensure!(healthy == [0, 1, 2, 1, 1], "the budgets count {healthy:?} healthy pods");
            let crashing = self.cluster.get(&["pods", "-l", "app=crashing"])?;
            ensure!(
                count(&crashing, |pod| pod["status"]["phase"] == "Running") == 2,
                "the crashing pods have yet to run"
            );
            Ok(())
        })
    }

    /// The pods that should be ready and are not, which leaves out those that crash, have ended or are stuck.
    fn unready(&self) -> Result<Vec<String>> {
        let pods = self.cluster.list(&["pods", "-A", "-l", "app!=crashing"])?;
        let is_wanted = |pod: &&Value| pod["metadata"]["deletionTimestamp"].is_null();
        let unready = pods.iter().filter(is_wanted).filter(|pod| !is_ready(pod));
        Ok(unready.filter_map(|pod| pod["metadata"]["name"].as_str()).map(str::to_owned).collect())
    }

    /// How many pods a Deployment has had.
    pub fn pods_made_by(&self, deployment: &str) -> Result<usize> {
        let (log, prefix) = (self.pods.log()?, format!("pod/{deployment}-"));
        Ok(log.lines().filter(|line| line.starts_with(&prefix)).collect::<BTreeSet<_>>().len())
    }

    /// What the stand-in for `operator` has done so far.
    pub fn deeds_of(&self, operator: &str) -> Result<Vec<String>> {
        let (log, prefix) = (self.operators.log()?, format!("{operator}: "));
        Ok(log.lines().filter_map(|line| line.strip_prefix(&prefix)).map(str::to_owned).collect())
    }
}

fn count(pods: &Value, condition: impl Fn(&Value) -> bool) -> usize {
    pods["items"].as_array().into_iter().flatten().filter(|pod| condition(pod)).count()
}

fn is_ready(pod: &Value) -> bool {
    pod["status"]["containerStatuses"][0]["ready"] == true
}
