//! What `install` does on one host.
//!
//! The new program is first put beside the old one, and run from there to enrol. So a host that is refused, or cannot
//! reach the coordinator, keeps the agent and the unit that it had.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use noderoll_engine::install::{self, Enroll, FoundIdentity, KnownHost, Options};
use noderoll_engine::{HostId, NodeName};
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_proto::{Exiting, v1};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use super::pods::Pods;
use super::program::AgentProgram;
use super::shell::HostShell;
use crate::store::StoredToken;

const INSPECT: &str = include_str!("scripts/inspect.sh");
const RECEIVE: &str = include_str!("scripts/receive.sh");
const ENROLL: &str = include_str!("scripts/enroll.sh");
const ACTIVATE: &str = include_str!("scripts/activate.sh");
const RUN: &str = r#"exec "$@""#;

const UNIT: &str = include_str!("../../../systemd/noderoll-agent.service");
const UNIT_PROGRAM: &str = "/usr/bin/noderoll-agent";
/// This line marks the unit as ours, so it must never change.
const UNIT_HEADING: &str =
    "# `noderoll install` wrote this file, and may write it again. Put your changes in a drop-in.";
/// A token is made just before it is used. This is how long one lasts if the command is killed then.
const TOKEN_SECONDS: u64 = 120;
const CONNECT_DEADLINE: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(250);

/// What the visits of one run have in common.
pub struct Shared {
    pub pods: Pods,
    pub coordinator: OperatorClient<Channel>,
    /// Where hosts are told to find the coordinators, with commas between them.
    pub addresses: String,
    /// Every host that the coordinator knows, and whether it was connected when the run began.
    pub listed: BTreeMap<HostId, bool>,
    pub options: Options,
    /// This ends the visits that have not yet touched their host.
    pub interrupted: CancellationToken,
}

pub struct Visit<'a> {
    pub shared: &'a Shared,
    pub node: &'a NodeName,
    pub known: Option<&'a KnownHost>,
    pub program: &'a AgentProgram,
    /// This is told of each thing that the visit begins.
    pub progress: &'a dyn Fn(&str),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Outcome {
    Installed,
    /// Its program was replaced.
    Upgraded,
    /// It was enrolled again, enabled or started, and kept its program.
    Changed,
    Unchanged,
    Skipped,
    Failed,
}

/// What a host has of the agent.
struct Found {
    /// Where the program is, or is to be.
    path: String,
    /// The unit's `--state-dir`, if it has one.
    state_dir: Option<String>,
    sha256: Option<String>,
    version: String,
    is_packaged: bool,
}

/// A part of what `noderoll-agent status -o json` prints.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    id: Option<String>,
    coordinator: Option<String>,
    allow_scripts: Option<bool>,
    connected: bool,
    trouble: Option<String>,
}

impl Visit<'_> {
    /// Returns the outcome, and the detail for the node's line.
    pub async fn run(&self) -> (Outcome, String) {
        let Shared { pods, interrupted, .. } = self.shared;
        let start = async {
            (self.progress)("starting a pod");
            pods.start(self.node).await
        };
        let ended = match interrupted.run_until_cancelled(start).await {
            Some(Ok(shell)) => self.on_host(&shell).await,
            Some(Err(cause)) => Err(cause),
            None => return (Outcome::Skipped, "interrupted before it was touched".into()),
        };
        pods.stop(self.node).await;
        ended.unwrap_or_else(|cause| (Outcome::Failed, format!("{cause:#}")))
    }

    async fn on_host(&self, shell: &HostShell) -> Result<(Outcome, String)> {
        let found = Found::read(&shell.run(INSPECT, &[], &[]).await?)?;
        let new =
            Path::new(&found.path).with_file_name(".noderoll-agent.new").display().to_string();
        let ended = self.bring_up(shell, &found, &new).await;
        // A failure leaves this file, and so may a run that was killed.
        let _ = shell.run(RUN, &["rm", "-f", &new], &[]).await;
        ended
    }

    async fn bring_up(
        &self,
        shell: &HostShell,
        found: &Found,
        new: &str,
    ) -> Result<(Outcome, String)> {
        let differs = found.sha256.as_ref() != Some(&self.program.sha256);
        let replaces = differs && !found.is_packaged;
        let mut version = found.version.clone();
        if replaces {
            version = self.send_program(shell, new).await?;
            install::may_replace(&found.version, &version, self.shared.options)?;
        }
        let enrolled =
            self.enroll(shell, &found.agent(if replaces { new } else { &found.path })).await?;

        (self.progress)("starting the agent");
        let unit =
            format!("{UNIT_HEADING}\n{}", UNIT.trim_end().replace(UNIT_PROGRAM, &found.path));
        let arguments = [
            found.path.as_str(),
            if replaces { new } else { "" },
            &unit,
            if enrolled { "yes" } else { "no" },
        ];
        let changes = shell.run(ACTIVATE, &arguments, &[]).await?;
        let id = await_connection(shell, &found.agent(&found.path)).await?;

        let mut detail = format!("agent {version} is connected, as host {id}");
        if differs && found.is_packaged {
            detail.push_str("; a package owns that agent, so upgrade it with the package manager");
        }
        let outcome = match (replaces, &found.sha256) {
            (true, None) => Outcome::Installed,
            (true, Some(_)) => Outcome::Upgraded,
            (false, _) if changes.is_empty() => Outcome::Unchanged,
            (false, _) => Outcome::Changed,
        };
        Ok((outcome, detail))
    }

    /// Returns the program's version.
    async fn send_program(&self, shell: &HostShell, to: &str) -> Result<String> {
        (self.progress)("sending the agent");
        let AgentProgram { path, bytes, sha256 } = self.program;
        let said = shell.run(RECEIVE, &[to, &bytes.len().to_string(), sha256], bytes).await?;
        version_in(&said).with_context(|| {
            format!("{} is not noderoll-agent; it calls itself {:?}", path.display(), said.trim())
        })
    }

    /// Returns whether the host's identity has changed.
    async fn enroll(&self, shell: &HostShell, agent: &[&str]) -> Result<bool> {
        let before = status(shell, agent).await?;
        let found = before.id.as_deref().map(HostId::from).map(|id| FoundIdentity {
            is_listed: self.shared.listed.contains_key(&id),
            is_a_copy: self.shared.listed.get(&id) == Some(&true)
                && !before.connected
                && self.known.is_none_or(|host| host.id != id),
            has_other_addresses: before.coordinator.as_ref() != Some(&self.shared.addresses),
            allow_scripts: before.allow_scripts == Some(true),
            id,
        });
        let mut changed = false;
        for enroll in install::enrollments(found.as_ref(), self.known, self.shared.options) {
            (self.progress)("enrolling");
            let said =
                self.enroll_once(shell, agent, enroll).await.map_err(|it| self.advise(it))?;
            changed |= !said.starts_with("already enrolled");
        }
        Ok(changed)
    }

    async fn enroll_once(
        &self,
        shell: &HostShell,
        agent: &[&str],
        enroll: Enroll,
    ) -> Result<String> {
        let mut arguments = [agent, &["enroll", "--coordinator", &self.shared.addresses]].concat();
        if enroll.force {
            arguments.push("--force");
        }
        if enroll.allow_scripts {
            arguments.push("--allow-scripts");
        }
        let host = enroll.as_host.map(|host| host.to_string());
        let request = v1::TokenRequest { ttl_seconds: TOKEN_SECONDS, uses: Some(1), host };
        let mut coordinator = self.shared.coordinator.clone();
        let made = coordinator.create_token(request).await.map_err(Exiting::from);
        let token = made.context("cannot make a token")?.into_inner().token;
        let said = shell.run(ENROLL, &arguments, format!("{token}\n").as_bytes()).await;
        // If this fails, the token still expires within minutes.
        let name = StoredToken::id_of(&token.parse()?);
        let _ = coordinator.revoke_token(v1::Name { name }).await;
        said
    }

    /// Puts the agent's advice, which is for a person on the host, in the terms of `install`.
    fn advise(&self, cause: anyhow::Error) -> anyhow::Error {
        let said = format!("{cause:#}");
        if said.contains("cannot reach the coordinator") {
            anyhow!(
                "it {said}; open that port, or give an address that it can reach with --advertise"
            )
        } else if said.contains("belongs to another coordinator") {
            anyhow!(
                "it belongs to another coordinator; to take it from there, run `noderoll install {} --force`",
                self.node
            )
        } else {
            cause
        }
    }
}

impl Found {
    fn read(lines: &str) -> Result<Self> {
        let pairs = lines.lines().filter_map(|line| line.split_once('='));
        let pairs: BTreeMap<_, _> = pairs.filter(|(_, value)| !value.is_empty()).collect();
        let value = |key| pairs.get(key).map(ToString::to_string);
        Ok(Self {
            path: value("program").context("the host's answer was incomplete; install again")?,
            state_dir: value("state"),
            sha256: value("sha256"),
            version: value("version").as_deref().and_then(version_in).unwrap_or_default(),
            is_packaged: pairs.contains_key("packaged"),
        })
    }

    /// Returns the start of a command line that runs `program` on this host's state.
    fn agent<'a>(&'a self, program: &'a str) -> Vec<&'a str> {
        let state = self.state_dir.iter().flat_map(|directory| ["--state-dir", directory]);
        [program].into_iter().chain(state).collect()
    }
}

fn version_in(said: &str) -> Option<String> {
    said.trim().strip_prefix("noderoll-agent ").map(str::to_owned)
}

async fn status(shell: &HostShell, agent: &[&str]) -> Result<Status> {
    let said = shell.run(RUN, &[agent, &["status", "-o", "json"]].concat(), &[]).await?;
    serde_json::from_str(&said).context("cannot read the agent's status")
}

/// Returns the host's id.
async fn await_connection(shell: &HostShell, agent: &[&str]) -> Result<String> {
    let deadline = Instant::now() + CONNECT_DEADLINE;
    loop {
        let Status { id, connected, trouble, .. } = status(shell, agent).await?;
        if connected {
            return Ok(id.unwrap_or_default());
        }
        if Instant::now() > deadline {
            let trouble =
                trouble.unwrap_or_else(|| "see `journalctl -u noderoll-agent` there".into());
            bail!("the agent is installed, but does not connect: {trouble}");
        }
        sleep(POLL).await;
    }
}
