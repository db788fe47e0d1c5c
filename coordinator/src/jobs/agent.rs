//! A step on a host, followed across any number of lost streams.

use anyhow::Result;
use noderoll_engine::job::{Env, Order, Report};
use noderoll_engine::{HostId, Span, StepId, Wait};
use noderoll_proto::v1::outcome::Status;
use noderoll_proto::v1::program::Program;
use noderoll_proto::v1::{Command, Nothing, Outcome, command::Action};
use tokio::sync::mpsc::Receiver;
use tokio::time::{sleep, timeout};

use super::{PAUSE, Worker};
use crate::hub::Progress;

/// A round trip and a synced write, on a host that may be busy.
const NOTE_DEADLINE: Span = Span::seconds(10);

impl Worker {
    pub(super) async fn on_agent(
        &self,
        step: &StepId,
        order: &Order,
        action: Action,
    ) -> Result<Report> {
        self.on_agent_of(&self.host, step, order, action).await
    }

    /// Tells the host's journal where its turn stands, for a coordinator that is restored from a backup.
    ///
    /// Without the note, that coordinator knows less and asks a person. So no node is held up for it.
    pub(super) async fn leave_note(&self, step: &StepId) {
        let Some(session) = self.control.hub.session(&self.host) else { return };
        let order = Order {
            lease: None,
            enrolment: session.enrolment,
            timeout: NOTE_DEADLINE,
            env: Env::new(),
        };
        // The journal has the note once the step has begun, whatever its outcome.
        let noted = self.on_agent(step, &order, Action::Note(Nothing {}));
        if !matches!(timeout(NOTE_DEADLINE.duration(), noted).await, Ok(Ok(_))) {
            tracing::warn!(
                "the journal of host {} did not take the note of step {step}",
                self.host
            );
        }
        self.under_way();
    }

    /// The output goes to the log of this job's host, whichever runs the step.
    pub(super) async fn on_agent_of(
        &self,
        host: &HostId,
        step: &StepId,
        order: &Order,
        action: Action,
    ) -> Result<Report> {
        let (hub, title) = (&self.control.hub, title(&action));
        let own_turn = self.turn.as_deref().filter(|(_, turn)| turn.host == *host);
        let memo =
            own_turn.map_or(Ok(Vec::new()), |(run, turn)| self.control.vault.memo(run, turn))?;
        loop {
            if hub.session(host).is_none() {
                self.waiting(Wait::AgentAway);
            }
            let session = hub.next_session(host).await;
            if order.enrolment != session.enrolment {
                return Ok(Report::Unknown("the host's OS was reinstalled meanwhile".into()));
            }
            if *step == self.id {
                self.under_way();
            }
            let output_offset = self.persist(|| self.control.store.log_length(step.clone())).await;
            let progress = session.command(Command {
                step: step.to_string(),
                epoch: self.control.store.epoch,
                lease: order.lease.as_ref().map(ToString::to_string).unwrap_or_default(),
                output_offset,
                timeout_seconds: order.timeout.duration().as_secs(),
                env: order.env.clone(),
                memo: memo.clone(),
                action: Some(action.clone()),
            });
            let Some(Some(outcome)) = session
                .closed
                .run_until_cancelled(self.follow(step, &title, output_offset, progress))
                .await
            else {
                hub.close(host, Some(&session));
                continue;
            };
            return Ok(match outcome.status() {
                Status::Succeeded => Report::Succeeded,
                Status::Failed => {
                    Report::Failed { message: outcome.message, exit_code: outcome.exit_code }
                }
                Status::Reverted => Report::Reverted(outcome.message),
                Status::Unknown => Report::Unknown(outcome.message),
                Status::NotStarted => {
                    self.waiting(Wait::For(format!(
                        "its agent to take the step: {}",
                        outcome.message
                    )));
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
                    self.persist(|| self.log(step, title, output.data.clone())).await;
                }
                Progress::Output(_) => {}
                Progress::Ended(outcome) => return Some(outcome),
            }
        }
    }
}

fn title(action: &Action) -> String {
    match action {
        Action::Run(run) => match run.program.as_ref().and_then(|program| program.program.as_ref())
        {
            Some(Program::Hook(name)) => return format!("hook {name}"),
            _ => "script",
        },
        Action::Reboot(_) => "reboot",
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
