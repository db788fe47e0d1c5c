//! The reboot step, and whether the OS asks for one.

use std::time::Duration;

use anyhow::{Result, bail};
use noderoll_proto::v1;
use tokio::time::sleep;

use crate::journal::Entry;
use crate::{facts, system};

/// Only another boot id proves a reboot.
pub async fn run(
    entry: &Entry,
    reboot: &v1::Reboot,
    began_in: &str,
    allowed: Duration,
) -> Result<()> {
    let (log, boot_id) = (entry.log(), system::boot_id()?);
    if boot_id != began_in {
        log.say(format!("rebooted; the boot id is {boot_id}, and the kernel {}", facts::kernel()));
        return Ok(());
    }
    if reboot.only_if_required && !is_required().await? {
        log.say("the OS asks for no reboot");
        return Ok(());
    }
    log.say("rebooting");
    // It may be ended by the shutdown that it asks for, so its failure proves nothing.
    let refusal = system::systemctl(["reboot"]).await.err().map(|cause| format!(" ({cause:#})"));
    sleep(if refusal.is_some() { allowed.min(Duration::from_secs(120)) } else { allowed }).await;
    bail!("the host was told to reboot, and did not{}", refusal.unwrap_or_default())
}

pub async fn is_required() -> Result<bool> {
    // Red Hat's family leaves no marker.
    let Some(program) = system::find_program("needs-restarting", &[]) else {
        return Ok(facts::reboot_is_marked());
    };
    let asked =
        system::attempt(system::command(program, ["-r"]), b"", Duration::from_secs(120)).await?;
    Ok(facts::reboot_is_marked() || !asked.status.success())
}
