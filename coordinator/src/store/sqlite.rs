//! The store in one file.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use rusqlite::params_from_iter;
use rusqlite::types::Value;
use tokio::sync::oneshot;

use super::sql::{Cell, Connection, NotLeader, Row, Statement};

/// Each connection has a thread, which goes from one transaction to the next however busy its callers are.
pub(super) struct Sqlite {
    /// This is `None` once the thread is to end.
    queue: Option<mpsc::Sender<Transaction>>,
    thread: Option<JoinHandle<()>>,
}

type Transaction = (Vec<Statement>, oneshot::Sender<Result<Vec<Vec<Row>>>>);

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        if !path.try_exists()? {
            // The file is private, since it will hold the CA's key.
            File::options().write(true).create_new(true).mode(0o600).open(path)?;
        }
        let mut connection = rusqlite::Connection::open(path)?;
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
        connection.set_prepared_statement_cache_capacity(64);
        let (queue, queued) = mpsc::channel::<Transaction>();
        let thread = thread::Builder::new().name("sqlite".into()).spawn(move || {
            for (statements, caller) in queued {
                // The caller may have been cancelled.
                let _ = caller.send(transact(&mut connection, statements));
            }
        })?;
        Ok(Self { queue: Some(queue), thread: Some(thread) })
    }
}

/// The file is closed before its lock is given up.
impl Drop for Sqlite {
    fn drop(&mut self) {
        self.queue = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[async_trait]
impl Connection for Sqlite {
    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Vec<Row>>> {
        let (caller, answer) = oneshot::channel();
        // If this fails, so does the wait for the answer.
        let _ = self.queue.as_ref().map(|queue| queue.send((statements, caller)));
        answer.await.context("its thread has ended; restart the coordinator")?
    }
}

fn transact(
    connection: &mut rusqlite::Connection,
    statements: Vec<Statement>,
) -> Result<Vec<Vec<Row>>> {
    let transaction = connection.transaction()?;
    let rows = statements.into_iter().map(|it| run(&transaction, it)).collect::<Result<_>>()?;
    transaction.commit()?;
    Ok(rows)
}

fn run(
    connection: &rusqlite::Connection,
    Statement { text, values, is_required }: Statement,
) -> Result<Vec<Row>> {
    // SQLite would number `$2` by its first position in the text, but it takes `?2` as written.
    let mut prepared = connection.prepare_cached(&text.replace('$', "?"))?;
    let values = values.into_iter().map(|cell| match cell {
        Cell::Null => Value::Null,
        Cell::Number(number) => Value::Integer(number),
        Cell::Text(text) => Value::Text(text),
        Cell::Bytes(bytes) => Value::Blob(bytes),
    });
    let columns = prepared.column_count();
    let read = |row: &rusqlite::Row<'_>| {
        (0..columns).map(|column| cell(row.get(column)?)).collect::<Result<_>>().map(Row)
    };
    let rows: Vec<_> =
        prepared.query_and_then(params_from_iter(values), read)?.collect::<Result<_>>()?;
    ensure!(!is_required || !rows.is_empty(), NotLeader);
    Ok(rows)
}

fn cell(value: Value) -> Result<Cell> {
    Ok(match value {
        Value::Null => Cell::Null,
        Value::Integer(number) => Cell::Number(number),
        Value::Text(text) => Cell::Text(text),
        Value::Blob(bytes) => Cell::Bytes(bytes),
        Value::Real(_) => bail!("it holds a fraction, which no noderoll writes"),
    })
}
