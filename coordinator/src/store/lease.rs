//! The leader lease: which coordinator process acts.
//!
//! A leader counts up a pulse with every write, and at least once a second. A standby takes over when it has
//! seen the pulse stand still for longer than the leader trusts its last one. No clocks are compared.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::time::ClockId;
use noderoll_proto::Exit;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::sql::{Connection, Statement, Unmet, sql};
use super::{Store, schema};

const PULSE: Duration = Duration::from_secs(1);
const TRUSTED_FOR: Duration = Duration::from_secs(7);
const TAKEN_AFTER: Duration = Duration::from_secs(8);
const LOOK: Duration = Duration::from_millis(250);

/// What to do about another coordinator that leads.
#[derive(Clone, Copy, PartialEq)]
pub enum IfLed {
    StandBy,
    Refuse,
}

pub(super) struct Lease {
    /// `None` under a file's lock, which cannot lapse.
    until: Mutex<Option<Duration>>,
    lost: CancellationToken,
}

/// Counts the time that the machine was suspended too.
pub(super) fn now() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().map_or(Duration::MAX, Duration::from)
}

impl Lease {
    pub fn new(asked_at: Option<Duration>) -> Self {
        Self {
            until: Mutex::new(asked_at.map(|at| at.saturating_add(TRUSTED_FOR))),
            lost: CancellationToken::new(),
        }
    }

    /// Once it has not, it never does again.
    pub fn holds(&self) -> bool {
        if self.until.lock().is_some_and(|until| until <= now()) {
            self.lose();
        }
        !self.lost.is_cancelled()
    }

    pub fn renew(&self, asked_at: Duration) {
        if self.holds() {
            self.until
                .lock()
                .iter_mut()
                .for_each(|until| *until = asked_at.saturating_add(TRUSTED_FOR).max(*until));
        }
    }

    pub fn lose(&self) {
        self.lost.cancel();
    }
}

/// The row of the lease, as it was seen.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Sighting {
    epoch: i64,
    pulse: i64,
    is_held: bool,
}

impl Sighting {
    pub async fn of(database: &dyn Connection) -> Result<Self> {
        schema::applied(database).await?;
        let rows = database.transact(vec![sql!("SELECT epoch, pulse, held FROM leader")]).await?;
        let row = rows.iter().flatten().next().context("its table `leader` is empty")?;
        Ok(Self { epoch: row.number(0)?, pulse: row.number(1)?, is_held: row.number(2)? != 0 })
    }

    /// The new epoch, unless the row has changed meanwhile.
    pub async fn take(self, database: &dyn Connection) -> Result<u64> {
        // At least the time, so that a coordinator restored from a backup is ahead of the one that was lost.
        let epoch = Timestamp::now().as_millisecond().max(self.epoch + 1);
        let text = "UPDATE leader SET epoch = $1, held = 1 WHERE epoch = $2 AND pulse = $3 RETURNING epoch";
        database.transact(vec![sql!(text, epoch, self.epoch, self.pulse).required()]).await?;
        Ok(epoch.cast_unsigned())
    }
}

/// A standby waits for as long as it takes, which is its job.
pub(super) async fn await_turn(database: &dyn Connection, if_led: IfLed) -> Result<(u64, Lease)> {
    let (mut last, mut said) = (None::<(Sighting, Instant)>, String::new());
    loop {
        let attempt = async {
            let seen = Sighting::of(database).await?;
            if seen.is_held
                && if_led == IfLed::Refuse
                && last.is_some_and(|(before, _)| before != seen)
            {
                return Err(
                    Exit::Refused.because("a coordinator is serving it; stop them all first")
                );
            }
            let (_, since) = *last.insert(
                last.filter(|(before, _)| *before == seen).unwrap_or((seen, Instant::now())),
            );
            if seen.is_held && since.elapsed() < TAKEN_AFTER {
                return Ok(None);
            }
            let asked_at = now();
            Ok(Some((seen.take(database).await?, Lease::new(Some(asked_at)))))
        };
        let news = match attempt.await {
            Ok(Some(taken)) => return Ok(taken),
            Err(cause)
                if !cause.is::<Unmet>()
                    && (if_led == IfLed::Refuse || Exit::of(&cause) != Exit::Failed) =>
            {
                return Err(cause);
            }
            Err(cause) => format!("{cause:#}"),
            Ok(None) => "another coordinator leads".into(),
        };
        if news != said {
            tracing::info!("standing by: {news}");
            said = news;
        }
        sleep(LOOK).await;
    }
}

impl Store {
    /// Comes first in every write.
    pub(super) fn pulse(&self) -> Statement {
        sql!(
            "UPDATE leader SET pulse = pulse + 1 WHERE epoch = $1 RETURNING epoch",
            self.epoch.cast_signed()
        )
        .required()
    }

    /// Ends when the lease is lost.
    pub async fn keep_leading(&self) {
        let lease = &self.shared.lease;
        let renewing = async {
            while lease.until.lock().is_some() {
                self.write(Vec::new()).await.unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
                sleep(PULSE).await;
            }
        };
        let watching = async {
            while lease.holds() && lease.until.lock().is_some() {
                sleep(LOOK).await;
            }
        };
        lease
            .lost
            .run_until_cancelled(async {
                tokio::join!(renewing, watching, std::future::pending::<()>())
            })
            .await;
    }

    /// Kubernetes and drivers know no epochs, so `work` is not taken one step further once the lease has lapsed.
    pub async fn while_leading<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| if self.shared.lease.holds() { work.as_mut().poll(cx) } else { Poll::Pending })
            .await
    }

    /// Lets a standby take over at once, with an epoch above `floor` too.
    pub async fn resign(&self, floor: u64) -> Result<()> {
        self.shared.lease.lose();
        self.write(vec![sql!(
            "UPDATE leader SET held = 0, epoch = $1",
            (self.epoch + 1).max(floor).cast_signed()
        )])
        .await
    }
}
