//! The reboot step, and whether the OS asks for one.

use std::process::Output;
use std::time::Duration;

use anyhow::{Result, bail};
use noderoll_proto::v1;
use tokio::time::sleep;

use super::shutdown;
use crate::distribution::leave;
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
    // Without this the host only takes longer to go down, and the reboot may be what mends it.
    let armed = async { shutdown::arm(&leave::site().await?).await }.await;
    if let Err(cause) = armed {
        log.say(format!("its pods are left for systemd to stop: {cause:#}"));
    }
    log.say("rebooting");
    // It may be ended by the shutdown that it asks for, so its failure proves nothing.
    let refusal = system::systemctl(["reboot"]).await.err().map(|cause| format!(" ({cause:#})"));
    sleep(if refusal.is_some() { allowed.min(Duration::from_secs(120)) } else { allowed }).await;
    bail!("the host was told to reboot, and did not{}", refusal.unwrap_or_default())
}

pub async fn is_required() -> Result<bool> {
    if facts::reboot_is_marked() {
        return Ok(true);
    }
    // Red Hat's family leaves no marker.
    let Some(program) = system::find_program("needs-restarting", &[]) else { return Ok(false) };
    let question = system::command(program, ["-r"]);
    asks_for_one(&system::attempt(question, b"", Duration::from_secs(120)).await?)
}

/// `needs-restarting` exits 1 both for yes and when it cannot tell.
fn asks_for_one(Output { status, stdout, stderr }: &Output) -> Result<bool> {
    match status.code() {
        Some(0) => Ok(false),
        Some(1) if String::from_utf8_lossy(stdout).contains("Reboot is") => Ok(true),
        _ => bail!(
            "`needs-restarting -r` could not say whether a reboot is due ({status}): {}; mend it on the host, then retry",
            String::from_utf8_lossy(stderr).trim()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_of_needs_restarting_is_no_answer() {
        let answer = |script| {
            let output = std::process::Command::new("sh").args(["-c", script]).output().unwrap();
            asks_for_one(&output).map_err(|fault| fault.to_string())
        };
        assert_eq!(answer("echo Reboot should not be necessary."), Ok(false));
        assert_eq!(answer("echo Reboot is required.; exit 1"), Ok(true));
        assert!(answer("echo rpmdb open failed >&2; exit 1").unwrap_err().contains("rpmdb"));
    }
}
