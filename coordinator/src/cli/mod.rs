//! The `noderoll` command.

mod apply;
mod backup;
mod client;
mod doctor;
mod drain;
mod get;
mod logs;
mod pools;
mod report;
mod serve;
mod show;
mod tables;
mod ui;
mod user;
mod watch;
mod why;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use noderoll_engine::Span;
use noderoll_proto::manual::Manual;
use noderoll_proto::terminal::{self, say};
use noderoll_proto::v1::{self, delete_request, mark_request, steer_request::Verb};
use noderoll_proto::{Address, Exit};

use self::client::{Coordinator, answer};
use self::serve::Serve;

const EXITS: &str = "Exit status: 0 done; 1 failed or halted; 2 bad input; 3 refused, nothing changed; \
                     4 waiting for a person; 5 finished, with nodes skipped or quarantined.";

/// Roll a change through the hosts of an on-prem Kubernetes cluster, a few at a time
#[derive(Parser)]
#[command(name = "noderoll", version, after_help = EXITS)]
pub struct Cli {
    /// The admin.yaml that `noderoll serve` wrote
    #[arg(
        long,
        global = true,
        env = "NODEROLL_CONFIG",
        value_name = "FILE",
        default_value = "/var/lib/noderoll/admin.yaml"
    )]
    config: PathBuf,
    /// Use these addresses in place of those in that file, with commas between them
    #[arg(long, global = true, value_name = "HOST:PORT", value_delimiter = ',')]
    coordinator: Vec<Address>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Find what would stop a drain. Needs only a kubeconfig, and changes nothing
    Doctor(doctor::Doctor),
    /// Drain nodes, with kubectl's flags. Needs only a kubeconfig
    Drain(drain::Drain),
    /// Run the coordinator
    Serve(Box<Serve>),
    /// Make tokens with which hosts enrol
    #[command(subcommand)]
    Token(TokenCommand),
    /// Show what applying a file would do, and change nothing
    Plan(apply::Plan),
    /// Store what a file declares, and start the rollouts that follow
    Apply(apply::Apply),
    /// Delete one object. A pool's nodes are drained and removed
    Delete {
        kind: Deletable,
        name: String,
        #[command(flatten)]
        change: pools::Change,
    },
    #[command(flatten)]
    Pools(pools::Command),
    /// Let another person in, or put one out
    #[command(subcommand)]
    User(user::Command),
    /// List the objects of a kind
    Get {
        kind: get::Kind,
        #[command(flatten)]
        output: Output,
    },
    /// Show where each node of a rollout stands
    Status {
        rollout: String,
        #[command(flatten)]
        output: Output,
    },
    /// Follow a rollout until it ends or waits for a person. Leaving does not stop it
    Watch {
        rollout: String,
        #[command(flatten)]
        output: Output,
    },
    /// Tell how a rollout went: each node's phases, what they waited for, and who approved what
    Report(report::Report),
    /// Serve the reports as live pages, on loopback and read-only
    Ui(ui::Ui),
    /// Say what blocks a node, and what to do about it
    Why {
        node: String,
        #[command(flatten)]
        output: Output,
    },
    /// Show the output of the steps that ran for a node
    Logs {
        node: String,
        /// Go on as more arrives
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Start no more nodes; those under way finish
    Pause(Steer),
    /// Go on after a pause, or after a node that would not drain
    Resume(Steer),
    /// Let a canary, a batch or a manual step pass
    Approve {
        #[command(flatten)]
        steer: Steer,
        /// Only this node's manual step
        node: Option<String>,
    },
    /// End a rollout; a node that is half changed finishes
    Abort(Steer),
    /// Run `undo` on the nodes that a rollout changed, or go back to a pool's old nodes
    Rollback(Steer),
    /// Try a node again, from the step that failed
    Retry(SteerNode),
    /// Go on without a node; one that was changed stays cordoned
    Skip(SteerNode),
    /// Keep every rollout away from a node
    Hold { node: String },
    /// End a hold
    Release { node: String },
    /// Stop counting a node that is not expected back as unavailable
    WriteOff { node: String },
    /// Take a cluster from another installation of noderoll
    TakeOver { cluster: String },
    /// Tell every agent other addresses for the coordinators, with commas between them
    RedirectAgents {
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Save all that the running coordinator knows, with its CA, in one file
    Backup { file: PathBuf },
    /// Fill a store from a backup. Its coordinators must be stopped
    Restore(backup::Restore),
    /// Print the JSON Schema of the files that `apply` reads
    Schema,
    #[command(flatten)]
    Manual(Manual),
}

#[derive(Subcommand)]
enum TokenCommand {
    /// Print a new enrolment token
    Create {
        #[arg(long, default_value = "1h", value_parser = positive)]
        ttl: Span,
        /// How many hosts may enrol with it; by default, any number
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        uses: Option<u32>,
        /// Let a reinstalled OS come back as this host, once
        #[arg(long, conflicts_with = "uses")]
        host: Option<String>,
    },
}

#[derive(Args)]
struct Steer {
    rollout: String,
    /// Follow the rollout, and exit as `watch` does
    #[arg(long)]
    wait: bool,
}

#[derive(Args)]
struct SteerNode {
    #[command(flatten)]
    steer: Steer,
    node: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Deletable {
    #[value(alias = "rollouts", alias = "Rollout")]
    Rollout,
    #[value(alias = "clusters", alias = "Cluster")]
    Cluster,
    #[value(alias = "hosts", alias = "Host")]
    Host,
    #[value(alias = "pools", alias = "NodePool")]
    Pool,
    #[value(alias = "templates", alias = "NodeTemplate")]
    Template,
    #[value(alias = "drivers", alias = "NodeDriver")]
    Driver,
    #[value(alias = "credentials")]
    Credential,
}

#[derive(Clone, Copy, Default, Args)]
struct Output {
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Output {
    fn is_json(self) -> bool {
        self.output == Format::Json
    }

    fn show<T: serde::Serialize>(
        self,
        value: &T,
        as_text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        if self.is_json() {
            terminal::say_json(value)?
        } else {
            say(as_text(value))
        }
        Ok(())
    }

    fn list<T: serde::Serialize>(
        self,
        all: Vec<T>,
        as_text: impl FnOnce(&[T]) -> String,
    ) -> Result<()> {
        self.show(&all, |all| as_text(all))
    }
}

fn positive(text: &str) -> Result<Span> {
    let span = text.parse()?;
    anyhow::ensure!(span >= Span::seconds(1), "it must be at least 1s");
    Ok(span)
}

impl Cli {
    pub async fn run(self) -> Result<Exit> {
        let coordinator = Coordinator::at(self.config, self.coordinator);
        let connect = || coordinator.connect();
        let mark = async |verb: mark_request::Verb, node| {
            anyhow::Ok(connect().await?.mark(v1::MarkRequest { verb: verb.into(), node }).await)
        };
        let reply = match self.command {
            Command::Doctor(doctor) => return doctor.run().await,
            Command::Drain(drain) => return drain.run().await,
            Command::Serve(serve) => {
                terminal::start_logging();
                return serve.run().await;
            }
            Command::Backup { file } => return backup::take(&coordinator, &file).await,
            Command::Restore(restore) => return restore.run().await,
            Command::Report(report) => return report.run(&coordinator).await,
            Command::Ui(ui) => return ui.run(coordinator).await,
            Command::Schema => {
                return Ok(
                    terminal::say_json(&noderoll_engine::spec::schema()).map(|()| Exit::Done)?
                );
            }
            Command::Manual(manual) => {
                return Ok(manual.write(Self::command()).map(|()| Exit::Done)?);
            }
            Command::Plan(plan) => return plan.run(&coordinator).await,
            Command::Apply(apply) => return apply.run(&coordinator).await,
            Command::Get { kind, output } => return get::list(&coordinator, kind, output).await,
            Command::Status { rollout, output } => {
                return watch::status(&coordinator, &rollout, output).await;
            }
            Command::Watch { rollout, output } => {
                return watch::follow(&coordinator, &rollout, watch::Awaited::NewestRun, output)
                    .await;
            }
            Command::Why { node, output } => return why::explain(&coordinator, node, output).await,
            Command::Logs { node, follow, output } => {
                return logs::print(&coordinator, v1::LogsRequest { node, follow }, output).await;
            }
            Command::Pause(steer) => return steer.send(&coordinator, Verb::Pause, None).await,
            Command::Resume(steer) => return steer.send(&coordinator, Verb::Resume, None).await,
            Command::Approve { steer, node } => {
                return steer.send(&coordinator, Verb::Approve, node).await;
            }
            Command::Abort(steer) => return steer.send(&coordinator, Verb::Abort, None).await,
            Command::Rollback(steer) => {
                return steer.send(&coordinator, Verb::Rollback, None).await;
            }
            Command::Retry(SteerNode { steer, node }) => {
                return steer.send(&coordinator, Verb::Retry, Some(node)).await;
            }
            Command::Skip(SteerNode { steer, node }) => {
                return steer.send(&coordinator, Verb::Skip, Some(node)).await;
            }
            Command::Token(TokenCommand::Create { ttl, uses, host }) => {
                let created = connect()
                    .await?
                    .create_token(v1::TokenRequest {
                        ttl_seconds: ttl.duration().as_secs(),
                        uses,
                        host,
                    })
                    .await;
                created.map(|created| created.map(|created| v1::Reply { message: created.token }))
            }
            Command::Pools(command) => return command.run(&coordinator).await,
            Command::User(command) => return command.run(&coordinator).await,
            Command::Delete { kind, name, change } => {
                let kind = match kind {
                    Deletable::Pool => {
                        return change
                            .send(
                                &coordinator,
                                name,
                                v1::pool_request::Order::Delete(v1::Nothing {}),
                            )
                            .await;
                    }
                    _ if change.dry_run => {
                        return Err(Exit::BadInput.because("--dry-run is for a pool"));
                    }
                    Deletable::Template => delete_request::Kind::Template,
                    Deletable::Driver => delete_request::Kind::Driver,
                    Deletable::Credential => delete_request::Kind::Credential,
                    Deletable::Rollout => delete_request::Kind::Rollout,
                    Deletable::Cluster => delete_request::Kind::Cluster,
                    Deletable::Host => delete_request::Kind::Host,
                };
                connect().await?.delete(v1::DeleteRequest { kind: kind.into(), name }).await
            }
            Command::Hold { node } => mark(mark_request::Verb::Hold, node).await?,
            Command::Release { node } => mark(mark_request::Verb::Release, node).await?,
            Command::WriteOff { node } => mark(mark_request::Verb::WriteOff, node).await?,
            Command::TakeOver { cluster } => {
                connect().await?.take_over(v1::Name { name: cluster }).await
            }
            Command::RedirectAgents { address } => {
                connect().await?.redirect_agents(v1::Name { name: address }).await
            }
        };
        say(answer(reply)?.message);
        Ok(Exit::Done)
    }
}

impl Steer {
    async fn send(
        self,
        coordinator: &Coordinator,
        verb: Verb,
        node: Option<String>,
    ) -> Result<Exit> {
        let request = v1::SteerRequest { verb: verb.into(), rollout: self.rollout.clone(), node };
        say(answer(coordinator.connect().await?.steer(request).await)?.message);
        if self.wait {
            watch::follow(coordinator, &self.rollout, watch::Awaited::NewestRun, Output::default())
                .await
        } else {
            Ok(Exit::Done)
        }
    }
}
