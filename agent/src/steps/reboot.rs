//! The reboot step, and whether the OS asks for one.

use std::time::Duration;

use anyhow::{Result, bail};
use noderoll_proto::v1;
use tokio::time::sleep;

use super::shutdown;
use crate::distribution::leave;
use crate::host;
use crate::host::command::Output;
use crate::host::command::{Command, find_program};
use crate::host::systemd::systemctl;
use crate::journal::Log;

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
        return Ok(());
    }
    if reboot.only_if_required && !is_required().await? {
        log.say("the OS asks for no reboot");
        return Ok(());
    }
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

pub async fn is_required() -> Result<bool> {
    if host::reboot_is_marked() {
        return Ok(true);
    }
    // Red Hat's family leaves no marker.
    let Some(program) = find_program("needs-restarting", &[]) else { return Ok(false) };
    says_required(&Command::new(program).arg("-r").output().await?)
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
