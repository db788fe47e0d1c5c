//! The store in PostgreSQL, which several coordinators can share.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use noderoll_proto::Exit;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, NoTls};
use tokio_util::task::AbortOnDropHandle;

use super::postgres_url::{CONNECT_DEADLINE, Url};
use super::sql::{Cell, CommitUnknown, Connection, NotLeader, Row, Statement};
use crate::trust::Distrust;

const TRANSACTION_DEADLINE: Duration = Duration::from_secs(120);
const IN_FLIGHT: usize = 256;
/// A leader that freezes within a transaction must not keep the lease's row locked against its
/// successor.
const SESSION: &str =
    "SET idle_in_transaction_session_timeout = '4s'; SET client_min_messages = warning";

pub(super) struct Postgres {
    url: Url,
    begin: &'static str,
    /// A transaction takes the session out, so that one which is cancelled also closes its
    /// connection.
    session: Mutex<Option<Session>>,
}

struct Session {
    client: Client,
    _driver: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Postgres {
    pub fn writer(url: &Url) -> Self {
        Self {
            url: url.clone(),
            begin: "BEGIN ISOLATION LEVEL READ COMMITTED",
            session: Mutex::default(),
        }
    }

    pub fn reader(url: &Url) -> Self {
        Self { begin: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", ..Self::writer(url) }
    }

    async fn connect(&self) -> Result<Session> {
        let config = &self.url.config;
        let connected = match self.url.tls.clone() {
            Some(tls) => {
                config.connect(tls).await.map(|(client, driver)| (client, tokio::spawn(driver)))
            }
            None => {
                config.connect(NoTls).await.map(|(client, driver)| (client, tokio::spawn(driver)))
            }
        };
        let (client, driver) = connected.map_err(explain_refusal)?;
        let session = Session { client, _driver: AbortOnDropHandle::new(driver) };
        session.client.batch_execute(SESSION).await.map_err(describe)?;
        Ok(session)
    }
}

#[async_trait]
impl Connection for Postgres {
    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Vec<Row>>> {
        let mut slot = self.session.lock().await;
        let all_but_the_commit = async {
            let session = match slot.take().filter(|session| !session.client.is_closed()) {
                Some(session) => session,
                None => timeout(CONNECT_DEADLINE * 2, self.connect())
                    .await
                    .context("it does not answer")??,
            };
            session.client.batch_execute(self.begin).await.map_err(describe)?;
            // The statements are pipelined: they are sent in order, without waiting for each
            // answer.
            let sent = stream::iter(statements).map(|statement| run(&session.client, statement));
            let rows = sent.buffered(IN_FLIGHT).try_collect().await?;
            anyhow::Ok((session, rows))
        };
        let (session, rows) = timeout(TRANSACTION_DEADLINE, all_but_the_commit)
            .await
            .context("it does not answer")??;
        let committed = timeout(TRANSACTION_DEADLINE, session.client.batch_execute("COMMIT")).await;
        committed.context(CommitUnknown)?.map_err(describe).context(CommitUnknown)?;
        *slot = Some(session);
        Ok(rows)
    }
}

async fn run(
    client: &Client,
    Statement { text, values, is_required }: Statement,
) -> Result<Vec<Row>> {
    let typed: Vec<(&(dyn ToSql + Sync), Type)> = values
        .iter()
        .map(|cell| match cell {
            Cell::Null => (&None::<&str> as _, Type::UNKNOWN),
            Cell::Number(number) => (number as _, Type::INT8),
            Cell::Text(text) => (text as _, Type::TEXT),
            Cell::Bytes(bytes) => (bytes as _, Type::BYTEA),
        })
        .collect();
    let rows = client.query_typed(&text, &typed).await.map_err(describe)?;
    ensure!(!is_required || !rows.is_empty(), NotLeader);
    let read = |row: &tokio_postgres::Row| {
        let cells = row.columns().iter().enumerate().map(|(place, column)| match *column.type_() {
            Type::INT8 => row.try_get::<_, Option<i64>>(place).map(Cell::from),
            Type::BYTEA => row.try_get::<_, Option<Vec<u8>>>(place).map(Cell::from),
            _ => row.try_get::<_, Option<String>>(place).map(Cell::from),
        });
        Ok(Row(cells.collect::<Result<_, _>>()?))
    };
    rows.iter().map(read).collect()
}

/// What no second try would mend is bad input, and so ends a coordinator that is standing by.
fn explain_refusal(error: tokio_postgres::Error) -> anyhow::Error {
    let lacks_tls = std::error::Error::source(&error)
        .is_some_and(|cause| cause.to_string().contains("does not support TLS"));
    let message = match Distrust::behind(&error) {
        Some(it @ Distrust::UnknownAuthority) => {
            format!("{it}; give its authority, or that certificate itself, as `sslrootcert=FILE`")
        }
        Some(it @ Distrust::OtherName(_)) => {
            format!("{it}; use one of its names, or `sslmode=verify-ca` with `sslrootcert`")
        }
        Some(other) => format!("{other}; check its certificate, and `sslcert` if there is one"),
        None if lacks_tls => "it has no TLS; turn `ssl` on there, or say `sslmode=disable`".into(),
        None => match error.code().map(|code| code.code()) {
            // These codes mean a wrong user, password or database.
            Some("28000" | "28P01" | "3D000") => describe(error).to_string(),
            _ => return describe(error),
        },
    };
    Exit::BadInput.because(message)
}

/// Leaves out the server's detail, which quotes the row.
fn describe(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(said) => anyhow!("PostgreSQL says: {}", said.message()),
        None => error.into(),
    }
}
