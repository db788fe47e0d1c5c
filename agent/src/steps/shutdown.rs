//! Stopping pods while the host shuts down.
//!
//! Pods outlive their kubelet and their runtime. Left to itself, systemd finds them at the very end of a shutdown, and
//! waits a minute and a half for any shim or container that ignores its signal. So a reboot first starts a unit that
//! does nothing, and that systemd stops just after the kubelet. A reboot that does not happen has then stopped nothing.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

use crate::cleanup::{Site, Stage, containers, shims};
use crate::disk::{self, Disk};
use crate::distribution::k3s::Tool;
use crate::journal::Log;
use crate::state;
use crate::system::{self, Process};
use crate::systemd::{syntax, unit};

const UNIT: &str = "noderoll-stop-pods.service";
/// The runtime is gone by the time that they are needed.
const GRACE_FILE: &str = "grace-periods.json";
/// Kubernetes' default, for a container that has started since the runtime was asked.
const USUAL_GRACE: Duration = Duration::from_secs(30);
/// As long as systemd would have waited.
const LONGEST_GRACE: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(100);

pub async fn arm(site: &Site) -> Result<()> {
    state::write(GRACE_FILE, &containers::grace_periods(site).await)?;
    let mut kubelets = vec!["kubelet.service".to_owned()];
    for tool in Tool::ALL {
        let names = unit::names(&Disk::host(), tool.name())?;
        kubelets.extend(names.iter().map(|name| format!("{name}.service")));
    }
    // A step may have upgraded the agent, and the kernel then names the file that it replaced.
    let program = std::env::current_exe()?.display().to_string();
    let text = format!(
        include_str!("stop-pods.service"),
        kubelets = kubelets.join(" "),
        program = syntax::quote(program.trim_end_matches(" (deleted)")),
        state = syntax::quote(&state::path("").display().to_string()),
        timeout = (LONGEST_GRACE + USUAL_GRACE).as_secs(),
    );
    disk::write(&disk::file(&Path::new("/run/systemd/system").join(UNIT), 0o644, text))?;
    system::systemctl(["daemon-reload"]).await?;
    system::systemctl(["start", UNIT]).await
}

/// Asks every container to stop, kills each at the end of its own grace period, and then ends the shims.
pub async fn stop_pods() -> Result<()> {
    // Someone may stop the unit by hand, after a reboot that was refused.
    let asked = system::run("systemctl", ["show", "--property=SystemState"]).await?;
    if asked.trim() != "SystemState=stopping" {
        return Ok(());
    }
    let periods: BTreeMap<String, u64> = state::read(GRACE_FILE)?.unwrap_or_default();
    let grace = |container: &Process| {
        let cgroups = container.cgroups();
        let given = periods.iter().find(|(id, _)| cgroups.contains(id.as_str()));
        given.map_or(USUAL_GRACE, |(_, seconds)| Duration::from_secs(*seconds)).min(LONGEST_GRACE)
    };
    let began = Instant::now();
    containers()?.iter().for_each(|container| signal(container, Signal::SIGTERM));
    while let running @ [_, ..] = &containers()?[..]
        && began.elapsed() <= LONGEST_GRACE
    {
        let overdue = running.iter().filter(|container| began.elapsed() >= grace(container));
        overdue.for_each(|container| signal(container, Signal::SIGKILL));
        sleep(PAUSE).await;
    }
    Stage::Shims.clear(&Site::default(), &Log::default()).await?;
    state::remove(GRACE_FILE)
}

/// The first process of each. A pod's `pause` is left for last, since the containers that share its namespace die with it.
fn containers() -> Result<Vec<Process>> {
    let mut processes = system::processes()?;
    let shims: Vec<_> = processes.iter().filter(|it| shims::is_shim(it)).map(|it| it.id).collect();
    processes.retain(|process| shims.contains(&process.parent) && process.name != "pause");
    Ok(processes)
}

/// One that has ended by itself is just as good.
fn signal(process: &Process, signal: Signal) {
    let _ = kill(Pid::from_raw(process.id), signal);
}
