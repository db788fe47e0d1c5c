//! The commands that change a pool, and those for what its machines are made from.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use noderoll_proto::Exit;
use noderoll_proto::terminal::say;
use noderoll_proto::v1::{self, manage_request::Verb, pool_request::Order};

use super::Output;
use super::apply::{Confirmation, Purpose, preview, read_text};
use super::client::{Remote, answer};
use crate::drivers::secrets::Secrets;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Change the number of nodes in a pool
    Scale {
        /// The pool's name
        pool: String,
        /// The new number of nodes
        count: u32,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Replace a pool's nodes that were made from an older version of its template
    Refresh {
        /// The pool's name
        pool: String,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Drain and remove these nodes. The pool then returns to its count
    DeleteMachines {
        /// The pool's name
        pool: String,
        /// The nodes to remove
        #[arg(required = true, value_name = "NODE")]
        machines: Vec<String>,
        /// Waive one finding of the plan, such as budget-never-allows=shop/db
        #[arg(long, value_name = "CHECK=OBJECT")]
        waive: Vec<String>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Activate or deactivate a driver
    #[command(subcommand)]
    Driver(DriverCommand),
    /// Clone a template, or give it another owner
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Manage the credentials that drivers log in with
    #[command(subcommand)]
    Credential(CredentialCommand),
}

#[derive(Subcommand)]
pub(super) enum DriverCommand {
    /// Allow the driver to create machines again
    Activate {
        /// The driver's name
        name: String,
    },
    /// Stop the driver from creating machines. It can still delete them
    Deactivate {
        /// The driver's name
        name: String,
    },
}

#[derive(Subcommand)]
pub(super) enum TemplateCommand {
    /// Copy a template. You own the copy
    Clone {
        /// The template's name
        name: String,
        /// The name of the copy
        copy: String,
    },
    /// Give a template to another user
    Assign {
        /// The template's name
        name: String,
        /// The user who gets it
        owner: String,
    },
}

#[derive(Subcommand)]
pub(super) enum CredentialCommand {
    /// Create a credential, or replace all its values
    Set {
        /// The credential's name
        name: String,
        /// A file with one `KEY: VALUE` on each line, or - for standard input
        #[arg(short, long, required_unless_present = "path")]
        file: Option<PathBuf>,
        /// The cluster in which to store it as a Secret. For a new credential, the default is
        /// "default"
        #[arg(long, value_name = "NAME")]
        cluster: Option<String>,
        /// Read this file on the coordinator at each use, instead of storing a Secret
        #[arg(long, value_name = "FILE", conflicts_with_all = ["file", "cluster"])]
        path: Option<String>,
    },
}

#[derive(Args)]
pub(super) struct ChangeArgs {
    /// Only show the plan
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    output: Output,
}

impl Command {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        let manage = async |verb: Verb, name, other| {
            let request = v1::ManageRequest { verb: verb.into(), name, other };
            answer(remote.connect().await?.manage(request).await)
        };
        let reply = match self {
            Self::Scale { pool, count, change } => {
                return change.send(remote, pool, Order::Scale(count)).await;
            }
            Self::Refresh { pool, change } => {
                return change.send(remote, pool, Order::Refresh(v1::Nothing {})).await;
            }
            Self::DeleteMachines { pool, machines, waive, change } => {
                let order = Order::DeleteMachines(v1::DeleteMachines { machines, waive });
                return change.send(remote, pool, order).await;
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
                let request = v1::CredentialRequest { name, cluster, values, path };
                answer(remote.connect().await?.set_credential(request).await)
            }
        };
        say(reply?.message);
        Ok(Exit::Done)
    }
}

impl ChangeArgs {
    pub async fn send(self, remote: &Remote, pool: String, order: Order) -> Result<Exit> {
        let send = async |purpose: Purpose| {
            let (dry_run, confirmed) = purpose.into_fields();
            let request = v1::PoolRequest {
                pool: pool.clone(),
                dry_run,
                confirmed,
                order: Some(order.clone()),
            };
            answer(remote.connect().await?.change_pool(request).await)
        };
        if self.dry_run {
            preview(&send(Purpose::Preview).await?, self.output)
        } else {
            self.confirmation.confirm_and_apply(remote, self.output, send).await
        }
    }
}
