//! The programs that the coordinator starts: hooks, drivers and `rke`.

use std::ffi::OsStr;
use std::path::Path;

use nix::unistd::{AccessFlags, access};
use noderoll_engine::Span;
use tokio::process::Command;

/// Holds the database's password.
pub const DATABASE_VARIABLE: &str = "NODEROLL_DATABASE";
/// What `timeout` exits with, after its first signal or its second.
const TIMED_OUT: [i32; 2] = [124, 137];

/// How a program that ran under `timeout` went wrong.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it exited with status {0}")]
    Exited(i32),
    #[error("it was killed, or did not end within {0}")]
    TimedOut(Span),
    /// It left no exit status.
    #[error("it was cut short")]
    CutShort,
}

/// Without the variables that are for the coordinator alone.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_remove("NOTIFY_SOCKET").env_remove(DATABASE_VARIABLE);
    command
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// As an argument of `timeout`, which would take 0 for no limit.
pub fn time_limit(timeout: Span) -> String {
    timeout.duration().as_secs().max(1).to_string()
}

pub fn judge(exit_code: Option<i32>, timeout: Span) -> Result<(), Failure> {
    match exit_code {
        Some(0) => Ok(()),
        Some(code) if TIMED_OUT.contains(&code) => Err(Failure::TimedOut(timeout)),
        Some(code) => Err(Failure::Exited(code)),
        None => Err(Failure::CutShort),
    }
}

/// A receipt is the file in which a wrapper leaves the exit status. Until then it is empty or missing.
pub fn judge_receipt(receipt: &Path, timeout: Span) -> Result<(), Failure> {
    let text = std::fs::read_to_string(receipt).unwrap_or_default();
    judge(text.trim().parse().ok(), timeout)
}
