//! apt and dpkg.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use super::manager::{HELD, Manager, Names, Scope, Upgrade, Versions, failure, versions};
use crate::host::command::Command;
use crate::host::files::{self, entries, file_name, unless_absent};
use crate::host::state;

const LOCKS: [&str; 4] = [
    "/var/lib/dpkg/lock-frontend",
    "/var/lib/dpkg/lock",
    "/var/lib/apt/lists/lock",
    "/var/cache/apt/archives/lock",
];
/// needrestart would otherwise restart the unit that this step runs in.
const UNATTENDED: [(&str, &str); 4] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("UCF_FORCE_CONFFOLD", "1"),
    ("NEEDRESTART_MODE", "l"),
];
const KEEP_CONFIGURATION: [&str; 2] = ["--force-confdef", "--force-confold"];

pub struct Apt;

#[async_trait]
impl Manager for Apt {
    fn is_busy(&self) -> Result<bool> {
        for path in LOCKS.map(Path::new) {
            let Some(file) = unless_absent(File::open(path), path)? else { continue };
            let (l_type, l_whence) = (libc::F_WRLCK.try_into()?, 0);
            let mut lock = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
            fcntl(&file, FcntlArg::F_GETLK(&mut lock))?;
            if i32::from(lock.l_type) != libc::F_UNLCK {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn installed(&self) -> Result<Versions> {
        let all = query("${db:Status-Status} ${Package} ${Version}").await?;
        let is_gone = |state| ["not-installed", "config-files"].contains(&state);
        let lines = all.lines().filter_map(|line| line.split_once(' '));
        Ok(versions(lines.filter(|(state, _)| !is_gone(state)).map(|(_, rest)| rest)))
    }

    async fn owner(&self, path: &Path) -> Result<Option<String>> {
        let found = Command::new("dpkg-query").arg("--search").arg(path).output().await?.stdout;
        let line = found.lines().find(|line| !line.starts_with("diversion "));
        Ok(line.and_then(|line| line.split([':', ',']).next()).map(str::to_owned))
    }

    async fn check(&self) -> Result<()> {
        let all = query("${Package} is ${db:Status-Status}").await?;
        let is_settled = |line: &&str| {
            ["installed", "not-installed", "config-files"]
                .iter()
                .any(|it| line.ends_with(&format!(" {it}")))
        };
        let mut broken: Vec<_> = all.lines().filter(|line| !is_settled(line)).take(5).collect();
        // dpkg's journal has numbered files until a run has ended.
        if entries("/var/lib/dpkg/updates")?.iter().any(|it| file_name(it).parse::<u32>().is_ok()) {
            broken.push("dpkg was interrupted");
        }
        ensure!(
            broken.is_empty(),
            "its package database is broken: {}; run `dpkg --configure -a` on the host",
            broken.join(", ")
        );
        let dependencies = Command::new("apt-get").args(["--simulate", "check"]).output().await?;
        ensure!(
            dependencies.status.success(),
            "its package database is broken: {}; run `apt-get check` on the host",
            dependencies.stderr.trim()
        );
        Ok(())
    }

    async fn finish_interrupted(&self) -> Result<()> {
        // This fails for a package whose dependency is only half unpacked, which apt then installs again.
        let configure = Command::new("dpkg").envs(UNATTENDED).args(KEEP_CONFIGURATION);
        configure.args(["--configure", "--pending"]).shown().output().await?;
        apt_get(&["install".into(), "--fix-broken".into(), "--no-remove".into()]).await?;
        hold_again().await
    }

    async fn refresh(&self) -> Result<()> {
        // apt only warns of a repository that is away, and before 2.1.16 has no way to be told otherwise.
        let warnings = run_unlocked(&["update".into()]).await?;
        let failed = warnings.lines().find(|line| line.starts_with("W: Failed to fetch"));
        ensure!(failed.is_none(), "apt-get says: {}", failed.unwrap_or_default());
        Ok(())
    }

    async fn pending(&self, upgrade: &Upgrade) -> Result<Names> {
        match Transaction::of(upgrade).await? {
            Some(transaction) => simulate(&transaction.arguments).await,
            None => Ok(Names::new()),
        }
    }

    async fn download(&self, upgrade: &Upgrade) -> Result<()> {
        let Some(transaction) = Transaction::of(upgrade).await? else { return Ok(()) };
        apt_get(&[&transaction.arguments[..], &["--download-only".into()]].concat()).await
    }

    async fn install(&self, upgrade: &Upgrade) -> Result<()> {
        let Some(transaction) = Transaction::of(upgrade).await? else { return Ok(()) };
        // dpkg drops the hold of a package that it installs.
        if matches!(upgrade.scope, Scope::Named { .. }) {
            let held = Command::new("apt-mark").arg("showhold").run().await?;
            state::write(HELD, &Vec::from_iter(held.split_whitespace()))?;
        }
        let installed = apt_get(&transaction.arguments).await;
        hold_again().await?;
        installed
    }
}

async fn hold_again() -> Result<()> {
    let held: Names = state::read(HELD)?.unwrap_or_default();
    if !held.is_empty() {
        Command::new("apt-mark").arg("hold").args(held).run().await?;
    }
    state::remove(HELD)
}

struct Transaction {
    arguments: Vec<String>,
    /// This stands in for `/etc/apt/preferences`, so the host's own holds and pins are never edited.
    _preferences: NamedTempFile,
}

impl Transaction {
    /// `None` if there is nothing to upgrade.
    async fn of(Upgrade { scope, kept }: &Upgrade) -> Result<Option<Self>> {
        let pin = |(name, version)| {
            format!("Package: {name}\nPin: version {version}\nPin-Priority: 1001\n\n")
        };
        let own = files::read_text("/etc/apt/preferences")?.unwrap_or_default();
        let preferences = NamedTempFile::new_in("/run")?;
        fs::write(&preferences, kept.iter().map(pin).collect::<String>() + &own)?;
        let command = |words: &[&str]| {
            let pins = format!("--option=Dir::Etc::Preferences={}", preferences.path().display());
            words.iter().map(|it| (*it).to_owned()).chain([pins]).collect::<Vec<_>>()
        };
        let everything = command(&["upgrade", "--with-new-pkgs"]);
        let some = command(&["install", "--only-upgrade", "--no-remove"]);
        let (mut arguments, names) = match scope {
            Scope::All => {
                return Ok(Some(Self { arguments: everything, _preferences: preferences }));
            }
            Scope::Security => (some, with_security_fix(&simulate(&everything).await?).await?),
            Scope::Named { names, version } => {
                let exact = version.as_ref().map(|it| format!("={it}-*")).unwrap_or_default();
                let arguments = [some, vec!["--allow-change-held-packages".into()]].concat();
                (arguments, names.iter().map(|name| format!("{name}{exact}")).collect())
            }
        };
        arguments.extend(names.iter().cloned());
        Ok((!names.is_empty()).then_some(Self { arguments, _preferences: preferences }))
    }
}

async fn query(format: &str) -> Result<String> {
    Command::new("dpkg-query").arg("--show").arg(format!("--showformat={format}\n")).run().await
}

async fn simulate(arguments: &[String]) -> Result<Names> {
    let output = Command::new("apt-get").arg("--simulate").args(arguments).output().await?;
    if !output.status.success() {
        return failure("apt-get", &output);
    }
    let names = output.stdout.lines().filter_map(|it| it.strip_prefix("Inst ")?.split(' ').next());
    Ok(names.map(str::to_owned).collect())
}

async fn apt_get(arguments: &[String]) -> Result<()> {
    run_unlocked(arguments).await.map(drop)
}

/// Runs again for as long as another program has a lock, which apt waits for only in some cases. Returns the warnings.
async fn run_unlocked(arguments: &[String]) -> Result<String> {
    loop {
        let keep = KEEP_CONFIGURATION.map(|it| format!("--option=Dpkg::Options::={it}"));
        let command =
            Command::new("apt-get").envs(UNATTENDED).args(["--quiet", "--yes"]).args(keep);
        let output =
            command.arg("--option=Dpkg::Use-Pty=0").args(arguments).shown().output().await?;
        if output.status.success() {
            eprint!("{}", output.stderr);
            return Ok(output.stderr);
        } else if !output.stderr.contains("Could not get lock") {
            return failure("apt-get", &output);
        }
        sleep(Duration::from_secs(2)).await;
    }
}

async fn with_security_fix(names: &Names) -> Result<Names> {
    if names.is_empty() {
        return Ok(Names::new());
    }
    let policy = || Command::new("apt-cache").arg("policy");
    Ok(fixed_in(&policy().run().await?, &policy().args(names).run().await?))
}

/// Lists the packages with a newer version in a security archive. The newest version may be in another, and has the fix too.
///
/// The texts are those of `apt-cache policy`, for the repositories and for the packages.
fn fixed_in(repositories: &str, packages: &str) -> Names {
    let without_priority = |line: &str| Some(line.trim().split_once(' ')?.1.to_owned());
    let lines: Vec<_> = repositories.lines().collect();
    let is_security = |release: &str| {
        release.trim().starts_with("release ") && release.to_lowercase().contains("security")
    };
    let pairs = lines.windows(2).filter(|pair| is_security(pair[1]));
    let secure: Names = pairs.filter_map(|pair| without_priority(pair[0])).collect();
    let (mut fixed, mut found, mut name) = (Names::new(), false, "");
    // The versions of a package come newest first, and stars mark the one that is installed.
    for line in packages.lines() {
        if !line.starts_with(' ') {
            (name, found) = (line.trim_end_matches(':'), false);
        } else if line.starts_with(" ***") && found {
            fixed.insert(name.to_owned());
        } else {
            found |= without_priority(line).is_some_and(|source| secure.contains(&source));
        }
    }
    fixed
}
