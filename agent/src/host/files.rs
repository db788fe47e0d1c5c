//! The host's own programs and processes. Every call has a deadline.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

/// Longer than systemd waits for a unit to stop.
const DEADLINE: Duration = Duration::from_secs(120);
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

pub fn command<A: AsRef<OsStr>>(
    program: impl AsRef<OsStr>,
    arguments: impl IntoIterator<Item = A>,
) -> Command {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("LC_ALL", "C")
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    command
}

/// Runs a program to its end, whatever its exit status.
pub async fn attempt(mut command: Command, input: &[u8], deadline: Duration) -> Result<Output> {
    let name = command.as_std().get_program().display().to_string();
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run {name}"))?;
    let stdin = child.stdin.take();
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A program that stops reading says why in its exit status.
            let _ = stdin.write_all(input).await;
        }
    };
    let ended = timeout(deadline, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
    Ok(ended.ok().with_context(|| format!("{name} did not end within {deadline:?}"))??)
}

/// The output of a program that must succeed.
pub async fn feed(command: Command, input: &[u8]) -> Result<String> {
    let words: Vec<_> = [command.as_std().get_program()]
        .into_iter()
        .chain(command.as_std().get_args())
        .map(|word| word.display().to_string())
        .collect();
    let output = attempt(command, input, DEADLINE).await?;
    ensure!(
        output.status.success(),
        "`{}` failed: {}",
        words.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub async fn run<A: AsRef<OsStr>>(
    program: impl AsRef<OsStr>,
    arguments: impl IntoIterator<Item = A>,
) -> Result<String> {
    feed(command(program, arguments), b"").await
}

pub async fn systemctl<const N: usize>(arguments: [&str; N]) -> Result<()> {
    run("systemctl", arguments).await.map(drop)
}

/// `active`, `activating`, `inactive` and so on.
pub async fn unit_state(unit: &str) -> Result<String> {
    let state = run("systemctl", ["show", "--property=ActiveState", unit]).await?;
    Ok(state.trim().trim_start_matches("ActiveState=").to_owned())
}

pub async fn unit_is_busy(unit: &str) -> Result<bool> {
    Ok(!matches!(unit_state(unit).await?.as_str(), "inactive" | "failed"))
}

pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

pub fn find_program(name: &str, also_in: &[PathBuf]) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path)
        .chain(std::env::split_paths(USUAL_PATH))
        .chain(also_in.iter().cloned());
    directories.map(|directory| directory.join(name)).find(|path| is_executable(path))
}

/// Everything in a directory, which need not exist.
pub fn entries(directory: impl AsRef<Path>) -> Result<BTreeSet<PathBuf>> {
    let read = || fs::read_dir(&directory)?.map(|entry| Ok(entry?.path())).collect();
    Ok(unless_absent(read(), directory.as_ref())?.unwrap_or_default())
}

/// Every regular file at or below `root`, which need not exist. Links are followed, but not in circles.
pub fn files_below(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let (mut files, mut entered, mut pending) =
        (BTreeSet::new(), BTreeSet::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        if path.is_file() {
            files.insert(path);
        } else if path.is_dir() && entered.insert(fs::canonicalize(&path)?) {
            pending.extend(entries(&path)?);
        }
    }
    Ok(files)
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn unless_absent<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        result => result.map(Some).with_context(|| format!("cannot use {}", path.display())),
    }
}

pub fn remove_file(path: &Path) -> Result<()> {
    unless_absent(fs::remove_file(path), path).map(drop)
}

pub fn boot_id() -> Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .context("cannot read the boot id")?
        .trim()
        .to_owned())
}

/// The value of `-flag=value` or `-flag value`, with any number of dashes.
pub fn flag_in(words: &[String], name: &str) -> Option<String> {
    let value = |(at, word): (usize, &String)| match word
        .strip_prefix('-')?
        .trim_start_matches('-')
        .strip_prefix(name)?
    {
        "" => words.get(at + 1).cloned(),
        rest => rest.strip_prefix('=').map(str::to_owned),
    };
    words.iter().enumerate().rev().find_map(value)
}

pub struct Process {
    pub id: i32,
    pub parent: i32,
    pub name: String,
}

/// Those that have not ended.
pub fn processes() -> Result<Vec<Process>> {
    let stats = procfs::process::all_processes()?.filter_map(|process| process.ok()?.stat().ok());
    Ok(stats
        .filter(|stat| stat.state != 'Z')
        .map(|stat| Process { id: stat.pid, parent: stat.ppid, name: stat.comm })
        .collect())
}

impl Process {
    /// Not, say, part of a test cluster inside the operator's own container.
    pub fn is_the_hosts_own(&self) -> bool {
        fs::read_link(format!("/proc/{}/ns/pid", self.id)).ok()
            == fs::read_link("/proc/self/ns/pid").ok()
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        flag_in(&procfs::process::Process::new(self.id).ok()?.cmdline().ok()?, name)
    }

    /// A line for each hierarchy, which ends in the path of its cgroup there.
    pub fn cgroups(&self) -> String {
        fs::read_to_string(format!("/proc/{}/cgroup", self.id)).unwrap_or_default()
    }

    pub fn belongs_to_unit(&self, unit: &str) -> bool {
        self.cgroups().lines().any(|group| group.ends_with(&format!("/{unit}")))
    }
}
