//! The real coordinator and agents on loopback, with no cluster, and so with no need of root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Outcome, PATIENCE, Run, built_program, wait_for};

pub struct Installation {
    pub serve: Daemon,
    directory: TempDir,
}

/// A program in the background, killed when this is dropped.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let output = File::create(&log)?;
        Ok(Self {
            child: command
                .env_remove("JOURNAL_STREAM")
                .stdout(output.try_clone()?)
                .stderr(output)
                .spawn()?,
            log,
        })
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    pub fn wait_for(&self, words: &str) -> Result<()> {
        wait_for(&format!("{} to say {words:?}", self.log.display()), PATIENCE, || {
            let log = self.log()?;
            log.contains(words).then_some(()).context(log)
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.child.id().cast_signed()), signal)?)
    }

    /// Gives its exit status.
    pub fn wait(&mut self) -> Result<i32> {
        crate::process::exit_code_within(&mut self.child, PATIENCE)?.context("it did not end")
    }

    pub fn kill(&mut self) -> Result<()> {
        Ok(self.child.kill().and_then(|()| self.child.wait()).map(drop)?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

impl Installation {
    /// `options` go to `noderoll serve`.
    pub fn start(options: &[&str]) -> Result<Self> {
        let installation = Self::in_directory(tempfile::tempdir()?, "127.0.0.1:0", options)?;
        installation.serve.wait_for("listening on").map(|()| installation)
    }

    /// It does not wait for the coordinator, which may be a standby.
    pub fn in_directory(directory: TempDir, listen: &str, options: &[&str]) -> Result<Self> {
        Ok(Self { serve: serve(directory.path(), listen, options)?, directory })
    }

    /// After a `kill -9`, on the same data and port. It does not wait for the coordinator.
    pub fn restart(&mut self) -> Result<()> {
        self.serve.kill()?;
        self.serve = serve(self.directory.path(), &self.address()?, &[])?;
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A file like admin.yaml, or a host's identity.json.
    pub fn holder(&self, file: impl AsRef<Path>) -> Result<Value> {
        Ok(serde_saphyr::from_str(&fs::read_to_string(self.directory.path().join(file))?)?)
    }

    pub fn address(&self) -> Result<String> {
        Ok(self.holder("admin.yaml")?["coordinators"][0]
            .as_str()
            .context("admin.yaml has no address")?
            .to_owned())
    }

    /// `noderoll` as `user`, in the data directory, on a line of plain words.
    pub fn command(&self, user: &str, line: &str) -> Result<Command> {
        let mut command = Command::new(built_program("noderoll")?);
        command
            .current_dir(self.directory.path())
            .env("NODEROLL_CONFIG", format!("{user}.yaml"))
            .args(line.split(' '));
        Ok(command)
    }

    /// As the admin. It fails unless the exit status is `code`.
    pub fn expect(&self, code: i32, line: &str) -> Result<Outcome> {
        self.command("admin", line)?.outcome()?.exited(code)
    }

    pub fn token(&self, options: &str) -> Result<String> {
        self.expect(0, format!("token create {options}").trim_end())?.success()
    }

    /// `noderoll-agent`, with its state in the directory `host`.
    pub fn agent(&self, host: &str, line: &str) -> Result<Command> {
        let mut command = Command::new(built_program("noderoll-agent")?);
        command.args(line.split(' ')).arg("--state-dir").arg(self.path(host));
        Ok(command)
    }

    pub fn enroll(&self, host: &str, token: &str) -> Result<Outcome> {
        self.agent(host, &format!("enroll --coordinator {}", self.address()?))?
            .env("NODEROLL_TOKEN", token)
            .outcome()
    }

    pub fn run_agent(&self, host: &str) -> Result<Daemon> {
        Daemon::start(&mut self.agent(host, "serve")?, self.path(&format!("{host}.log")))
    }
}

fn serve(directory: &Path, listen: &str, options: &[&str]) -> Result<Daemon> {
    let mut command = Command::new(built_program("noderoll")?);
    command.args(["serve", "--listen", listen, "--data-dir"]).arg(directory).args(options);
    Daemon::start(&mut command, directory.join("serve.log"))
}
