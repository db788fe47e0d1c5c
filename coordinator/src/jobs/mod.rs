//! Doing the work that the engine names, and reporting how it goes.

mod agent;
mod gate;
mod local;
mod machine;
mod membership;
mod pod_network;
mod preflight;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use noderoll_engine::job::{Job, Report, Work};
use noderoll_engine::rollout::Turn;
use noderoll_engine::{HostId, RunId, StepId, Wait};
use tokio::sync::mpsc;
use tokio::time::sleep;

pub use local::hook_path as local_hook_path;
pub use preflight::preflight_all;

use crate::cluster::drain::{self, News};
use crate::cluster::node;
use crate::control::Control;
use crate::store::Write;
use crate::wire;

const PAUSE: Duration = Duration::from_secs(1);

/// One job's means. The engine cancels the job at its deadline, if it has not ended by then.
#[derive(Clone)]
struct Worker {
    control: Arc<Control>,
    id: StepId,
    host: HostId,
    /// As it was stored, if the job is its current task.
    turn: Option<Arc<(RunId, Turn)>>,
}

pub async fn run(control: Arc<Control>, Job { id, host, work }: Job, turn: Option<(RunId, Turn)>) {
    let worker = Worker { control, id, host, turn: turn.map(Arc::new) };
    let report = worker
        .control
        .store
        .while_leading(worker.perform(work))
        .await
        .unwrap_or_else(|cause| Report::failed(format!("{cause:#}")));
    worker.report(report);
}

impl Worker {
    async fn perform(&self, work: Work) -> Result<Report> {
        let control = &self.control;
        match work {
            Work::Agent(order, work) => {
                return self.on_agent(&self.id, &order, wire::action(work)).await;
            }
            Work::Errand(host, order, work) => {
                return self.on_agent_of(&host, &self.id, &order, wire::action(work)).await;
            }
            Work::Note => self.leave_note(&self.id).await,
            Work::Recall => self.persist(|| control.square(&self.host)).await,
            Work::Survey => loop {
                control.survey().await;
                sleep(PAUSE).await;
            },
            Work::LocalHook { hook, env, timeout, rerunnable } => {
                if self.turn.is_some() {
                    self.leave_note(&format!("{}.note", self.id).into()).await;
                }
                return self.local_hook(&self.id, &hook, &env, timeout, rerunnable).await;
            }
            Work::Join(order, joining) => return self.join(&order, &joining).await,
            Work::Patch(cluster, patch) => {
                let registered = control.registered(&cluster).await?;
                self.persist(|| async {
                    node::patch(registered.cluster().client()?, &patch).await
                })
                .await;
            }
            Work::Drain(seat, policy) => {
                let registered = control.registered(&seat.cluster).await?;
                let tell = |news: News<'_>| {
                    if let News::Waiting(blockers) = news {
                        self.waiting(Wait::Drain(blockers.into()));
                    }
                };
                drain::run(registered.cluster(), &seat.node, &policy, tell).await?;
            }
            Work::PutBack(seat) => {
                let registered = control.registered(&seat.cluster).await?;
                self.persist(|| async {
                    drain::put_back(registered.cluster().client()?, &seat.node).await
                })
                .await;
            }
            Work::Heartbeat(seat) => {
                let registered = control.registered(&seat.cluster).await?;
                self.persist(|| async {
                    node::next_heartbeat(registered.cluster().client()?, &seat.node).await
                })
                .await;
            }
            Work::Preflight(preflight) => self.preflight(&preflight).await?,
            Work::SaveSettings => self.save_settings().await?,
            Work::Deregister(seat, distribution) => self.deregister(&seat, distribution).await?,
            Work::Gate { gate, cluster, node, env } => {
                self.gate(&gate, &control.registered(&cluster).await?, &node, &env).await?
            }
            Work::Revoke => control.revoke(&self.host).await?,
            Work::Provide(machine) => self.provide(&machine).await?,
            Work::Destroy { or_revoke } => self.destroy(or_revoke).await?,
            Work::Forget => control.strike_off(&self.host).await?,
        }
        Ok(Report::Succeeded)
    }

    /// Tries until it works, showing the last error as what the node waits for.
    async fn persist<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> T {
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(cause) => self.waiting(Wait::For(format!("an end to this: {cause:#}"))),
            }
            sleep(PAUSE).await;
        }
    }

    fn waiting(&self, wait: Wait) {
        self.report(Report::Pending(wait));
    }

    fn report(&self, report: Report) {
        if self.control.reports.lock().insert(self.id.clone(), report.clone()) != Some(report) {
            self.control.wake.notify_one();
        }
    }

    /// Takes back what it last said that it waits for.
    fn under_way(&self) {
        if self.control.reports.lock().remove(&self.id).is_some() {
            self.control.wake.notify_one();
        }
    }

    /// Writes to the host's log, in order, without being waited for.
    fn scribe(&self, part: &str, title: &'static str) -> impl Fn(&str) + Send + Sync + use<> {
        let (remarks, mut written) = mpsc::unbounded_channel();
        let (worker, step) = (self.clone(), format!("{}.{part}", self.id).into());
        tokio::spawn(async move {
            while let Some(text) = written.recv().await {
                worker
                    .log(&step, title, text)
                    .await
                    .unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
            }
        });
        move |text: &str| drop(remarks.send(text.as_bytes().to_vec()))
    }

    async fn log(&self, step: &StepId, title: &str, data: Vec<u8>) -> Result<()> {
        self.control
            .store
            .commit(vec![Write::Log {
                host: self.host.clone(),
                step: step.clone(),
                title: title.to_owned(),
                data,
            }])
            .await
    }
}
