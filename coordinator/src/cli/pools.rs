//! The commands that change a pool, and those for what its machines are made from.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use noderoll_proto::Exit;
use noderoll_proto::terminal::say;
use noderoll_proto::v1::{self, manage_request::Verb, pool_request::Order};

use super::Output;
use super::apply::{Consent, Purpose, preview, read_text};
use super::client::{Coordinator, answer};
use crate::drivers::secrets::Secrets;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Give a pool another count
    Scale {
        pool: String,
        count: u32,
        #[command(flatten)]
        change: Change,
    },
    /// Replace the nodes of a pool that came from an earlier state of its template
    Refresh {
        pool: String,
        #[command(flatten)]
        change: Change,
    },
    /// Drain and remove these nodes of a pool, which then returns to its count
    DeleteMachines {
        pool: String,
        #[arg(required = true, value_name = "NODE")]
        machines: Vec<String>,
        /// Go past a finding of the plan, such as budget-never-allows=shop/db
        #[arg(long, value_name = "CHECK=OBJECT")]
        waive: Vec<String>,
        #[command(flatten)]
        change: Change,
    },
    /// Activate or deactivate a driver
    #[command(subcommand)]
    Driver(DriverCommand),
    /// Clone a template, or give it another owner
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Set what a driver logs in with
    #[command(subcommand)]
    Credential(CredentialCommand),
}

#[derive(Subcommand)]
pub(super) enum DriverCommand {
    /// Let it make machines again
    Activate { name: String },
    /// Let it make no more machines; it still deletes them
    Deactivate { name: String },
}

#[derive(Subcommand)]
pub(super) enum TemplateCommand {
    /// Make a copy that is yours
    Clone { name: String, copy: String },
    /// Give it to another user
    Assign { name: String, owner: String },
}

#[derive(Subcommand)]
pub(super) enum CredentialCommand {
    /// Create a credential, or replace all its values
    Set {
        name: String,
        /// A line of `KEY: VALUE` for each value; - for the standard input
        #[arg(short, long, required_unless_present = "path")]
        file: Option<PathBuf>,
        /// The cluster whose Secret holds it; at first, "default"
        #[arg(long, value_name = "NAME")]
        cluster: Option<String>,
        /// Keep no Secret, and read this file on the coordinator at each use
        #[arg(long, value_name = "FILE", conflicts_with_all = ["file", "cluster"])]
        path: Option<String>,
    },
}

#[derive(Args)]
pub(super) struct Change {
    /// Only show the plan
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

impl Command {
    pub async fn run(self, coordinator: &Coordinator) -> Result<Exit> {
        let manage = async |verb: Verb, name, other| {
            answer(
                coordinator
                    .connect()
                    .await?
                    .manage(v1::ManageRequest { verb: verb.into(), name, other })
                    .await,
            )
        };
        let reply = match self {
            Self::Scale { pool, count, change } => {
                return change.send(coordinator, pool, Order::Scale(count)).await;
            }
            Self::Refresh { pool, change } => {
                return change.send(coordinator, pool, Order::Refresh(v1::Nothing {})).await;
            }
            Self::DeleteMachines { pool, machines, waive, change } => {
                return change
                    .send(
                        coordinator,
                        pool,
                        Order::DeleteMachines(v1::DeleteMachines { machines, waive }),
                    )
                    .await;
            }
            Self::Driver(DriverCommand::Activate { name }) => {
                manage(Verb::ActivateDriver, name, String::new()).await
            }
            Self::Driver(DriverCommand::Deactivate { name }) => {
                manage(Verb::DeactivateDriver, name, String::new()).await
            }
            Self::Template(TemplateCommand::Clone { name, copy }) => {
                manage(Verb::CloneTemplate, name, copy).await
            }
            Self::Template(TemplateCommand::Assign { name, owner }) => {
                manage(Verb::AssignTemplate, name, owner).await
            }
            Self::Credential(CredentialCommand::Set { name, file, cluster, path }) => {
                let read = |file: PathBuf| {
                    Secrets::parse(&read_text(&file)?).map_err(|cause| {
                        Exit::BadInput.because(format!("{}: {cause}", file.display()))
                    })
                };
                let values = file.map(read).transpose()?.unwrap_or_default().expose().clone();
                answer(
                    coordinator
                        .connect()
                        .await?
                        .set_credential(v1::CredentialRequest { name, cluster, values, path })
                        .await,
                )
            }
        };
        say(reply?.message);
        Ok(Exit::Done)
    }
}

impl Change {
    pub async fn send(self, coordinator: &Coordinator, pool: String, order: Order) -> Result<Exit> {
        let send = async |purpose: Purpose| {
            let (dry_run, confirmed) = purpose.into_fields();
            let request = v1::PoolRequest {
                pool: pool.clone(),
                dry_run,
                confirmed,
                order: Some(order.clone()),
            };
            answer(coordinator.connect().await?.change_pool(request).await)
        };
        if self.dry_run {
            preview(&send(Purpose::Preview).await?, self.output)
        } else {
            self.consent.carry_out(coordinator, self.output, send).await
        }
    }
}
