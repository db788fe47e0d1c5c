//! `noderoll install`, on a tainted server and a worker that have never had an agent.

#![cfg(test)]

mod distributions;
mod obstacles;
mod readme;
mod upgrades;

use std::process::Command;

use anyhow::{Result, ensure};
use noderoll_tests::{Cluster, Coordinator, Fleet, Host, Lab, Outcome, Run, Shared};

static FLEET: Shared<Fleet> = Shared::new(|lab| {
    let (cluster, workers) = Fleet::without_noderoll(lab, 1)?;
    let coordinator = Coordinator::start(&cluster)?;
    Ok(Fleet { server: cluster.server().clone(), cluster, coordinator, workers })
});

/// Runs a test that starts with no agents, and must leave nothing of the installer behind.
fn with_no_agents(test: impl FnOnce(&Lab, &Fleet, &Host) -> Result<()>) -> Result<()> {
    FLEET.test(|lab, fleet| {
        test(lab, fleet, &fleet.workers[0])?;
        require_nothing_left(&fleet.cluster, &fleet.coordinator)?;
        for host in [&fleet.server, &fleet.workers[0]] {
            assert_eq!(
                host.sh("find /usr/bin /usr/local/bin /opt -maxdepth 2 -name '.noderoll-agent*'")?,
                ""
            );
            host.remove_agent()?;
        }
        for host in fleet.coordinator.get("hosts")? {
            if let Some(id) = host["id"].as_str().filter(|id| !id.is_empty()) {
                fleet.coordinator.expect(0, &format!("delete host {id}"))?;
            }
        }
        Ok(())
    })
}

/// Runs `noderoll install --yes` on a line of plain words.
fn install(fleet: &Fleet, line: &str) -> Result<Outcome> {
    command(fleet, line).outcome()
}

fn command(fleet: &Fleet, line: &str) -> Command {
    let mut command = fleet.coordinator.install(&fleet.cluster);
    command.args(line.split_whitespace());
    command
}

/// The result for each node, in the order of their names.
fn results(fleet: &Fleet, line: &str) -> Result<Vec<String>> {
    let lines = install(fleet, &format!("{line} -o json"))?.exited(0)?.json()?;
    let lines = lines.as_array().unwrap().iter();
    Ok(lines.map(|line| line["result"].as_str().unwrap().to_owned()).collect())
}

fn agent_process(host: &Host) -> Result<String> {
    host.sh("systemctl show --value --property=MainPID noderoll-agent")
}

fn left_in(cluster: &Cluster) -> Result<String> {
    let all =
        cluster.kubectl(&["get", "namespaces,jobs,pods,secrets,configmaps", "-A", "-o", "name"])?;
    Ok(all.lines().filter(|name| name.contains("noderoll-install")).collect())
}

fn require_nothing_left(cluster: &Cluster, coordinator: &Coordinator) -> Result<()> {
    let (objects, tokens) = (left_in(cluster)?, coordinator.get("tokens")?);
    ensure!(objects.is_empty() && tokens.is_empty(), "these are left: {objects} {tokens:?}");
    Ok(())
}
