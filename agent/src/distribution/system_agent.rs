//! Rancher's system agent, which installs and runs k3s or RKE2. The host rejoins by registering again.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join};
use tokio::time::{sleep, timeout};

use super::k3s::Tool;
use super::{Distribution, invitation, rancher};
use crate::journal::Log;
use crate::link::Agent;
use crate::{disk, state, system};

const SERVICE: &str = "rancher-system-agent.service";
const UNIT: &str = "/etc/systemd/system/rancher-system-agent.service";
/// With the `cattle-id` in the first, Rancher would take the host for its old Machine.
const STATE: [&str; 2] = ["/etc/rancher/agent", "/var/lib/rancher/agent"];
/// Rancher writes this for a node that it provisions, and not for one of an imported cluster.
const SETTINGS: &str = "50-rancher.yaml";
/// In the agent's own directory from a custom node's stop until it has joined, while it may lack those settings.
const UNREGISTERED: &str = "rancher-unregistered.json";
const PROGRAM_DIRS: [&str; 3] = ["/usr/local/bin", "/opt/rancher-system-agent/bin", "/usr/bin"];
/// The script would go on retrying for six hours.
const INSTALL_DEADLINE: Duration = Duration::from_secs(3 * 60);
const START_DEADLINE: Duration = Duration::from_secs(10 * 60);

pub struct SystemAgent;

#[async_trait]
impl Distribution for SystemAgent {
    async fn detect(&self) -> Result<Option<Installation>> {
        // Since Rancher 2.15, the nodes of imported clusters have the unit too.
        let is_custom = Tool::ALL.iter().any(|tool| drop_in(*tool, SETTINGS).exists())
            || state::path(UNREGISTERED).exists();
        if !Path::new(UNIT).exists() || !is_custom {
            return Ok(None);
        }
        let beneath = beneath().await?.map(|(_, installation)| installation).unwrap_or_default();
        Ok(Some(Installation { distribution: Kind::RancherSystemAgent.into(), ..beneath }))
    }

    async fn stop(&self, log: &Log) -> Result<()> {
        state::write(UNREGISTERED, &true)?;
        system::systemctl(["disable", "--now", SERVICE]).await?;
        match beneath().await? {
            Some((tool, _)) => tool.stop(log).await,
            None => Ok(()),
        }
    }

    async fn belongings(&self, entirely: bool) -> Result<Vec<PathBuf>> {
        let mut paths: Vec<_> = STATE.map(PathBuf::from).into();
        if let Some((tool, _)) = beneath().await? {
            paths.push(drop_in(tool, SETTINGS));
            paths.extend(tool.belongings(entirely).await?);
        }
        if entirely {
            let programs = PROGRAM_DIRS.iter().flat_map(|directory| {
                ["", "-uninstall.sh"].map(|end| format!("{directory}/rancher-system-agent{end}"))
            });
            paths.extend(
                programs.chain([UNIT.replace(".service", ".env"), UNIT.into()]).map(PathBuf::from),
            );
            paths.push(state::path(UNREGISTERED));
        }
        Ok(paths)
    }

    async fn check_join(&self, _: &Join) -> Result<()> {
        system::find_program("curl", &[])
            .map(drop)
            .context("it has no curl, which Rancher's install script needs")
    }

    async fn join(&self, join: &Join, _: &Agent, log: &Log) -> Result<()> {
        let Some(Invitation::Rancher(invitation)) = invitation(join) else {
            bail!("the invitation is not Rancher's")
        };
        state::write(UNREGISTERED, &true)?;
        // Rancher would keep the taint in its record of the Machine, so it is given to the distribution directly.
        let holding = Tool::ALL.map(|tool| drop_in(tool, "zz-noderoll-join.yaml"));
        let taint = format!("node-taint+: [{:?}]\n", join.holding_taint);
        holding.iter().try_for_each(|path| disk::write(&disk::file(path, 0o644, taint.clone())))?;

        let mut command = system::command("sh", ["-s", "-"]);
        command.args(rancher::arguments(join, invitation)).envs(rancher::environment(invitation));
        let ended = system::attempt(command, &invitation.installer, INSTALL_DEADLINE)
            .await
            .context("Rancher's install script")?;
        log.say(
            String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat())
                .replace(&invitation.token, "[the token]")
                .trim_end(),
        );
        ensure!(ended.status.success(), "Rancher's install script ended with {}", ended.status);
        let started = async {
            loop {
                match beneath().await? {
                    Some((tool, installed))
                        if !installed.node_name.is_empty() && tool.has_started().await? =>
                    {
                        return anyhow::Ok(());
                    }
                    _ => sleep(Duration::from_secs(1)).await,
                }
            }
        };
        timeout(START_DEADLINE, started)
            .await
            .context(format!("Rancher did not start the node; see `journalctl -u {SERVICE}`"))??;
        for path in holding {
            system::remove_file(&path)?;
            // Those of the other distribution, which are empty.
            path.ancestors()
                .skip(1)
                .take(2)
                .for_each(|directory| drop(std::fs::remove_dir(directory)));
        }
        state::remove(UNREGISTERED)
    }
}

async fn beneath() -> Result<Option<(Tool, Installation)>> {
    for tool in Tool::ALL {
        if let Some(installation) = tool.detect().await? {
            return Ok(Some((tool, installation)));
        }
    }
    Ok(None)
}

fn drop_in(tool: Tool, name: &str) -> PathBuf {
    tool.config_dir().join("config.yaml.d").join(name)
}
