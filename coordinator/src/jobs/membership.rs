//! Leaving and joining: the cluster's half and the host's half, in order.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use futures::StreamExt;
use noderoll_engine::checks::{Finding, Severity};
use noderoll_engine::host::Distribution;
use noderoll_engine::imprint::HOLDING_TAINT;
use noderoll_engine::job::{Joining, Order, Preflight, Report, SettingsFrom};
use noderoll_engine::rollout::Seat;
use noderoll_engine::{ClusterName, HostId, NodeName, Wait, plan};
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{self, answer::Answer, command::Action, question::About};
use tokio::sync::mpsc;

use super::Worker;
use crate::cluster::{node, plainly};
use crate::control::{Control, Registered};
use crate::membership::{self, Arrival, Context, Departure};
use crate::store::Write;
use crate::wire;

type Clusters = BTreeMap<ClusterName, Registered>;

impl Worker {
    pub(super) async fn preflight(&self, preflight: &Preflight) -> Result<()> {
        let mut clusters = Clusters::new();
        for name in preflight
            .leave
            .iter()
            .map(|(cluster, ..)| cluster)
            .chain(preflight.join.iter().map(|join| &join.cluster))
        {
            let registered = self.control.registered(name).await?;
            self.persist(|| async { registered.cluster().client() }).await;
            clusters.insert(name.clone(), registered);
        }
        let findings = preflight_all(
            &self.control,
            &clusters,
            &[(self.host.clone(), "it".into(), preflight.clone())],
            1,
        )
        .await;
        match findings.into_iter().find(|finding| finding.severity == Severity::Blocker) {
            Some(finding) => bail!(finding.message),
            None => Ok(()),
        }
    }

    pub(super) async fn save_settings(&self) -> Result<()> {
        let Control { hub, vault, store, .. } = &*self.control;
        let settings = export(&self.control, &self.host, Recipient::SameHost).await?;
        for artifact in &settings.artifacts {
            vault.fetch(hub, &self.host, artifact).await?;
        }
        store
            .commit(vec![Write::SavedSettings(
                self.host.clone(),
                vault.seal(&self.host, &settings)?,
            )])
            .await
    }

    pub(super) async fn deregister(&self, seat: &Seat, distribution: Distribution) -> Result<()> {
        let inside = InCluster::enter(self, &seat.cluster).await?;
        let departure =
            &Departure { host: self.host.clone(), node: seat.node.clone(), uid: seat.uid.clone() };
        inside
            .run(|context| async move {
                membership::of(distribution).deregister(&context, departure).await
            })
            .await?;
        self.persist(|| node::forget_daemons(inside.registered.cluster(), &seat.node)).await;
        Ok(())
    }

    pub(super) async fn join(&self, order: &Order, joining: &Joining) -> Result<Report> {
        let (control, membership) = (&self.control, membership::of(joining.distribution));
        let inside = InCluster::enter(self, &joining.cluster).await?;
        let arrival = &Arrival {
            host: self.host.clone(),
            node: joining.node.clone(),
            address: joining.address.clone(),
            address_changed: joining.new_address.is_some(),
            peer: if let SettingsFrom::Peer(_, peer) = &joining.settings {
                Some(peer.clone())
            } else {
                None
            },
            holding_taint: holding_taint(),
        };
        let invitation =
            inside.run(|context| async move { membership.invite(&context, arrival).await }).await?;
        let join = v1::Join {
            invitation: Some(invitation),
            ..join_message(control, &self.host, joining, &inside.registered).await?
        };
        let lender =
            if let SettingsFrom::Peer(peer, _) = &joining.settings { peer } else { &self.host };
        control.vault.offer(
            &self.host,
            lender,
            join.settings.iter().flat_map(|settings| settings.artifacts.clone()).collect(),
        );
        let report = self.on_agent(&self.id, order, Action::Join(join)).await?;
        if report == Report::Succeeded {
            self.waiting(Wait::For(format!("{} to take it in", joining.distribution)));
            inside
                .run(|context| async move { membership.register(&context, arrival).await })
                .await?;
        }
        Ok(report)
    }
}

/// Where the cluster's half runs. Its remarks go to the host's log.
struct InCluster<'a> {
    worker: &'a Worker,
    registered: Registered,
    directory: PathBuf,
    log: Box<dyn Fn(&str) + Send + Sync>,
}

impl<'a> InCluster<'a> {
    async fn enter(worker: &'a Worker, name: &ClusterName) -> Result<Self> {
        let (remarks, mut written) = mpsc::unbounded_channel();
        let (scribe, step) = (worker.clone(), format!("{}.cluster", worker.id).into());
        tokio::spawn(async move {
            while let Some(line) = written.recv().await {
                scribe
                    .log(&step, "the coordinator", line)
                    .await
                    .unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
            }
        });
        let log = Box::new(move |line: &str| drop(remarks.send(format!("{line}\n").into_bytes())));
        Ok(Self {
            worker,
            registered: worker.control.registered(name).await?,
            directory: directory(&worker.control, name),
            log,
        })
    }

    /// An API that is away is waited for.
    async fn run<T, F: Future<Output = Result<T>>>(
        &'a self,
        work: impl Fn(Context<'a>) -> F,
    ) -> Result<T> {
        loop {
            let client = self.worker.persist(|| async { self.registered.cluster().client() }).await;
            match work(Context {
                client,
                spec: &self.registered.spec,
                directory: &self.directory,
                log: &self.log,
            })
            .await
            {
                Err(cause) if is_passing(&cause) => self.worker.waiting(Wait::For(format!(
                    "an end to this: {cause}: {}",
                    plainly(cause.as_ref())
                ))),
                result => return result,
            }
            tokio::time::sleep(super::PAUSE).await;
        }
    }
}

fn is_passing(error: &anyhow::Error) -> bool {
    match error.chain().find_map(|cause| cause.downcast_ref()) {
        Some(kube::Error::Api(status)) => status.code == 429 || status.code >= 500,
        Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => true,
        _ => false,
    }
}

/// Asks each cluster once, and then each host, whether leaving and joining would work. It changes nothing.
pub async fn preflight_all(
    control: &Control,
    clusters: &Clusters,
    hosts: &[(HostId, NodeName, Preflight)],
    at_once: usize,
) -> Vec<Finding> {
    let mut ways = Vec::new();
    for (_, _, Preflight { leave, join, .. }) in hosts {
        let leave = leave.iter().map(|(cluster, distribution, _)| (cluster, *distribution));
        let new: Vec<_> =
            leave.chain(join.iter().map(|join| (&join.cluster, join.distribution))).collect();
        new.into_iter().for_each(|way| {
            if !ways.contains(&way) {
                ways.push(way)
            }
        });
    }
    let mut doors = BTreeMap::new();
    for (name, distribution) in ways {
        let checked = async {
            let registered = clusters.get(name).context("it is not registered")?;
            let context = Context {
                client: registered.cluster().client()?,
                spec: &registered.spec,
                directory: &directory(control, name),
                log: &|_| {},
            };
            membership::of(distribution).check(&context).await?;
            membership::of(distribution).door(&context).await
        };
        match checked.await {
            Ok(door) => doors.extend(door.map(|door| (name.clone(), door))),
            Err(cause) => {
                return vec![plan::refusal(
                    "membership",
                    name,
                    format!("hosts cannot leave or join cluster {name}: {cause:#}"),
                    "mend that, and plan again",
                )];
            }
        }
    }
    let asked: Vec<_> = hosts
        .iter()
        .map(|(host, node, preflight)| ask_host(control, clusters, &doors, host, node, preflight))
        .collect();
    futures::stream::iter(asked).buffered(at_once).concat().await
}

async fn ask_host(
    control: &Control,
    clusters: &Clusters,
    doors: &BTreeMap<ClusterName, String>,
    host: &HostId,
    node: &NodeName,
    preflight: &Preflight,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut note = |check: &str, answer: Result<Answer>, a_step_may_mend_it: bool| {
        findings.extend(answer.err().map(|cause| match a_step_may_mend_it {
            true => plan::warning(
                check,
                node,
                format!("{node} could not {check} now: {cause:#}"),
                "make sure that a step mends that",
            ),
            false => plan::refusal(
                check,
                node,
                format!("{node} cannot {check}: {cause:#}"),
                "mend that on the host",
            ),
        }));
    };
    if let Some((_, _, uninstalling)) = preflight.leave.clone() {
        note(
            "leave",
            control.hub.ask(host, About::CanUninstall(wire::uninstall(uninstalling))).await,
            false,
        );
    }
    if let Some((joining, registered)) =
        preflight.join.as_ref().and_then(|joining| Some((joining, clusters.get(&joining.cluster)?)))
    {
        let asked = async {
            control
                .hub
                .ask(host, About::CanJoin(join_message(control, host, joining, registered).await?))
                .await
        };
        note(
            "join",
            asked.await,
            preflight.steps_come_first && joining.settings != SettingsFrom::Itself,
        );
        // A host that is there already has its own way in, which may be a proxy.
        if let Some(door) =
            doors.get(&joining.cluster).filter(|_| joining.settings != SettingsFrom::Itself)
        {
            note(
                "join",
                control.hub.ask(host, About::Reach(door.clone())).await,
                preflight.steps_come_first && joining.new_address.is_some(),
            );
        }
    }
    findings
}

/// All but the invitation.
async fn join_message(
    control: &Control,
    host: &HostId,
    joining: &Joining,
    registered: &Registered,
) -> Result<v1::Join> {
    let distribution = wire::distribution(joining.distribution).into();
    let settings = match &joining.settings {
        SettingsFrom::Itself => None,
        SettingsFrom::Saved => Some(
            control.vault.unseal(
                host,
                control
                    .store
                    .saved_settings(host.clone())
                    .await?
                    .context("its settings were not saved")?,
            )?,
        ),
        SettingsFrom::Peer(peer, name) => Some(
            export(control, peer, Recipient::Peer)
                .await
                .with_context(|| format!("cannot borrow the settings of {name}"))?,
        ),
        SettingsFrom::Nowhere => Some(v1::Settings { distribution, ..Default::default() }),
    };
    let versions = registered
        .cluster()
        .view()
        .snapshot
        .nodes
        .values()
        .max_by_key(|node| node.minor_version())
        .map(|node| node.kubelet_version.clone());
    Ok(v1::Join {
        distribution,
        cluster_version: versions.unwrap_or_default(),
        node_name: joining.node.to_string(),
        address: joining.new_address.map(String::from).unwrap_or_default(),
        holding_taint: holding_taint(),
        extra_args: registered.spec.join.extra_args.clone(),
        settings,
        invitation: None,
    })
}

async fn export(control: &Control, host: &HostId, recipient: Recipient) -> Result<v1::Settings> {
    match control
        .hub
        .ask(host, About::Settings(v1::ExportSettings { recipient: recipient.into() }))
        .await?
    {
        Answer::Settings(settings) => Ok(settings),
        _ => bail!("its agent gave no settings"),
    }
}

fn holding_taint() -> String {
    format!("{HOLDING_TAINT}:NoSchedule")
}

fn directory(control: &Control, cluster: &ClusterName) -> PathBuf {
    control.paths.data.join("clusters").join(cluster.as_str())
}
