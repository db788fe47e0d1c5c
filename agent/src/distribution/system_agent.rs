//! Rancher's system agent, which installs and runs k3s or RKE2. The host rejoins by registering again.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join};
use tokio::time::{sleep, timeout};

use super::k3s::Flavor;
use super::{ArtifactSource, Distribution, invitation, rancher};
use crate::host::command::{Command, find_program};
use crate::host::systemd::systemctl;
use crate::host::{files, state};
use crate::journal::Log;

const SERVICE: &str = "rancher-system-agent.service";
const UNIT: &str = "/etc/systemd/system/rancher-system-agent.service";
/// These must go, since Rancher would take a host with the old `cattle-id` for its old Machine.
const STATE: [&str; 2] = ["/etc/rancher/agent", "/var/lib/rancher/agent"];
/// Rancher writes this for a node that it provisions, and not for one of an imported cluster.
const SETTINGS: &str = "50-rancher.yaml";
/// This marker exists from a custom node's stop until it has joined, since `SETTINGS` may be missing in that time.
const UNREGISTERED: &str = "rancher-unregistered.json";
const PROGRAM_DIRS: [&str; 3] = ["/usr/local/bin", "/opt/rancher-system-agent/bin", "/usr/bin"];
/// The install script would go on retrying for six hours.
const INSTALL_DEADLINE: Duration = Duration::from_secs(3 * 60);
const START_DEADLINE: Duration = Duration::from_secs(10 * 60);

pub struct SystemAgent;

#[async_trait]
impl Distribution for SystemAgent {
    async fn detect(&self) -> Result<Option<Installation>> {
        // Since Rancher 2.15, the nodes of imported clusters have the unit too.
        let is_custom = Flavor::ALL.iter().any(|flavor| drop_in(*flavor, SETTINGS).exists())
            || state::path(UNREGISTERED).exists();
        if !Path::new(UNIT).exists() || !is_custom {
            return Ok(None);
        }
        let underlying =
            underlying().await?.map(|(_, installation)| installation).unwrap_or_default();
        Ok(Some(Installation { distribution: Kind::RancherSystemAgent.into(), ..underlying }))
    }

    async fn restart_kubelet(&self) -> Result<()> {
        let Some((flavor, _)) = underlying().await? else {
            bail!("Rancher has installed neither k3s nor RKE2 on it");
        };
        flavor.restart_kubelet().await
    }

    async fn stop(&self, log: &Log) -> Result<()> {
        state::write(UNREGISTERED, &true)?;
        systemctl(["disable", "--now", SERVICE]).await?;
        match underlying().await? {
            Some((flavor, _)) => flavor.stop(log).await,
            None => Ok(()),
        }
    }

    async fn owned_paths(&self, entirely: bool) -> Result<Vec<PathBuf>> {
        let mut paths: Vec<_> = STATE.map(PathBuf::from).into();
        if let Some((flavor, _)) = underlying().await? {
            paths.push(drop_in(flavor, SETTINGS));
            paths.extend(flavor.owned_paths(entirely).await?);
        }
        if entirely {
            let programs = PROGRAM_DIRS.iter().flat_map(|directory| {
                ["", "-uninstall.sh"].map(|end| format!("{directory}/rancher-system-agent{end}"))
            });
            paths.extend(programs.map(PathBuf::from));
            paths.extend([Path::new(UNIT).with_extension("env"), UNIT.into()]);
            paths.push(state::path(UNREGISTERED));
        }
        Ok(paths)
    }

    async fn check_join(&self, _: &Join) -> Result<()> {
        find_program("curl", &[])
            .map(drop)
            .context("it has no curl, which Rancher's install script needs")
    }

    async fn join(&self, join: &Join, _: &dyn ArtifactSource, log: &Log) -> Result<()> {
        let Some(Invitation::Rancher(invitation)) = invitation(join) else {
            bail!("the join credentials are not for Rancher")
        };
        state::write(UNREGISTERED, &true)?;
        // Rancher would keep the taint in its record of the Machine, so it is given to the distribution directly.
        let holding = Flavor::ALL.map(|flavor| drop_in(flavor, "zz-noderoll-join.yaml"));
        let taint = format!("node-taint+: {}\n", serde_json::json!([join.holding_taint]));
        holding.iter().try_for_each(|path| files::write(path, 0o644, &taint))?;

        let command = Command::new("sh")
            .args(["-s", "-"])
            .args(rancher::arguments(join, invitation))
            .envs(rancher::environment(invitation))
            .input(invitation.installer.clone())
            .deadline(INSTALL_DEADLINE);
        let ended = command.output().await.context("Rancher's install script")?;
        let text = ended.stdout + &ended.stderr;
        log.say(text.replace(&invitation.token, "[the token]").trim_end());
        ensure!(ended.status.success(), "Rancher's install script ended with {}", ended.status);
        let started = async {
            while !has_started().await? {
                sleep(Duration::from_secs(1)).await;
            }
            anyhow::Ok(())
        };
        timeout(START_DEADLINE, started)
            .await
            .context(format!("Rancher did not start the node; see `journalctl -u {SERVICE}`"))??;
        for path in holding {
            files::remove_file(&path)?;
            // This removes the directories that were made for the other flavor, which are empty.
            for directory in path.ancestors().skip(1).take(2) {
                let _ = std::fs::remove_dir(directory);
            }
        }
        state::remove(UNREGISTERED)
    }
}

async fn underlying() -> Result<Option<(Flavor, Installation)>> {
    for flavor in Flavor::ALL {
        if let Some(installation) = flavor.detect().await? {
            return Ok(Some((flavor, installation)));
        }
    }
    Ok(None)
}

async fn has_started() -> Result<bool> {
    let Some((flavor, installed)) = underlying().await? else { return Ok(false) };
    Ok(!installed.node_name.is_empty() && flavor.has_started().await?)
}

fn drop_in(flavor: Flavor, name: &str) -> PathBuf {
    flavor.config_dir().join("config.yaml.d").join(name)
}
