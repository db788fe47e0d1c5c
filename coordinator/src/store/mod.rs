//! The coordinator's database, in SQLite or PostgreSQL. Whoever has it open holds the leader lease.

mod backup;
mod lease;
mod pools;
mod postgres;
mod postgres_url;
mod read;
mod schema;
mod sql;
mod sqlite;
#[cfg(test)]
mod tests;
mod token;
mod write;

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use noderoll_proto::Exit;

pub use self::backup::Backup;
pub use self::lease::IfLeaderExists;
use self::lease::{LeaderLease, LeaderRecord};
use self::postgres::Postgres;
pub use self::postgres_url::Url;
pub use self::read::Contents;
use self::sql::{CommitUnknown, Connection, NotLeader, Row, Statement};
use self::sqlite::Sqlite;
pub use self::token::StoredToken;
pub use self::write::{Event, Setting, Write, audit};

const FILE: &str = "noderoll.db";

/// A handle to the database. Each write first checks the leader lease, in the same transaction,
/// so a deposed leader can change nothing.
#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    /// This is higher than any earlier leader's. The store and the agents refuse a lower one.
    pub epoch: u64,
}

struct Shared {
    writer: Box<dyn Connection>,
    /// Reads have their own connection, so that a long one holds up no write.
    reader: Box<dyn Connection>,
    lease: LeaderLease,
    _lock: Option<File>,
}

impl Store {
    /// Opens PostgreSQL if `database` is given, and otherwise the SQLite file in `directory`.
    pub async fn open(
        directory: &Path,
        database: Option<&Url>,
        if_leader_exists: IfLeaderExists,
    ) -> Result<Self> {
        match database {
            Some(url) => Self::in_postgres(url, if_leader_exists)
                .await
                .context("cannot use the PostgreSQL database"),
            None => Self::in_directory(directory)
                .await
                .with_context(|| format!("cannot open {}", directory.join(FILE).display())),
        }
    }

    /// Fails if the database's settings are wrong. One that is only away is a standby's to wait for.
    pub async fn require_usable(url: &Url) -> Result<()> {
        match Postgres::reader(url).transact(Vec::new()).await {
            Err(cause) if Exit::of(&cause) == Exit::BadInput => {
                Err(cause.context("cannot use the PostgreSQL database"))
            }
            _ => Ok(()),
        }
    }

    /// Renames the SQLite file in `directory`, even a damaged one. Returns whether there was one.
    pub fn set_aside(directory: &Path, name: &str) -> Result<bool> {
        let _lock = lock(directory)?;
        let exists = directory.join(FILE).try_exists()?;
        for ending in ["-shm", "-wal", ""] {
            let old = directory.join(format!("{FILE}{ending}"));
            if old.exists() {
                std::fs::rename(old, directory.join(format!("{name}{ending}")))?;
            }
        }
        Ok(exists)
    }

    async fn in_directory(directory: &Path) -> Result<Self> {
        let lock = lock(directory)?;
        let writer = Box::new(Sqlite::open(&directory.join(FILE))?);
        let epoch = LeaderRecord::of(&*writer).await?.take(&*writer).await?;
        let reader = Box::new(Sqlite::open(&directory.join(FILE))?);
        Self::lead(
            Shared { writer, reader, lease: LeaderLease::new(None), _lock: Some(lock) },
            epoch,
        )
        .await
    }

    async fn in_postgres(url: &Url, if_leader_exists: IfLeaderExists) -> Result<Self> {
        let writer = Box::new(Postgres::writer(url));
        let reader = Box::new(Postgres::reader(url));
        let (epoch, lease) = lease::await_leadership(&*writer, if_leader_exists).await?;
        Self::lead(Shared { writer, reader, lease, _lock: None }, epoch).await
    }

    async fn lead(shared: Shared, epoch: u64) -> Result<Self> {
        let store = Self { shared: Arc::new(shared), epoch };
        store.migrate().await.map(|()| store)
    }

    /// Runs the statements in one transaction, and only while this process is the leader.
    async fn write(&self, mut statements: Vec<Statement>) -> Result<()> {
        statements.insert(0, self.heartbeat());
        let asked_at = lease::now();
        let written = self.shared.writer.transact(statements).await;
        match &written {
            Ok(_) => self.shared.lease.renew(asked_at),
            // The cache may now differ from the store, and only a restart reads the store again.
            Err(cause) if cause.is::<NotLeader>() || cause.is::<CommitUnknown>() => {
                self.shared.lease.lose()
            }
            Err(_) => {}
        }
        written.map(drop).context("cannot write to the coordinator's database")
    }

    async fn rows<T, All: FromIterator<T>>(
        &self,
        query: Statement,
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<All> {
        let rows = self.shared.reader.transact(vec![query]).await;
        rows.and_then(|rows| rows.iter().flatten().map(read).collect())
            .context("cannot read the coordinator's database")
    }

    async fn first<T>(
        &self,
        query: Statement,
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.rows::<T, Vec<T>>(query, read).await?.pop())
    }
}

/// Whoever uses the SQLite file in `directory` must hold this lock.
pub fn lock(directory: &Path) -> Result<File> {
    let lock = File::create(directory.join("leader.lock"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Exit::Refused.because(format!(
            "another coordinator is serving {}; stop it first",
            directory.display()
        ))),
        locked => Ok(locked.map(|()| lock)?),
    }
}
