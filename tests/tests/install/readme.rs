//! The README's first rollout, as it is written there.

use std::fs;

use anyhow::{Context, Result};
use noderoll_tests::{Fleet, Host, Run, alone, example, repository};
use serde_json::Value;

fn is_patched(host: &Host) -> Result<bool> {
    Ok(host.sh("dpkg-query --show --showformat='${Version}' sample")? == "2")
}

/// The first block of this language in the README.
fn block(language: &str) -> Result<String> {
    let readme = fs::read_to_string(repository("README.md"))?;
    let rest =
        readme.split(&format!("```{language}\n")).nth(1).context("there is no such block")?;
    Ok(rest.split("```").next().unwrap_or_default().to_owned())
}

#[test]
fn the_readme_has_five_commands_at_most_and_shows_the_file_that_they_apply() -> Result<()> {
    let commands = block("sh")?;
    assert!(commands.lines().count() <= 5 && commands.contains("examples/patch-and-reboot.yaml"));
    let read = |text: String| serde_saphyr::from_str::<Value>(&text);
    assert_eq!(read(block("yaml")?)?, read(example("patch-and-reboot.yaml")?)?);
    Ok(())
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_readmes_commands_patch_and_reboot_a_cluster() -> Result<()> {
    alone(|lab| {
        let (cluster, workers) = Fleet::without_noderoll(lab, 2)?;
        let (server, mut boots) = (cluster.server(), Vec::new());
        for host in workers.iter().chain([server]) {
            host.offer_an_upgrade()?;
            // The lab has no registry to pull the default image from.
            host.sh(
                "ctr -n k8s.io images tag lab.test/busybox:1 docker.io/library/busybox:1.37.0",
            )?;
            boots.push(host.boot_id()?);
        }
        lab.write(".kube/config", fs::read(cluster.kubeconfig())?)?;
        // The programs under test are built already, so they stand where the first command would put them.
        let commands = block("sh")?;
        let (build, commands) = commands.split_once('\n').context("there is only one command")?;
        assert!(build.starts_with("cargo build --release"));
        lab.sh("mkdir target; ln -s ../programs target/release")?;
        lab.command("ln").arg("-s").arg(repository("examples")).succeed()?;
        let follow = |name: &str, commands: &str| {
            lab.write(name, commands)?;
            let log = format!("logs/{name}.log");
            let script = format!(
                "yes | head -n 20000 | PATH=/usr/bin:/bin bash -e {name} >{log} 2>&1 || status=$?"
            );
            lab.sh(&format!("{script}; cat {log}; exit ${{status:-0}}"))
        };

        println!("{}", follow("readme", commands)?);

        for (host, boot) in workers.iter().zip(&boots) {
            assert!(is_patched(host)? && host.boot_id()? != *boot);
        }
        assert!(!is_patched(server)?);

        // This is what the README says to do for the servers.
        let nodes = "nodes: {selector: \"!node-role.kubernetes.io/control-plane\"}";
        lab.write("all.yaml", block("yaml")?.replace(nodes, "allowControlPlaneDowntime: true"))?;
        let export = commands.lines().next().unwrap_or_default();
        follow("servers", &format!("{export}\nnoderoll apply -f all.yaml --wait"))?;
        assert!(is_patched(server)? && server.boot_id()? != boots[2]);
        cluster.require_no_traces()
    })
}
