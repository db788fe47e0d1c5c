//! Drains, and what guards a rollout, on one kubeadm cluster of a server and three workers.

#![cfg(test)]

mod budgets;
mod consent;
mod doctor;
mod gates;
mod kubeconfigs;
mod kubectl;
mod locks;
mod pace;
mod pods;
mod undrainable;
// It ends the lab that the others share, so its name sorts last.
mod workloads;

use anyhow::Result;
use noderoll_tests::{Cluster, Fleet, Outcome, Process, Run, Shared};

static FLEET: Shared<Fleet> = Shared::new(|lab| Fleet::start(lab, 3));

/// `noderoll` with a kubeconfig and no coordinator.
fn standalone(cluster: &Cluster, line: &str) -> Result<Outcome> {
    cluster.command("noderoll").args(line.split_whitespace()).outcome()
}

/// Starts `noderoll drain`, and returns once it has said `words`.
fn drain_until(cluster: &Cluster, name: &str, node: &str, words: &str) -> Result<Process> {
    let mut command = cluster.command("noderoll");
    command.args(["drain", node, "--ignore-daemonsets", "--timeout=90s"]);
    let drain = cluster.lab().spawn(name, &mut command)?;
    drain.wait_for(words)?;
    Ok(drain)
}
