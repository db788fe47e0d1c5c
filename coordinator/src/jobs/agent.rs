//! A step on a host, followed across any number of lost streams.

use anyhow::Result;
use noderoll_engine::job::{Env, Report, StepParams};
use noderoll_engine::{HostId, HumanDuration, StepId, Wait};
use noderoll_proto::UNNEEDED;
use noderoll_proto::v1::outcome::Status;
use noderoll_proto::v1::program::Program;
use noderoll_proto::v1::{Command, Nothing, Outcome, command::Action};
use tokio::sync::mpsc::Receiver;
use tokio::time::{sleep, timeout};

use super::{Executor, JobContext, PAUSE};
use crate::agents::Progress;
use crate::wire;

/// This allows for a round trip and a synced write on a busy host.
const CHECKPOINT_DEADLINE: HumanDuration = HumanDuration::seconds(10);

impl JobContext {
    pub(super) async fn on_agent(
        &self,
        step: &StepId,
        params: &StepParams,
        action: Action,
    ) -> Result<Report> {
        self.on_agent_of(&self.host, step, params, action).await
    }

    /// Records the operation in the host's journal, for a coordinator that is restored from a backup.
    ///
    /// A failure does not hold up the node: without the checkpoint, that coordinator asks a person.
    pub(super) async fn write_checkpoint(&self, step: &StepId) {
        let Some(session) = self.executor.agents.session(&self.host) else { return };
        let params = StepParams {
            lease: None,
            enrollment: session.enrollment,
            timeout: CHECKPOINT_DEADLINE,
            env: Env::new(),
        };
        // The journal has the checkpoint once the step has begun, whatever its outcome.
        let noted = self.on_agent(step, &params, Action::Note(Nothing {}));
        if !matches!(timeout(CHECKPOINT_DEADLINE.duration(), noted).await, Ok(Ok(_))) {
            tracing::warn!("the journal of host {} did not record step {step}", self.host);
        }
        self.clear_wait();
    }

    /// Runs a step on `host`. The output goes to the log of this job's own host.
    pub(super) async fn on_agent_of(
        &self,
        host: &HostId,
        step: &StepId,
        params: &StepParams,
        action: Action,
    ) -> Result<Report> {
        let Executor { agents, store, sealer, .. } = &*self.executor;
        let title = title(&action);
        let is_built_in = matches!(program(&action), Some(Program::BuiltIn(_)));
        if let Some(Program::BuiltIn(call)) = program(&action)
            && let Some(release) = wire::built_in::release(call)
        {
            self.executor.releases.offer(host, release);
        }
        let memo = match self.op.as_deref() {
            Some((run, op)) if op.host == *host => sealer.seal_checkpoint(run, op)?,
            _ => Vec::new(),
        };
        loop {
            if agents.session(host).is_none() {
                self.waiting(Wait::AgentDisconnected);
            }
            let session = agents.next_session(host).await;
            if params.enrollment != session.enrollment {
                return Ok(Report::Unknown("the host's OS was reinstalled meanwhile".into()));
            }
            if *step == self.id {
                self.clear_wait();
            }
            let output_offset = self.retry_forever(|| store.log_length(step.clone())).await;
            let progress = session.command(Command {
                step: step.to_string(),
                epoch: store.epoch,
                lease: params.lease.as_ref().map(ToString::to_string).unwrap_or_default(),
                output_offset,
                timeout_seconds: params.timeout.duration().as_secs(),
                env: params.env.clone(),
                memo: memo.clone(),
                action: Some(action.clone()),
            });
            let followed = self.follow(step, &title, output_offset, progress);
            let Some(Some(outcome)) = session.closed.run_until_cancelled(followed).await else {
                agents.close(host, Some(&session));
                continue;
            };
            return Ok(match outcome.status() {
                Status::Succeeded => Report::Succeeded,
                Status::Failed if is_built_in && outcome.exit_code == Some(UNNEEDED.into()) => {
                    Report::Unneeded
                }
                Status::Failed => {
                    Report::Failed { message: outcome.message, exit_code: outcome.exit_code }
                }
                Status::Reverted => Report::Reverted(outcome.message),
                Status::Unknown => Report::Unknown(outcome.message),
                Status::NotStarted => {
                    let cause = outcome.message;
                    self.waiting(Wait::For(format!("its agent to accept the step: {cause}")));
                    sleep(PAUSE).await;
                    continue;
                }
            });
        }
    }

    async fn follow(
        &self,
        step: &StepId,
        title: &str,
        mut length: u64,
        mut progress: Receiver<Progress>,
    ) -> Option<Outcome> {
        loop {
            match progress.recv().await? {
                Progress::Output(output) if output.offset == length => {
                    length += output.data.len() as u64;
                    self.retry_forever(|| self.log(step, title, output.data.clone())).await;
                }
                Progress::Output(_) => {}
                Progress::Ended(outcome) => return Some(outcome),
            }
        }
    }
}

fn program(action: &Action) -> Option<&Program> {
    let Action::Run(run) = action else { return None };
    run.program.as_ref()?.program.as_ref()
}

fn title(action: &Action) -> String {
    match action {
        Action::Run(_) => match program(action) {
            Some(Program::Hook(name)) => return format!("hook {name}"),
            Some(Program::BuiltIn(call)) => wire::built_in::title(call),
            _ => "script",
        },
        Action::Reboot(_) => "reboot",
        Action::PrepareForCut(_) => "before its power cycle",
        Action::CheckMounts(_) => "its mounts",
        Action::RestartKubelet(_) => "its kubelet",
        Action::KeepChanges(_) => "revert",
        Action::Note(_) => "note",
        Action::Stop(_) => "stop",
        Action::Uninstall(_) => "uninstall",
        Action::Clean(_) => "clean",
        Action::Join(_) => "join",
        Action::Snapshot(_) => "snapshot",
        Action::MoveLeader(_) => "etcd's leadership",
        Action::RemoveMember(_) => "etcd's members",
        Action::Repoint(_) => "repointing",
        Action::UploadCertificates(_) => "certificates",
    }
    .to_owned()
}
