//! The leader lease: which coordinator process acts.
//!
//! A leader increments a heartbeat with every write, and at least once a second. A standby takes
//! over once the heartbeat has stood still for longer than the leader trusts it. No clocks are
//! compared.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::time::ClockId;
use noderoll_proto::Exit;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::sql::{Connection, NotLeader, Statement, sql};
use super::{Store, schema};

const HEARTBEAT: Duration = Duration::from_secs(1);
const TRUSTED_FOR: Duration = Duration::from_secs(7);
const TAKEN_AFTER: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub enum IfLeaderExists {
    StandBy,
    Refuse,
}

pub(super) struct LeaderLease {
    /// This is `None` for SQLite, whose lease is a file lock and cannot lapse.
    until: Mutex<Option<Duration>>,
    lost: CancellationToken,
}

/// This clock also counts the time for which the machine was suspended.
pub(super) fn now() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().map_or(Duration::MAX, Duration::from)
}

impl LeaderLease {
    pub fn new(asked_at: Option<Duration>) -> Self {
        Self {
            until: Mutex::new(asked_at.map(|at| at.saturating_add(TRUSTED_FOR))),
            lost: CancellationToken::new(),
        }
    }

    /// Returns false once the lease has lapsed, and stays false until the process starts again.
    pub fn is_valid(&self) -> bool {
        if self.until.lock().is_some_and(|until| until <= now()) {
            self.lose();
        }
        !self.lost.is_cancelled()
    }

    pub fn renew(&self, asked_at: Duration) {
        if self.is_valid()
            && let Some(until) = &mut *self.until.lock()
        {
            *until = asked_at.saturating_add(TRUSTED_FOR).max(*until);
        }
    }

    pub fn lose(&self) {
        self.lost.cancel();
    }
}

/// One reading of the table `leader`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LeaderRecord {
    epoch: i64,
    heartbeat: i64,
    is_held: bool,
}

impl LeaderRecord {
    pub async fn of(database: &dyn Connection) -> Result<Self> {
        schema::applied(database).await?;
        let rows = database.transact(vec![sql!("SELECT epoch, pulse, held FROM leader")]).await?;
        let row = rows.iter().flatten().next().context("its table `leader` is empty")?;
        Ok(Self { epoch: row.number(0)?, heartbeat: row.number(1)?, is_held: row.number(2)? != 0 })
    }

    /// Takes the lease and returns the new epoch. It fails if the row has changed since it was
    /// read.
    pub async fn take(self, database: &dyn Connection) -> Result<u64> {
        // The epoch is at least the time, so that a coordinator restored from a backup is ahead of
        // the one that was lost.
        let epoch = Timestamp::now().as_millisecond().max(self.epoch + 1);
        let text = "UPDATE leader SET epoch = $1, held = 1 WHERE epoch = $2 AND pulse = $3 RETURNING epoch";
        database.transact(vec![sql!(text, epoch, self.epoch, self.heartbeat).required()]).await?;
        Ok(epoch.cast_unsigned())
    }
}

/// This has no deadline, since waiting is a standby's job.
pub(super) async fn await_leadership(
    database: &dyn Connection,
    if_leader_exists: IfLeaderExists,
) -> Result<(u64, LeaderLease)> {
    let mut last = None::<(LeaderRecord, Instant)>;
    let mut said = None;
    loop {
        let attempt = async {
            let seen = LeaderRecord::of(database).await?;
            if seen.is_held
                && if_leader_exists == IfLeaderExists::Refuse
                && last.is_some_and(|(before, _)| before != seen)
            {
                return Err(
                    Exit::Refused.because("a coordinator is serving it; stop them all first")
                );
            }
            let since = match last {
                Some((before, since)) if before == seen => since,
                _ => Instant::now(),
            };
            last = Some((seen, since));
            if seen.is_held && since.elapsed() < TAKEN_AFTER {
                return Ok(None);
            }
            let asked_at = now();
            Ok(Some((seen.take(database).await?, LeaderLease::new(Some(asked_at)))))
        };
        let failure = match attempt.await {
            Ok(Some(taken)) => return Ok(taken),
            Ok(None) => None,
            // Another standby was quicker.
            Err(cause) if cause.is::<NotLeader>() => None,
            Err(cause)
                if if_leader_exists == IfLeaderExists::Refuse
                    || Exit::of(&cause) != Exit::Failed =>
            {
                return Err(cause);
            }
            Err(cause) => Some(format!("{cause:#}")),
        };
        if said.as_ref() != Some(&failure) {
            match &failure {
                Some(cause) => tracing::error!(
                    "cannot use the database, and so cannot take over; trying again: {cause}"
                ),
                None => tracing::info!("standing by: another coordinator leads"),
            }
            said = Some(failure);
        }
        sleep(POLL).await;
    }
}

impl Store {
    /// Every write begins with this statement, which fails if another coordinator has taken the
    /// lease.
    pub(super) fn heartbeat(&self) -> Statement {
        sql!(
            "UPDATE leader SET pulse = pulse + 1 WHERE epoch = $1 RETURNING epoch",
            self.epoch.cast_signed()
        )
        .required()
    }

    /// Renews the lease, and returns when it is lost.
    pub async fn keep_leading(&self) {
        let lease = &self.shared.lease;
        let renewing = async {
            while lease.until.lock().is_some() {
                self.write(Vec::new()).await.unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
                sleep(HEARTBEAT).await;
            }
        };
        let watching = async {
            while lease.is_valid() && lease.until.lock().is_some() {
                sleep(POLL).await;
            }
        };
        let keeping = futures::future::join3(renewing, watching, std::future::pending::<()>());
        lease.lost.run_until_cancelled(keeping).await;
    }

    /// Stops polling `work` once the lease has lapsed, since Kubernetes and drivers do not check
    /// epochs.
    pub fn while_leading<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        // Each layer of `async` would otherwise hold a copy of it, for as long as an agent's stream lasts.
        let (shared, mut work) = (Arc::clone(&self.shared), Box::pin(work));
        poll_fn(
            move |cx| if shared.lease.is_valid() { work.as_mut().poll(cx) } else { Poll::Pending },
        )
    }

    /// Lets a standby take over at once. Its epoch will be above `floor`.
    pub async fn resign(&self, floor: u64) -> Result<()> {
        self.shared.lease.lose();
        self.write(vec![sql!(
            "UPDATE leader SET held = 0, epoch = $1",
            (self.epoch + 1).max(floor).cast_signed()
        )])
        .await
    }
}
