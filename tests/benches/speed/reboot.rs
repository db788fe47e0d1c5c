//! A reboot of three workers, beside the script that an operator would write, and that script with the eager drain.

use anyhow::Result;
use noderoll_tests::{Cluster, Fleet, Host, PATIENCE, WORKERS, rollout, wait_until};

use crate::figures::Figures;
use crate::{eager, web};

const CONTENDERS: [&str; 3] = ["noderoll", "script", "eager script"];
const NODES: [&str; 3] = ["w1", "w2", "w3"];

pub fn run(fleet: &Fleet, rounds: u32) -> Result<()> {
    let figures = Figures::new("Reboot 3 workers with 18 pods", &CONTENDERS);
    let cluster = &fleet.cluster;
    web::race(fleet, figures, rounds, |number, contender| match CONTENDERS[contender] {
        "script" => {
            script(fleet, |node| cluster.kubectl(&["drain", node, "--ignore-daemonsets"]).map(drop))
        }
        "eager script" => script(fleet, |node| eager::drain(cluster, node)),
        _ => {
            let file =
                rollout(&format!("reboot-{number}"), &[WORKERS, "steps: [{reboot: Always}]"]);
            fleet.coordinator.apply(&file)?.exited(0).map(drop)
        }
    })
}

fn script(fleet: &Fleet, drain: impl Fn(&'static str) -> Result<()>) -> Result<()> {
    for (worker, node) in fleet.workers.iter().zip(NODES) {
        drain(node)?;
        reboot(&fleet.cluster, worker)?;
        fleet.cluster.kubectl(&["uncordon", node])?;
    }
    Ok(())
}

/// A Node stays Ready through a quick reboot, so the script waits for the new boot id first.
fn reboot(cluster: &Cluster, host: &Host) -> Result<()> {
    let before = host.boot_id()?;
    host.run("systemctl reboot")?;
    wait_until("the host to boot", PATIENCE, || Ok(host.boot_id().is_ok_and(|id| id != before)))?;
    let booted = format!("--for=jsonpath={{.status.nodeInfo.bootID}}={}", host.boot_id()?);
    for condition in [&booted, "--for=condition=Ready"] {
        cluster.kubectl(&["wait", "node", host.name(), condition, "--timeout=2m"])?;
    }
    Ok(())
}
