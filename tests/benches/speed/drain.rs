//! `noderoll drain`, beside `kubectl drain` and the eager loop.

use anyhow::{Result, ensure};
use noderoll_tests::{Cluster, Fleet, WEB};

use crate::eager;
use crate::figures::{Figures, in_turn, seconds};
use crate::web::{self, Evictions};

const CONTENDERS: [&str; 3] = ["noderoll", "kubectl", "eager loop"];
const CROWD: usize = 100;

pub fn under_a_budget(Fleet { cluster, .. }: &Fleet, rounds: u32) -> Result<()> {
    let mut figures = Figures::new("Drain 6 pods under a budget", &CONTENDERS);
    for contender in in_turn(rounds, CONTENDERS.len()) {
        web::spread_evenly(cluster)?;
        measure(cluster, "w1", contender, &mut figures)?;
    }
    figures.print();
    cluster.delete(WEB)
}

pub fn with_a_surge(fleet: &Fleet, rounds: u32) -> Result<()> {
    let commands = ["noderoll drain --surge", "kubectl drain"];
    let figures = Figures::new("Drain 6 of 18 pods under `minAvailable: 17`", &commands);
    web::race(fleet, figures, rounds, |_, contender| {
        let command = format!("{} w1 --ignore-daemonsets", commands[contender]);
        fleet.cluster.run(&command)?.exited(0).map(drop)
    })
}

/// The pods go back and forth between two workers.
pub fn of_a_crowd(Fleet { cluster, .. }: &Fleet, rounds: u32) -> Result<()> {
    let mut figures = Figures::new("Drain 100 pods with no budget", &CONTENDERS);
    cluster.kubectl(&["cordon", "w2", "w3"])?;
    cluster.apply(WEB)?;
    cluster.kubectl(&["delete", "poddisruptionbudget", "web"])?;
    web::scale(cluster, CROWD)?;
    cluster.kubectl(&["uncordon", "w2"])?;
    for (contender, node) in in_turn(rounds, CONTENDERS.len()).zip(["w1", "w2"].iter().cycle()) {
        measure(cluster, node, contender, &mut figures)?;
        web::scale(cluster, CROWD)?;
    }
    figures.print();
    cluster.kubectl(&["uncordon", "w3"])?;
    cluster.delete(WEB)
}

fn measure(
    cluster: &Cluster,
    node: &'static str,
    contender: usize,
    figures: &mut Figures,
) -> Result<()> {
    let pods_there =
        || cluster.list(&["pods", "--field-selector", &format!("spec.nodeName={node}")]);
    let (pods, before) = (pods_there()?.len(), Evictions::so_far(cluster)?);
    let taken = seconds(|| match CONTENDERS[contender] {
        "eager loop" => eager::drain(cluster, node),
        program => {
            cluster.run(&format!("{program} drain {node} --ignore-daemonsets"))?.exited(0).map(drop)
        }
    })?;
    let evictions = before.since(cluster)?;
    ensure!(pods_there()?.is_empty(), "{} left pods on {node}", CONTENDERS[contender]);
    figures.note("Seconds", contender, taken);
    figures.note("Eviction calls for each pod", contender, evictions.asked / pods as f64);
    cluster.kubectl(&["uncordon", node]).map(drop)
}
