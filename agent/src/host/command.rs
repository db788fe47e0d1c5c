//! Child processes. Each has a deadline, and is killed when that passes or its caller is dropped.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

/// This is longer than systemd waits for a unit to stop.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(120);
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

pub struct Command {
    inner: tokio::process::Command,
    input: Vec<u8>,
    deadline: Duration,
}

pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Command {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut inner = tokio::process::Command::new(program);
        inner.env("LC_ALL", "C").env_remove("NOTIFY_SOCKET").kill_on_drop(true);
        inner.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { inner, input: Vec::new(), deadline: DEFAULT_DEADLINE }
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.inner.args(arguments);
        self
    }

    pub fn envs(
        mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        self.inner.envs(variables);
        self
    }

    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// For a long run inside a step: what it prints goes to our own output as it comes, and the step's timeout ends it.
    pub fn shown(mut self) -> Self {
        self.inner.stdout(Stdio::inherit());
        self.deadline(Duration::MAX)
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Runs the program to its end, whatever its exit status.
    pub async fn output(self) -> Result<Output> {
        let Self { mut inner, input, deadline } = self;
        let name = inner.as_std().get_program().display().to_string();
        let mut child = inner.spawn().with_context(|| format!("cannot run {name}"))?;
        let stdin = child.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A program that stops reading says why in its exit status.
                let _ = stdin.write_all(&input).await;
            }
        };
        let ended = async { tokio::join!(feed, child.wait_with_output()).1 };
        let Ok(output) = timeout(deadline, ended).await else {
            bail!("{name} did not end within {deadline:?}")
        };
        let std::process::Output { status, stdout, stderr } = output?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Output { status, stdout: text(&stdout), stderr: text(&stderr) })
    }

    /// Returns the standard output of a program that must succeed.
    pub async fn run(self) -> Result<String> {
        let command = self.inner.as_std();
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let output = self.output().await?;
        ensure!(output.status.success(), "`{line}` failed: {}", output.stderr.trim());
        Ok(output.stdout)
    }
}

pub fn find_program(name: &str, also_in: &[PathBuf]) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path)
        .chain(std::env::split_paths(USUAL_PATH))
        .chain(also_in.iter().cloned());
    directories.map(|directory| directory.join(name)).find(|path| super::files::is_executable(path))
}
