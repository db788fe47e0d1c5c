//! Does the work that the engine asks for, and reports how it goes.
//!
//! A job decides nothing. It may be cancelled at any await, and started again by this coordinator
//! or the next, so each is safe to repeat.

mod agent;
mod facts;
mod gate;
mod gate_request;
mod heartbeat;
mod hook;
mod join;
mod machine;
mod pod_network;
mod power;
mod preflight;
mod probe;
mod resync;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use noderoll_engine::job::{Job, Report, Reports, Work};
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::{ClusterName, HostId, RunId, StepId, Wait};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::agents::{AgentSessions, ArtifactCache, ReleaseCache, Session};
use crate::kubernetes::drain::{self, DrainEvent};
use crate::kubernetes::node;
use crate::paths::Paths;
use crate::pki::Authority;
use crate::sealing::Sealer;
use crate::state::State;
use crate::store::{Store, Write};
use crate::wire;

const PAUSE: Duration = Duration::from_secs(1);

/// All that jobs can reach. It has no way to the reconciler, or to the operator's commands.
pub struct Executor {
    pub store: Store,
    pub state: State,
    pub agents: Arc<AgentSessions>,
    pub artifacts: ArtifactCache,
    pub releases: ReleaseCache,
    pub sealer: Sealer,
    pub paths: Paths,
    /// A new machine reaches the coordinator at these addresses, and pins this CA.
    pub addresses: Vec<String>,
    pub authority: Authority,
    /// The latest report of each job, which the engine reads at its next pass.
    pub reports: Mutex<Reports>,
    pub readings: power::Readings,
}

/// One running job. The engine cancels it at its deadline, so its own waits need none.
#[derive(Clone)]
struct JobContext {
    executor: Arc<Executor>,
    id: StepId,
    host: HostId,
    /// The operation as it was stored, if this job is its current task.
    op: Option<Arc<(RunId, NodeOperation)>>,
}

impl Executor {
    pub async fn run(
        self: Arc<Self>,
        Job { id, host, work }: Job,
        op: Option<(RunId, NodeOperation)>,
    ) {
        let job = JobContext { executor: self, id, host, op: op.map(Arc::new) };
        let result = job.executor.store.while_leading(job.perform(work)).await;
        job.report(result.unwrap_or_else(|cause| Report::failed(format!("{cause:#}"))));
    }

    /// Closes the session. The host then counts as disconnected, unless it has opened a newer one.
    pub async fn detach(&self, host: &HostId, session: &Arc<Session>) {
        let mut cache = self.state.lock().await;
        self.agents.close(host, Some(session));
        if let Some(known) = cache.infra.hosts.get_mut(host) {
            known.connected = self.agents.session(host).is_some();
        }
        self.state.wake.for_a_pass();
    }
}

impl JobContext {
    async fn perform(&self, work: Work) -> Result<Report> {
        let executor = &self.executor;
        match work {
            Work::Agent(params, work) => {
                return self.on_agent(&self.id, &params, wire::action(work)).await;
            }
            Work::OnPeer(host, params, work) => {
                return self.on_agent_of(&host, &self.id, &params, wire::action(work)).await;
            }
            Work::WriteJournal => self.write_checkpoint(&self.id).await,
            Work::ReadJournal => self.retry_forever(|| executor.resync(&self.host)).await,
            Work::RefreshFacts => executor.refresh_for_plan().await,
            Work::Probe => loop {
                executor.probe(&executor.state.clusters()).await;
                sleep(PAUSE).await;
            },
            Work::LocalHook { hook, env, timeout, rerunnable } => {
                if self.op.is_some() {
                    self.write_checkpoint(&format!("{}.note", self.id).into()).await;
                }
                return self.local_hook(&self.id, &hook, &env, timeout, rerunnable).await;
            }
            Work::Join(params, joining) => return self.join(&params, &joining).await,
            Work::Patch(cluster, patch) => {
                self.call_api(&cluster, |api| node::patch(api, &patch)).await?
            }
            Work::Drain(node_ref, policy) => {
                let registered = executor.state.registered(&node_ref.cluster)?;
                let on_event = |event: DrainEvent<'_>| {
                    if let DrainEvent::Waiting(blockers) = event {
                        self.waiting(Wait::Drain(blockers.into()));
                    }
                };
                drain::run(registered.cluster(), &node_ref.node, &policy, on_event).await?;
            }
            Work::RestoreReplicas(node_ref) => {
                self.call_api(&node_ref.cluster, |api| drain::restore_replicas(api, &node_ref.node))
                    .await?
            }
            Work::Heartbeat(node_ref) => self.heartbeat(&node_ref).await?,
            Work::Preflight(preflight) => self.preflight(&preflight).await?,
            Work::SaveSettings => self.save_settings().await?,
            Work::Deregister(node_ref, distribution) => {
                self.deregister(&node_ref, distribution).await?
            }
            Work::Gate { gate, cluster, node, env } => {
                self.gate(&gate, &executor.state.registered(&cluster)?, &node, &env).await?
            }
            Work::Power(switch, action) => {
                return Ok(Report::Power(self.power(&switch, action).await));
            }
            Work::DeletePod(cluster, pod, uid) => {
                self.call_api(&cluster, |api| node::delete_pod(api, &pod, &uid)).await?
            }
            Work::Revoke => {
                let mut cache = executor.state.lock().await;
                executor.revoke_host(&mut cache, &self.host, &Default::default()).await?
            }
            Work::Provision(machine) => self.provision(&machine).await?,
            Work::DeleteMachine { or_revoke } => self.destroy(or_revoke).await?,
            Work::DeleteMachineRecord => self.delete_machine_record().await?,
        }
        Ok(Report::Succeeded)
    }

    /// Repeats a call to a cluster's API until it works.
    async fn call_api<F: Future<Output = Result<()>>>(
        &self,
        cluster: &ClusterName,
        call: impl Fn(kube::Client) -> F,
    ) -> Result<()> {
        let registered = self.executor.state.registered(cluster)?;
        self.retry_forever(|| async { call(registered.cluster().client()?).await }).await;
        Ok(())
    }

    /// Tries until it works, showing the last error as what the node waits for.
    async fn retry_forever<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> T {
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(cause) => {
                    self.waiting(Wait::For(format!("a failed call to succeed: {cause:#}")))
                }
            }
            sleep(PAUSE).await;
        }
    }

    fn waiting(&self, wait: Wait) {
        self.report(Report::Pending(wait));
    }

    fn report(&self, report: Report) {
        let (wake, has_ended) = (&self.executor.state.wake, !matches!(report, Report::Pending(_)));
        let earlier = self.executor.reports.lock().insert(self.id.clone(), report.clone());
        if has_ended {
            wake.for_host(&self.host);
        } else if earlier != Some(report) {
            wake.for_a_pass();
        }
    }

    fn clear_wait(&self) {
        if self.executor.reports.lock().remove(&self.id).is_some() {
            self.executor.state.wake.for_a_pass();
        }
    }

    /// Returns a function that appends to the host's log, in order and without blocking.
    fn log_writer(&self, part: &str, title: &'static str) -> impl Fn(&str) + Send + Sync + use<> {
        let (remarks, mut written) = mpsc::unbounded_channel();
        let job = self.clone();
        let step = format!("{}.{part}", self.id).into();
        tokio::spawn(async move {
            while let Some(text) = written.recv().await {
                if let Err(cause) = job.log(&step, title, text).await {
                    tracing::warn!("{cause:#}");
                }
            }
        });
        move |text: &str| drop(remarks.send(text.as_bytes().to_vec()))
    }

    async fn log(&self, step: &StepId, title: &str, data: Vec<u8>) -> Result<()> {
        let entry =
            Write::Log { host: self.host.clone(), step: step.clone(), title: title.into(), data };
        self.executor.store.commit(&[entry]).await
    }
}
