//! The reboot step.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use noderoll_proto::v1;
use tokio::time::{Instant, sleep};

use super::shutdown;
use crate::cleanup::mounts;
use crate::distribution::leave;
use crate::host::command::Command;
use crate::host::systemd::{inhibitors, systemctl};
use crate::host::{self, boot, state};
use crate::journal::Log;

/// This file lists the mounts that must be back after the reboot. It stays until they are.
const MOUNTS_FILE: &str = "reboot-mounts.json";
/// This is longer than systemd waits for a device.
const MOUNT_DEADLINE: Duration = Duration::from_secs(120);
/// The wait is short because the coordinator's checks, of etcd's quorum among them, were made before it.
const INHIBITOR_DEADLINE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Succeeds only when it runs again under another boot id, which is the only proof of a reboot.
pub async fn run(
    log: &Log,
    reboot: &v1::Reboot,
    first_boot_id: &str,
    limit: Duration,
) -> Result<()> {
    let boot_id = host::boot_id()?;
    if boot_id != first_boot_id {
        log.say(format!("rebooted; the boot id is {boot_id}, and the kernel {}", host::kernel()));
        return require_mounts(&noted_mounts()?).await;
    }
    if reboot.only_if_required && !boot::reboot_is_required().await? {
        log.say("the OS asks for no reboot");
        return require_mounts(&owed_mounts()?).await;
    }
    wait_for_inhibitors(log, INHIBITOR_DEADLINE.min(limit / 2)).await?;
    note_mounts()?;
    // A failure here only slows the shutdown, and the reboot may be what fixes its cause, so the step goes on.
    let armed = async { shutdown::arm(&leave::scope().await?).await }.await;
    if let Err(cause) = armed {
        log.say(format!("its pods are left for systemd to stop: {cause:#}"));
    }
    log.say("rebooting");
    // The shutdown may kill `systemctl`, so its failure does not prove that the reboot was refused.
    let refusal = systemctl(["reboot"]).await.err().map(|cause| format!(" ({cause:#})"));
    sleep(if refusal.is_some() { limit.min(Duration::from_secs(120)) } else { limit }).await;
    bail!("the host was told to reboot, and did not{}", refusal.unwrap_or_default())
}

fn noted_mounts() -> Result<Vec<PathBuf>> {
    Ok(state::read(MOUNTS_FILE)?.unwrap_or_default())
}

/// A retry still owes what an earlier attempt missed, unless the host is not set up to mount it.
fn owed_mounts() -> Result<Vec<PathBuf>> {
    let mut owed = noted_mounts()?;
    let declared = mounts::declared()?;
    owed.retain(|mount| declared.contains(mount));
    Ok(owed)
}

fn note_mounts() -> Result<()> {
    let mut expected = [owed_mounts()?, mounts::lasting()?].concat();
    expected.sort();
    expected.dedup();
    state::write(MOUNTS_FILE, &expected)
}

/// Nothing is unmounted before the power is cut, so the data disks are flushed here.
pub async fn prepare_for_cut(log: &Log) -> Result<()> {
    wait_for_inhibitors(log, INHIBITOR_DEADLINE).await?;
    note_mounts()?;
    Command::new("sync").arg("-f").arg("/").args(mounts::lasting()?).run().await?;
    log.say("its disks are flushed");
    Ok(())
}

/// Checks the mounts after a boot that no reboot step waited for, such as one after a power cycle.
pub async fn check_mounts() -> Result<()> {
    let checked = require_mounts(&noted_mounts()?).await;
    if checked.is_err() {
        state::write(MOUNTS_FILE, &owed_mounts()?)?;
    }
    checked
}

async fn wait_for_inhibitors(log: &Log, limit: Duration) -> Result<()> {
    let deadline = Instant::now() + limit;
    let mut said = String::new();
    loop {
        let holders = inhibitors::blocking_shutdown().await?.join(", ");
        if holders.is_empty() {
            return Ok(());
        }
        ensure!(
            Instant::now() < deadline,
            "the reboot is blocked by the inhibitor lock of {holders}; let that end, then retry"
        );
        if holders != said {
            log.say(format!("waiting for the inhibitor lock of {holders}"));
            said = holders;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Without its disk, a pod would write to the bare directory beneath. The agent may start before the last mount does.
async fn require_mounts(expected: &[PathBuf]) -> Result<()> {
    let deadline = Instant::now() + MOUNT_DEADLINE;
    while !expected.is_empty() {
        // This is asked first, so that a mount that ends meanwhile is in the table.
        let jobs = systemctl(["list-jobs", "--no-legend"]).await;
        let table = mounts::table()?;
        let Some(missing) = expected.iter().find(|mount| !table.contains(mount)) else { break };
        // Any job may be the one that mounts it.
        let is_starting = jobs.map_or(true, |jobs| jobs.contains(" start "));
        ensure!(
            is_starting && Instant::now() < deadline,
            "{} was mounted before the reboot, and is not now; mount it and check /etc/fstab, then retry",
            missing.display()
        );
        sleep(POLL_INTERVAL).await;
    }
    state::remove(MOUNTS_FILE)
}
