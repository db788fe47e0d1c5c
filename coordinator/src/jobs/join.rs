//! Leaving and joining: the cluster's half and the host's half, in order.

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use noderoll_engine::host::Distribution;
use noderoll_engine::job::{Joining, Report, SettingsFrom, StepParams};
use noderoll_engine::kube::NodeRef;
use noderoll_engine::node_patch::HOLDING_TAINT;
use noderoll_engine::spec::Place;
use noderoll_engine::{ClusterName, HostId, HumanDuration, Wait};
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{self, answer::Answer, command::Action, question::About};

use super::{Executor, JobContext};
use crate::distribution::{self, Context, JoinParams, JoinServer, LeaveParams};
use crate::kubernetes::{node, root_message};
use crate::state::Registered;
use crate::store::Write;
use crate::wire;

/// A playbook may visit every host of the cluster.
const JOIN_HOOK_DEADLINE: HumanDuration = HumanDuration::minutes(45);

impl JobContext {
    pub(super) async fn save_settings(&self) -> Result<()> {
        let Executor { artifacts, sealer, store, .. } = &*self.executor;
        let settings = export(&self.executor, &self.host, Recipient::SameHost).await?;
        for artifact in &settings.artifacts {
            artifacts.fetch(&self.host, artifact).await?;
        }
        let sealed = sealer.seal(&self.host, &settings)?;
        store.commit(&[Write::SavedSettings(self.host.clone(), sealed)]).await
    }

    pub(super) async fn deregister(
        &self,
        node_ref: &NodeRef,
        distribution: Distribution,
    ) -> Result<()> {
        let side = ClusterSide::enter(self, &node_ref.cluster).await?;
        let params = &LeaveParams {
            host: self.host.clone(),
            node: node_ref.node.clone(),
            uid: node_ref.uid.clone(),
        };
        let adapter = distribution::of(distribution);
        side.run(|context| async move { adapter.deregister(&context, params).await }).await?;
        self.retry_forever(|| node::delete_daemon_pods(side.registered.cluster(), &node_ref.node))
            .await;
        Ok(())
    }

    pub(super) async fn join(&self, step_params: &StepParams, joining: &Joining) -> Result<Report> {
        let executor = &self.executor;
        let adapter = distribution::of(joining.distribution);
        let side = ClusterSide::enter(self, &joining.cluster).await?;
        let params = &JoinParams {
            join_server: self.join_server(step_params, joining, &side).await?,
            ..join_params(&self.host, joining)
        };
        let invitation =
            side.run(|context| async move { adapter.invite(&context, params).await }).await?;
        let join = v1::Join {
            invitation: Some(invitation),
            ..join_message(executor, &self.host, joining, &side.registered).await?
        };
        let lender =
            if let SettingsFrom::Peer(peer, _) = &joining.settings { peer } else { &self.host };
        let artifacts = join.settings.iter().flat_map(|settings| settings.artifacts.clone());
        executor.artifacts.offer(&self.host, lender, artifacts.collect());
        let mut report = self.on_agent(&self.id, step_params, Action::Join(join)).await?;
        if let Some(custom) = &side.registered.spec.custom
            && custom.run_on == Place::Coordinator
            && report == Report::Succeeded
        {
            let step = format!("{}.hook", self.id).into();
            let mut env = step_params.env.clone();
            env.insert("NODEROLL_HOLDING_TAINT".into(), holding_taint());
            report = self.local_hook(&step, &custom.join, &env, JOIN_HOOK_DEADLINE, false).await?;
            // This makes the agent report what the hook has set up. If it fails, the agent does so
            // within seconds.
            let _ = executor.agents.ask(&self.host, About::Facts(v1::Nothing {})).await;
        }
        if report == Report::Succeeded {
            self.waiting(Wait::For(format!("{} to register the node", joining.distribution)));
            side.run(|context| async move { adapter.register(&context, params).await }).await?;
        }
        Ok(report)
    }

    /// Gets the secret that a new server needs from a running one, as late as possible.
    async fn join_server(
        &self,
        step_params: &StepParams,
        joining: &Joining,
        side: &ClusterSide<'_>,
    ) -> Result<Option<JoinServer>> {
        if !joining.roles.is_server() || joining.distribution == Distribution::Custom {
            return Ok(None);
        }
        let (host, address) = joining.join_server.clone().context(
            "no other server is Ready, with its agent connected, for it to join through",
        )?;
        let agents = &self.executor.agents;
        if joining.distribution != Distribution::Kubeadm {
            let asked = agents
                .ask(&host, About::ServerToken(v1::Nothing {}))
                .await
                .with_context(|| format!("the server at {address} gave no token"))?;
            let Answer::ServerToken(v1::ServerToken { token }) = asked else {
                bail!("the server at {address} gave no token")
            };
            return Ok(Some(JoinServer { address, secret: token }));
        }
        let secret = self.executor.sealer.secret_for(&self.id);
        let cluster_configuration = side
            .run(|context| async move { distribution::cluster_configuration(&context).await })
            .await?;
        let upload = Action::UploadCertificates(v1::UploadCertificates {
            key: secret.clone(),
            cluster_configuration,
        });
        let remote_params = StepParams {
            lease: None,
            enrollment: agents.next_session(&host).await.enrollment,
            ..step_params.clone()
        };
        let step = format!("{}.{host}", self.id).into();
        match self.on_agent_of(&host, &step, &remote_params, upload).await? {
            Report::Failed { message, .. } | Report::Unknown(message) => {
                bail!("the server at {address} could not upload the certificates: {message}")
            }
            _ => Ok(Some(JoinServer { address, secret })),
        }
    }
}

/// Runs the cluster's half of leaving or joining, and sends its output to the host's log.
struct ClusterSide<'a> {
    job: &'a JobContext,
    registered: Registered,
    directory: PathBuf,
    log: Box<dyn Fn(&str) + Send + Sync>,
}

impl<'a> ClusterSide<'a> {
    async fn enter(job: &'a JobContext, name: &ClusterName) -> Result<Self> {
        let log_writer = job.log_writer("cluster", "the coordinator");
        let log = Box::new(move |line: &str| log_writer(&format!("{line}\n")));
        Ok(Self {
            job,
            registered: job.executor.state.registered(name)?,
            directory: job.executor.paths.of_cluster(name),
            log,
        })
    }

    /// Retries `work` for as long as the API is unavailable.
    async fn run<T, F: Future<Output = Result<T>>>(
        &'a self,
        work: impl Fn(Context<'a>) -> F,
    ) -> Result<T> {
        loop {
            let client =
                self.job.retry_forever(|| async { self.registered.cluster().client() }).await;
            let Self { registered, directory, log, .. } = self;
            match work(Context { client, spec: &registered.spec, directory, log }).await {
                Err(cause) if is_transient(&cause) => self.job.waiting(Wait::For(format!(
                    "a failed call to succeed: {cause}: {}",
                    root_message(cause.as_ref())
                ))),
                result => return result,
            }
            tokio::time::sleep(super::PAUSE).await;
        }
    }
}

fn is_transient(error: &anyhow::Error) -> bool {
    match error.chain().find_map(|cause| cause.downcast_ref()) {
        Some(kube::Error::Api(status)) => status.code == 429 || status.code >= 500,
        Some(kube::Error::Service(_) | kube::Error::HyperError(_) | kube::Error::ReadEvents(_)) => {
            true
        }
        _ => false,
    }
}

/// The caller fills in `join_server`.
pub(super) fn join_params(host: &HostId, joining: &Joining) -> JoinParams {
    JoinParams {
        host: host.clone(),
        node: joining.node.clone(),
        address: joining.address.clone(),
        address_changed: joining.new_address.is_some(),
        peer: match &joining.settings {
            SettingsFrom::Peer(_, peer) => Some(peer.clone()),
            _ => None,
        },
        holding_taint: holding_taint(),
        join_server: None,
    }
}

/// The caller fills in `invitation`.
pub(super) async fn join_message(
    executor: &Executor,
    host: &HostId,
    joining: &Joining,
    registered: &Registered,
) -> Result<v1::Join> {
    let distribution = wire::distribution(joining.distribution).into();
    let settings = match &joining.settings {
        _ if joining.distribution == Distribution::Custom => None,
        SettingsFrom::Itself => None,
        SettingsFrom::Saved => {
            let sealed = executor.store.saved_settings(host.clone()).await?;
            Some(executor.sealer.unseal(host, sealed.context("its settings were not saved")?)?)
        }
        SettingsFrom::Peer(peer, name) => {
            let recipient =
                if joining.roles.is_server() { Recipient::Server } else { Recipient::Peer };
            let exported = export(executor, peer, recipient).await;
            Some(exported.with_context(|| format!("cannot copy the settings of {name}"))?)
        }
        SettingsFrom::Nowhere => Some(v1::Settings { distribution, ..Default::default() }),
    };
    let view = registered.cluster().view();
    let newest = view.snapshot.nodes.values().max_by_key(|node| node.minor_version());
    Ok(v1::Join {
        distribution,
        cluster_version: newest.map(|node| node.kubelet_version.clone()).unwrap_or_default(),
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

async fn export(executor: &Executor, host: &HostId, recipient: Recipient) -> Result<v1::Settings> {
    let about = About::Settings(v1::ExportSettings { recipient: recipient.into() });
    match executor.agents.ask(host, about).await? {
        Answer::Settings(settings) => Ok(settings),
        _ => bail!("its agent gave no settings"),
    }
}

fn holding_taint() -> String {
    format!("{HOLDING_TAINT}:NoSchedule")
}
