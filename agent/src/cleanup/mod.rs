//! The cleaner: it lists what Kubernetes left on the host, removes it, looks again, and names whatever is still there.

mod cgroups;
pub mod containers;
mod cri;
mod files;
pub mod firewall;
mod flannel;
pub mod mounts;
mod network;
mod places;
pub mod shims;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

pub use self::network::is_pod_link;
pub use self::places::{is_kubelet_state, real};
use crate::journal::Log;
use crate::system;

/// A killed container lets go of its mounts within moments. What is still there after this will stay.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(200);

/// Where this host keeps what Kubernetes made, and what must be spared.
#[derive(Clone, Default)]
pub struct Site {
    pub kubelet_dir: PathBuf,
    pub runtime_socket: Option<PathBuf>,
    /// k3s brings its own `iptables` and `ipset`.
    pub tool_dirs: Vec<PathBuf>,
    /// Its control plane's files are none of the cleaner's business.
    pub is_server: bool,
    /// To be deleted too: the distribution's own files, and volumes named for discarding.
    pub doomed: Vec<PathBuf>,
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
    /// Lines for one table of one `iptables-restore`. Those of a table go in together.
    Rules {
        restore: PathBuf,
        table: String,
        first: String,
        last: String,
    },
    Delete(PathBuf),
}

/// Each must be done before the next begins: no mount goes while a container uses it, and no file while a mount is left.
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

pub async fn scan(site: &Site) -> Result<Vec<Leftover>> {
    let mut found = Vec::new();
    for stage in STAGES {
        found.extend(stage.scan(site).await?);
    }
    Ok(found)
}

pub async fn clean(site: &Site, log: &Log) -> Result<()> {
    for stage in STAGES {
        stage.clear(site, log).await?;
    }
    places::finish(site, log)?;
    match &scan(site).await?[..] {
        [] => log.say("a fresh scan finds nothing left"),
        back => bail!(
            "something puts these back: {}",
            back.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
        ),
    }
    Ok(())
}

impl Stage {
    async fn scan(self, site: &Site) -> Result<Vec<Leftover>> {
        match self {
            Self::Containers => containers::scan(site).await,
            Self::Shims => shims::scan(),
            Self::Cgroups => cgroups::scan(),
            Self::Mounts => mounts::scan(site),
            Self::Firewall => firewall::scan(site).await,
            Self::Network => network::scan(site).await,
            Self::Files => places::scan(site).await,
        }
    }

    /// Tries everything, and goes by a fresh scan and not by what the attempts said.
    pub async fn clear(self, site: &Site, log: &Log) -> Result<()> {
        let (mut deadline, mut failures) = (None, Vec::new());
        loop {
            let found = self.scan(site).await?;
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
                Some(_) => sleep(PAUSE).await,
            }
            deadline.get_or_insert(Instant::now() + PATIENCE);
            failures =
                remove_all(&found, site).await.iter().map(|cause| format!("{cause:#}")).collect();
        }
    }
}

async fn remove_all(found: &[Leftover], site: &Site) -> Vec<anyhow::Error> {
    let mut failures = firewall::remove_rules(found).await;
    for leftover in found {
        let removed = match &leftover.removal {
            Removal::Sandbox(socket, id) => containers::remove_sandbox(socket, id).await,
            Removal::DockerContainer(id) => containers::remove_docker(id).await,
            Removal::ProcessTree(root) => shims::kill_tree(*root),
            Removal::Cgroup(path) => cgroups::remove(path).await,
            Removal::Unmount(path) => mounts::unmount(path).await,
            Removal::Run(program, arguments) => system::run(program, arguments).await.map(drop),
            Removal::Delete(path) => places::delete(path, site).await,
            Removal::Rules { .. } => Ok(()),
        };
        failures.extend(removed.err());
    }
    failures
}

impl Leftover {
    fn removed_by<'a>(
        kind: &'static str,
        name: impl Into<String>,
        program: &std::path::Path,
        arguments: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        Self {
            kind,
            name: name.into(),
            removal: Removal::Run(program.into(), arguments.into_iter().map(Into::into).collect()),
        }
    }
}

impl fmt::Display for Leftover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}
