//! Leaving and joining: the cluster's half and the host's half, in order.

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use noderoll_engine::host::Distribution;
use noderoll_engine::imprint::HOLDING_TAINT;
use noderoll_engine::job::{Joining, Order, Report, SettingsFrom};
use noderoll_engine::rollout::Seat;
use noderoll_engine::spec::Place;
use noderoll_engine::{ClusterName, HostId, Span, Wait};
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{self, answer::Answer, command::Action, question::About};

use super::Worker;
use crate::cluster::{node, plainly};
use crate::control::{Control, Registered};
use crate::membership::{self, Arrival, Context, Departure, Sponsor};
use crate::store::Write;
use crate::wire;

/// A playbook may visit every host of the cluster.
const JOIN_HOOK_DEADLINE: Span = Span::minutes(45);

impl Worker {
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
            sponsor: self.sponsor(order, joining, &inside).await?,
            ..arrival(&self.host, joining)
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
        let mut report = self.on_agent(&self.id, order, Action::Join(join)).await?;
        let custom = inside
            .registered
            .spec
            .custom
            .as_ref()
            .filter(|custom| custom.run_on == Place::Coordinator);
        if let Some(custom) = custom.filter(|_| report == Report::Succeeded) {
            let (step, mut env) = (format!("{}.hook", self.id).into(), order.env.clone());
            env.insert("NODEROLL_HOLDING_TAINT".into(), holding_taint());
            report = self.local_hook(&step, &custom.join, &env, JOIN_HOOK_DEADLINE, false).await?;
            // Its agent tells of what the hook has set up ahead of its answer, or else within seconds.
            let _ = control.hub.ask(&self.host, About::Facts(v1::Nothing {})).await;
        }
        if report == Report::Succeeded {
            self.waiting(Wait::For(format!("{} to take it in", joining.distribution)));
            inside
                .run(|context| async move { membership.register(&context, arrival).await })
                .await?;
        }
        Ok(report)
    }

    /// Gets from a running server, at the last moment, what lets another in.
    async fn sponsor(
        &self,
        order: &Order,
        joining: &Joining,
        inside: &InCluster<'_>,
    ) -> Result<Option<Sponsor>> {
        if !joining.roles.is_server() || joining.distribution == Distribution::Custom {
            return Ok(None);
        }
        let (host, address) = joining
            .sponsor
            .clone()
            .context("no other server is Ready, with its agent connected, to let it in")?;
        let hub = &self.control.hub;
        if joining.distribution != Distribution::Kubeadm {
            let asked = hub
                .ask(&host, About::ServerToken(v1::Nothing {}))
                .await
                .with_context(|| format!("the server at {address} gave no token"))?;
            let Answer::ServerToken(v1::ServerToken { token }) = asked else {
                bail!("the server at {address} gave no token")
            };
            return Ok(Some(Sponsor { address, secret: token }));
        }
        let secret = self.control.vault.secret_for(&self.id);
        let cluster_configuration = inside
            .run(|context| async move { membership::cluster_configuration(&context).await })
            .await?;
        let upload = Action::UploadCertificates(v1::UploadCertificates {
            key: secret.clone(),
            cluster_configuration,
        });
        let errand = Order {
            lease: None,
            enrolment: hub.next_session(&host).await.enrolment,
            ..order.clone()
        };
        match self
            .on_agent_of(&host, &format!("{}.{host}", self.id).into(), &errand, upload)
            .await?
        {
            Report::Failed { message, .. } | Report::Unknown(message) => {
                bail!("the server at {address} could not upload the certificates: {message}")
            }
            _ => Ok(Some(Sponsor { address, secret })),
        }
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
        let scribe = worker.scribe("cluster", "the coordinator");
        let log = Box::new(move |line: &str| scribe(&format!("{line}\n")));
        Ok(Self {
            worker,
            registered: worker.control.registered(name).await?,
            directory: worker.control.paths.of_cluster(name),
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
        Some(kube::Error::Service(_) | kube::Error::HyperError(_) | kube::Error::ReadEvents(_)) => {
            true
        }
        _ => false,
    }
}

/// All but the sponsor.
pub(super) fn arrival(host: &HostId, joining: &Joining) -> Arrival {
    Arrival {
        host: host.clone(),
        node: joining.node.clone(),
        address: joining.address.clone(),
        address_changed: joining.new_address.is_some(),
        peer: if let SettingsFrom::Peer(_, peer) = &joining.settings {
            Some(peer.clone())
        } else {
            None
        },
        holding_taint: holding_taint(),
        sponsor: None,
    }
}

/// All but the invitation.
pub(super) async fn join_message(
    control: &Control,
    host: &HostId,
    joining: &Joining,
    registered: &Registered,
) -> Result<v1::Join> {
    let distribution = wire::distribution(joining.distribution).into();
    let settings = match &joining.settings {
        _ if joining.distribution == Distribution::Custom => None,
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
            export(
                control,
                peer,
                if joining.roles.is_server() { Recipient::Server } else { Recipient::Peer },
            )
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
        server: joining.roles.is_server(),
        moving: joining.moving,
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
