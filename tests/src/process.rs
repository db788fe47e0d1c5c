//! Running programs: to their end within a deadline, or in the background with a log.

use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use crate::{PATIENCE, wait_for};

/// The longest command is `noderoll apply --wait` for a whole rollout.
const COMMAND_DEADLINE: Duration = Duration::from_secs(15 * 60);

/// How a program ended, and what it printed.
#[derive(Debug, Clone)]
pub struct Outcome {
    pub command: String,
    /// As a shell gives it: 128 and the signal's number for a program that was killed.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Fails, showing all that was printed, unless the program exited with `code`.
    pub fn exited(self, code: i32) -> Result<Self> {
        ensure!(self.code == code, "expected exit status {code}, but {self}");
        Ok(self)
    }

    /// Fails unless `text` is in either output.
    pub fn mentions(self, text: &str) -> Result<Self> {
        ensure!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "expected {text:?}, but {self}"
        );
        Ok(self)
    }

    /// The standard output of a program that had to succeed, without its final line break.
    pub fn success(self) -> Result<String> {
        Ok(self.exited(0)?.stdout.trim_end().to_owned())
    }

    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.stdout).with_context(|| format!("expected JSON, but {self}"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` exited with {}:\n{}{}", self.command, self.code, self.stdout, self.stderr)
    }
}

/// Runs a [`Command`] to its end.
pub trait Run {
    fn outcome_with_input(&mut self, input: &[u8]) -> Result<Outcome>;

    fn outcome(&mut self) -> Result<Outcome> {
        self.outcome_with_input(b"")
    }

    /// The standard output; any exit status but 0 is an error.
    fn succeed(&mut self) -> Result<String> {
        self.outcome()?.success()
    }
}

impl Run for Command {
    fn outcome_with_input(&mut self, input: &[u8]) -> Result<Outcome> {
        // Files, because a daemon that the program leaves behind would hold a pipe open for ever.
        let (mut stdin, stdout, stderr) =
            (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
        stdin.write_all(input)?;
        stdin.rewind()?;
        let command = describe(self);
        let child =
            self.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn();
        let mut child = child.with_context(|| format!("could not start `{command}`"))?;
        let code = exit_code_within(&mut child, COMMAND_DEADLINE)?;
        let (stdout, stderr) = (read_back(stdout)?, read_back(stderr)?);
        let Some(code) = code else {
            end(&mut child)?;
            bail!("`{command}` did not end within {COMMAND_DEADLINE:?}:\n{stdout}{stderr}");
        };
        Ok(Outcome { command, code, stdout, stderr })
    }
}

/// A program in the background, killed when this is dropped.
pub struct Process {
    command: String,
    nsenter: Child,
    log: PathBuf,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command, log: PathBuf) -> Result<Self> {
        let output = File::options().create(true).append(true).open(&log)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
        Ok(Self { command: describe(command), nsenter: command.spawn()?, log })
    }

    /// Both outputs so far, after those of any earlier process of the same name.
    pub fn log(&self) -> Result<String> {
        read_back(File::open(&self.log)?)
    }

    /// Waits until its log holds `words`.
    pub fn wait_for(&self, words: &str) -> Result<()> {
        wait_for(&format!("`{}` to say {words:?}", self.command), PATIENCE, || {
            let log = self.log()?;
            ensure!(log.contains(words), "it said:\n{log}");
            Ok(())
        })
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.nsenter.try_wait()?.is_none())
    }

    /// Waits for the program to end by itself. The outcome's `stdout` is the log.
    pub fn wait(&mut self) -> Result<Outcome> {
        let code = exit_code_within(&mut self.nsenter, COMMAND_DEADLINE)?;
        let (command, stdout) = (self.command.clone(), self.log()?);
        let code = code.with_context(|| {
            format!("`{command}` did not end within {COMMAND_DEADLINE:?}:\n{stdout}")
        })?;
        Ok(Outcome { command, code, stdout, stderr: String::new() })
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        signal_program(&mut self.nsenter, signal)?;
        // When its child is stopped, nsenter stops too.
        if signal == Signal::SIGCONT {
            kill(Pid::from_raw(self.nsenter.id().cast_signed()), signal)?;
        }
        Ok(())
    }

    /// `kill -9`. The program is gone when this returns; its children are not.
    pub fn kill(&mut self) -> Result<()> {
        end(&mut self.nsenter)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Whatever survives this ends with the lab.
        if self.is_running().unwrap_or(false) && self.kill().is_ok() {
            let _ = killpg(Pid::from_raw(self.nsenter.id().cast_signed()), Signal::SIGKILL);
        }
    }
}

/// A program in the lab is the child of the `nsenter` that put it there, which ends as it does.
fn signal_program(nsenter: &mut Child, signal: Signal) -> Result<()> {
    wait_for("a program to signal", PATIENCE, || {
        if nsenter.try_wait()?.is_none() {
            let children =
                fs::read_to_string(format!("/proc/{0}/task/{0}/children", nsenter.id()))?;
            kill(Pid::from_raw(children.trim().parse()?), signal)?;
        }
        Ok(())
    })
}

fn end(nsenter: &mut Child) -> Result<()> {
    signal_program(nsenter, Signal::SIGKILL)?;
    // When its child is stopped, nsenter stops too.
    if nsenter.try_wait()?.is_none() {
        kill(Pid::from_raw(nsenter.id().cast_signed()), Signal::SIGCONT)?;
    }
    exit_code_within(nsenter, PATIENCE)?.context("a killed program did not end")?;
    Ok(())
}

pub(crate) fn exit_code_within(child: &mut Child, patience: Duration) -> Result<Option<i32>> {
    let deadline = Instant::now() + patience;
    let as_shell = |status: ExitStatus| status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    loop {
        let status = child.try_wait()?;
        if status.is_some() || Instant::now() >= deadline {
            return Ok(status.map(as_shell));
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn read_back(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The command line, without the part that only enters the lab.
fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    let entered =
        words.iter().position(|word| word == "--").filter(|_| command.get_program() == "nsenter");
    words[entered.map_or(0, |dashes| dashes + 1)..].join(" ")
}
