//! Hooks and scripts. Each runs as a transient systemd unit that writes to files, and so outlives the agent.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use noderoll_proto::{files, v1};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::journal::{Ending, Entry};
use crate::system;

pub const HOOKS: &str = "/etc/noderoll/hooks";
const WRAPPER: &str = include_str!("wrapper.sh");
const STATUS_POLL: Duration = Duration::from_millis(20);
const UNIT_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Program {
    Hook(PathBuf),
    Script(String),
}

pub struct Launch {
    pub entry: Entry,
    pub program: Program,
    pub env: BTreeMap<String, String>,
    pub timeout: Duration,
    pub rerunnable: bool,
}

impl Program {
    /// The host has the last word on what runs on it.
    pub fn permitted(program: Option<&v1::Program>, allow_scripts: bool) -> Result<Self> {
        match program
            .and_then(|program| program.program.as_ref())
            .context("the step names no program")?
        {
            v1::program::Program::Hook(name) => Self::hook(name),
            v1::program::Program::Script(text) if allow_scripts => Ok(Self::Script(text.clone())),
            v1::program::Program::Script(_) => {
                bail!("this host was not enrolled with --allow-scripts")
            }
        }
    }

    pub fn hook(name: &str) -> Result<Self> {
        let path = Path::new(HOOKS).join(name);
        ensure!(
            !name.contains('/') && system::is_executable(&path),
            "{name:?} is not an executable in {HOOKS}"
        );
        Ok(Self::Hook(path))
    }
}

pub fn unit(entry: &Entry) -> String {
    format!("noderoll-step-{}.service", system::file_name(&entry.directory))
}

impl Launch {
    pub async fn run(&self) -> Result<Ending> {
        let (unit, started) = (unit(&self.entry), self.file("started"));
        let mut may_start = true;
        loop {
            // In this order, since it writes its status before its unit ends.
            let is_busy = system::unit_is_busy(&unit).await?;
            match self.ending()? {
                Some(ending) => return Ok(ending),
                None if is_busy => {}
                None if started.exists() && !self.rerunnable => {
                    return Ok(Ending::Unknown(
                        "it was cut short, as by a reboot or a power cut".into(),
                    ));
                }
                None if std::mem::take(&mut may_start) => self.start(&unit, &started).await?,
                None => {
                    return Ok(Ending::Unknown(format!(
                        "it was killed from outside; see `journalctl -u {unit}`"
                    )));
                }
            }
            let next_look = Instant::now() + UNIT_POLL;
            while Instant::now() < next_look && !self.file("status").exists() {
                sleep(STATUS_POLL).await;
            }
        }
    }

    /// The variables and the script are in files: a unit's properties are for anyone to read.
    async fn start(&self, unit: &str, started: &Path) -> Result<()> {
        system::unless_absent(fs::remove_dir(started), started)?;
        let mut invocation = String::new();
        for (name, value) in &self.env {
            ensure!(noderoll_proto::is_safe_variable(name), "a step may not set {name:?}");
            invocation += &format!("export {name}={}\n", shlex::try_quote(value)?);
        }
        let program = match &self.program {
            Program::Hook(path) => path.clone(),
            Program::Script(text) => {
                let interpreter = if text.starts_with("#!") { "" } else { "#!/bin/sh -e\n" };
                files::replace(
                    &self.file("script"),
                    format!("{interpreter}{text}\n").as_bytes(),
                    0o700,
                )?;
                self.file("script")
            }
        };
        invocation +=
            &format!("exec {}\n", invoke(&program, matches!(self.program, Program::Script(_)))?);
        files::replace(&self.file("invocation"), invocation.as_bytes(), 0o600)?;
        files::replace(&self.file("wrapper"), WRAPPER.as_bytes(), 0o600)?;
        // A daemon that the hook starts, such as a DHCP client, is left running.
        let mut command = system::command(
            "systemd-run",
            [
                "--quiet",
                "--collect",
                "--property=KillMode=process",
                "--setenv=HOME=/root",
                "--unit",
                unit,
                "/bin/sh",
            ],
        );
        command
            .arg(self.file("wrapper"))
            .arg(&self.entry.directory)
            .args([&self.timeout.as_secs().max(1).to_string(), unit]);
        system::feed(command, b"").await.map(drop)
    }

    fn ending(&self) -> Result<Option<Ending>> {
        let path = self.file("status");
        let Some(status) = system::unless_absent(fs::read_to_string(&path), &path)? else {
            return Ok(None);
        };
        Ok(Some(match status.trim().parse() {
            Ok(0) => Ending::Succeeded,
            Ok(code) => Ending::Failed {
                message: format!("it exited with status {code}{}", self.likely_cause(code)),
                exit_code: Some(code),
            },
            Err(_) => {
                Ending::failed(format!("it timed out after {:?}, and was killed", self.timeout))
            }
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

/// A script is handed to its interpreter, since /var is often mounted noexec.
fn invoke(program: &Path, is_script: bool) -> Result<String> {
    let path = program.display().to_string();
    let first_line = if is_script {
        fs::read_to_string(program)?.lines().next().unwrap_or_default().to_owned()
    } else {
        String::new()
    };
    Ok(shlex::try_join(
        first_line.trim_start_matches("#!").split_whitespace().chain([path.as_str()]),
    )?)
}
