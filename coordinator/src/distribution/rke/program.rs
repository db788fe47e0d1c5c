//! The `rke` program: how it is started, which releases work, and how its output reads.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use noderoll_engine::spec::RkeSpec;
use noderoll_proto::printable;
use tokio::process::Command;
use tokio::time::timeout;

use crate::distribution::release::Release;
use crate::process::{self, Capture, Lifetime};

/// This is the first release with `rke util`, which tests the hosts for us and fetches a lost
/// state.
const OLDEST: Release = Release(1, 2, 5);

const VERSION_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Program<'a>(pub &'a RkeSpec);

/// The result of a run that changed nothing.
pub struct RunOutput {
    pub succeeded: bool,
    pub timed_out: bool,
    pub text: String,
}

impl Program<'_> {
    /// Runs rke in the file's directory, as people do, since relative paths in the file start
    /// there.
    pub fn command(self, lifetime: Lifetime<'_>) -> Command {
        let mut command = process::command(self.path(), lifetime);
        command.current_dir(self.0.config.parent().unwrap_or(Path::new("/")));
        command
    }

    pub fn cannot_run(self) -> String {
        let program = self.path().display();
        format!("cannot run `{program}`; install it on the coordinator, or set `rke.program`")
    }

    pub async fn check_release(self) -> Result<()> {
        let mut command = self.command(Lifetime::Attached);
        command.arg("--version");
        let output = self.ask(command, VERSION_DEADLINE).await?;
        ensure!(output.succeeded, "`rke --version` failed: {}", output.last_message());
        require_recent(&output.text)
    }

    /// Kills rke at the deadline and keeps what it printed, so the run must be safe to interrupt.
    pub async fn ask(self, mut command: Command, deadline: Duration) -> Result<RunOutput> {
        let file = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut output = Capture::new(file);
        command.stdout(output.writer()?).stderr(output.writer()?);
        let mut rke = command.spawn().with_context(|| self.cannot_run())?;
        let status = timeout(deadline, rke.wait()).await.ok().transpose()?;
        if status.is_none() {
            rke.kill().await?;
        }
        Ok(RunOutput {
            succeeded: status.is_some_and(|status| status.success()),
            timed_out: status.is_none(),
            text: String::from_utf8_lossy(&output.unread()?).into_owned(),
        })
    }

    fn path(&self) -> &Path {
        self.0.program.as_deref().unwrap_or(Path::new("rke"))
    }
}

impl RunOutput {
    /// Returns each line without its time and level.
    pub fn messages(&self) -> impl DoubleEndedIterator<Item = String> {
        self.text.lines().filter(|line| !line.trim().is_empty()).map(|line| {
            let message = line.split_once(" msg=").map_or(line, |(_, message)| message);
            printable(&serde_json::from_str(message).unwrap_or_else(|_| message.to_owned()))
        })
    }

    pub fn last_message(&self) -> String {
        if self.timed_out {
            return "it did not end in time".into();
        }
        self.messages().next_back().unwrap_or("it gave no reason".into())
    }
}

/// A build from source names no release. The dry runs that follow show whether it works.
fn require_recent(answer: &str) -> Result<()> {
    if let Some(release) = answer.split_whitespace().find_map(Release::parse) {
        ensure!(
            release >= OLDEST,
            "rke {release} is too old; set `rke.program` to rke {OLDEST} or later, \
             and run `rke up` with that once"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_release_before_the_oldest_is_refused() {
        for version in ["v1.2.5", "v1.2.23", "v1.8.0-rc.1", "dev"] {
            require_recent(&format!("rke version {version}\n")).unwrap();
        }
        for version in ["v0.3.2", "v1.1.19", "v1.2.4"] {
            let refusal = require_recent(&format!("rke version {version}\n")).unwrap_err();
            assert!(refusal.to_string().starts_with(&format!("rke {version} is too old")));
        }
    }
}
