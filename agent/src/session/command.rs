//! Starting or following a step for the coordinator, and sending its output and outcome.

use std::time::Duration;

use anyhow::{Context, Result};
use noderoll_proto::v1::{self, command::Action, from_agent::Message, outcome::Status};
use tokio::time::timeout;

use super::Session;
use crate::health;
use crate::journal::{Entry, StepOutcome};
use crate::lease::{self, Lease};
use crate::steps::OutcomeReceiver;

const OUTPUT_POLL: Duration = Duration::from_millis(100);
const RENEWAL_DEADLINE: Duration = Duration::from_secs(5);

impl Session {
    pub(super) async fn handle_command(self, command: v1::Command) -> Result<()> {
        let entry = Entry::of(&command.step);
        let mut offset = command.output_offset;
        let is_probe = matches!(&command.action, Some(Action::Run(run)) if run.probe);
        let builds_on_a_change = matches!(
            command.action,
            Some(
                Action::Run(_)
                    | Action::Reboot(_)
                    | Action::PrepareForCut(_)
                    | Action::CheckMounts(_)
                    | Action::KeepChanges(_)
            )
        );
        let (status, message, exit_code) = match self.steps.reverts.reverted(&command.lease).await {
            Some(message) if builds_on_a_change => (Status::Reverted, message, None),
            _ => match self.start(&entry, command).await {
                Ok(receiver) => match self.follow(&entry, receiver, &mut offset).await? {
                    StepOutcome::Succeeded => (Status::Succeeded, String::new(), None),
                    StepOutcome::Failed { message, exit_code } => {
                        (Status::Failed, message, exit_code)
                    }
                    StepOutcome::Unknown(message) => (Status::Unknown, message, None),
                },
                Err(cause) => (Status::NotStarted, format!("{cause:#}"), None),
            },
        };
        self.send_output(&entry, &mut offset).await?;
        self.send_facts().await?;
        if is_probe {
            entry.remove()?;
        }
        let outcome = v1::Outcome { step: entry.step, status: status.into(), exit_code, message };
        self.send(Message::Outcome(outcome)).await
    }

    /// A step needs a running lease in order to start, but not in order to be followed.
    async fn start(&self, entry: &Entry, command: v1::Command) -> Result<OutcomeReceiver> {
        if let Some(receiver) = self.steps.find(entry)? {
            return Ok(receiver);
        }
        health::remember_before(&command.lease).await;
        let permits = |lease: &Lease| {
            lease::now().is_ok_and(|now| lease.permits(&command.lease, command.epoch, now))
        };
        let mut renewals = self.connection.lease.subscribe();
        if !permits(&renewals.borrow()) {
            self.send_heartbeat().await?;
            let renewed = timeout(RENEWAL_DEADLINE, renewals.wait_for(permits)).await;
            renewed.context("its node lease is not active")??;
        }
        self.steps.start(entry.clone(), command)
    }

    /// Sends the step's output until the step ends.
    async fn follow(
        &self,
        entry: &Entry,
        mut receiver: OutcomeReceiver,
        offset: &mut u64,
    ) -> Result<StepOutcome> {
        loop {
            self.send_output(entry, offset).await?;
            let ended = async { receiver.wait_for(Option::is_some).await.ok()?.clone() };
            if let Ok(outcome) = timeout(OUTPUT_POLL, ended).await {
                let lost = || StepOutcome::Unknown("the agent lost track of it".into());
                return Ok(outcome.unwrap_or_else(lost));
            }
        }
    }

    async fn send_output(&self, entry: &Entry, offset: &mut u64) -> Result<()> {
        loop {
            let data = entry.output(*offset)?;
            if data.is_empty() {
                return Ok(());
            }
            let output = v1::Output { step: entry.step.clone(), offset: *offset, data };
            *offset += output.data.len() as u64;
            self.send(Message::Output(output)).await?;
        }
    }
}
