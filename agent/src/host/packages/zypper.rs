//! zypper.

use std::path::Path;

use anyhow::{Result, ensure};
use async_trait::async_trait;

use super::manager::{HELD, Manager, Names, Scope, Upgrade, Versions, failure, has_live_pid_file};
use super::rpm;
use crate::host::command::Command;
use crate::host::{files, state};

/// zypper exits with these after a success that calls for a reboot, or for another run.
const SUCCESSES: [i32; 3] = [0, 102, 103];

pub struct Zypper;

#[async_trait]
impl Manager for Zypper {
    fn is_busy(&self) -> Result<bool> {
        has_live_pid_file(&["/run/zypp.pid"])
    }

    async fn installed(&self) -> Result<Versions> {
        rpm::installed().await
    }

    async fn owner(&self, path: &Path) -> Result<Option<String>> {
        rpm::owner(path).await
    }

    async fn check(&self) -> Result<()> {
        rpm::check().await
    }

    async fn finish_interrupted(&self) -> Result<()> {
        lock_again().await
    }

    async fn refresh(&self) -> Result<()> {
        run(zypper().arg("refresh").shown()).await.map(drop)
    }

    async fn pending(&self, upgrade: &Upgrade) -> Result<Names> {
        match &upgrade.scope {
            // zypper simulates no upgrade of a locked package, but lists it.
            Scope::Named { names, version: None } => {
                let listed =
                    run(zypper().args(["--no-refresh", "--xmlout", "list-updates", "--all"]))
                        .await?;
                Ok(&packages_in(&listed, "update") & names)
            }
            _ => targets(upgrade).await,
        }
    }

    async fn download(&self, upgrade: &Upgrade) -> Result<()> {
        transact(upgrade, &["--download-only"]).await
    }

    async fn install(&self, upgrade: &Upgrade) -> Result<()> {
        rpm::keeping_configuration(transact(upgrade, &[])).await
    }
}

fn zypper() -> Command {
    Command::new("zypper").envs([("ZYPP_LOCK_TIMEOUT", "-1")]).arg("--non-interactive")
}

async fn run(command: Command) -> Result<String> {
    let output = command.output().await?;
    let is_success = output.status.code().is_some_and(|code| SUCCESSES.contains(&code));
    if is_success { Ok(output.stdout) } else { failure("zypper", &output) }
}

async fn simulate(arguments: Vec<&str>) -> Result<Names> {
    let command = zypper().args(["--no-refresh", "--xmlout"]);
    let mut arguments = arguments.into_iter();
    let command = command.args(arguments.next()).args(["--dry-run", "--auto-agree-with-licenses"]);
    Ok(packages_in(&run(command.args(arguments)).await?, "solvable"))
}

/// zypper can leave a package out only by a lasting lock, so the others are named to it.
async fn targets(Upgrade { scope, kept }: &Upgrade) -> Result<Names> {
    let mut names = match scope {
        Scope::All => simulate(vec!["update"]).await?,
        Scope::Security => {
            simulate(vec!["patch", "--category=security", "--with-interactive"]).await?
        }
        Scope::Named { names, version } => {
            let exact = version.as_ref().map(|it| format!("={it}")).unwrap_or_default();
            return Ok(names.iter().map(|name| format!("{name}{exact}")).collect());
        }
    };
    let installed = rpm::installed().await?;
    names.retain(|name| installed.contains_key(name) && !kept.contains_key(name));
    let spares_the_kept = async |names: Vec<&str>| {
        let changed = simulate([vec!["update"], names].concat()).await?;
        anyhow::Ok(changed.iter().all(|name| !kept.contains_key(name)))
    };
    if kept.is_empty()
        || names.is_empty()
        || spares_the_kept(names.iter().map(String::as_str).collect()).await?
    {
        return Ok(names);
    }
    let mut harmless = Names::new();
    for name in &names {
        harmless.extend(spares_the_kept(vec![name]).await?.then(|| name.clone()));
    }
    Ok(harmless)
}

async fn transact(upgrade: &Upgrade, options: &[&str]) -> Result<()> {
    // A download that was cut short may have left a lock off.
    lock_again().await?;
    let targets = targets(upgrade).await?;
    if targets.is_empty() {
        return Ok(());
    }
    let (verb, locked) = match &upgrade.scope {
        Scope::Named { names, version } => {
            (if version.is_some() { "install" } else { "update" }, names & &locks()?)
        }
        _ => ("update", Names::new()),
    };
    if !locked.is_empty() {
        state::write(HELD, &locked)?;
        run(zypper().arg("removelock").args(&locked)).await?;
    }
    let done = async {
        let changed = simulate(
            [verb].into_iter().chain(targets.iter().map(String::as_str)).collect::<Vec<_>>(),
        )
        .await?;
        let dragged = changed.iter().find(|name| upgrade.kept.contains_key(*name));
        ensure!(
            dragged.is_none(),
            "that would upgrade {} too; name it, or leave it out",
            dragged.map_or("", String::as_str)
        );
        let command = zypper().args(["--no-refresh", verb, "--auto-agree-with-licenses"]);
        run(command.args(options).args(&targets).shown()).await.map(drop)
    };
    let done = done.await;
    lock_again().await?;
    done
}

async fn lock_again() -> Result<()> {
    let held: Names = state::read(HELD)?.unwrap_or_default();
    let unlocked = &held - &locks()?;
    if !unlocked.is_empty() {
        run(zypper().arg("addlock").args(unlocked)).await?;
    }
    state::remove(HELD)
}

fn locks() -> Result<Names> {
    let text = files::read_text("/etc/zypp/locks")?.unwrap_or_default();
    Ok(text
        .lines()
        .filter_map(|it| it.strip_prefix("solvable_name:"))
        .map(|it| it.trim().to_owned())
        .collect())
}

/// Reads the names of the packages among the elements of this kind in zypper's XML. A name needs no escaping.
fn packages_in(xml: &str, element: &str) -> Names {
    let tags = xml.split('<').filter_map(|tag| tag.strip_prefix(element)?.split('>').next());
    let packages =
        tags.filter(|tag| tag.contains(r#" type="package""#) || tag.contains(r#" kind="package""#));
    packages
        .filter_map(|tag| Some(tag.split_once(r#" name=""#)?.1.split_once('"')?.0.to_owned()))
        .collect()
}
