//! Calls a fence agent of ClusterLabs' `fence-agents`.
//!
//! An agent reads lines of `NAME=VALUE` from its standard input, of which the last of each name counts. It exits 0
//! for a success and, after `action=status`, 2 for off. Nothing that it is given appears among its arguments.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use noderoll_engine::HumanDuration;
use noderoll_engine::power::Switch;
use noderoll_engine::spec::{Parameters, check_parameter, is_secret_parameter, parameter_name};
use noderoll_proto::printable;
use tokio::process::Child;

use crate::drivers::secrets::Redactor;
use crate::process::{self, Capture, Failure, Lifetime};

/// Packages install fence agents here, which is not on every user's PATH.
const USUAL_DIRECTORY: &str = "/usr/sbin";
const STATUS_OFF: i32 = 2;
/// Hiding a shorter value, such as the 1 of a flag, would garble the rest of a message.
const SHORTEST_HIDDEN: usize = 4;
const LONGEST_QUOTE: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    On,
    Off,
}

pub struct FenceAgent {
    program: PathBuf,
    parameters: Parameters,
    timeout: HumanDuration,
    redactor: Redactor,
}

/// Ends a call whose job was cancelled. `timeout` passes the signal on to all that the fence agent has started.
struct Call(Child);

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(id) = self.0.id() {
            let _ = kill(Pid::from_raw(id.cast_signed()), Signal::SIGTERM);
        }
    }
}

pub fn find(agent: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).filter(|it| it.is_absolute());
    let mut programs =
        directories.chain([USUAL_DIRECTORY.into()]).map(|it| it.join(Path::new(agent)));
    let found = programs.find(|program| process::is_executable(program));
    found.with_context(|| format!("the coordinator has no fence agent {agent}"))
}

impl FenceAgent {
    /// The switch's own parameters win over the credential's, so that one host can have another login.
    pub fn new(switch: &Switch, credential: &BTreeMap<String, String>) -> Result<Self> {
        let mut parameters = Parameters::new();
        for (key, value) in credential {
            // `echo` and YAML's block style leave a line end behind.
            let value = value.trim_end_matches(['\r', '\n']);
            check_parameter(key, value).map_err(|cause| anyhow!("in its credential, {cause}"))?;
            parameters.insert(parameter_name(key), value.to_owned());
        }
        parameters.extend(switch.parameters.clone());
        let is_hidden = |(name, value): &(&String, &String)| {
            is_secret_parameter(name) || value.len() >= SHORTEST_HIDDEN
        };
        let redactor = Redactor::of(parameters.iter().filter(is_hidden).map(|(_, value)| value));
        Ok(Self { program: find(&switch.agent)?, parameters, timeout: switch.timeout, redactor })
    }

    /// A success does not show that the power has changed. Only a later [`Self::status`] does.
    pub async fn switch(&self, to: State, log: &impl Fn(&str)) -> Result<()> {
        let action = if to == State::On { "on" } else { "off" };
        match self.call(action, log).await? {
            (0, _) => Ok(()),
            (code, printed) => Err(self.failure(&format!("exited with status {code}"), &printed)),
        }
    }

    pub async fn status(&self, log: &impl Fn(&str)) -> Result<State> {
        let (code, printed) = self.call("status", log).await?;
        state_of(code, &printed).ok_or_else(|| {
            let how = if [0, STATUS_OFF].contains(&code) { "was unclear, and " } else { "" };
            self.failure(&format!("{how}exited with status {code}"), &printed)
        })
    }

    /// Returns the fence agent's exit status and its output, which is not yet redacted.
    async fn call(&self, action: &str, log: &impl Fn(&str)) -> Result<(i32, String)> {
        let mut output = Capture::in_memory()?;
        let mut command = process::command(&self.program, Lifetime::Limited(self.timeout));
        command.stdin(process::input(&input(&self.parameters, action))?);
        command.stdout(output.writer()?).stderr(output.writer()?);
        let mut call = Call(command.spawn().context("cannot start the fence agent")?);
        let status = call.0.wait().await?;
        let printed = output.unread()?;
        let (program, shown) = (self.program.display(), self.redactor.redact(&printed));
        log(&format!("{program}, action {action}: {status}\n{shown}"));
        let code = match process::check_exit(status.code(), self.timeout) {
            Ok(()) => 0,
            Err(Failure::Exited(code)) => code,
            Err(failure) => bail!("the fence agent failed: {failure}"),
        };
        Ok((code, String::from_utf8_lossy(&printed).into_owned()))
    }

    fn failure(&self, how: &str, printed: &str) -> anyhow::Error {
        let shown = self.redactor.redact(printed.as_bytes());
        // Every complaint about a parameter ends with the same advice to use `-h`.
        let mut lines = shown.lines().map(str::trim);
        match lines.rfind(|line| !line.is_empty() && !line.ends_with("for usage")) {
            Some(line) => anyhow!("the fence agent {how}: {:.LONGEST_QUOTE$}", printable(line)),
            None => anyhow!("the fence agent {how}"),
        }
    }
}

fn input(parameters: &Parameters, action: &str) -> String {
    let line = |(name, value): (&String, &String)| {
        // An agent trims each line, and then takes one pair of quotes off the value.
        let would_change =
            value.trim_end() != value || value.starts_with('"') && value.ends_with('"');
        if would_change { format!("{name}=\"{value}\"\n") } else { format!("{name}={value}\n") }
    };
    parameters.iter().map(line).chain([format!("action={action}\n")]).collect()
}

/// Python and the shell exit 2 for their own errors too, so that status means off only if nothing else was said.
fn state_of(code: i32, printed: &str) -> Option<State> {
    let says = |state: &str| {
        let mut last_words = printed.lines().filter_map(|line| line.split_whitespace().last());
        last_words.any(|word| word.eq_ignore_ascii_case(state))
    };
    match code {
        0 if !says("off") => Some(State::On),
        STATUS_OFF if says("off") && !says("on") || printed.trim().is_empty() => Some(State::Off),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_answer_is_a_state() {
        assert_eq!(state_of(0, "Status: ON\n"), Some(State::On));
        assert_eq!(state_of(2, "WARNING: an unknown option\nStatus: OFF\n"), Some(State::Off));
        assert_eq!(state_of(2, ""), Some(State::Off));
        for (code, printed) in [
            (0, "Status: OFF"),
            (1, "Status: OFF"),
            (1, ""),
            (2, "Status: ON"),
            (2, "python3: can't open file 'fence_x'"),
            (2, "usage: fence_x -o on|off"),
        ] {
            assert_eq!(state_of(code, printed), None, "{code} and {printed:?}");
        }
    }

    #[test]
    fn a_credential_adds_no_line_and_no_action() {
        let switch = Switch {
            agent: "/bin/true".into(),
            credential: None,
            parameters: [("username".into(), "own".into())].into(),
            timeout: HumanDuration::seconds(1),
        };
        let with = |key: &str, value: &str| {
            let credential = [(key.into(), value.into()), ("LOGIN".into(), "shared".into())];
            let agent =
                FenceAgent::new(&switch, &credential.into()).map_err(|it| it.to_string())?;
            Ok::<_, String>(input(&agent.parameters, "status"))
        };
        assert_eq!(
            with("PASSWORD", "a=b\r\n").unwrap(),
            "password=a=b\nusername=own\naction=status\n"
        );
        assert!(with("password", "\"a\"").unwrap().starts_with("password=\"\"a\"\"\n"));
        assert!(with("password", "a ").unwrap().starts_with("password=\"a \"\n"));
        for (key, value) in
            [("password", "hunter2\nip=x"), ("password", "hunter2\rip=x"), ("ACTION", "hunter2")]
        {
            assert!(!with(key, value).unwrap_err().contains("hunter2"));
        }
    }
}
