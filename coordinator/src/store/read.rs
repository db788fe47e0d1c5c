//! Every query of the store.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::host::{Host, Marks};
use noderoll_engine::lifecycle::RunMeta;
use noderoll_engine::registry::PoolRegistry;
use noderoll_engine::run::Run;
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::{ClusterName, HostId, RunId, StepId};
use noderoll_proto::v1::{Event, LogEntry};

use super::sql::{Row, sql};
use super::{Setting, Store, StoredToken};
use crate::pki::KeyFingerprint;
use crate::users::User;

/// The part of the store that the coordinator also keeps in memory.
#[derive(Debug, PartialEq)]
pub struct Contents {
    pub hosts: Vec<(Host, KeyFingerprint)>,
    pub users: BTreeMap<KeyFingerprint, User>,
    pub marks: Marks,
    pub clusters: BTreeMap<ClusterName, ClusterSpec>,
    /// The oldest run comes first.
    pub runs: Vec<Run>,
    pub redirect: Vec<String>,
    pub registry: PoolRegistry,
}

impl Store {
    /// Only the leader writes, so nothing changes between these queries.
    pub async fn load(&self) -> Result<Contents> {
        let query = sql!("SELECT id, header FROM rollouts ORDER BY sequence");
        let headers: Vec<(String, RunMeta)> =
            self.rows(query, |row| Ok((row.text(0)?, row.json(1)?))).await?;
        let mut runs = Vec::new();
        for (id, meta) in headers {
            let query = sql!("SELECT record FROM turns WHERE rollout = $1 ORDER BY place", id);
            runs.push(Run { meta, operations: self.rows(query, |row| row.json(0)).await? });
        }
        let redirect = self.setting(Setting::Redirect).await?;
        Ok(Contents {
            hosts: self
                .rows(sql!("SELECT record, key_sha256 FROM hosts ORDER BY id"), |row| {
                    Ok((row.json(0)?, KeyFingerprint(row.text(1)?)))
                })
                .await?,
            users: self
                .rows(sql!("SELECT key_sha256, record FROM users"), |row| {
                    Ok((KeyFingerprint(row.text(0)?), row.json(1)?))
                })
                .await?,
            marks: self
                .rows(sql!("SELECT host, mark FROM marks"), |row| {
                    Ok((row.text(0)?.into(), row.json(1)?))
                })
                .await?,
            clusters: self
                .rows(sql!("SELECT name, spec FROM clusters"), |row| {
                    Ok((row.text(0)?.into(), row.json(1)?))
                })
                .await?,
            runs,
            redirect: redirect.iter().flat_map(|all| all.split(',')).map(str::to_owned).collect(),
            registry: self.registry().await?,
        })
    }

    pub async fn setting(&self, setting: Setting) -> Result<Option<String>> {
        let query = sql!("SELECT value FROM settings WHERE name = $1", setting.name());
        self.first(query, |row| row.text(0)).await
    }

    pub async fn token(&self, sha256: String) -> Result<Option<StoredToken>> {
        let text = "SELECT sha256, expires_at, uses_left, host FROM tokens WHERE sha256 = $1";
        self.first(sql!(text, sha256), token).await
    }

    /// Returns those that have not expired at `now`, the first to do so first.
    pub async fn tokens(&self, now: Timestamp) -> Result<Vec<StoredToken>> {
        let text = "SELECT sha256, expires_at, uses_left, host FROM tokens WHERE expires_at > $1 ORDER BY expires_at, sha256";
        self.rows(sql!(text, now.as_second()), token).await
    }

    /// Returns the last `limit` events, the oldest first.
    pub async fn events(&self, limit: i64) -> Result<Vec<Event>> {
        let text = "SELECT * FROM events WHERE sequence > (SELECT MAX(sequence) FROM events) - $1 ORDER BY sequence";
        self.rows(sql!(text, limit), event).await
    }

    pub async fn audit(&self) -> Result<Vec<Event>> {
        self.rows(sql!("SELECT * FROM audit ORDER BY sequence"), event).await
    }

    /// Returns a run's entries in the audit log, up to the start of the next run.
    pub async fn audit_of_run(&self, run: &RunMeta, next: Option<Timestamp>) -> Result<Vec<Event>> {
        let text =
            "SELECT * FROM audit WHERE rollout = $1 AND at >= $2 AND at < $3 ORDER BY sequence";
        let until = next.map_or(i64::MAX, Timestamp::as_second);
        self.rows(sql!(text, run.name.as_str(), run.applied_at.as_second(), until), event).await
    }

    /// Returns a page of a host's log, each entry with its sequence number.
    pub async fn logs(&self, host: HostId, after: i64) -> Result<Vec<(i64, LogEntry)>> {
        let text = "SELECT sequence, at, step, title, data FROM logs WHERE host = $1 AND sequence > $2 ORDER BY sequence LIMIT 100";
        self.rows(sql!(text, host.as_str(), after), |row| Ok((row.number(0)?, entry(row)?))).await
    }

    /// Returns each host's last few entries in a run, each cut down to its end.
    pub async fn log_ends(&self, run: &RunId) -> Result<Vec<(HostId, LogEntry)>> {
        let text = "SELECT host, at, step, title, SUBSTR(data, CASE WHEN LENGTH(data) > 2048 THEN LENGTH(data) - 2047 ELSE 1 END)
            FROM logs WHERE sequence IN (
                SELECT sequence FROM (
                    SELECT sequence, ROW_NUMBER() OVER (PARTITION BY host ORDER BY sequence DESC) AS age FROM logs WHERE step LIKE $1
                ) AS numbered WHERE age <= 8
            ) ORDER BY sequence";
        self.rows(sql!(text, format!("{run}.%")), |row| Ok((row.text(0)?.into(), entry(row)?)))
            .await
    }

    pub async fn log_length(&self, step: StepId) -> Result<u64> {
        let query =
            sql!("SELECT COALESCE(SUM(LENGTH(data)), 0) FROM logs WHERE step = $1", step.as_str());
        Ok(self.first(query, |row| row.number(0)).await?.unwrap_or(0).cast_unsigned())
    }

    pub async fn saved_settings(&self, host: HostId) -> Result<Option<Vec<u8>>> {
        let query = sql!("SELECT sealed FROM saved_settings WHERE host = $1", host.as_str());
        self.first(query, |row| row.bytes(0)).await
    }

    /// Returns the id of the data directory in which a step began.
    pub async fn directory_of(&self, step: &StepId) -> Result<Option<String>> {
        let query = sql!("SELECT directory FROM local_steps WHERE step = $1", step.as_str());
        self.first(query, |row| row.text(0)).await
    }
}

fn token(row: &Row) -> Result<StoredToken> {
    Ok(StoredToken {
        sha256: row.text(0)?,
        expires_at: row.time(1)?,
        uses_left: row.optional(2, Row::number)?.map(u32::try_from).transpose()?,
        host: row.optional(3, Row::text)?.map(Into::into),
    })
}

fn event(row: &Row) -> Result<Event> {
    Ok(Event {
        at: row.time(1)?.to_string(),
        actor: row.text(2)?,
        rollout: row.text(3)?,
        node: row.text(4)?,
        message: row.text(5)?,
    })
}

fn entry(row: &Row) -> Result<LogEntry> {
    Ok(LogEntry {
        at: row.time(1)?.to_string(),
        step: row.text(2)?,
        title: row.text(3)?,
        data: row.bytes(4)?,
    })
}
