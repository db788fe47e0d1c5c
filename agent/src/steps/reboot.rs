//! The reboot step, and whether the OS asks for one.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use noderoll_proto::v1;
use tokio::time::{Instant, sleep};

use super::shutdown;
use crate::cleanup::mounts;
use crate::distribution::leave;
use crate::host::command::Output;
use crate::host::command::{Command, find_program};
use crate::host::systemd::{inhibitors, systemctl};
use crate::host::{self, kernels, state};
use crate::journal::Log;

/// This file lists the mounts that must be back after the reboot. It stays until they are.
const MOUNTS_FILE: &str = "reboot-mounts.json";
/// This is longer than systemd waits for a device.
const MOUNT_DEADLINE: Duration = Duration::from_secs(120);
/// The wait is short because the coordinator's checks, of etcd's quorum among them, were made before it.
const INHIBITOR_DEADLINE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// With one of these the OS writes a marker when it needs a reboot, so that the lack of a marker is an answer.
const MARKER_WRITERS: [&str; 4] = [
    "/etc/kernel/postinst.d/unattended-upgrades",
    "/usr/bin/update_engine_client",
    "/usr/bin/zypper",
    "/usr/share/update-notifier/notify-reboot-required",
];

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
        return require_mounts(&state::read::<Vec<_>>(MOUNTS_FILE)?.unwrap_or_default()).await;
    }
    // A retry still owes what an earlier attempt missed, unless the host is not set up to mount it.
    let mut expected: Vec<PathBuf> = state::read(MOUNTS_FILE)?.unwrap_or_default();
    let declared = mounts::declared()?;
    expected.retain(|mount| declared.contains(mount));
    if reboot.only_if_required && !is_required().await? {
        log.say("the OS asks for no reboot");
        return require_mounts(&expected).await;
    }
    wait_for_inhibitors(log, INHIBITOR_DEADLINE.min(limit / 2)).await?;
    expected.extend(mounts::lasting()?);
    expected.sort();
    expected.dedup();
    state::write(MOUNTS_FILE, &expected)?;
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
            "{} was mounted before the reboot, and is not now; mount it and see to /etc/fstab, then retry",
            missing.display()
        );
        sleep(POLL_INTERVAL).await;
    }
    state::remove(MOUNTS_FILE)
}

pub async fn is_required() -> Result<bool> {
    if host::reboot_is_marked() {
        return Ok(true);
    }
    // Red Hat's family leaves no marker.
    if let Some(program) = find_program("needs-restarting", &[]) {
        return says_required(&Command::new(program).arg("-r").output().await?);
    }
    let installed = kernels::installed()?;
    // A container has no kernel of its own to update.
    let is_container = Path::new("/run/systemd/container").exists();
    ensure!(
        !installed.is_empty()
            || is_container
            || MARKER_WRITERS.iter().any(|it| Path::new(it).exists()),
        "the host has no way to say whether a reboot is due: it has no kernel in /boot, no `needs-restarting`, and \
         nothing that writes /run/reboot-required; install one of them, or reboot `Always`"
    );
    Ok(kernels::awaits_boot(&installed, &host::kernel()))
}

/// `needs-restarting` exits 1 both for yes and when it cannot tell.
fn says_required(Output { status, stdout, stderr }: &Output) -> Result<bool> {
    match status.code() {
        Some(0) => Ok(false),
        Some(1) if stdout.contains("Reboot is") => Ok(true),
        _ => bail!(
            "`needs-restarting -r` could not say whether a reboot is due ({status}): {}; mend it on the host, then retry",
            stderr.trim()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_of_needs_restarting_is_no_answer() {
        let answer = async |script| {
            let output = Command::new("sh").args(["-c", script]).output().await.unwrap();
            says_required(&output).map_err(|problem| problem.to_string())
        };
        assert_eq!(answer("echo Reboot should not be necessary.").await, Ok(false));
        assert_eq!(answer("echo Reboot is required.; exit 1").await, Ok(true));
        assert!(answer("echo rpmdb open failed >&2; exit 1").await.unwrap_err().contains("rpmdb"));
    }
}
