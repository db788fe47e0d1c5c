//! Running a command once, however often it is sent, and telling whoever sent it how it goes.

mod program;
pub mod reboot;
mod revert;
pub mod shutdown;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::stop::Elsewhere;
use noderoll_proto::v1::{self, Command, command::Action, from_agent::Message, outcome::Status};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

pub use self::program::HOOKS;
use self::program::{Launch, Program};
use crate::distribution::{self, kubeadm, leave};
use crate::etcd::Member;
use crate::journal::{Ending, Entry};
use crate::lease;
use crate::link::{Agent, Uplink};

const OUTPUT_POLL: Duration = Duration::from_millis(100);
const RENEWAL_DEADLINE: Duration = Duration::from_secs(5);

pub struct Steps {
    pub reverts: revert::Reverts,
    running: Mutex<HashMap<String, watch::Receiver<Option<Ending>>>>,
    /// A retry must not clean or join while an earlier attempt still does.
    built_in: tokio::sync::Mutex<()>,
}

impl Steps {
    pub fn load() -> Result<Self> {
        Ok(Self {
            reverts: revert::Reverts::load()?,
            running: Mutex::default(),
            built_in: Default::default(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.running.lock().is_empty()
    }
}

/// Lasts as long as the stream. The step itself goes on without it.
pub async fn obey(uplink: Uplink, command: Command) -> Result<()> {
    let (step, agent) = (command.step.clone(), &uplink.agent);
    let refusal = |status: Status, message| v1::Outcome {
        step: step.clone(),
        status: status.into(),
        exit_code: None,
        message,
    };
    let builds_on_a_change =
        matches!(command.action, Some(Action::Run(_) | Action::Reboot(_) | Action::KeepChanges(_)));
    let (entry, mut offset) = (Entry::of(&step), command.output_offset);
    let is_probe = matches!(&command.action, Some(Action::Run(run)) if run.probe);
    let outcome =
        match agent.steps.reverts.undid(&command.lease).await.filter(|_| builds_on_a_change) {
            Some(message) => refusal(Status::Reverted, message),
            None => match start(&uplink, command).await {
                Ok(mut ended) => loop {
                    send_output(&uplink, &entry, &mut offset).await?;
                    if let Ok(ending) = timeout(OUTPUT_POLL, async {
                        ended.wait_for(Option::is_some).await.ok()?.clone()
                    })
                    .await
                    {
                        break ending
                            .unwrap_or_else(|| Ending::Unknown("the agent lost track of it".into()))
                            .outcome(&step);
                    }
                },
                Err(cause) => refusal(Status::NotStarted, format!("{cause:#}")),
            },
        };
    send_output(&uplink, &entry, &mut offset).await?;
    uplink.send_facts().await?;
    if is_probe {
        entry.forget()?;
    }
    uplink.send(Message::Outcome(outcome)).await
}

async fn send_output(uplink: &Uplink, entry: &Entry, offset: &mut u64) -> Result<()> {
    loop {
        let data = entry.output(*offset)?;
        if data.is_empty() {
            return Ok(());
        }
        let start = std::mem::replace(offset, *offset + data.len() as u64);
        uplink
            .send(Message::Output(v1::Output { step: entry.step.clone(), offset: start, data }))
            .await?;
    }
}

/// Gives the way to its ending: recorded, under way, or started now.
async fn start(uplink: &Uplink, command: Command) -> Result<watch::Receiver<Option<Ending>>> {
    let (agent, entry) = (Arc::clone(&uplink.agent), Entry::of(&command.step));
    let known = |agent: &Agent| {
        let running = agent.steps.running.lock().get(&entry.step).cloned();
        anyhow::Ok(
            running.or(entry
                .record()?
                .and_then(|record| record.ending)
                .map(|ending| watch::channel(Some(ending)).1)),
        )
    };
    if let Some(ended) = known(&agent)? {
        return Ok(ended);
    }
    let permits = |lease: &lease::Lease| {
        lease::now().is_ok_and(|now| lease.permits(&command.lease, command.epoch, now))
    };
    let mut renewals = agent.lease.subscribe();
    if !permits(&renewals.borrow()) {
        uplink.heartbeat().await?;
        timeout(RENEWAL_DEADLINE, renewals.wait_for(permits))
            .await
            .context("its lease is not running")??;
    }
    // The same command may have come again meanwhile.
    if let Some(ended) = known(&agent)? {
        return Ok(ended);
    }
    let began_in = entry.begin(&command.memo)?.boot_id;
    let (ends, ended) = watch::channel(None);
    agent.steps.running.lock().insert(entry.step.clone(), ended.clone());
    tokio::spawn(async move {
        let rollout = command.env.get("NODEROLL_ROLLOUT");
        tracing::info!(rollout, step = entry.step, "step {} begins", entry.step);
        let ending = perform(&agent, &entry, &command, &began_in)
            .await
            .unwrap_or_else(|cause| Ending::failed(format!("{cause:#}")));
        tracing::info!(rollout, step = entry.step, "step {} ends: {ending:?}", entry.step);
        entry.end(ending.clone()).unwrap_or_else(|cause| tracing::error!("{cause:#}"));
        agent.steps.running.lock().remove(&entry.step);
        if matches!(&command.action, Some(Action::Run(run)) if run.revert.is_some()) {
            // The old stream may have survived a change that no new one would.
            agent.hang_up();
        } else {
            ends.send_replace(Some(ending));
        }
        // Its followers go with the stream, and must not take a closed channel for an ending before then.
        ends.closed().await;
    });
    Ok(ended)
}

async fn perform(
    agent: &Agent,
    entry: &Entry,
    command: &Command,
    began_in: &str,
) -> Result<Ending> {
    let (allowed, log) = (Duration::from_secs(command.timeout_seconds), entry.log());
    let launch = |program| Launch {
        entry: entry.clone(),
        program,
        env: command.env.clone(),
        timeout: allowed,
        rerunnable: false,
    };
    let allow_scripts = agent.identity.lock().allow_scripts;
    let built_in = async |work: futures::future::BoxFuture<'_, Result<()>>| {
        let one_at_a_time = async {
            let _turn = agent.steps.built_in.lock().await;
            work.await
        };
        timeout(allowed, one_at_a_time)
            .await
            .ok()
            .with_context(|| format!("it did not end within {allowed:?}"))?
            .map(|()| Ending::Succeeded)
    };
    match command.action.as_ref().context("this agent does not know that step; upgrade it")? {
        Action::Run(run) => {
            let program = Program::permitted(run.program.as_ref(), allow_scripts)?;
            if let Some(revert) = &run.revert {
                let within = Duration::from_secs(revert.unless_reconnected_within_seconds);
                agent.steps.reverts.arm(
                    command,
                    Program::permitted(revert.program.as_ref(), allow_scripts)?,
                    within,
                )?;
            }
            Launch { rerunnable: run.rerunnable, ..launch(program) }.run().await
        }
        Action::Reboot(reboot) => {
            reboot::run(entry, reboot, began_in, allowed).await.map(|()| Ending::Succeeded)
        }
        Action::Note(_) => Ok(Ending::Succeeded),
        Action::KeepChanges(_) => agent.steps.reverts.disarm().map(|()| Ending::Succeeded),
        Action::Stop(stop) if stop.leave_hook.is_empty() => match stop.elsewhere() {
            Elsewhere::Nothing => built_in(Box::pin(leave::stop(stop, &log))).await,
            Elsewhere::Next => built_in(Box::pin(leave::prepare(stop, &log))).await,
            Elsewhere::Done => built_in(Box::pin(leave::confirm_stopped(stop, &log))).await,
        },
        Action::Stop(stop) => {
            built_in(Box::pin(leave::prepare(stop, &log))).await?;
            match launch(Program::hook(&stop.leave_hook)?).run().await? {
                Ending::Succeeded => built_in(Box::pin(leave::confirm_stopped(stop, &log))).await,
                other => Ok(other),
            }
        }
        Action::Uninstall(uninstall) => built_in(Box::pin(leave::uninstall(uninstall, &log))).await,
        Action::Clean(clean) => {
            built_in(Box::pin(leave::clean(clean.data.clone().unwrap_or_default(), &log))).await
        }
        Action::Snapshot(_) => {
            built_in(Box::pin(Member::on_this_host().await?.save_snapshot(&log))).await
        }
        Action::MoveLeader(heir) => {
            built_in(Box::pin(Member::on_this_host().await?.hand_leadership_to(*heir, &log))).await
        }
        Action::RemoveMember(id) => {
            built_in(Box::pin(Member::on_this_host().await?.remove(*id, &log))).await
        }
        Action::Repoint(target) => {
            built_in(distribution::installed().await?.0.repoint(target, &log)).await
        }
        Action::UploadCertificates(upload) => {
            built_in(Box::pin(kubeadm::upload_certificates(upload, &log))).await
        }
        Action::Join(join) => {
            leave::require_mounts_back()?;
            let ending = match distribution::invitation(join) {
                Some(Invitation::JoinHook(hook)) if hook.is_empty() => Ending::Succeeded,
                Some(Invitation::JoinHook(hook)) => {
                    let mut launch = launch(Program::hook(hook)?);
                    launch.env.insert("NODEROLL_HOLDING_TAINT".into(), join.holding_taint.clone());
                    launch.run().await?
                }
                _ => {
                    built_in(distribution::of(join.distribution())?.join(join, agent, &log)).await?
                }
            };
            if matches!(ending, Ending::Succeeded) {
                leave::forget_departure()?;
            }
            Ok(ending)
        }
    }
}
