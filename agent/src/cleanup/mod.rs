//! The cleaner: it lists what Kubernetes left on the host, removes it, looks again, and names whatever is still there.

mod cgroups;
mod cni;
pub mod containers;
pub mod cri;
pub mod firewall;
mod flannel;
pub mod mounts;
mod names;
mod network;
mod paths;
pub mod shims;
mod tree;
pub mod virtual_addresses;

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep};

pub use self::cni::{CNI_CONFIG, CNI_STATE};
pub use self::paths::{foreign_files, is_kubelet_state, kubelets_certificates};
use crate::host::command::{Command, find_program};
use crate::journal::Log;

/// A killed container releases its mounts within moments, so what is left after this long will not go by itself.
const STAGE_DEADLINE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Says where this host keeps what Kubernetes made, and what must be kept.
#[derive(Clone, Default)]
pub struct CleanupScope {
    pub kubelet_dir: PathBuf,
    pub runtime_socket: Option<PathBuf>,
    /// k3s brings its own `iptables` and `ipset`.
    pub tool_dirs: Vec<PathBuf>,
    /// The kubelet's credentials, which are deleted if kubeadm has set the kubelet up.
    pub kubelet_credentials: Vec<PathBuf>,
    /// These are deleted too: the distribution's own files, and the volumes that the plan discards.
    pub to_delete: Vec<PathBuf>,
    pub keep: Vec<PathBuf>,
}

pub struct Leftover {
    pub kind: &'static str,
    pub name: String,
    removal: Removal,
}

enum Removal {
    Sandbox(PathBuf, String),
    DockerContainer(String),
    ProcessTree(i32),
    Cgroup(PathBuf),
    Unmount(PathBuf),
    Run(PathBuf, Vec<OsString>),
    /// These are lines for `iptables-restore`. All those of one table are applied in one transaction.
    Rules {
        restore: PathBuf,
        table: String,
        first: String,
        last: String,
    },
    Delete(PathBuf),
}

/// Each stage must finish before the next begins, so that no mount is removed while a container uses it, and no file
/// while a mount is left.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Containers,
    Shims,
    Cgroups,
    Mounts,
    /// Rules go before the sets and links that they name.
    Firewall,
    Network,
    Files,
}

const STAGES: [Stage; 7] = [
    Stage::Containers,
    Stage::Shims,
    Stage::Cgroups,
    Stage::Mounts,
    Stage::Firewall,
    Stage::Network,
    Stage::Files,
];

pub async fn scan(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let mut found = Vec::new();
    for stage in STAGES {
        found.extend(stage.scan(scope).await?);
    }
    Ok(found)
}

/// Changes nothing, and fails if the host lacks a program that a cleaning needs, or has rules that cannot be read.
pub async fn require_tools(scope: &CleanupScope) -> Result<()> {
    find_program("umount", &[]).context("the cleaner needs `umount`; install util-linux")?;
    firewall::scan(scope).await?;
    network::scan(scope).await.map(drop)
}

pub async fn clean(scope: &CleanupScope, log: &Log) -> Result<()> {
    for stage in STAGES {
        stage.clear(scope, log).await?;
    }
    paths::finish(scope, log)?;
    match &scan(scope).await?[..] {
        [] => log.say("a fresh scan finds nothing left"),
        back => {
            let back: Vec<_> = back.iter().map(ToString::to_string).collect();
            bail!("something keeps recreating these: {}", back.join("; "))
        }
    }
    Ok(())
}

impl Stage {
    async fn scan(self, scope: &CleanupScope) -> Result<Vec<Leftover>> {
        match self {
            Self::Containers => containers::scan(scope).await,
            Self::Shims => shims::scan(),
            Self::Cgroups => cgroups::scan(),
            Self::Mounts => mounts::scan(scope),
            Self::Firewall => firewall::scan(scope).await,
            Self::Network => network::scan(scope).await,
            Self::Files => paths::scan(scope).await,
        }
    }

    /// Tries every removal, and decides by a fresh scan whether the stage is clean, whatever the removals returned.
    pub async fn clear(self, scope: &CleanupScope, log: &Log) -> Result<()> {
        let mut deadline = None;
        let mut failures = Vec::new();
        loop {
            let found = self.scan(scope).await?;
            if found.is_empty() {
                return Ok(());
            }
            match deadline {
                None => found.iter().for_each(|leftover| log.say(format!("removing {leftover}"))),
                Some(deadline) if Instant::now() >= deadline => {
                    let left: Vec<_> =
                        found.iter().map(ToString::to_string).chain(failures).collect();
                    bail!(
                        "the cleaning stopped, since this is left: {}. Free or remove it, and try again",
                        left.join("; ")
                    );
                }
                Some(_) => sleep(POLL_INTERVAL).await,
            }
            deadline.get_or_insert(Instant::now() + STAGE_DEADLINE);
            failures =
                remove_all(&found, scope).await.iter().map(|cause| format!("{cause:#}")).collect();
        }
    }
}

async fn remove_all(found: &[Leftover], scope: &CleanupScope) -> Vec<anyhow::Error> {
    let mut failures = firewall::remove_rules(found).await;
    for leftover in found {
        let removed = match &leftover.removal {
            Removal::Sandbox(socket, id) => containers::remove_sandbox(socket, id).await,
            Removal::DockerContainer(id) => containers::remove_docker(id).await,
            Removal::ProcessTree(root) => shims::kill_tree(*root),
            Removal::Cgroup(path) => cgroups::remove(path).await,
            Removal::Unmount(path) => mounts::unmount(path).await,
            Removal::Run(program, arguments) => {
                Command::new(program).args(arguments).run().await.map(drop)
            }
            Removal::Delete(path) => paths::delete(path, scope).await,
            Removal::Rules { .. } => Ok(()),
        };
        failures.extend(removed.err());
    }
    failures
}

impl Leftover {
    fn new(kind: &'static str, name: impl ToString, removal: Removal) -> Self {
        Self { kind, name: name.to_string(), removal }
    }

    fn at(kind: &'static str, path: PathBuf, removal: fn(PathBuf) -> Removal) -> Self {
        Self { kind, name: path.display().to_string(), removal: removal(path) }
    }
}

impl Removal {
    fn run<'a>(program: &Path, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Run(program.into(), arguments.into_iter().map(Into::into).collect())
    }
}

impl fmt::Display for Leftover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}
