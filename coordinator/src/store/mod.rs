//! The coordinator's memory, in SQLite or PostgreSQL. Whoever has it open holds the leader lease.

mod backup;
mod estate;
mod lease;
mod postgres;
mod read;
mod schema;
mod sql;
mod sqlite;
#[cfg(test)]
mod tests;
mod write;

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use noderoll_proto::Exit;

pub use self::backup::Backup;
pub use self::lease::IfLed;
use self::lease::{Lease, Sighting};
use self::postgres::Postgres;
pub use self::postgres::Url;
pub use self::read::StoredToken;
use self::sql::{Connection, Row, Statement, Uncertain, Unmet};
use self::sqlite::Sqlite;
pub use self::write::{Happening, Setting, Write};

const FILE: &str = "noderoll.db";

#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    /// Higher than that of any earlier leader. The store and the agents refuse a lower one.
    pub epoch: u64,
}

struct Shared {
    writer: Box<dyn Connection>,
    /// Apart, so that a long read holds up no write.
    reader: Box<dyn Connection>,
    lease: Lease,
    _lock: Option<File>,
}

impl Store {
    /// In `database`, or without one in `directory`.
    pub async fn open(directory: &Path, database: Option<&Url>, if_led: IfLed) -> Result<Self> {
        match database {
            Some(url) => {
                Self::in_postgres(url, if_led).await.context("cannot use the PostgreSQL database")
            }
            None => Self::in_directory(directory)
                .await
                .with_context(|| format!("cannot open {}", directory.join(FILE).display())),
        }
    }

    /// Gives the SQLite file in `directory`, if there is one, another name. It need not be readable.
    pub fn set_aside(directory: &Path, name: &str) -> Result<bool> {
        let (_lock, exists) = (lock(directory)?, directory.join(FILE).try_exists()?);
        for ending in ["-shm", "-wal", ""]
            .into_iter()
            .filter(|ending| directory.join(format!("{FILE}{ending}")).exists())
        {
            std::fs::rename(
                directory.join(format!("{FILE}{ending}")),
                directory.join(format!("{name}{ending}")),
            )?;
        }
        Ok(exists)
    }

    async fn in_directory(directory: &Path) -> Result<Self> {
        let lock = lock(directory)?;
        let writer = Box::new(Sqlite::open(&directory.join(FILE))?);
        let epoch = Sighting::of(&*writer).await?.take(&*writer).await?;
        let reader = Box::new(Sqlite::open(&directory.join(FILE))?);
        Self::lead(Shared { writer, reader, lease: Lease::new(None), _lock: Some(lock) }, epoch)
            .await
    }

    async fn in_postgres(url: &Url, if_led: IfLed) -> Result<Self> {
        let (writer, reader) = (Box::new(Postgres::writer(url)), Box::new(Postgres::reader(url)));
        let (epoch, lease) = lease::await_turn(&*writer, if_led).await?;
        Self::lead(Shared { writer, reader, lease, _lock: None }, epoch).await
    }

    async fn lead(shared: Shared, epoch: u64) -> Result<Self> {
        let store = Self { shared: Arc::new(shared), epoch };
        store.migrate().await.map(|()| store)
    }

    /// All of them or none, and only while this process is the leader.
    async fn write(&self, mut statements: Vec<Statement>) -> Result<()> {
        statements.insert(0, self.pulse());
        let asked_at = lease::now();
        let written = self.shared.writer.transact(statements).await;
        match &written {
            Ok(_) => self.shared.lease.renew(asked_at),
            // Memory may no longer be what the store holds, and only a fresh start reads it again.
            Err(cause) if cause.is::<Unmet>() || cause.is::<Uncertain>() => {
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

/// Held by whoever uses the SQLite file in `directory`.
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
