//! One run of a driver's program. What it reads and prints never reaches a disk.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use noderoll_engine::HumanDuration;
use tokio::process::Child;
use tokio::time::sleep;

use super::Log;
use super::secrets::Redactor;
use crate::process::{self, Capture, Lifetime};

/// An error repeats this many characters of the program's last line.
const QUOTED: usize = 300;

pub struct Call {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub directory: PathBuf,
    pub env: Vec<(String, String)>,
    pub input: String,
    pub timeout: HumanDuration,
}

/// The lock is held while any program works on the machine, even one that an earlier coordinator
/// started.
pub async fn lock(directory: &Path) -> Result<File> {
    let lock = File::options().append(true).create(true).open(directory.join("lock"))?;
    // The program's own timeout is the deadline.
    while lock.try_lock().is_err() {
        sleep(process::POLL).await;
    }
    Ok(lock)
}

impl Call {
    /// Runs a call that changes the machine. It outlives the coordinator, and keeps `lock` until it
    /// ends.
    pub async fn run(
        &self,
        lock: &File,
        exit_file: &Path,
        redactor: &Redactor,
        log: &Log,
    ) -> Result<()> {
        let output = Capture::in_memory()?;
        noderoll_proto::files::replace(exit_file, b"", 0o600)?;
        let lifetime = Lifetime::Recorded { timeout: self.timeout, exit_file };
        let child = self.spawn(lifetime, lock.try_clone()?, output.writer()?)?;
        let mut last_line = None;
        let on_lines = |lines: &[u8]| {
            let text = redactor.redact(lines);
            last_line = quote(&text).or(last_line.take());
            log(&text);
        };
        output.follow(child, on_lines).await?;
        process::check_exit_file(exit_file, self.timeout)
            .map_err(|cause| anyhow!("{cause}{}", last_line.unwrap_or_default()))
    }

    /// Runs a call that changes nothing, and returns its standard output.
    pub async fn query(&self, redactor: &Redactor) -> Result<Vec<u8>> {
        let mut stdout = Capture::in_memory()?;
        let mut stderr = Capture::in_memory()?;
        let mut child =
            self.spawn(Lifetime::Limited(self.timeout), stdout.writer()?, stderr.writer()?)?;
        let status = child.wait().await?;
        let last_line = quote(&redactor.redact(&stderr.unread()?)).unwrap_or_default();
        process::check_exit(status.code(), self.timeout)
            .map_err(|cause| anyhow!("{cause}{last_line}"))?;
        Ok(stdout.unread()?)
    }

    fn spawn(&self, lifetime: Lifetime<'_>, stdout: File, stderr: File) -> Result<Child> {
        let mut command = process::command(&self.program, lifetime);
        command.args(&self.arguments).current_dir(&self.directory).envs(self.env.iter().cloned());
        command.stdin(process::input(&self.input)?).stdout(stdout).stderr(stderr);
        command.spawn().context("cannot start it")
    }
}

/// Formats the last line that says something as the end of an error message.
pub fn quote(printed: &str) -> Option<String> {
    let line = printed.lines().rfind(|line| line.contains(char::is_alphanumeric))?;
    Some(format!(", saying: {:.QUOTED$}", line.trim()))
}
