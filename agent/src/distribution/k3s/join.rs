//! Joining: the files are worked out in memory and read back, and only then written.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Artifact, FetchArtifactRequest, Join};
use ring::digest;
use tokio::time::{Instant, sleep};

use super::{Service, Tool, config, edit, server, settings};
use crate::disk::{self, Disk};
use crate::distribution::{check_skew, has_floating_address, invitation, version, with_address};
use crate::journal::Log;
use crate::link::Agent;
use crate::{facts, system};

/// Importing air-gap images takes minutes on a slow disk.
const START_DEADLINE: Duration = Duration::from_secs(10 * 60);
/// The service retries for ever after one of these, and is turned away each time.
const HOPELESS: [&str; 3] = ["Node password rejected", "CA hash does not match", "level=fatal"];
const HOPELESS_AFTER: Duration = Duration::from_secs(30);
const TOKEN_FILE: &str = "/run/noderoll-join-token";

pub struct Plan {
    disk: Disk,
    service: Service,
    /// What the host lacks, and a peer has.
    missing: Vec<Artifact>,
}

impl Plan {
    pub fn make(tool: Tool, join: &Join) -> Result<Self> {
        let mut disk = Disk::host();
        let mut artifacts = Vec::new();
        if let Some(lent) = &join.settings {
            take_on(tool, &mut disk, &lent.files)?;
            artifacts.clone_from(&lent.artifacts);
        }
        let Service { config, is_server, .. } = edit::service(tool, &disk)?;
        let role = |is_server| if is_server { "a server" } else { "a worker" };
        ensure!(
            is_server == join.server,
            "its {tool} service is that of {}, and it is to join as {}",
            role(is_server),
            role(join.server)
        );
        match invitation(join) {
            Some(Invitation::K3s(survivor)) if is_server => {
                server::point_at_survivor(tool, &mut disk, survivor)?
            }
            Some(Invitation::K3s(k3s)) if config.value("server").is_none() => {
                edit::set(tool, &mut disk, "server", vec![k3s.server.clone()])?
            }
            // What would keep it from being pointed at a survivor must show before it leaves.
            None if is_server => edit::unset(tool, &mut disk, "cluster-init")?,
            _ => {}
        }
        let suffix = disk
            .text(&Path::new(super::NODE_DIR).join("id"))?
            .filter(|_| config.is_on("with-node-id"))
            .map(|id| format!("-{}", id.trim()));
        let name =
            config.value("node-name").map_or_else(facts::hostname, str::to_owned).to_lowercase();
        if name + suffix.as_deref().unwrap_or_default() != join.node_name
            || config.is_on("with-node-id") && suffix.is_none()
        {
            edit::unset(tool, &mut disk, "with-node-id")?;
            edit::set(tool, &mut disk, "node-name", vec![join.node_name.clone()])?;
        }
        if let Ok(address) = join.address.parse() {
            let pinned = config.values("node-ip").join(",");
            edit::set(tool, &mut disk, "node-ip", vec![with_address(&pinned, address)])?;
            for flag in ["node-external-ip", "bind-address", "advertise-address"]
                .into_iter()
                .filter(|flag| config.value(flag) == Some(&pinned))
            {
                edit::set(tool, &mut disk, flag, vec![with_address(&pinned, address)])?;
            }
        }
        if has_floating_address(join) {
            edit::unset(tool, &mut disk, "node-ip")?;
        }
        let mut extra = config::Keys::new();
        for argument in config::arguments(&join.extra_args) {
            let is_a_list = argument.flag.ends_with("-arg")
                || matches!(argument.flag.as_str(), "node-label" | "node-taint");
            extra
                .entry(argument.flag + if is_a_list { "+" } else { "" })
                .or_default()
                .push(argument.value);
        }
        extra
            .into_iter()
            .try_for_each(|(flag, values)| edit::set(tool, &mut disk, &flag, values))?;
        artifacts.retain(|artifact| !Path::new(&artifact.path).exists());
        Ok(Self { service: edit::service(tool, &disk)?, disk, missing: artifacts })
    }

    pub async fn check(&self, join: &Join) -> Result<()> {
        let program = self.service.unit.program();
        let version =
            match join.settings.as_ref().filter(|_| {
                self.missing.iter().any(|artifact| Path::new(&artifact.path) == program)
            }) {
                Some(lent) => lent.version.clone(),
                None => version(program, &["--version"]).await.context(
                    "no worker can lend it the program; install that in its image or in a step",
                )?,
            };
        check_skew(&version, &join.cluster_version)
    }

    pub async fn carry_out(self, join: &Join, agent: &Agent, log: &Log) -> Result<()> {
        let Some(Invitation::K3s(invitation)) = invitation(join) else {
            bail!("the invitation is not for {}", self.service.tool)
        };
        self.check(join).await?;
        let (unit, name) = (&self.service.unit, self.service.unit.service());
        if let Some(other) = self.service.node_name().filter(|other| *other != join.node_name) {
            bail!("the host has the identity of node {other}; remove it from its cluster first");
        }
        for artifact in &self.missing {
            log.say(format!("fetching {}", artifact.path));
            fetch(agent, artifact)
                .await
                .with_context(|| format!("cannot fetch {}", artifact.path))?;
        }
        self.disk.hidden().try_for_each(system::remove_file)?;
        for file in self.disk.written() {
            log.say(format!("writing {}", file.path));
            disk::write(file)?;
        }

        // Under /run, and for the first start alone: neither the taint nor the token stays in the configuration.
        let mut arguments = vec![format!("--node-taint={}", join.holding_taint)];
        if join.server {
            // Its own setting may name a host that is long gone, or a load balancer that leads back to itself.
            arguments.extend(
                self.service
                    .config
                    .value("server")
                    .map(|_| format!("--server={}", invitation.server)),
            );
        } else if !self.has_lasting_token()? {
            disk::write(&disk::file(
                Path::new(TOKEN_FILE),
                disk::PRIVATE,
                invitation.token.clone(),
            ))?;
            arguments.push(format!("--token-file={TOKEN_FILE}"));
        }
        disk::write(&disk::file(&unit.passing_drop_in(), 0o644, unit.with_arguments(&arguments)))?;
        system::systemctl(["daemon-reload"]).await?;
        let started = self.start(&name, log).await;
        if started.is_err() {
            system::systemctl(["stop", &name]).await?;
        }
        [unit.passing_drop_in(), PathBuf::from(TOKEN_FILE)]
            .iter()
            .try_for_each(|path| system::remove_file(path))?;
        system::systemctl(["daemon-reload"]).await?;
        started?;
        system::systemctl(["enable", &name]).await
    }

    /// A bootstrap token has most likely expired since the host first joined.
    fn has_lasting_token(&self) -> Result<bool> {
        let is_bootstrap = |token: &str| {
            token
                .trim()
                .rsplit("::")
                .next()
                .and_then(|secret| secret.split_once('.'))
                .is_some_and(|(id, secret)| (id.len(), secret.len()) == (6, 16))
        };
        Ok(self.service.config.token(&self.disk)?.is_some_and(|token| !is_bootstrap(&token)))
    }

    async fn start(&self, name: &str, log: &Log) -> Result<()> {
        log.say(format!("starting {name}"));
        let (began, since) =
            (Instant::now(), format!("--since=@{}", jiff::Timestamp::now().as_second()));
        // Its unit would keep `systemctl` waiting for ever.
        system::systemctl(["start", "--no-block", name]).await?;
        while system::unit_state(name).await? != "active" || self.service.node_name().is_none() {
            sleep(Duration::from_millis(if began.elapsed() < HOPELESS_AFTER { 250 } else { 2000 }))
                .await;
            if began.elapsed() >= HOPELESS_AFTER {
                let journal = system::run(
                    "journalctl",
                    ["--quiet", "--output=cat", "--lines=10", "--unit", name, &since],
                )
                .await?;
                let hopeless =
                    journal.lines().rfind(|line| HOPELESS.iter().any(|words| line.contains(words)));
                if hopeless.is_some() || began.elapsed() >= START_DEADLINE {
                    log.say(journal.trim_end());
                    bail!(
                        "{name} did not start: {}",
                        hopeless.or(journal.lines().last()).unwrap_or("its journal is empty")
                    );
                }
            }
        }
        Ok(())
    }
}

/// Settings for another cluster give way to the lent ones. Those that a set-up step wrote for this one win over them.
fn take_on(tool: Tool, disk: &mut Disk, lent: &[noderoll_proto::v1::File]) -> Result<()> {
    let is_second_attempt = |own: &Service| own.node_name().is_some();
    match Service::find(tool, disk)?
        .filter(|own| own.config.value("server").is_some() && !is_second_attempt(own))
    {
        Some(_) if lent.is_empty() => ["server", "token", "token-file", "node-label"]
            .iter()
            .try_for_each(|flag| edit::unset(tool, disk, flag))?,
        Some(own) => {
            settings::files(&own, disk)?.iter().for_each(|path| disk.hide(path));
            lent.iter().for_each(|file| disk.put(file.clone()));
            // What the host is called and where it lives are its own in any cluster.
            for flag in ["node-ip", "node-external-ip", "data-dir"]
                .into_iter()
                .filter(|flag| own.config.value(flag).is_some())
            {
                edit::set(tool, disk, flag, own.config.values(flag).to_vec())?;
            }
        }
        None => lent
            .iter()
            .filter(|file| !Path::new(&file.path).exists())
            .for_each(|file| disk.put(file.clone())),
    }
    if Service::find(tool, disk)?.is_none() {
        let program = tool.usual_programs().into_iter().find(|path| path.exists());
        let program = program.with_context(|| {
            format!(
                "it has no {tool}, and no worker can lend it; install that in its image or in a step"
            )
        })?;
        let unit =
            include_str!("agent.service").replace("@PROGRAM@", &program.display().to_string());
        disk.put(disk::file(
            Path::new(&format!("/etc/systemd/system/{tool}-agent.service")),
            0o644,
            unit,
        ));
    }
    Ok(())
}

async fn fetch(agent: &Agent, artifact: &Artifact) -> Result<()> {
    let path = Path::new(&artifact.path);
    disk::make_parent(path)?;
    let (mut draft, mut digest) = (
        tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?,
        digest::Context::new(&digest::SHA256),
    );
    let said = |status: tonic::Status| anyhow!("{}", status.message());
    let mut chunks = agent
        .dial()
        .await?
        .0
        .fetch_artifact(FetchArtifactRequest { path: artifact.path.clone() })
        .await
        .map_err(said)?
        .into_inner();
    while let Some(chunk) = chunks.message().await.map_err(said)? {
        digest.update(&chunk.data);
        draft.write_all(&chunk.data)?;
    }
    ensure!(hex::encode(digest.finish()) == artifact.sha256, "it arrived damaged");
    draft.as_file().set_permissions(Permissions::from_mode(artifact.mode & 0o777))?;
    let draft =
        tokio::task::spawn_blocking(move || draft.as_file().sync_all().map(|()| draft)).await??;
    draft.persist(path)?;
    Ok(())
}
