//! The last release begins a rollout, and this build finishes it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use noderoll_tests::{
    Fleet, Lab, OutageWatch, Run, UNTIL_RELEASED, WORKERS, alone, built_program, in_parallel,
    repository, rollout,
};

const RELEASE: &str = "c966960";
const PROGRAMS: [&str; 2] = ["noderoll", "noderoll-agent"];

/// The directory that `NODEROLL_LAB_RELEASED` names, or else a build of the release from this repository's history.
fn released_programs(scratch: &Path) -> Result<PathBuf> {
    if let Some(directory) = std::env::var_os("NODEROLL_LAB_RELEASED") {
        return Ok(directory.into());
    }
    let url = format!("file://{}", repository("").display());
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--debug", "--locked", "--git", &url, "--rev", RELEASE]);
    install.args(PROGRAMS).arg("--root").arg(scratch).current_dir(scratch);
    install.env("CARGO_TARGET_DIR", scratch.join("target")).succeed()?;
    Ok(scratch.join("bin"))
}

/// A process that is running keeps the file that it started from.
fn install(lab: &Lab, program: &Path) -> Result<()> {
    lab.sh(&format!("cp --remove-destination '{}' programs", program.display())).map(drop)
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_rejoin_that_the_last_release_began_survives_the_upgrade_of_each_program() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let released = released_programs(scratch.path())?;
    alone(|lab| {
        PROGRAMS.iter().try_for_each(|program| install(lab, &released.join(program)))?;
        let fleet = Fleet::start(lab, 3)?;
        let (cluster, coordinator, workers) = (&fleet.cluster, &fleet.coordinator, &fleet.workers);
        for node in workers.iter().map(|host| host.name()) {
            cluster.kubectl(&["label", "node", node, &format!("rack={node}")])?;
            cluster.kubectl(&["taint", "node", node, "own=yes:PreferNoSchedule"])?;
        }
        coordinator.expect(0, "hold cp1")?;
        let hooks = ["before", "held", "next", "after"];
        for hook in hooks {
            fleet.install_hook(hook, if hook == "held" { UNTIL_RELEASED } else { "" })?;
        }
        let watch = OutageWatch::start(cluster)?;
        let spec = [
            WORKERS,
            "method: Rejoin",
            "steps: [{hook: held}, {hook: next}]",
            "hooks: {beforeDrain: {hook: before}, afterJoin: {hook: after}}",
        ];
        coordinator.begin(&rollout("across", &spec))?;
        let node_leases = || {
            let leases = coordinator.get("leases")?.into_iter().filter(|it| it["kind"] == "Node");
            let summary = leases.map(|it| ["name", "holder", "since"].map(|key| it[key].clone()));
            anyhow::Ok(summary.collect::<Vec<_>>())
        };

        workers[0].wait_runs("held", 1)?;
        let leases = node_leases()?;
        assert!(leases.len() == 1 && cluster.node("w1").is_err());
        install(lab, &built_program("noderoll")?)?;
        coordinator.restart()?;
        assert_eq!(node_leases()?, leases);
        workers[0].release_hook()?;

        workers[1].wait_runs("held", 1)?;
        let (leases, agent) = (node_leases()?, built_program("noderoll-agent")?);
        install(lab, &agent)?;
        let checksum = lab.sh(&format!("sha256sum <'{}'", agent.display()))?;
        in_parallel(workers.iter().chain([&fleet.server]), |host| {
            let running = "sha256sum </proc/$(systemctl show -P MainPID noderoll-agent)/exe";
            assert_ne!(host.sh(running)?, checksum);
            host.sh("systemctl restart noderoll-agent")?;
            coordinator.wait_connected(host.name())?;
            assert_eq!(host.sh(running)?, checksum);
            Ok(())
        })?;
        assert_eq!(node_leases()?, leases);
        workers[1].release_hook()?;
        workers[2].wait_runs("held", 1)?;
        workers[2].release_hook()?;

        coordinator.expect(0, "watch across")?;
        assert_eq!(watch.stop()?.most_at_once, 1);
        for hook in hooks {
            assert_eq!(fleet.runs(hook)?, [1, 1, 1], "{hook}");
        }
        for name in workers.iter().map(|host| host.name()) {
            let node = cluster.node(name)?;
            assert_eq!(node["metadata"]["labels"]["rack"], name);
            assert!(node["spec"]["taints"].to_string().contains(r#""key":"own""#), "{node}");
        }
        assert!(coordinator.host("cp1")?["status"].to_string().contains("Held"));
        cluster.require_no_traces()?;
        cluster.require_back_after_restart(workers)
    })
}
