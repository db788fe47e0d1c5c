//! A `Rejoin` of three workers, beside the script that an operator would write.

use anyhow::Result;
use noderoll_tests::{Fleet, WORKERS, rollout};

use crate::figures::Figures;
use crate::web;

const CONTENDERS: [&str; 2] = ["noderoll", "script"];

pub fn run(fleet: &Fleet, rounds: u32) -> Result<()> {
    let figures = Figures::new("Rejoin 3 workers with 18 pods", &CONTENDERS);
    web::race(fleet, figures, rounds, |number, contender| match CONTENDERS[contender] {
        "script" => script(fleet),
        _ => {
            let file = rollout(&format!("rejoin-{number}"), &[WORKERS, "method: Rejoin"]);
            fleet.coordinator.apply(&file)?.exited(0).map(drop)
        }
    })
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
