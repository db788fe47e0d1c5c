//! The programs that the coordinator starts: hooks, drivers and `rke`.

use std::ffi::OsStr;

use tokio::process::Command;

/// Holds the database's password.
pub const DATABASE_VARIABLE: &str = "NODEROLL_DATABASE";

/// Without the variables that are for the coordinator alone.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_remove("NOTIFY_SOCKET").env_remove(DATABASE_VARIABLE);
    command
}
