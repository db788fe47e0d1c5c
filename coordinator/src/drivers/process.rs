//! One run of a driver's program. It outlives the coordinator, and what it reads and prints never reaches a disk.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use noderoll_engine::Span;
use noderoll_proto::MOST_OUTPUT;
use tokio::process::Command;
use tokio::time::sleep;

use super::Log;
use super::secrets::Censor;
use crate::child;

const POLL: Duration = Duration::from_millis(100);
/// Its standard output is the machine's lock, which no daemon that the program leaves behind may inherit.
const WRAPPER: &str = r#"receipt=$1; shift; timeout -k 10 "$@" >&2; echo $? >"$receipt""#;
/// How much of a program's last words an error repeats.
const QUOTED: usize = 300;

pub struct Call {
    /// The program, and its arguments.
    pub words: Vec<String>,
    pub env: Vec<(String, String)>,
    pub input: String,
    pub timeout: Span,
}

/// Held for as long as a program is at work on the machine, even one that an earlier coordinator started.
pub async fn lock(directory: &Path) -> Result<File> {
    let lock = File::options().append(true).create(true).open(directory.join("lock"))?;
    // The program's own timeout is the deadline.
    while lock.try_lock().is_err() {
        sleep(POLL).await;
    }
    Ok(lock)
}

impl Call {
    /// Changes the machine. The caller holds its `lock`.
    pub async fn run(&self, lock: &File, receipt: &Path, censor: &Censor, log: &Log) -> Result<()> {
        let mut output = Printed::new()?;
        noderoll_proto::files::replace(receipt, b"", 0o600)?;
        let mut command = child::command("sh");
        command.args(["-c", WRAPPER, "sh"]).arg(receipt).stdout(lock.try_clone()?).process_group(0);
        let (mut running, mut last_words) = (self.spawn(command, &output)?, String::new());
        loop {
            let has_ended = tokio::time::timeout(POLL, running.wait()).await.is_ok();
            let text = censor.clean(&output.take(has_ended)?);
            if !text.is_empty() {
                last_words = quote(&text).unwrap_or(last_words);
                log(&text);
            }
            if has_ended {
                return child::judge_receipt(receipt, self.timeout)
                    .map_err(|cause| anyhow!("{cause}{last_words}"));
            }
        }
    }

    /// Changes nothing, and gives the standard output.
    pub async fn ask(&self, censor: &Censor) -> Result<Vec<u8>> {
        let (mut answer, mut remarks) = (Printed::new()?, Printed::new()?);
        let mut command = child::command("timeout");
        command.args(["-k", "10"]).stdout(answer.file.try_clone()?);
        let status = self.spawn(command, &remarks)?.wait().await?;
        let last_words = quote(&censor.clean(&remarks.take(true)?)).unwrap_or_default();
        child::judge(status.code(), self.timeout)
            .map_err(|cause| anyhow!("{cause}{last_words}"))?;
        answer.take(true)
    }

    fn spawn(&self, mut command: Command, stderr: &Printed) -> Result<tokio::process::Child> {
        let mut input = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC)?);
        input.write_all(self.input.as_bytes())?;
        input.rewind()?;
        command
            .arg(child::time_limit(self.timeout))
            .args(&self.words)
            .envs(self.env.iter().cloned());
        command.stdin(input).stderr(stderr.file.try_clone()?).spawn().context("cannot start it")
    }
}

/// The last line that says something, to end a sentence with.
pub fn quote(printed: &str) -> Option<String> {
    let line = printed.lines().rfind(|line| line.contains(char::is_alphanumeric))?;
    Some(format!(", saying: {:.QUOTED$}", line.trim()))
}

/// In memory, and of a fixed size. A pipe would kill the program if the coordinator died.
struct Printed {
    file: File,
    taken: u64,
}

impl Printed {
    fn new() -> Result<Self> {
        let file = File::from(memfd_create(
            "output",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        file.set_len(MOST_OUTPUT)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
        Ok(Self { file, taken: 0 })
    }

    /// The whole lines that are new, or `all` that is.
    fn take(&mut self, all: bool) -> Result<Vec<u8>> {
        let mut bytes =
            vec![0; usize::try_from(self.file.stream_position()?.saturating_sub(self.taken))?];
        self.file.read_exact_at(&mut bytes, self.taken)?;
        if !all {
            bytes
                .truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
        }
        self.taken += bytes.len() as u64;
        Ok(bytes)
    }
}
