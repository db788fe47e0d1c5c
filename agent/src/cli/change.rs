//! `begin`, `finish`, `fail` and `run`: the commands by which a host asks for a change of its own.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use jiff::SpanRelativeTo;
use noderoll_proto::Exit;
use noderoll_proto::terminal::{remark, say, say_json};
use noderoll_proto::v1::{ChangeRequest, ChangeStatus, change_request::Verb};
use serde::{Deserialize, Serialize};

use super::relay::{self, Call, IN_PROGRESS, RECONNECT_RETRY_PERIOD};
use super::{Format, Output};
use crate::host::command::find_program;
use crate::host::{self, boot, state};
use crate::local_api;

/// This is long enough for an agent to find a coordinator that is running.
const BEGIN_RETRY_PERIOD: Duration = Duration::from_secs(5);
/// This is longer, since the host may have only just booted.
const END_RETRY_PERIOD: Duration = Duration::from_secs(45);
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Args)]
pub struct Begin {
    #[command(flatten)]
    common: Common,
    /// Do nothing if the change has already finished with this revision
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    revision: Option<String>,
    /// With Rejoin, the host also leaves its cluster and is cleaned
    #[arg(long, default_value = "InPlace", ignore_case = true)]
    method: Method,
    /// How long the node may stay drained, and how long a queued request lasts with no command waiting
    #[arg(long, default_value = "2h", value_name = "TIME", value_parser = time)]
    hold: Duration,
    /// If the node cannot be drained now, leave the request queued and exit 4
    #[arg(long)]
    no_wait: bool,
}

#[derive(Args)]
pub struct Finish {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    reboot: Reboot,
}

#[derive(Args)]
pub struct Fail {
    #[command(flatten)]
    common: Common,
    /// Why the change failed. It is shown in `noderoll status`
    #[arg(long, default_value = "the host reported that its change failed")]
    reason: String,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    begin: Begin,
    #[command(flatten)]
    reboot: Reboot,
    /// The command to run while the node is drained
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
struct Common {
    /// A name for the change, such as kernel
    #[arg(long, value_name = "NAME")]
    change: String,
    /// Stop waiting after this long, and exit 4
    #[arg(long, default_value = "24h", value_name = "TIME", value_parser = time)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
struct Reboot {
    /// Reboot first. The command then returns, and the change finishes by itself after the boot
    #[arg(long, value_name = "WHEN", default_value = "Never", ignore_case = true)]
    reboot: When,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "verbatim")]
enum Method {
    #[value(alias = "in-place")]
    InPlace,
    Rejoin,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "verbatim")]
enum When {
    Never,
    #[value(alias = "if-required")]
    IfRequired,
    Always,
}

impl When {
    async fn is_now(self) -> Result<bool> {
        match self {
            Self::Never => Ok(false),
            Self::IfRequired => boot::reboot_is_required().await,
            Self::Always => Ok(true),
        }
    }
}

fn time(text: &str) -> Result<Duration> {
    let span: jiff::Span =
        text.parse().ok().context("write it with a unit, such as 90s, 10m or 1h30m")?;
    let time = Duration::try_from(span.to_duration(SpanRelativeTo::days_are_24_hours())?)?;
    ensure!(
        (Duration::from_secs(1)..=MAX_DURATION).contains(&time),
        "it must be between 1s and a year"
    );
    Ok(time)
}

fn is_in_progress(status: &ChangeStatus) -> bool {
    IN_PROGRESS.contains(&status.state.as_str()) && !status.needs_a_person
}

impl Begin {
    pub async fn run(self) -> Result<Exit> {
        self.common.conclude(self.ask().await?, &["Held", "Finished"])
    }

    async fn ask(&self) -> Result<ChangeStatus> {
        let request = ChangeRequest {
            revision: self.revision.clone(),
            rejoin: self.method == Method::Rejoin,
            hold_seconds: self.hold.as_secs(),
            ..self.common.request(Verb::Begin)
        };
        let call = self.common.call(request, BEGIN_RETRY_PERIOD);
        let status = call
            .until(|status| !is_in_progress(status) || self.no_wait && status.state == "Queued")
            .await?;
        Ok(ChangeStatus { changed: status.changed && status.state != "Queued", ..status })
    }
}

impl Finish {
    pub async fn run(self) -> Result<Exit> {
        self.common.finish(self.reboot.reboot.is_now().await?, END_RETRY_PERIOD).await
    }
}

impl Fail {
    pub async fn run(self) -> Result<Exit> {
        let status = self.common.fail(self.reason, END_RETRY_PERIOD).await?;
        self.common.conclude(status, &["Failed", "Withdrawn", "LeftOut"])
    }
}

/// Identifies the child process of a `run`, which goes on if `run` is killed.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Started {
    #[serde(rename = "process")]
    process: i32,
    /// The start time and the boot id tell it from a later process with the same id.
    #[serde(rename = "atTick")]
    at_tick: u64,
    #[serde(rename = "bootId")]
    boot_id: String,
}

impl Started {
    fn of(process: i32) -> Result<Self> {
        let stat = procfs::process::Process::new(process)?.stat()?;
        ensure!(stat.state != 'Z', "it has ended");
        Ok(Self { process, at_tick: stat.starttime, boot_id: host::boot_id()? })
    }
}

impl Run {
    pub async fn run(self) -> Result<Exit> {
        let common = &self.begin.common;
        relay::require_root()?;
        let is_running = || {
            Exit::Refused
                .because(format!("another `run` of {} is in progress on this host", common.change))
        };
        let _lock =
            state::lock(local_api::file_of(&common.change, "lock"))?.ok_or_else(is_running)?;
        let started_file = local_api::file_of(&common.change, "started");
        if let Some(started) = state::read::<Started>(&started_file)?
            && Started::of(started.process).is_ok_and(|now| now == started)
        {
            return Err(is_running());
        }
        let (program, arguments) = self.command.split_first().context("there is no command")?;
        let name = program.to_string_lossy();
        let here = if name.contains('/') { vec![".".into()] } else { Vec::new() };
        let program = find_program(&name, &here).ok_or_else(|| {
            Exit::BadInput.because(format!("{name} is not an executable; nothing was drained"))
        })?;
        let held = self.begin.ask().await?;
        if held.state != "Held" {
            return common.conclude(held, &["Finished"]);
        }
        // Unlike the agent's own children, the caller's command has the terminal, has no deadline, and outlives `run`.
        let mut child = tokio::process::Command::new(program);
        child.args(arguments);
        child.env("NODEROLL_NODE", &held.node).env("NODEROLL_ROLLOUT", &held.rollout);
        if common.output.output == Format::Json {
            child.stdout(Stdio::from(std::io::stderr()));
        }
        let ended = async {
            let mut child = child.spawn()?;
            if let Some(started) = child.id().and_then(|id| Started::of(id.cast_signed()).ok()) {
                state::write(started_file, &started)
                    .unwrap_or_else(|cause| remark(format!("warning: {cause:#}")));
            }
            child.wait().await
        };
        let reason = match ended.await {
            Ok(status) if status.success() => match self.reboot.reboot.is_now().await {
                Ok(reboot) => return common.finish(reboot, RECONNECT_RETRY_PERIOD).await,
                // No caller is left to end the change, and the node would stay drained until its deadline.
                Err(cause) => format!("cannot tell whether a reboot is required: {cause:#}"),
            },
            Ok(status) => format!("{name} ended with {status}"),
            Err(cause) => format!("{name} could not be run: {cause}"),
        };
        common.conclude(common.fail(reason, RECONNECT_RETRY_PERIOD).await?, &[])
    }
}

impl Common {
    fn request(&self, verb: Verb) -> ChangeRequest {
        ChangeRequest { verb: verb.into(), change: self.change.clone(), ..Default::default() }
    }

    fn call(&self, request: ChangeRequest, retry_period: Duration) -> Call {
        Call { request, retry_period, deadline: self.timeout }
    }

    async fn finish(&self, reboot: bool, retry_period: Duration) -> Result<Exit> {
        let call = self.call(ChangeRequest { reboot, ..self.request(Verb::Finish) }, retry_period);
        let reboots =
            |status: &ChangeStatus| reboot && status.changed && status.state == "Finishing";
        let status = call.until(|status| !is_in_progress(status) || reboots(status)).await?;
        if reboots(&status) {
            let detail = "the host reboots, and then finishes by itself".into();
            return self.conclude(ChangeStatus { detail, ..status }, &["Finishing"]);
        }
        self.conclude(status, &["Finished"])
    }

    async fn fail(&self, reason: String, retry_period: Duration) -> Result<ChangeStatus> {
        let call = self.call(ChangeRequest { reason, ..self.request(Verb::Fail) }, retry_period);
        call.until(|status| !is_in_progress(status)).await
    }

    fn conclude(&self, status: ChangeStatus, wanted: &[&str]) -> Result<Exit> {
        print(&status, self.output)?;
        Ok(match status.state.as_str() {
            state if wanted.contains(&state) => Exit::Done,
            state if IN_PROGRESS.contains(&state) => Exit::Waiting,
            "LeftOut" => Exit::Incomplete,
            _ => Exit::Failed,
        })
    }
}

pub(super) fn print(status: &ChangeStatus, output: Output) -> Result<()> {
    match output.output {
        Format::Json => say_json(status)?,
        Format::Text => say(describe(status)),
    }
    Ok(())
}

pub fn describe(status: &ChangeStatus) -> String {
    let ChangeStatus { change, state, detail, next_command, .. } = status;
    let part = |lead: &str, text: &str| {
        if text.is_empty() { String::new() } else { format!("{lead}{text}") }
    };
    let revision = part(", revision ", status.revision());
    format!("{change}{revision}: {state}{}{}", part("; ", detail), part("\nNext: ", next_command))
}
