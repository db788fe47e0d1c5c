//! Hooks, scripts and built-in steps. Each runs as a transient systemd unit that writes to files, and so outlives the agent.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use noderoll_proto::{hooks, v1};
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::built_in;
use crate::host::command::Command;
use crate::host::files::{self, file_name, unless_absent};
use crate::host::{HOOKS, systemd, writeback};
use crate::journal::{Entry, StepOutcome};

const WRAPPER: &str = include_str!("wrapper.sh");
const STATUS_POLL: Duration = Duration::from_millis(20);
const UNIT_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub enum Program {
    #[serde(rename = "hook")]
    Hook(PathBuf),
    #[serde(rename = "script")]
    Script(String),
    /// An encoded `BuiltInCall`.
    #[serde(rename = "builtIn")]
    BuiltIn(Vec<u8>),
}

pub struct Launch {
    pub entry: Entry,
    pub program: Program,
    pub env: BTreeMap<String, String>,
    pub timeout: Duration,
    pub rerunnable: bool,
    /// A probe changes nothing, and runs too often to wait for the disks.
    pub is_probe: bool,
}

impl Program {
    /// Refuses a script unless the host allows scripts, whatever the coordinator asks.
    pub fn permitted(program: Option<&v1::Program>, allow_scripts: bool) -> Result<Self> {
        let program = program.and_then(|program| program.program.as_ref());
        match program.context("the step names no program")? {
            v1::program::Program::Hook(name) => Self::hook(name),
            v1::program::Program::BuiltIn(call) => Ok(Self::BuiltIn(call.encode_to_vec())),
            v1::program::Program::Script(text) if allow_scripts => Ok(Self::Script(text.clone())),
            v1::program::Program::Script(_) => {
                bail!("this host was not enrolled with --allow-scripts")
            }
        }
    }

    pub fn hook(name: &str) -> Result<Self> {
        let path = Path::new(HOOKS).join(name);
        ensure!(
            !name.contains('/') && files::is_executable(&path),
            "{name:?} is not an executable in {HOOKS}"
        );
        Ok(Self::Hook(path))
    }

    /// A script gets every variable, since whoever set them also wrote it.
    pub fn environment(&self, offered: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        match self {
            Self::Hook(path) => hooks::environment(path, offered),
            Self::Script(_) => offered.clone(),
            Self::BuiltIn(_) => BTreeMap::new(),
        }
    }
}

pub fn unit(entry: &Entry) -> String {
    format!("noderoll-step-{}.service", file_name(&entry.directory))
}

impl Launch {
    pub async fn run(&self) -> Result<StepOutcome> {
        let unit = unit(&self.entry);
        let started = self.file("started");
        let mut may_start = true;
        loop {
            // The unit is checked before the status file, since the wrapper writes that file before the unit ends.
            let is_busy = systemd::unit_is_busy(&unit).await?;
            match self.outcome()? {
                Some(outcome) => return Ok(outcome),
                None if is_busy => {}
                None if started.exists() && !self.rerunnable => {
                    let message = "it was interrupted, as by a reboot or a power failure";
                    return Ok(StepOutcome::Unknown(message.into()));
                }
                None if std::mem::take(&mut may_start) => self.start(&unit, &started).await?,
                None => {
                    let message = format!("it was killed from outside; see `journalctl -u {unit}`");
                    return Ok(StepOutcome::Unknown(message));
                }
            }
            let next_look = Instant::now() + UNIT_POLL;
            while Instant::now() < next_look && !self.file("status").exists() {
                sleep(STATUS_POLL).await;
            }
        }
    }

    /// The variables and the script go in files, since any user can read a unit's properties.
    async fn start(&self, unit: &str, started: &Path) -> Result<()> {
        unless_absent(fs::remove_dir(started), started)?;
        let mut invocation = String::new();
        for (name, value) in &self.env {
            ensure!(noderoll_proto::is_safe_variable(name), "a step may not set {name:?}");
            invocation += &format!("export {name}={}\n", shlex::try_quote(value)?);
        }
        let command_line = match &self.program {
            Program::Hook(path) => shlex::try_quote(&path.display().to_string())?.into_owned(),
            Program::BuiltIn(call) => built_in::command_line(call, &self.entry.directory)?,
            Program::Script(text) => {
                let shebang = if text.starts_with("#!") { "" } else { "#!/bin/sh -e\n" };
                let script = format!("{shebang}{text}\n");
                files::replace(&self.file("script"), script.as_bytes(), 0o700)?;
                // The script is passed to its interpreter, since /var is often mounted noexec.
                let first_line = script.lines().next().unwrap_or_default();
                let interpreter = first_line.trim_start_matches("#!").split_whitespace();
                let path = self.file("script").display().to_string();
                shlex::try_join(interpreter.chain([path.as_str()]))?
            }
        };
        invocation += &format!("exec {command_line}\n");
        files::replace(&self.file("invocation"), invocation.as_bytes(), 0o600)?;
        let wrapper = [hooks::LIMIT_OUTPUT, WRAPPER].concat();
        files::replace(&self.file("wrapper"), wrapper.as_bytes(), 0o600)?;
        // With `KillMode=process`, a daemon that the hook starts, such as a DHCP client, is left running.
        let command = Command::new("systemd-run")
            .args(["--quiet", "--collect", "--property=KillMode=process", "--setenv=HOME=/root"])
            .args(["--unit", unit, "/bin/sh"])
            .args([&self.file("wrapper"), &self.entry.directory])
            .args([&self.timeout.as_secs().max(1).to_string(), unit])
            .args(writeback::places().filter(|_| !self.is_probe));
        command.run().await.map(drop)
    }

    fn outcome(&self) -> Result<Option<StepOutcome>> {
        let Some(status) = files::read_text(self.file("status"))? else { return Ok(None) };
        Ok(Some(match status.trim().parse() {
            Ok(0) => StepOutcome::Succeeded,
            Ok(code) => StepOutcome::Failed {
                message: built_in::failure(&self.entry.directory)?.unwrap_or_else(|| {
                    format!("it exited with status {code}{}", self.likely_cause(code))
                }),
                exit_code: Some(code),
            },
            Err(_) => StepOutcome::failed(format!(
                "it timed out after {:?}, and was killed",
                self.timeout
            )),
        }))
    }

    fn likely_cause(&self, code: i32) -> &'static str {
        let has_crlf = |path| {
            fs::read(path).is_ok_and(|text| {
                text.split(|byte| *byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r"))
            })
        };
        match &self.program {
            Program::Hook(path) if matches!(code, 126 | 127) && has_crlf(path) => {
                ", since it has Windows line ends"
            }
            _ => "",
        }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.entry.directory.join(name)
    }
}

#[cfg(test)]
mod tests {
    use noderoll_proto::v1::program::Program::{Hook, Script};

    use super::*;

    #[test]
    fn whatever_the_coordinator_asks_a_host_without_scripts_runs_only_its_hooks() {
        let permits = |program, allow_scripts| {
            Program::permitted(Some(&v1::Program { program: Some(program) }), allow_scripts).is_ok()
        };
        assert!(permits(Script("true".into()), true) && !permits(Script("true".into()), false));
        for path in ["/bin/sh", "../../../bin/sh", "..", ""] {
            assert!(!permits(Hook(path.into()), false), "{path}");
        }
    }
}
