//! `install`: shows what it will do to each node, asks, and does it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{IsTerminal, stderr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use futures::{StreamExt, stream};
use indicatif::{MultiProgress, ProgressBar};
use jiff::Zoned;
use noderoll_engine::install::{self, Intent, KnownHost, Options};
use noderoll_engine::{NodeName, Uid, some_of};
use noderoll_proto::terminal::{confirm, remark, say};
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_proto::{Address, Exit, v1};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use super::client::{Remote, answer};
use super::doctor::Target;
use super::{Output, show};
use crate::install::{AgentProgram, Outcome, Pods, Shared, Visit, sweep};
use crate::kubernetes::cluster_uid;

/// Each visit sends the agent through the API server.
const AT_ONCE: usize = 10;
/// `noderoll serve &` may be the line just before this command.
const STARTUP_PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

type Client = OperatorClient<Channel>;

#[derive(Args)]
pub struct Install {
    #[command(flatten)]
    target: Target,
    /// Any image with a shell that the nodes have or can pull. It runs privileged
    #[arg(long, env = "NODEROLL_IMAGE", default_value = "docker.io/library/busybox:1.37.0")]
    image: String,
    /// The agent's program, once for each architecture. The default is the one beside this program
    #[arg(long, value_name = "FILE")]
    agent: Vec<PathBuf>,
    /// Where hosts reach the coordinators, with commas between them. By default the coordinator is asked
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    advertise: Vec<Address>,
    /// Let the hosts take `run:` steps. If this is left out, enrolled hosts keep their setting
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    allow_scripts: Option<bool>,
    /// Replace an agent that has a higher version
    #[arg(long)]
    allow_downgrade: bool,
    /// Take the nodes that are named from another coordinator
    #[arg(long, requires = "nodes", conflicts_with = "selector")]
    force: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    output: Output,
}

struct Planned<'a> {
    node: NodeName,
    known: Option<KnownHost>,
    program: Option<&'a AgentProgram>,
    intent: Intent,
}

#[derive(Serialize)]
struct Line {
    node: NodeName,
    result: Outcome,
    detail: String,
}

impl Install {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        let programs =
            AgentProgram::read_all(&self.agent).map_err(|cause| Exit::BadInput.because(cause))?;
        let (watched, names) = self.target.open().await?;
        let kube = watched.cluster.client()?;
        let (mut coordinator, cluster) = find_cluster(remote, &cluster_uid(&kube).await?).await?;
        let survey = answer(coordinator.survey_agents(v1::Name { name: cluster.clone() }).await)?;
        let hosts = answer(coordinator.list_hosts(v1::Nothing {}).await)?.hosts;
        let options = Options {
            allow_scripts: self.allow_scripts,
            allow_downgrade: self.allow_downgrade,
            force: self.force,
        };

        let mut bound = bound_hosts(&hosts, &cluster, &survey.programs);
        let mut plan = Vec::new();
        for name in BTreeSet::from_iter(names) {
            let Some(node) = watched.cluster.view().snapshot.nodes.get(&name).cloned() else {
                continue;
            };
            let (known, program) =
                (bound.remove(&name), programs.get(install::architecture(&node)));
            let sha256 = program.map(|program| program.sha256.as_str());
            let intent = install::intent(&node, known.as_ref(), sha256, options);
            plan.push(Planned { node: name, known, program, intent });
        }
        let mut lines: Vec<_> = plan.iter().filter_map(Planned::line_without_a_visit).collect();

        if let Some(first) = plan.iter().find(|planned| planned.intent.needs_a_visit()) {
            let streams = watched.cluster.streaming_client()?;
            let shared = Shared {
                pods: Pods::plan(kube.clone(), streams, &self.image, &first.node).await?,
                coordinator: coordinator.clone(),
                addresses: self.addresses(survey.addresses)?,
                listed: hosts.iter().map(|it| (it.id.as_str().into(), it.connected)).collect(),
                options,
                interrupted: CancellationToken::new(),
            };
            self.show_and_ask(&plan, &shared, &cluster)?;
            let visited = visit_all(&plan, &shared).await;
            warn(shared.pods.remove().await);
            lines.extend(visited?);
            let hosts = answer(coordinator.list_hosts(v1::Nothing {}).await);
            warn(hosts.map(|all| require_bound(&mut lines, &all.hosts, &cluster)));
        }
        warn(sweep(&kube).await);
        if self.target.nodes.is_empty() && self.target.selector.is_none() {
            mention_hosts_with_no_node(&hosts, &survey.programs, &programs);
        }

        lines.sort_by(|one, other| one.node.cmp(&other.node));
        let has = |result| lines.iter().any(|line| line.result == result);
        let exit = match (has(Outcome::Failed), has(Outcome::Skipped)) {
            (true, _) => Exit::Failed,
            (false, true) => Exit::Incomplete,
            (false, false) => Exit::Done,
        };
        let row = |it: &Line| [it.node.to_string(), format!("{:?}", it.result), it.detail.clone()];
        self.output
            .list(lines, |all| show::table(["NODE", "RESULT", "DETAIL"], all.iter().map(row)))?;
        Ok(exit)
    }

    fn addresses(&self, from_coordinator: Vec<String>) -> Result<String> {
        let given: Vec<_> = self.advertise.iter().map(ToString::to_string).collect();
        let addresses = if given.is_empty() { from_coordinator } else { given };
        if addresses.is_empty() {
            return Err(Exit::Refused.because(
                "the coordinator has no route to the nodes, and so cannot tell its own address; give it with --advertise",
            ));
        }
        Ok(addresses.join(","))
    }

    fn show_and_ask(&self, plan: &[Planned<'_>], shared: &Shared, cluster: &str) -> Result<()> {
        let rows = plan.iter().map(|it| [it.node.to_string(), it.intent.to_string()]);
        let programs: BTreeSet<_> = (plan.iter().filter_map(|it| it.program))
            .map(|it| format!("{} (SHA-256 {:.12})", it.path.display(), it.sha256))
            .collect();
        let scripts = match self.allow_scripts {
            Some(true) => "allowed: an operator can run any command as root on these hosts",
            Some(false) => "forbidden",
            None => "forbidden, unless a host allows them already",
        };
        let text = format!(
            "Cluster:      {cluster}\nAgent:        {}\nCoordinator:  {}\nScripts:      {scripts}\n\
             Through:      a privileged pod of {} on each node, in {}\n\n{}\n",
            Vec::from_iter(programs).join(", "),
            shared.addresses,
            self.image,
            shared.pods.place(),
            show::table(["NODE", "WILL"], rows)
        );
        if self.output.is_json() {
            remark(text)
        } else {
            say(text)
        }
        if !self.yes && !confirm("Go ahead?")? {
            return Err(Exit::Refused.because("nothing was changed; answer yes, or pass --yes"));
        }
        Ok(())
    }
}

impl Planned<'_> {
    fn line_without_a_visit(&self) -> Option<Line> {
        let (result, detail) = match (&self.intent, &self.known) {
            (Intent::Skip(obstacle), _) => (Outcome::Skipped, obstacle.to_string()),
            (Intent::Keep, Some(KnownHost { id, version, .. })) => {
                (Outcome::Unchanged, format!("agent {version} is connected, as host {id}"))
            }
            _ => return None,
        };
        Some(Line { node: self.node.clone(), result, detail })
    }
}

/// Returns the coordinator, and its name for the cluster that the caller's kubeconfig leads to.
async fn find_cluster(remote: &Remote, uid: &Uid) -> Result<(Client, String)> {
    let deadline = Instant::now() + STARTUP_PATIENCE;
    loop {
        let is_last_try = Instant::now() > deadline;
        match remote.connect().await {
            Ok(mut client) => {
                let clusters = answer(client.list_clusters(v1::Nothing {}).await)?.clusters;
                match clusters.iter().find(|it| it.uid.as_deref() == Some(uid.as_str())) {
                    Some(v1::ClusterStatus { name, trouble: None, .. }) => {
                        return Ok((client, name.clone()));
                    }
                    Some(v1::ClusterStatus { name, trouble: Some(trouble), .. }) if is_last_try => {
                        return Err(Exit::Refused.because(format!(
                            "the coordinator cannot use cluster {name}: {trouble}"
                        )));
                    }
                    None if is_last_try || clusters.iter().all(|it| it.uid.is_some()) => {
                        return Err(Exit::Refused.because(
                            "your kubeconfig leads to a cluster that the coordinator does not know; \
                             check --context, and see `noderoll get clusters`",
                        ));
                    }
                    _ => {}
                }
            }
            Err(cause) if is_last_try || Exit::of(&cause) == Exit::Refused => return Err(cause),
            Err(_) => {}
        }
        sleep(POLL).await;
    }
}

fn bound_hosts(
    hosts: &[v1::HostStatus],
    cluster: &str,
    programs: &BTreeMap<String, String>,
) -> BTreeMap<NodeName, KnownHost> {
    let bound = |host: &v1::HostStatus| {
        let known = KnownHost {
            id: host.id.as_str().into(),
            connected: host.connected,
            version: host.agent_version.clone(),
            program: programs.get(&host.id).cloned(),
            allow_scripts: host.allow_scripts,
        };
        Some((host.node.as_deref()?.into(), known))
    };
    let is_here =
        |it: &&v1::HostStatus| !it.id.is_empty() && it.cluster.as_deref() == Some(cluster);
    hosts.iter().filter(is_here).filter_map(bound).collect()
}

/// Spare hosts, and those that a rollout has out of their cluster, can take no pod.
fn mention_hosts_with_no_node(
    hosts: &[v1::HostStatus],
    running: &BTreeMap<String, String>,
    programs: &BTreeMap<&str, AgentProgram>,
) {
    let is_current = |id: &String| programs.values().any(|it| running.get(id) == Some(&it.sha256));
    let behind = hosts.iter().filter(|it| it.node.is_none() && it.connected && !is_current(&it.id));
    let names: Vec<_> = behind.map(|host| &host.hostname).collect();
    if !names.is_empty() {
        remark(format!(
            "These hosts have no Node, and keep the agent that they have; install again once they have joined: {}",
            some_of(&names)
        ));
    }
}

/// An agent is of no use to a rollout until the coordinator has matched it with its Node.
fn require_bound(lines: &mut [Line], hosts: &[v1::HostStatus], cluster: &str) {
    let bound = bound_hosts(hosts, cluster, &BTreeMap::new());
    let is_bound_or_gone = |line: &Line| {
        // A rollout may have taken the Node out of the cluster meanwhile.
        bound.contains_key(&line.node)
            || !hosts.iter().any(|it| it.node.as_deref() == Some(line.node.as_str()))
    };
    for line in lines {
        let is_up = !matches!(line.result, Outcome::Failed | Outcome::Skipped);
        if is_up && !is_bound_or_gone(line) {
            line.result = Outcome::Failed;
            line.detail.push_str(", but is not matched with this Node; see `noderoll get hosts`");
        }
    }
}

/// The first signal lets the hosts that are being changed finish. The second does not wait for them.
async fn visit_all(plan: &[Planned<'_>], shared: &Shared) -> Result<Vec<Line>> {
    let mut signals = Vec::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let mut signal = signal(kind)?;
        signals.push(stream::poll_fn(move |context| signal.poll_recv(context)));
    }
    let mut signals = stream::select_all(signals);
    let screen = MultiProgress::new();
    let interrupted = async {
        signals.next().await;
        shared.interrupted.cancel();
        screen.suspend(|| remark("Stopping, once the hosts that are being changed are done."));
        signals.next().await;
    };
    shared.pods.prepare().await?;
    let wanted = plan.iter().filter(|planned| planned.intent.needs_a_visit());
    let wanted: Vec<_> = wanted.filter_map(|planned| Some((planned, planned.program?))).collect();
    let visits =
        wanted.into_iter().map(|(planned, program)| visit(planned, program, shared, &screen));
    tokio::select! {
        lines = stream::iter(visits).buffer_unordered(AT_ONCE).collect() => Ok(lines),
        () = interrupted => Err(anyhow!("interrupted; install again to finish")),
    }
}

async fn visit(
    planned: &Planned<'_>,
    program: &AgentProgram,
    shared: &Shared,
    screen: &MultiProgress,
) -> Line {
    let node = &planned.node;
    let live = screen.add(ProgressBar::new_spinner());
    live.enable_steady_tick(POLL);
    let log = |what: &str| {
        screen.suspend(|| remark(format!("{} {node}: {what}", Zoned::now().strftime("%T"))))
    };
    let progress = |what: &str| {
        if stderr().is_terminal() { live.set_message(format!("{node}: {what}")) } else { log(what) }
    };
    let visit = Visit { shared, node, known: planned.known.as_ref(), program, progress: &progress };
    let (result, detail) = visit.run().await;
    live.finish_and_clear();
    screen.remove(&live);
    log(&format!("{result:?}").to_lowercase());
    Line { node: node.clone(), result, detail }
}

fn warn(result: Result<()>) {
    if let Err(cause) = result {
        remark(format!("warning: {cause:#}"));
    }
}
