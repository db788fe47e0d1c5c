//! A `Rejoin` of three workers, beside the script that an operator would write.

use anyhow::Result;
use noderoll_tests::{Fleet, Traffic, WEB, WEB_PORT, WORKERS, rollout};

use crate::figures::{Figures, in_turn, seconds};
use crate::web::{self, Evictions};

const CONTENDERS: [&str; 2] = ["noderoll", "script"];

pub fn run(fleet: &Fleet, rounds: u32) -> Result<()> {
    let mut figures = Figures::new("Rejoin 3 workers with 18 pods", &CONTENDERS);
    let cluster = &fleet.cluster;
    for (number, contender) in in_turn(rounds, CONTENDERS.len()).enumerate() {
        web::spread_evenly(cluster)?;
        let traffic = Traffic::start(cluster.lab(), fleet.server.address(), WEB_PORT)?;
        let before = Evictions::so_far(cluster)?;
        let file = rollout(&format!("rejoin-{number}"), &[WORKERS, "method: Rejoin"]);
        let taken = seconds(|| match CONTENDERS[contender] {
            "script" => script(fleet),
            _ => fleet.coordinator.apply(&file)?.exited(0).map(drop),
        })?;
        figures.note("Seconds", contender, taken);
        figures.note("Failed requests", contender, traffic.stop()?.failures.len() as f64);
        figures.note("Pods evicted", contender, before.since(cluster)?.granted);
    }
    figures.print();
    cluster.delete(WEB)
}

fn script(Fleet { cluster, workers, .. }: &Fleet) -> Result<()> {
    for worker in workers {
        cluster.kubectl(&["drain", worker.name(), "--ignore-daemonsets"])?;
        worker.sh("kubeadm reset --force")?;
        cluster.kubectl(&["delete", "node", worker.name()])?;
        cluster.join(worker)?;
    }
    Ok(())
}
