//! When the host started, and whether its OS asks for a reboot.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::command::{Command, Output, find_program};
use super::kernels;

/// Debian's family writes the first, and SUSE's the second.
const REBOOT_MARKERS: [&str; 2] = ["/run/reboot-required", "/run/reboot-needed"];
/// With one of these the OS writes a marker when it needs a reboot, so that the lack of a marker is an answer.
const MARKER_WRITERS: [&str; 4] = [
    "/etc/kernel/postinst.d/unattended-upgrades",
    "/usr/bin/update_engine_client",
    "/usr/bin/zypper",
    "/usr/share/update-notifier/notify-reboot-required",
];

/// In seconds since 1970. A container started with its init, and not with the kernel.
pub fn booted_at() -> Result<i64> {
    let init = procfs::process::Process::new(1)?.stat()?;
    Ok((procfs::boot_time_secs()? + init.starttime / procfs::ticks_per_second()).cast_signed())
}

/// Runs no program, and so is cheap enough for the facts.
pub fn reboot_seems_due() -> bool {
    let awaits_boot =
        || anyhow::Ok(kernels::awaits_boot(&kernels::installed(booted_at()?)?, &super::kernel()));
    reboot_is_marked() || awaits_boot().unwrap_or(false)
}

fn reboot_is_marked() -> bool {
    REBOOT_MARKERS.iter().any(|marker| Path::new(marker).exists())
}

pub async fn reboot_is_required() -> Result<bool> {
    if reboot_is_marked() {
        return Ok(true);
    }
    // Red Hat's family leaves no marker.
    if let Some(program) = find_program("needs-restarting", &[]) {
        return says_required(&Command::new(program).arg("-r").output().await?);
    }
    let installed = kernels::installed(booted_at()?)?;
    // A container has no kernel of its own to update.
    let is_container = Path::new("/run/systemd/container").exists();
    ensure!(
        !installed.is_empty()
            || is_container
            || MARKER_WRITERS.iter().any(|it| Path::new(it).exists()),
        "the host has no way to say whether a reboot is due: it has no kernel in /boot, no `needs-restarting`, and \
         nothing that writes /run/reboot-required; install one of them, or reboot `Always`"
    );
    Ok(kernels::awaits_boot(&installed, &super::kernel()))
}

/// `needs-restarting` exits 1 both for yes and when it cannot tell.
fn says_required(Output { status, stdout, stderr }: &Output) -> Result<bool> {
    match status.code() {
        Some(0) => Ok(false),
        Some(1) if stdout.contains("Reboot is") => Ok(true),
        _ => bail!(
            "`needs-restarting -r` could not say whether a reboot is due ({status}): {}; fix it on the host, then retry",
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
