//! The `noderoll-agent` command.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, Parser, Subcommand, ValueEnum};
use noderoll_proto::terminal::{self, confirm, say, say_json};
use noderoll_proto::{Address, Exit};
use serde_json::json;

use crate::cleanup::{self, Leftover};
use crate::distribution::{self, leave};
use crate::enrolment::{self, Application, Identity};
use crate::journal::{self, Log};
use crate::link::{self, Contact};
use crate::{state, system};

/// The noderoll agent, which runs as root on every host
#[derive(Parser)]
#[command(name = "noderoll-agent", version)]
pub struct Cli {
    /// Holds the host's identity and the journal
    #[arg(long, global = true, value_name = "DIR", default_value = state::DEFAULT_DIRECTORY)]
    state_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Get this host an identity from the coordinator. Enrolling again changes nothing
    #[command(alias = "enrol")]
    Enroll(Enroll),
    /// Run the agent, as its systemd unit does
    Serve,
    /// Show where this host stands
    Status(Output),
    /// List what Kubernetes has put on this host
    Scan(Output),
    /// Remove what `scan` lists, and prove that it is gone. Refused while the kubelet runs
    Clean {
        /// Only list it
        #[arg(long)]
        dry_run: bool,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
        /// A node-local volume to leave, if it lies in one of Kubernetes' own directories
        #[arg(long, value_name = "PATH")]
        keep: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Args)]
struct Enroll {
    /// The port is 7443 by default
    #[arg(long, value_name = "HOST:PORT")]
    coordinator: Address,
    /// From `noderoll token create`. Others can read arguments, so prefer the variable or --token-file
    #[arg(
        long,
        env = "NODEROLL_TOKEN",
        hide_env_values = true,
        required_unless_present = "token_file"
    )]
    token: Option<String>,
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// By which a rollout can pick this host before it has a Node
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Take `run:` steps too, and not only the hooks installed on this host
    #[arg(long)]
    allow_scripts: bool,
    /// Give up the identity that this host has, and enrol anew
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
struct Output {
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

fn label(text: &str) -> Result<(String, String)> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .ok_or_else(|| anyhow!("write KEY=VALUE"))?;
    Ok((key.into(), value.into()))
}

impl Cli {
    pub async fn run(self) -> Result<Exit> {
        state::keep_in(std::path::absolute(self.state_dir)?);
        match self.command {
            Command::Enroll(enroll) => say(enrolment::enrol(
                enroll.application().map_err(|cause| Exit::BadInput.because(cause))?,
            )
            .await?),
            Command::Serve => {
                terminal::start_logging();
                match link::serve().await? {}
            }
            Command::Status(output) => status(&output).await?,
            Command::Scan(output) => {
                list(&cleanup::scan(&site(Vec::new()).await?).await?, &output)?
            }
            Command::Clean { dry_run, yes, keep, output } => {
                let site = site(keep).await?;
                leave::require_kubelet_stopped().await?;
                let found = cleanup::scan(&site).await?;
                list(&found, &output)?;
                if !dry_run && !found.is_empty() {
                    if !yes && !confirm("Remove all of this?")? {
                        return Err(
                            Exit::Refused.because("nothing was removed; answer yes, or pass --yes")
                        );
                    }
                    cleanup::clean(&site, &Log::default()).await?;
                }
            }
        }
        Ok(Exit::Done)
    }
}

impl Enroll {
    fn application(self) -> Result<Application> {
        let token = match &self.token_file {
            Some(path) => fs::read_to_string(path)
                .map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?,
            None => self.token.unwrap_or_default(),
        };
        let labels = self.label.into_iter().collect();
        Ok(Application {
            coordinator: self.coordinator,
            token: token.parse()?,
            labels,
            allow_scripts: self.allow_scripts,
            force: self.force,
        })
    }
}

async fn site(keep: Vec<PathBuf>) -> Result<cleanup::Site> {
    if !nix::unistd::geteuid().is_root() {
        return Err(
            Exit::Refused.because("only root can see all that is on the host; run this as root")
        );
    }
    Ok(cleanup::Site { keep, ..leave::site().await? })
}

fn list(found: &[Leftover], output: &Output) -> Result<()> {
    match output.output {
        Format::Json => say_json(
            &found
                .iter()
                .map(|leftover| json!({"kind": leftover.kind, "name": leftover.name}))
                .collect::<Vec<_>>(),
        )?,
        Format::Text if found.is_empty() => say("Nothing of Kubernetes' is left on this host."),
        Format::Text => found.iter().for_each(|leftover| say(leftover.to_string())),
    }
    Ok(())
}

async fn status(output: &Output) -> Result<()> {
    let identity = Identity::load()?;
    let is_alive = |contact: &Contact| {
        system::processes().is_ok_and(|all| {
            all.iter().any(|process| {
                process.id.cast_unsigned() == contact.process
                    && process.name.starts_with("noderoll")
            })
        })
    };
    let contact = state::read::<Contact>(link::CONTACT)?.filter(is_alive);
    let installation = distribution::detect().await?;
    let last = journal::records()?.pop();
    let ending = last.as_ref().map(|record| {
        record.ending.clone().map_or("has not ended".into(), |ending| {
            ending.into_result().map_or_else(|cause| cause.to_string(), |()| "succeeded".into())
        })
    });
    let status = json!({
        "enrolled": identity.is_some(),
        "id": identity.as_ref().map(|identity| &identity.host),
        "coordinator": identity.as_ref().and_then(|identity| identity.coordinators.first()),
        "allowScripts": identity.as_ref().map(|identity| identity.allow_scripts),
        "running": contact.is_some(),
        "connected": contact.as_ref().is_some_and(|contact| contact.connected),
        "trouble": contact.as_ref().map(|contact| &contact.trouble),
        "lease": contact.as_ref().map(|contact| &contact.lease),
        "distribution": installation.as_ref().map(|installed| distribution::name(installed.distribution())),
        "node": installation.as_ref().map(|installed| &installed.node_name),
        "lastStep": last.map(|record| record.step),
        "lastOutcome": ending,
    });
    if output.output == Format::Json {
        return Ok(say_json(&status)?);
    }
    for (key, value) in status
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null() && *value != "")
    {
        say(format!(
            "{key:13} {}",
            value.as_str().map_or_else(|| value.to_string(), str::to_owned)
        ));
    }
    Ok(())
}
