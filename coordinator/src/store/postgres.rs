//! The store in PostgreSQL, which several coordinators can share.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use noderoll_proto::{Exit, tls};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::sql::{Cell, CommitUnknown, Connection, NotLeader, Row, Statement};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const TRANSACTION_DEADLINE: Duration = Duration::from_secs(120);
const IN_FLIGHT: usize = 256;
/// A leader that freezes within a transaction must not keep the lease's row locked against its
/// successor.
const SESSION: &str =
    "SET idle_in_transaction_session_timeout = '4s'; SET client_min_messages = warning";

/// Where the database is, and how to log in.
#[derive(Clone)]
pub struct Url {
    config: Config,
    /// This is `None` for a connection without TLS.
    tls: Option<MakeRustlsConnect>,
}

impl Url {
    /// No error quotes the URL, since it may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let (base, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
        ensure!(
            base.starts_with("postgres://") || base.starts_with("postgresql://"),
            "write it as postgres://USER:PASSWORD@HOST/DATABASE"
        );
        let (of_tls, others): (Vec<_>, Vec<_>) = query
            .split('&')
            .partition(|pair| pair.starts_with("sslmode=") || pair.starts_with("sslrootcert="));
        let setting = |key| of_tls.iter().find_map(|pair| pair.strip_prefix(key));
        let mut config: Config =
            format!("{base}?{}", others.join("&")).parse().map_err(describe)?;

        let is_local = |host: &Host| match host {
            Host::Tcp(name) => {
                name == "localhost" || name.parse().is_ok_and(|it: IpAddr| it.is_loopback())
            }
            Host::Unix(_) => true,
        };
        let is_plain = match setting("sslmode=") {
            None => {
                of_tls.is_empty()
                    && config.get_hostaddrs().is_empty()
                    && config.get_hosts().iter().all(is_local)
            }
            Some("disable") => true,
            Some("require" | "verify-ca" | "verify-full") => false,
            Some(_) => anyhow::bail!(
                "`sslmode` is `verify-full` or `disable`, since the database holds the CA's key"
            ),
        };
        config.ssl_mode(if is_plain { SslMode::Disable } else { SslMode::Require });
        config
            .connect_timeout(CONNECT_DEADLINE)
            .target_session_attrs(TargetSessionAttrs::ReadWrite);
        config.application_name("noderoll");

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match setting("sslrootcert=") {
            None | Some("system") => rustls_native_certs::load_native_certs().certs,
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .with_context(|| format!("cannot read the certificates in {path}"))?,
        });
        let tls = ClientConfig::builder_with_provider(Arc::new(tls::provider()))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { config, tls: (!is_plain).then(|| MakeRustlsConnect::new(tls)) })
    }
}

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
        let (client, driver) =
            connected.map_err(|cause| match cause.code().map(|code| code.code()) {
                // These codes mean a wrong user, password or database.
                Some("28000" | "28P01" | "3D000") => Exit::BadInput.because(describe(cause)),
                _ => describe(cause),
            })?;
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

/// Leaves out the server's detail, which quotes the row.
fn describe(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(said) => anyhow!("PostgreSQL says: {}", said.message()),
        None => error.into(),
    }
}
