//! Stopping pods while the host shuts down.
//!
//! Pods outlive their kubelet and their runtime. Left to itself, systemd finds them at the very end of a shutdown, and
//! waits a minute and a half for any shim or container that ignores its signal. So a reboot first starts a unit that
//! does nothing, and that systemd stops just after the kubelet. A reboot that does not happen has then stopped nothing.

use std::time::Duration;

use anyhow::Result;

use crate::cleanup::{CleanupScope, Stage, containers, shims};
use crate::distribution::k3s::Flavor;
use crate::host::disk::Disk;
use crate::host::systemd::{self, systemctl};
use crate::host::systemd::{syntax, unit};
use crate::host::{self, files, state};
use crate::journal::Log;

const UNIT: &str = "noderoll-stop-pods.service";
/// The grace periods are saved before the reboot, since the runtime has stopped by the time they are needed.
const GRACE_FILE: &str = "grace-periods.json";
/// systemd itself would have waited this long.
const MAX_GRACE: Duration = Duration::from_secs(90);

pub async fn arm(scope: &CleanupScope) -> Result<()> {
    state::write(GRACE_FILE, &containers::grace_periods(scope).await)?;
    let mut kubelets = vec!["kubelet.service".to_owned()];
    for flavor in Flavor::ALL {
        let names = unit::names(&Disk::host(), flavor.name())?;
        kubelets.extend(names.iter().map(|name| format!("{name}.service")));
    }
    let text = format!(
        include_str!("stop-pods.service"),
        kubelets = kubelets.join(" "),
        program = syntax::quote(&host::own_program()?),
        state = syntax::quote(&state::path("").display().to_string()),
        timeout = (MAX_GRACE + shims::DEFAULT_GRACE).as_secs(),
    );
    files::write(format!("/run/systemd/system/{UNIT}"), 0o644, text)?;
    systemd::reload().await?;
    systemctl(["start", UNIT]).await.map(drop)
}

/// Asks every container to stop, kills each at the end of its own grace period, and then ends the shims.
pub async fn stop_pods() -> Result<()> {
    // Someone may stop the unit by hand, after a reboot that was refused.
    let asked = systemctl(["show", "--property=SystemState"]).await?;
    if asked.trim() != "SystemState=stopping" {
        return Ok(());
    }
    let periods = state::read(GRACE_FILE)?.unwrap_or_default();
    shims::stop_containers(&periods, MAX_GRACE, |_| false).await?;
    Stage::Shims.clear(&CleanupScope::default(), &Log::default()).await?;
    state::remove(GRACE_FILE)
}
