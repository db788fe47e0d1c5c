//! Running each step once, however often the coordinator sends it.
//!
//! A step is written to the journal before it begins, and runs in a task of its own, so it outlasts the session that
//! started it. When it is sent again, the caller gets the outcome of the first run.

mod program;
pub mod reboot;
pub mod revert;
pub mod shutdown;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::stop::Elsewhere;
use noderoll_proto::v1::{self, command::Action};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use self::program::{Launch, Program};
use self::revert::Reverts;
use crate::connection::Connection;
use crate::distribution::{self, etcd_member, kubeadm, leave};
use crate::host::writeback;
use crate::journal::{Entry, StepOutcome};

/// Holds `None` while the step runs.
pub type OutcomeReceiver = watch::Receiver<Option<StepOutcome>>;

pub struct Steps {
    pub reverts: Reverts,
    connection: Arc<Connection>,
    running: Mutex<HashMap<String, OutcomeReceiver>>,
    /// A retry must not clean or join while an earlier attempt still does.
    exclusive: tokio::sync::Mutex<()>,
}

impl Steps {
    pub fn load(connection: Arc<Connection>) -> Result<Self> {
        let reverts = Reverts::load()?;
        Ok(Self { reverts, connection, running: Mutex::default(), exclusive: ().into() })
    }

    pub fn is_idle(&self) -> bool {
        self.running.lock().is_empty()
    }

    /// Finds a step that is running, or whose outcome is in the journal.
    pub fn find(&self, entry: &Entry) -> Result<Option<OutcomeReceiver>> {
        let running = self.running.lock().get(&entry.step).cloned();
        let recorded = entry.record()?.and_then(|record| record.outcome);
        Ok(running.or(recorded.map(|outcome| watch::channel(Some(outcome)).1)))
    }

    /// Starts the step, unless it is running or has ended.
    pub fn start(self: &Arc<Self>, entry: Entry, command: v1::Command) -> Result<OutcomeReceiver> {
        if let Some(receiver) = self.find(&entry)? {
            return Ok(receiver);
        }
        let first_boot_id = entry.begin(&command.memo)?.boot_id;
        let (sender, receiver) = watch::channel(None);
        self.running.lock().insert(entry.step.clone(), receiver.clone());
        let steps = Arc::clone(self);
        tokio::spawn(async move {
            let rollout = command.env.get("NODEROLL_ROLLOUT");
            tracing::info!(rollout, step = entry.step, "step {} begins", entry.step);
            let result = steps.perform(&entry, &command, &first_boot_id).await;
            let outcome = result.unwrap_or_else(|cause| StepOutcome::failed(format!("{cause:#}")));
            tracing::info!(rollout, step = entry.step, "step {} ends: {outcome}", entry.step);
            entry.end(outcome.clone()).unwrap_or_else(|cause| tracing::error!("{cause:#}"));
            steps.running.lock().remove(&entry.step);
            if matches!(&command.action, Some(Action::Run(run)) if run.revert.is_some()) {
                // An open stream may survive a change that blocks new ones, so only a new session reports the outcome.
                steps.connection.reconnect();
            } else {
                sender.send_replace(Some(outcome));
            }
            // A receiver takes a closed channel for a lost step, so the channel stays open until the last is dropped.
            sender.closed().await;
        });
        Ok(receiver)
    }

    async fn perform(
        &self,
        entry: &Entry,
        command: &v1::Command,
        first_boot_id: &str,
    ) -> Result<StepOutcome> {
        let limit = Duration::from_secs(command.timeout_seconds);
        let log = &entry.log();
        let launch = |program: Program| Launch {
            entry: entry.clone(),
            env: program.environment(&command.env),
            program,
            timeout: limit,
            rerunnable: false,
            is_probe: false,
        };
        match command.action.as_ref().context("this agent does not know that step; upgrade it")? {
            Action::Run(run) => {
                let allow_scripts = self.connection.allows_scripts();
                let program = Program::permitted(run.program.as_ref(), allow_scripts)?;
                if let Some(revert) = &run.revert {
                    let within = Duration::from_secs(revert.unless_reconnected_within_seconds);
                    let undo = Program::permitted(revert.program.as_ref(), allow_scripts)?;
                    self.reverts.arm(command, undo, within)?;
                }
                let (rerunnable, is_probe) = (run.rerunnable, run.probe);
                let outcome = Launch { rerunnable, is_probe, ..launch(program) }.run().await?;
                if run.revert.as_ref().is_some_and(|revert| revert.on_failure)
                    && let StepOutcome::Failed { message, .. } | StepOutcome::Unknown(message) =
                        &outcome
                {
                    self.reverts.set_off(message)?;
                }
                return Ok(outcome);
            }
            Action::Reboot(reboot) => reboot::run(log, reboot, first_boot_id, limit).await?,
            Action::PrepareForCut(_) => {
                self.exclusively(limit, reboot::prepare_for_cut(log)).await?
            }
            Action::CheckMounts(_) => reboot::check_mounts().await?,
            Action::RestartKubelet(_) => {
                self.exclusively(limit, distribution::restart_kubelet(log)).await?
            }
            Action::Note(_) => {}
            Action::KeepChanges(_) => self.reverts.disarm()?,
            Action::Stop(stop) if stop.leave_hook.is_empty() => match stop.elsewhere() {
                Elsewhere::Nothing => self.exclusively(limit, leave::stop(stop, log)).await?,
                Elsewhere::Next => self.exclusively(limit, leave::prepare(stop, log)).await?,
                Elsewhere::Done => {
                    self.exclusively(limit, leave::confirm_stopped(stop, log)).await?
                }
            },
            Action::Stop(stop) => {
                self.exclusively(limit, leave::prepare(stop, log)).await?;
                match launch(Program::hook(&stop.leave_hook)?).run().await? {
                    StepOutcome::Succeeded => {}
                    other => return Ok(other),
                }
                self.exclusively(limit, leave::confirm_stopped(stop, log)).await?
            }
            Action::Uninstall(what) => self.exclusively(limit, leave::uninstall(what, log)).await?,
            Action::Clean(clean) => {
                let data = clean.data.clone().unwrap_or_default();
                self.exclusively(limit, leave::clean(data, log)).await?
            }
            Action::Snapshot(_) => {
                self.exclusively(limit, etcd_member().await?.save_snapshot(log)).await?
            }
            Action::MoveLeader(id) => {
                self.exclusively(limit, etcd_member().await?.move_leader(*id, log)).await?
            }
            Action::RemoveMember(id) => {
                self.exclusively(limit, etcd_member().await?.remove(*id, log)).await?
            }
            Action::Repoint(target) => {
                let (distribution, _) = distribution::installed().await?;
                self.exclusively(limit, distribution.repoint(target, log)).await?
            }
            Action::UploadCertificates(upload) => {
                self.exclusively(limit, kubeadm::upload_certificates(upload, log)).await?
            }
            Action::Join(join) => {
                leave::require_mounts_restored(join)?;
                match distribution::invitation(join) {
                    Some(Invitation::JoinHook(hook)) if hook.is_empty() => {}
                    Some(Invitation::JoinHook(hook)) => {
                        let mut launch = launch(Program::hook(hook)?);
                        let taint = join.holding_taint.clone();
                        launch.env.insert("NODEROLL_HOLDING_TAINT".into(), taint);
                        match launch.run().await? {
                            StepOutcome::Succeeded => {}
                            other => return Ok(other),
                        }
                    }
                    _ => {
                        let distribution = distribution::of(join.distribution())?;
                        self.exclusively(limit, distribution.join(join, &*self.connection, log))
                            .await?
                    }
                }
                leave::remove_record()?
            }
        }
        Ok(StepOutcome::Succeeded)
    }

    /// Does one piece of work at a time, and flushes its writes. The wait for the lock counts toward the limit.
    async fn exclusively(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let locked = async {
            let _guard = self.exclusive.lock().await;
            work.await?;
            writeback::flush().await
        };
        let ended = timeout(limit, locked).await.ok();
        ended.with_context(|| format!("it did not end within {limit:?}"))?
    }
}
