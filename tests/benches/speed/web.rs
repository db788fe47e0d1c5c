//! The workload that is drained, and the API server's own count of evictions.

use anyhow::{Result, ensure};
use noderoll_tests::{Cluster, Fleet, PATIENCE, Traffic, WEB, WEB_PORT, wait_for};

use crate::figures::{Figures, in_turn, seconds};

/// Six on each of three workers.
pub const REPLICAS: usize = 18;

/// Times each contender's work while requests flow. `work` is given the number of the turn, and the contender.
pub fn race(
    Fleet { cluster, server, .. }: &Fleet,
    mut figures: Figures,
    rounds: u32,
    work: impl Fn(usize, usize) -> Result<()>,
) -> Result<()> {
    for (number, contender) in in_turn(rounds, figures.columns()).enumerate() {
        spread_evenly(cluster)?;
        let traffic = Traffic::start(cluster.lab(), server.address(), WEB_PORT)?;
        let before = Evictions::so_far(cluster)?;
        figures.note("Seconds", contender, seconds(|| work(number, contender))?);
        figures.note("Failed requests", contender, traffic.stop()?.failures.len() as f64);
        figures.note("Pods evicted", contender, before.since(cluster)?.granted);
        cluster.kubectl(&["uncordon", "w1"])?;
    }
    figures.print();
    cluster.delete(WEB)
}

pub fn spread_evenly(cluster: &Cluster) -> Result<()> {
    // For 18 pods that is the same budget, but it lets a surge's extra pods count.
    cluster.apply(&WEB.replace("maxUnavailable: 1", &format!("minAvailable: {}", REPLICAS - 1)))?;
    wait_for("six pods on each worker", PATIENCE, || {
        scale(cluster, 0)?;
        scale(cluster, REPLICAS)?;
        let nodes = cluster.nodes_of("web")?;
        let has_its_share = |node| nodes.iter().filter(|it| *it == node).count() == REPLICAS / 3;
        ensure!(nodes.iter().all(has_its_share), "they are on {nodes:?}");
        Ok(())
    })
}

/// Waits until it has that many pods and no more, all ready.
pub fn scale(cluster: &Cluster, replicas: usize) -> Result<()> {
    cluster.kubectl(&["scale", "deployment/web", &format!("--replicas={replicas}")])?;
    cluster.wait(&["deployment/web"], "to be ready", |web| {
        web["status"]["readyReplicas"].as_u64().unwrap_or(0) == replicas as u64
    })?;
    wait_for("the old pods to go", PATIENCE, || {
        let pods = cluster.uids_of("web")?.len();
        ensure!(pods == replicas, "{pods} are left");
        Ok(())
    })
}

#[derive(Clone, Copy, Default)]
pub struct Evictions {
    pub asked: f64,
    pub granted: f64,
}

impl Evictions {
    pub fn so_far(cluster: &Cluster) -> Result<Self> {
        let (metrics, mut sum) = (cluster.kubectl(&["get", "--raw", "/metrics"])?, Self::default());
        let counters =
            metrics.lines().filter_map(|line| line.rsplit_once(' ')).filter(|(name, _)| {
                name.starts_with("apiserver_request_total{") && name.contains(r#""eviction""#)
            });
        for (name, count) in counters {
            let count: f64 = count.parse()?;
            sum.asked += count;
            sum.granted += if name.contains(r#"code="20"#) { count } else { 0.0 };
        }
        Ok(sum)
    }

    pub fn since(self, cluster: &Cluster) -> Result<Self> {
        let now = Self::so_far(cluster)?;
        Ok(Self { asked: now.asked - self.asked, granted: now.granted - self.granted })
    }
}
