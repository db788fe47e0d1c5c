//! The host's package manager.

mod apt;
mod dnf;
mod manager;
mod rpm;
mod zypper;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use noderoll_proto::terminal::say;
use tokio::time::sleep;

pub use self::manager::{Manager, Names, Scope, Upgrade};
use super::command::find_program;
use super::{files, state};

/// This file is there from the start of an installation until it has succeeded.
const INSTALLING: &str = "packages-installing.json";
const LOCK_POLL: Duration = Duration::from_secs(1);
/// Each manager, with its program and the families in `/etc/os-release` that use it.
const MANAGERS: [(&dyn Manager, &str, &[&str]); 3] = [
    (&apt::Apt, "apt-get", &["debian", "ubuntu"]),
    (&dnf::Dnf, "dnf", &["fedora", "rhel", "centos"]),
    (&zypper::Zypper, "zypper", &["suse", "opensuse", "sles"]),
];

pub fn manager() -> Result<&'static dyn Manager> {
    ensure!(
        !Path::new("/run/ostree-booted").exists()
            && find_program("transactional-update", &[]).is_none(),
        "its OS is upgraded as an image, and not by packages; use a hook"
    );
    let release = files::read_text("/etc/os-release")?.unwrap_or_default();
    let ids =
        release.lines().filter_map(|it| it.strip_prefix("ID=").or(it.strip_prefix("ID_LIKE=")));
    let ids: Vec<_> = ids.flat_map(|it| it.split([' ', '"', '\''])).collect();
    // A host may have a second manager, as a tool for building images.
    let present =
        MANAGERS.into_iter().filter(|(_, program, _)| find_program(program, &[]).is_some());
    let own = present.min_by_key(|(_, _, families)| !families.iter().any(|it| ids.contains(it)));
    Ok(own.context("it has none of apt, dnf and zypper; use a hook")?.0)
}

/// The step's timeout ends the wait.
pub async fn await_lock(manager: &dyn Manager) -> Result<()> {
    if manager.is_busy()? {
        say("waiting for another program to release the package lock");
    }
    while manager.is_busy()? {
        sleep(LOCK_POLL).await;
    }
    Ok(())
}

/// Finishes an installation of ours that was cut short. What others have left broken is for a person.
pub async fn recover(manager: &dyn Manager) -> Result<()> {
    await_lock(manager).await?;
    if state::path(INSTALLING).exists() {
        say("finishing an earlier attempt");
        manager.finish_interrupted().await?;
        state::remove(INSTALLING)?;
    }
    manager.check().await
}

/// Upgrades, and prints what has changed, also after a failure.
pub async fn install(manager: &dyn Manager, upgrade: &Upgrade) -> Result<()> {
    let before = manager.installed().await?;
    state::write(INSTALLING, &true)?;
    let result = manager.install(upgrade).await;
    let after = manager.installed().await?;
    for name in before.keys().chain(after.keys()).collect::<std::collections::BTreeSet<_>>() {
        match (before.get(name), after.get(name)) {
            (Some(old), Some(new)) if old != new => {
                say(format!("upgraded {name} from {old} to {new}"))
            }
            (None, Some(new)) => say(format!("installed {name} {new}")),
            (Some(old), None) => say(format!("removed {name} {old}")),
            _ => {}
        }
    }
    result?;
    state::remove(INSTALLING)
}
