//! The `noderoll` command.

mod apply;
mod backup;
mod ca;
mod client;
mod doctor;
mod documents;
mod drain;
mod get;
mod help;
mod install;
mod label;
mod logs;
mod overview;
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
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use noderoll_engine::{HumanDuration, spec};
use noderoll_proto::manual::Manual;
use noderoll_proto::terminal::{self, say};
use noderoll_proto::v1::{self, delete_request, mark_request, rollout_command::Verb};
use noderoll_proto::{Address, Exit};

use self::client::{Remote, answer, print_reply};
use self::serve::Serve;
use crate::store::StoredToken;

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
    /// Coordinator addresses to use instead of those in the config file, separated by commas
    #[arg(long, global = true, value_name = "HOST:PORT", value_delimiter = ',')]
    coordinator: Vec<Address>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Find what would block a drain, and change nothing
    Doctor(doctor::Doctor),
    /// Drain nodes, with the flags of `kubectl drain`
    Drain(drain::Drain),
    /// Run the coordinator
    Serve(Box<Serve>),
    /// Put the agent on the cluster's nodes, or upgrade it, through your kubeconfig
    Install(install::Install),
    /// Change the labels by which a rollout or a pool picks a host that is in no cluster
    Label(label::Label),
    /// Create or revoke tokens for enrolling hosts
    #[command(subcommand)]
    Token(TokenCommand),
    /// Show what applying a file would do, and change nothing
    Plan(apply::Plan),
    /// Apply a file, and start its rollouts
    Apply(apply::Apply),
    /// Delete one object. A pool's nodes are drained and removed
    Delete {
        /// The kind of object
        kind: Deletable,
        /// The object's name
        name: String,
        #[command(flatten)]
        change: pools::ChangeArgs,
    },
    #[command(flatten)]
    Pools(pools::Command),
    /// Create or revoke a user
    #[command(subcommand)]
    User(user::Command),
    /// Rotate the CA that the coordinator, the hosts and the users trust
    #[command(subcommand)]
    Ca(ca::Command),
    /// List the objects of a kind
    Get(get::Get),
    /// Show what needs a person, what is running and what comes next, or each node of one rollout
    Status {
        /// The rollout's name
        rollout: Option<String>,
        /// Show this earlier run instead of the newest
        #[arg(long, value_name = "N", requires = "rollout")]
        run: Option<u32>,
        #[command(flatten)]
        output: Output,
    },
    /// Follow a rollout until it ends or needs a person. Interrupting this does not stop the
    /// rollout
    Watch {
        /// The rollout's name
        rollout: String,
        #[command(flatten)]
        output: Output,
    },
    /// Report on a rollout: each node's phases, what they waited for, and who approved what
    Report(report::Report),
    /// Serve live, read-only pages of the rollouts and hosts on localhost
    Ui(ui::Ui),
    /// Explain what is wrong with a node or blocks it, and what to do
    Why {
        /// The node's name, CLUSTER/NODE, a hostname or a host id
        node: String,
        #[command(flatten)]
        output: Output,
    },
    /// Show the output of the steps that ran for a node
    Logs {
        /// The node's name, CLUSTER/NODE, a hostname or a host id
        node: String,
        /// Keep printing new output as it arrives
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Pause a rollout. Nodes in progress finish, and no others start
    Pause(RolloutArgs),
    /// Resume a rollout that was paused, or that stopped at a node that would not drain
    Resume(RolloutArgs),
    /// Approve a canary, a batch or a manual step
    Approve {
        #[command(flatten)]
        args: RolloutArgs,
        /// Approve only this node's manual step
        node: Option<String>,
    },
    /// Abort a rollout. A node that is partly changed is finished first
    Abort {
        #[command(flatten)]
        args: RolloutArgs,
        #[command(flatten)]
        reason: Reason,
    },
    /// Run `undo` on the nodes that a rollout changed, or go back to a pool's old nodes
    Rollback(RolloutArgs),
    /// Retry a node from the step that failed
    Retry {
        #[command(flatten)]
        args: RolloutArgs,
        /// The node's name in that rollout
        node: String,
    },
    /// Continue a rollout without a node. If the node was changed, it stays cordoned
    Skip {
        #[command(flatten)]
        args: RolloutArgs,
        /// The node's name in that rollout
        node: String,
        #[command(flatten)]
        reason: Reason,
    },
    /// Put a node on hold, so that no rollout touches it
    Hold(NodeArgs),
    /// Release a node's hold
    Release {
        /// The node's name, CLUSTER/NODE, a hostname or a host id
        node: String,
    },
    /// Mark a node as gone for good, so that it no longer counts as unavailable
    WriteOff(NodeArgs),
    /// Verify a failed or quarantined node as it is, and put it back in service
    Uncordon(NodeArgs),
    /// Take over a cluster from another installation of noderoll
    TakeOver {
        /// The cluster's name
        cluster: String,
    },
    /// Give all agents new coordinator addresses, separated by commas
    RedirectAgents {
        /// The new addresses
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Save the running coordinator's state, including its CA, to a file
    Backup {
        /// The file to create
        file: PathBuf,
    },
    /// Restore a database from a backup. Stop its coordinators first
    Restore(backup::Restore),
    /// Print the JSON Schema of the files that `apply` reads
    Schema,
    #[command(flatten)]
    Manual(Manual),
}

#[derive(Subcommand)]
enum TokenCommand {
    /// Create and print an enrolment token
    Create {
        /// How long the token is valid
        #[arg(long, default_value = "1h", value_parser = positive)]
        ttl: HumanDuration,
        /// How many hosts may enroll with it. By default there is no limit
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        uses: Option<u32>,
        /// Let a reinstalled OS enroll once as this existing host
        #[arg(long, conflicts_with = "uses")]
        host: Option<String>,
    },
    /// Revoke a token. The hosts that it has enrolled stay
    Revoke {
        /// Its id in `get tokens`, or the token itself
        id: String,
    },
}

#[derive(Args)]
struct RolloutArgs {
    /// The rollout's name
    rollout: String,
    /// Follow the rollout until it ends or needs a person, as `watch` does
    #[arg(long)]
    wait: bool,
}

#[derive(Args)]
struct NodeArgs {
    /// The node's name, CLUSTER/NODE, a hostname or a host id
    node: String,
    #[command(flatten)]
    reason: Reason,
}

#[derive(Default, Args)]
struct Reason {
    /// Why you do this. It is shown to others, and kept in the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl Reason {
    fn text(self) -> String {
        self.reason.unwrap_or_default()
    }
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
    /// The output format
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

fn positive(text: &str) -> Result<HumanDuration> {
    let span = text.parse()?;
    anyhow::ensure!(span >= HumanDuration::seconds(1), "it must be at least 1s");
    Ok(span)
}

impl Cli {
    /// Exits if the arguments are wrong, or ask for help.
    pub fn from_arguments() -> Self {
        let matches = help::with_groups(Self::command()).get_matches();
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    pub async fn run(self) -> Result<Exit> {
        let remote = &Remote::at(self.config, self.coordinator);
        let mark = async |verb: mark_request::Verb, NodeArgs { node, reason }| {
            let request = v1::MarkRequest { verb: verb.into(), node, reason: reason.text() };
            print_reply(remote.connect().await?.mark(request).await)
        };
        match self.command {
            Command::Doctor(doctor) => doctor.run().await,
            Command::Drain(drain) => drain.run().await,
            Command::Serve(serve) => {
                terminal::start_logging();
                serve.run().await
            }
            Command::Install(install) => install.run(remote).await,
            Command::Label(label) => label.run(remote).await,
            Command::Backup { file } => backup::take(remote, &file).await,
            Command::Restore(restore) => restore.run().await,
            Command::Report(report) => report.run(remote).await,
            Command::Ui(ui) => ui.run(remote.clone()).await,
            Command::Schema => Ok(terminal::say_json(&spec::schema()).map(|()| Exit::Done)?),
            Command::Manual(manual) => Ok(manual.write(Self::command()).map(|()| Exit::Done)?),
            Command::Plan(plan) => plan.run(remote).await,
            Command::Apply(apply) => apply.run(remote).await,
            Command::Get(get) => get::list(remote, get).await,
            Command::Status { rollout: None, output, .. } => overview::show(remote, output).await,
            Command::Status { rollout: Some(rollout), run, output } => {
                watch::status(remote, &rollout, run, output).await
            }
            Command::Watch { rollout, output } => {
                watch::follow(remote, &rollout, watch::Awaited::NewestRun, output).await
            }
            Command::Why { node, output } => why::explain(remote, node, output).await,
            Command::Logs { node, follow, output } => {
                logs::print(remote, v1::LogsRequest { node, follow }, output).await
            }
            Command::Pause(args) => args.send(remote, Verb::Pause, None).await,
            Command::Resume(args) => args.send(remote, Verb::Resume, None).await,
            Command::Approve { args, node } => args.send(remote, Verb::Approve, node).await,
            Command::Abort { args, reason } => {
                args.send_with(remote, Verb::Abort, None, reason).await
            }
            Command::Rollback(args) => args.send(remote, Verb::Rollback, None).await,
            Command::Retry { args, node } => args.send(remote, Verb::Retry, Some(node)).await,
            Command::Skip { args, node, reason } => {
                args.send_with(remote, Verb::Skip, Some(node), reason).await
            }
            Command::Token(TokenCommand::Create { ttl, uses, host }) => {
                let request =
                    v1::TokenRequest { ttl_seconds: ttl.duration().as_secs(), uses, host };
                say(answer(remote.connect().await?.create_token(request).await)?.token);
                Ok(Exit::Done)
            }
            Command::Token(TokenCommand::Revoke { id }) => {
                let name = id.parse().map(|token| StoredToken::id_of(&token)).unwrap_or(id);
                print_reply(remote.connect().await?.revoke_token(v1::Name { name }).await)
            }
            Command::Ca(command) => command.run(remote).await,
            Command::Pools(command) => command.run(remote).await,
            Command::User(command) => command.run(remote).await,
            Command::Delete { kind, name, change } => delete(remote, kind, name, change).await,
            Command::Hold(args) => mark(mark_request::Verb::Hold, args).await,
            Command::Release { node } => {
                mark(mark_request::Verb::Release, NodeArgs { node, reason: Reason::default() })
                    .await
            }
            Command::WriteOff(args) => mark(mark_request::Verb::WriteOff, args).await,
            Command::Uncordon(args) => mark(mark_request::Verb::Uncordon, args).await,
            Command::TakeOver { cluster: name } => {
                print_reply(remote.connect().await?.take_over(v1::Name { name }).await)
            }
            Command::RedirectAgents { address: name } => {
                print_reply(remote.connect().await?.redirect_agents(v1::Name { name }).await)
            }
        }
    }
}

async fn delete(
    remote: &Remote,
    kind: Deletable,
    name: String,
    change: pools::ChangeArgs,
) -> Result<Exit> {
    let kind = match kind {
        Deletable::Pool => {
            let order = v1::pool_request::Order::Delete(v1::Nothing {});
            return change.send(remote, name, order).await;
        }
        _ if change.dry_run => return Err(Exit::BadInput.because("--dry-run is for a pool")),
        Deletable::Template => delete_request::Kind::Template,
        Deletable::Driver => delete_request::Kind::Driver,
        Deletable::Credential => delete_request::Kind::Credential,
        Deletable::Rollout => delete_request::Kind::Rollout,
        Deletable::Cluster => delete_request::Kind::Cluster,
        Deletable::Host => delete_request::Kind::Host,
    };
    let request = v1::DeleteRequest { kind: kind.into(), name };
    print_reply(remote.connect().await?.delete(request).await)
}

impl RolloutArgs {
    async fn send(self, remote: &Remote, verb: Verb, node: Option<String>) -> Result<Exit> {
        self.send_with(remote, verb, node, Reason::default()).await
    }

    async fn send_with(
        self,
        remote: &Remote,
        verb: Verb,
        node: Option<String>,
        reason: Reason,
    ) -> Result<Exit> {
        let rollout = self.rollout.clone();
        let request =
            v1::RolloutCommand { verb: verb.into(), rollout, node, reason: reason.text() };
        say(answer(remote.connect().await?.steer(request).await)?.message);
        if self.wait {
            watch::follow(remote, &self.rollout, watch::Awaited::NewestRun, Output::default()).await
        } else {
            Ok(Exit::Done)
        }
    }
}

#[cfg(test)]
mod tests;
