//! The `noderoll-agent` command.

pub mod change;
mod clean;
mod relay;
mod serve;
mod status;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use noderoll_proto::manual::Manual;
use noderoll_proto::terminal::{self, say};
use noderoll_proto::{Address, Exit};

use crate::host::{boot, state};
use crate::identity::{self, Enrollment};
use crate::{built_in, steps};

/// The noderoll agent, which runs as root on every host
#[derive(Parser)]
#[command(name = "noderoll-agent", version)]
pub struct Cli {
    /// The directory for the host's identity and its record of steps
    #[arg(long, global = true, value_name = "DIR", default_value = state::DEFAULT_DIRECTORY)]
    state_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Enrol this host with the coordinator. Enrolling again changes only its labels
    #[command(alias = "enrol")]
    Enroll(Enroll),
    /// Run the agent, as its systemd unit does
    Serve,
    /// Show this host's connection, lease and open changes
    Status(status::Status),
    /// Wait for this host's turn, and return once its node is drained
    Begin(change::Begin),
    /// Verify the node, and put it back in service
    Finish(change::Finish),
    /// Report that a change failed. A node that was drained stays cordoned, and counts as unavailable
    Fail(change::Fail),
    /// Drain the node, run a command, and then finish or fail the change
    Run(change::Run),
    /// Exit 0 if the OS needs a reboot, and 1 if not
    RebootRequired,
    /// List what Kubernetes has put on this host
    Scan(Output),
    /// Remove what `scan` lists, and check that it is gone. Refused while the kubelet runs
    Clean(clean::Clean),
    /// Run by systemd while the host shuts down
    #[command(hide = true)]
    StopPods,
    /// Run by the agent, for a built-in step
    #[command(hide = true)]
    BuiltIn { directory: PathBuf },
    #[command(flatten)]
    Manual(Manual),
}

#[derive(Args)]
struct Enroll {
    /// The coordinator's address, and those of any standbys, separated by commas. The default port is 7443
    #[arg(long, value_name = "HOST:PORT", required = true, value_delimiter = ',')]
    coordinator: Vec<Address>,
    /// The enrolment token. Other users can see arguments, so prefer the variable or --token-file
    #[arg(
        long,
        env = "NODEROLL_TOKEN",
        hide_env_values = true,
        required_unless_present = "token_file"
    )]
    token: Option<String>,
    /// A file that holds the token
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A label by which a rollout can select this host before it has a Node
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Allow `run:` steps, and not only the hooks installed on this host
    #[arg(long)]
    allow_scripts: bool,
    /// Discard this host's key, and enrol again. With the same coordinator it keeps its id
    #[arg(long)]
    force: bool,
}

#[derive(Args, Clone, Copy)]
struct Output {
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

fn label(text: &str) -> Result<(String, String)> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err(anyhow!("write KEY=VALUE")),
    }
}

impl Cli {
    pub async fn run(self) -> Result<Exit> {
        state::init(std::path::absolute(self.state_dir)?)?;
        match self.command {
            Command::Enroll(enroll) => {
                let enrollment =
                    enroll.validate().map_err(|cause| Exit::BadInput.because(cause))?;
                say(identity::enroll(enrollment).await?)
            }
            Command::Serve => {
                terminal::start_logging();
                match serve::run().await? {}
            }
            Command::Status(status) => return status.run().await,
            Command::Begin(begin) => return begin.run().await,
            Command::Finish(finish) => return finish.run().await,
            Command::Fail(fail) => return fail.run().await,
            Command::Run(run) => return run.run().await,
            Command::RebootRequired if boot::reboot_is_required().await? => {
                say("The OS asks for a reboot.")
            }
            Command::RebootRequired => return Ok(Exit::Failed),
            Command::Manual(manual) => manual.write(Self::command())?,
            Command::StopPods => steps::shutdown::stop_pods().await?,
            Command::BuiltIn { directory } => {
                if built_in::run(&directory).await? == built_in::Need::Unneeded {
                    std::process::exit(noderoll_proto::UNNEEDED.into());
                }
            }
            Command::Scan(output) => clean::scan(output).await?,
            Command::Clean(clean) => clean.run().await?,
        }
        Ok(Exit::Done)
    }
}

impl Enroll {
    fn validate(self) -> Result<Enrollment> {
        let token = match &self.token_file {
            Some(path) => fs::read_to_string(path)
                .map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?,
            None => self.token.unwrap_or_default(),
        };
        Ok(Enrollment {
            coordinators: self.coordinator,
            token: token.parse()?,
            labels: self.label.into_iter().collect(),
            allow_scripts: self.allow_scripts,
            force: self.force,
        })
    }
}
