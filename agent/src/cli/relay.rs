//! Asking the coordinator about a change, through the agent's socket, across restarts of either.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Result;
use noderoll_proto::terminal::remark;
use noderoll_proto::v1::local_client::LocalClient;
use noderoll_proto::v1::{ChangeRequest, ChangeStatus, change_request::Verb};
use noderoll_proto::{Exit, Exiting};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::{Status, Streaming};

use crate::host::state;
use crate::identity::HostIdentity;
use crate::local_api::SOCKET;

/// A caller keeps waiting while the change is in one of these states.
pub const IN_PROGRESS: [&str; 3] = ["Queued", "Draining", "Finishing"];
/// This applies once a call has been answered. It is long enough for the coordinator's host to reboot.
pub const RECONNECT_RETRY_PERIOD: Duration = Duration::from_secs(10 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const SHOW_DEADLINE: Duration = Duration::from_secs(5);

pub struct Call {
    pub request: ChangeRequest,
    /// The coordinator may be unreachable for this long before its first answer.
    pub retry_period: Duration,
    /// After this long, the last status is returned as it is.
    pub deadline: Duration,
}

async fn open(request: ChangeRequest) -> Result<Streaming<ChangeStatus>, Status> {
    let socket = format!("unix://{}", state::path(SOCKET).display());
    let mut client = LocalClient::connect(socket).await.map_err(|_| {
        Status::unavailable("the agent is not running; see `systemctl status noderoll-agent`")
    })?;
    Ok(client.change(request).await?.into_inner())
}

/// Returns `None` if the coordinator cannot be asked.
pub async fn show(change: &str) -> Option<ChangeStatus> {
    let request =
        ChangeRequest { verb: Verb::Show.into(), change: change.into(), ..Default::default() };
    timeout(SHOW_DEADLINE, async { open(request).await.ok()?.message().await.ok()? }).await.ok()?
}

pub fn require_root() -> Result<()> {
    match std::fs::read_dir(state::path("")) {
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            Err(Exit::Refused
                .because("only root may make requests for this host; run this as root"))
        }
        _ => Ok(()),
    }
}

impl Call {
    /// Returns the first status for which `is_enough` holds. Its `changed` is set if the state changed on the way.
    pub async fn until(
        mut self,
        is_enough: impl Fn(&ChangeStatus) -> bool,
    ) -> Result<ChangeStatus> {
        require_root()?;
        HostIdentity::required()?;
        let mut give_up_at = Instant::now() + self.retry_period;
        let deadline = Instant::now() + self.deadline;
        let mut last = None;
        loop {
            let was_ever_answered = last.is_some();
            let mut was_answered = false;
            let followed = timeout_at(deadline, async {
                let mut statuses = open(self.request.clone()).await?;
                while let Some(status) = statuses.message().await? {
                    was_answered = true;
                    if is_enough(record(status, &mut last)) {
                        return Ok(());
                    }
                }
                Err(Status::unavailable("the coordinator closed the connection"))
            });
            let failure = match (followed.await, &last) {
                (Ok(Ok(())) | Err(_), Some(last)) => return Ok(last.clone()),
                (Ok(Err(failure)), _) => failure,
                (_, None) => {
                    return Err(Exit::Refused.because("the coordinator did not answer in time"));
                }
            };
            if Exit::from(failure.code()) != Exit::Failed {
                return Err(Exiting::from(failure).into());
            }
            if was_answered {
                remark("The coordinator is unreachable; waiting for it.");
                give_up_at = Instant::now() + RECONNECT_RETRY_PERIOD;
            } else if Instant::now() >= give_up_at {
                let exit = if was_ever_answered { Exit::Failed } else { Exit::Refused };
                return Err(exit.because(format!(
                    "{}; `noderoll-agent status` shows the host's state",
                    failure.message()
                )));
            }
            // From now on the call only follows, since repeating the request would retry a change that has failed
            // meanwhile.
            if last.as_ref().is_some_and(|last| !last.rollout.is_empty()) {
                self.request.set_verb(Verb::Follow);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Prints progress, and makes `status` the last one, carrying `changed` forward.
fn record(mut status: ChangeStatus, last: &mut Option<ChangeStatus>) -> &ChangeStatus {
    let is_in_progress = IN_PROGRESS.contains(&status.state.as_str());
    if is_in_progress && last.as_ref().is_none_or(|last| last.detail != status.detail) {
        remark(format!("{}: {}", status.state, status.detail));
    }
    status.changed |= last.as_ref().is_some_and(|last| last.changed || last.state != status.state);
    last.insert(status)
}
