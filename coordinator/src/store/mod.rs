//! The coordinator's memory, in SQLite. Whoever has it open holds the leader lease.

mod estate;
mod read;
mod write;

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use noderoll_proto::Exit;
use parking_lot::Mutex;
use rusqlite::Connection;

pub use read::StoredToken;
pub use write::{Happening, Write};

/// Applied in order. One that has been released is never edited.
const MIGRATIONS: [&str; 1] = [include_str!("0001.sql")];

#[derive(Clone)]
pub struct Store {
    connection: Arc<Mutex<Connection>>,
    /// Higher than that of any earlier leader. The store and the agents refuse a lower one.
    pub epoch: u64,
    _lock: Arc<File>,
}

impl Store {
    pub fn open(directory: &Path) -> Result<Self> {
        let lock = File::create(directory.join("leader.lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(Exit::Refused.because(format!(
                    "another coordinator is serving {}; stop it first",
                    directory.display()
                )));
            }
            locked => locked?,
        }
        let path = directory.join("noderoll.db");
        let open = || {
            let mut connection = Connection::open(&path)?;
            migrate(&mut connection)?;
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
            // At least the time, so that a coordinator restored from a backup is ahead of the one that was lost.
            let lead = "UPDATE leader SET epoch = CASE WHEN epoch < $1 THEN $1 ELSE epoch + 1 END RETURNING epoch";
            let epoch: i64 =
                connection.query_row(lead, [Timestamp::now().as_second()], |row| row.get(0))?;
            anyhow::Ok(Self {
                connection: Arc::new(Mutex::new(connection)),
                epoch: epoch.cast_unsigned(),
                _lock: Arc::new(lock),
            })
        };
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = Arc::clone(&self.connection);
        tokio::task::spawn_blocking(move || work(&mut connection.lock())).await?
    }
}

fn migrate(connection: &mut Connection) -> Result<()> {
    let transaction = connection.transaction()?;
    transaction
        .execute_batch("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)")?;
    let applied: i64 =
        transaction
            .query_row("SELECT COALESCE(MAX(version), 0) FROM migrations", [], |row| row.get(0))?;
    ensure!(
        usize::try_from(applied)? <= MIGRATIONS.len(),
        "a newer noderoll wrote it (format {applied}); run that version"
    );
    for (version, migration) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > applied) {
        transaction.execute_batch(migration)?;
        transaction.execute("INSERT INTO migrations VALUES ($1)", [version])?;
    }
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redirect(address: &str) -> Vec<Write> {
        vec![Write::Redirect(address.into())]
    }

    #[tokio::test]
    async fn one_leader_at_a_time_and_a_deposed_one_writes_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let first = Store::open(directory.path()).unwrap();
        first.commit(redirect("kept")).await.unwrap();
        assert_eq!(Exit::of(&Store::open(directory.path()).err().unwrap()), Exit::Refused);

        first._lock.unlock().unwrap();
        let second = Store::open(directory.path()).unwrap();
        assert!(second.epoch > first.epoch);
        assert!(first.commit(redirect("late")).await.is_err());
        assert_eq!(second.load().await.unwrap().redirect.as_deref(), Some("kept"));
    }

    #[test]
    fn a_newer_format_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        Store::open(directory.path())
            .unwrap()
            .connection
            .lock()
            .execute("INSERT INTO migrations VALUES (999)", [])
            .unwrap();
        assert!(
            format!("{:#}", Store::open(directory.path()).err().unwrap())
                .contains("a newer noderoll")
        );
    }
}
