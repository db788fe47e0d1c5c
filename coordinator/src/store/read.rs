//! Every query of the store.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use jiff::Timestamp;
use noderoll_engine::host::{Host, Marks};
use noderoll_engine::pools::Estate;
use noderoll_engine::rollout::Rollout;
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::{ClusterName, HostId, StepId};
use noderoll_proto::v1::{Event, LogEntry};
use rusqlite::{Connection, Params, Row, params};
use serde::de::DeserializeOwned;

use super::Store;
use crate::pki::KeyFingerprint;

/// What the coordinator keeps in memory too.
pub struct Contents {
    pub hosts: Vec<(Host, KeyFingerprint)>,
    pub marks: Marks,
    pub clusters: BTreeMap<ClusterName, ClusterSpec>,
    /// The oldest first.
    pub rollouts: Vec<Rollout>,
    pub redirect: Option<String>,
    pub estate: Estate,
}

pub struct StoredToken {
    /// Of its secret, which is not kept.
    pub sha256: String,
    pub expires_at: Timestamp,
    pub uses_left: Option<u32>,
    pub host: Option<HostId>,
}

impl Store {
    pub async fn load(&self) -> Result<Contents> {
        let contents = self.with(|db| {
            let rollout = |row: &Row<'_>| {
                let turns = rows(
                    db,
                    "SELECT record FROM turns WHERE rollout = $1 ORDER BY place",
                    [text(row, 0)?],
                    |row| json(row, 0),
                )?;
                Ok(Rollout { header: json(row, 1)?, turns })
            };
            Ok(Contents {
                estate: super::estate::load(db)?,
                hosts: rows(db, "SELECT record, key_sha256 FROM hosts", [], |row| {
                    Ok((json(row, 0)?, KeyFingerprint(text(row, 1)?)))
                })?,
                marks: rows(db, "SELECT host, mark FROM marks", [], |row| {
                    Ok((text(row, 0)?.into(), json(row, 1)?))
                })?,
                clusters: rows(db, "SELECT name, spec FROM clusters", [], |row| {
                    Ok((text(row, 0)?.into(), json(row, 1)?))
                })?,
                rollouts: rows(
                    db,
                    "SELECT id, header FROM rollouts ORDER BY sequence",
                    [],
                    rollout,
                )?,
                redirect: first(
                    db,
                    "SELECT value FROM settings WHERE name = 'redirect'",
                    [],
                    |row| text(row, 0),
                )?,
            })
        });
        contents.await.context("cannot read the coordinator's database")
    }

    pub async fn token(&self, sha256: String) -> Result<Option<StoredToken>> {
        let token = |row: &Row<'_>| {
            let host: Option<String> = row.get(3)?;
            Ok(StoredToken {
                sha256: text(row, 0)?,
                expires_at: time(row, 1)?,
                uses_left: row.get(2)?,
                host: host.map(Into::into),
            })
        };
        self.with(move |db| {
            first(
                db,
                "SELECT sha256, expires_at, uses_left, host FROM tokens WHERE sha256 = $1",
                [sha256],
                token,
            )
        })
        .await
    }

    /// The last `limit`, the oldest first.
    pub async fn events(&self, limit: u32) -> Result<Vec<Event>> {
        let sql = "SELECT at, actor, rollout, node, message FROM events WHERE sequence > (SELECT MAX(sequence) FROM events) - $1 ORDER BY sequence";
        let event = |row: &Row<'_>| {
            Ok(Event {
                at: time(row, 0)?.to_string(),
                actor: text(row, 1)?,
                rollout: text(row, 2)?,
                node: text(row, 3)?,
                message: text(row, 4)?,
            })
        };
        self.with(move |db| rows(db, sql, [limit], event)).await
    }

    /// A page of a host's log, each entry with the number to go on from.
    pub async fn logs(&self, host: HostId, after: i64) -> Result<Vec<(i64, LogEntry)>> {
        let sql = "SELECT sequence, at, step, title, data FROM logs WHERE host = $1 AND sequence > $2 ORDER BY sequence LIMIT 100";
        let entry = |row: &Row<'_>| {
            Ok((
                row.get(0)?,
                LogEntry {
                    at: time(row, 1)?.to_string(),
                    step: text(row, 2)?,
                    title: text(row, 3)?,
                    data: row.get(4)?,
                },
            ))
        };
        self.with(move |db| rows(db, sql, params![host.as_str(), after], entry)).await
    }

    pub async fn log_length(&self, step: StepId) -> Result<u64> {
        let sql = "SELECT COALESCE(SUM(LENGTH(data)), 0) FROM logs WHERE step = $1";
        self.with(move |db| {
            Ok(db.query_row(sql, [step.as_str()], |row| row.get::<_, i64>(0))?.cast_unsigned())
        })
        .await
    }

    pub async fn saved_settings(&self, host: HostId) -> Result<Option<Vec<u8>>> {
        self.with(move |db| {
            first(db, "SELECT sealed FROM saved_settings WHERE host = $1", [host.as_str()], |row| {
                Ok(row.get(0)?)
            })
        })
        .await
    }
}

pub(super) fn rows<T, All: FromIterator<T>>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    read: impl Fn(&Row<'_>) -> Result<T>,
) -> Result<All> {
    db.prepare_cached(sql)?.query_and_then(values, read)?.collect()
}

fn first<T>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    read: impl Fn(&Row<'_>) -> Result<T>,
) -> Result<Option<T>> {
    Ok(rows::<T, Vec<T>>(db, sql, values, read)?.pop())
}

pub(super) fn text(row: &Row<'_>, column: usize) -> Result<String> {
    Ok(row.get(column)?)
}

fn time(row: &Row<'_>, column: usize) -> Result<Timestamp> {
    Ok(Timestamp::from_second(row.get(column)?)?)
}

pub(super) fn json<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> Result<T> {
    Ok(serde_json::from_str(&text(row, column)?)?)
}
