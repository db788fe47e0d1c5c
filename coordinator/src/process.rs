//! Runs the programs that the coordinator starts: hooks, drivers, fence agents, exec plugins and `rke`.
//!
//! Every child begins at [`command`]. One that must outlive the coordinator never writes to a pipe
//! that the coordinator reads, because the closed pipe would kill it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{AccessFlags, access};
use noderoll_engine::HumanDuration;
use noderoll_proto::{MOST_OUTPUT, hooks};
use tokio::process::{Child, Command};

/// This variable holds the database's password, so no child inherits it.
pub const DATABASE_VARIABLE: &str = "NODEROLL_DATABASE";
pub const POLL: Duration = Duration::from_millis(100);
/// `timeout` exits with one of these after its first or its second signal.
const TIMED_OUT: [i32; 2] = [124, 137];
/// `$0` is the exit file. The program writes only to the standard error, so the wrapper's standard
/// output can hold a lock that no daemon left behind by the program inherits.
const WRAPPER: &str = r#"timeout -k 10 "$@" >&2; echo $? >"$0.new" && mv "$0.new" "$0""#;

/// Says what ends a child.
pub enum Lifetime<'a> {
    /// It is killed when its [`Child`] is dropped.
    Attached,
    /// It is killed after this long, even if the coordinator has died.
    Limited(HumanDuration),
    /// It outlives the coordinator, and nothing ends it.
    Detached,
    /// It outlives the coordinator until `timeout`, and leaves its exit status in `exit_file`.
    Recorded { timeout: HumanDuration, exit_file: &'a Path },
    /// The same, for a child whose output goes to a disk. Only the start and the end of a flood are kept.
    Logged { timeout: HumanDuration, exit_file: &'a Path },
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it exited with status {0}")]
    Exited(i32),
    #[error("it was killed, or did not end within {0}")]
    TimedOut(HumanDuration),
    /// The program left no exit status.
    #[error("it was interrupted")]
    CutShort,
}

/// Returns a command with no input. Arguments that the caller adds go to `program`.
pub fn command(program: impl AsRef<OsStr>, lifetime: Lifetime<'_>) -> Command {
    // `timeout` would take 0 for no limit.
    let seconds = |timeout: HumanDuration| timeout.duration().as_secs().max(1).to_string();
    let mut command = Command::new(match lifetime {
        Lifetime::Attached | Lifetime::Detached => program.as_ref(),
        Lifetime::Limited(_) => "timeout".as_ref(),
        Lifetime::Recorded { .. } | Lifetime::Logged { .. } => "sh".as_ref(),
    });
    match lifetime {
        Lifetime::Attached => command.kill_on_drop(true),
        Lifetime::Limited(timeout) => command.args(["-k", "10", &seconds(timeout)]).arg(program),
        Lifetime::Detached => command.process_group(0),
        Lifetime::Recorded { timeout, exit_file } => {
            command.args(["-c", WRAPPER]).arg(exit_file).arg(seconds(timeout));
            command.arg(program).process_group(0)
        }
        Lifetime::Logged { timeout, exit_file } => {
            let script = format!(r#"{}limit_output "$0.pipe" {WRAPPER}"#, hooks::LIMIT_OUTPUT);
            command.args(["-c", &script]).arg(exit_file).arg(seconds(timeout));
            command.arg(program).process_group(0)
        }
    };
    command.stdin(Stdio::null()).env_remove("NOTIFY_SOCKET").env_remove(DATABASE_VARIABLE);
    command
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// Interprets the exit code of a child that had a timeout.
pub fn check_exit(exit_code: Option<i32>, timeout: HumanDuration) -> Result<(), Failure> {
    match exit_code {
        Some(0) => Ok(()),
        Some(code) if TIMED_OUT.contains(&code) => Err(Failure::TimedOut(timeout)),
        Some(code) => Err(Failure::Exited(code)),
        None => Err(Failure::CutShort),
    }
}

/// The file is empty or missing until the child has ended.
pub fn check_exit_file(exit_file: &Path, timeout: HumanDuration) -> Result<(), Failure> {
    let text = std::fs::read_to_string(exit_file).unwrap_or_default();
    check_exit(text.trim().parse().ok(), timeout)
}

/// Returns a standard input that never reaches a disk, since `text` may hold secrets.
pub fn input(text: &str) -> io::Result<File> {
    let mut file = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file)
}

/// A file that a child writes to while the coordinator reads it.
pub struct Capture {
    file: File,
    taken: u64,
}

impl Capture {
    /// `file` must be empty, and open for both reading and writing.
    pub fn new(file: File) -> Self {
        Self { file, taken: 0 }
    }

    /// This one never reaches a disk, and has a fixed size.
    pub fn in_memory() -> io::Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create("output", flags)?);
        file.set_len(MOST_OUTPUT)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
        Ok(Self::new(file))
    }

    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// Returns all that has not been passed to [`Self::follow`]'s caller.
    pub fn unread(&mut self) -> io::Result<Vec<u8>> {
        let length = self.file.stream_position()?.saturating_sub(self.taken);
        let mut bytes = vec![0; length.try_into().map_err(io::Error::other)?];
        self.file.read_exact_at(&mut bytes, self.taken)?;
        Ok(bytes)
    }

    /// Waits for `child`. It passes on whole lines as they come, and the rest at the end.
    pub async fn follow(
        mut self,
        mut child: Child,
        mut on_lines: impl FnMut(&[u8]),
    ) -> io::Result<ExitStatus> {
        loop {
            let ended = tokio::time::timeout(POLL, child.wait()).await.ok();
            let mut bytes = self.unread()?;
            if ended.is_none() {
                bytes.truncate(whole_lines(&bytes));
            }
            if !bytes.is_empty() {
                self.taken += bytes.len() as u64;
                on_lines(&bytes);
            }
            if let Some(status) = ended {
                return status;
            }
        }
    }
}

/// Returns the length of `bytes` up to and including the last line end.
pub fn whole_lines(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1)
}
