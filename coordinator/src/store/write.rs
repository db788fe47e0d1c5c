//! Every change to the store.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use noderoll_engine::host::{Host, Mark};
use noderoll_engine::rollout::{Rollout, Turn};
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::{ClusterName, HostId, RunId, StepId};
use rusqlite::{Transaction, params};
use serde_json::to_string as json;

use super::{Store, StoredToken};
use crate::pki::KeyFingerprint;

/// Enough for several rollouts of the largest cluster.
const EVENTS_KEPT: i64 = 500_000;

pub enum Write {
    Token(StoredToken),
    Host(Box<Host>, KeyFingerprint),
    DeleteHost(HostId),
    Mark(HostId, Mark),
    Unmark(HostId, Mark),
    Cluster(ClusterName, Box<ClusterSpec>),
    DeleteCluster(ClusterName),
    Rollout(Box<Rollout>),
    Turn(RunId, usize, Box<Turn>),
    DeleteRollout(RunId),
    Event(Happening),
    Log {
        host: HostId,
        step: StepId,
        title: String,
        data: Vec<u8>,
    },
    SavedSettings(HostId, Vec<u8>),
    ForgetSavedSettings,
    Redirect(String),
    /// Without a record, it is deleted.
    Estate {
        kind: &'static str,
        name: String,
        record: Option<String>,
    },
}

#[derive(Default)]
pub struct Happening {
    pub actor: String,
    pub rollout: String,
    pub node: String,
    pub message: String,
}

impl Store {
    /// All of them or none, and only while this process is the leader.
    pub async fn commit(&self, writes: Vec<Write>) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let epoch = self.epoch.cast_signed();
        let committed = self.with(move |connection| {
            let transaction = connection.transaction()?;
            let leading: i64 =
                transaction.query_row("SELECT epoch FROM leader", [], |row| row.get(0))?;
            ensure!(leading == epoch, "another coordinator has become the leader");
            writes.iter().try_for_each(|write| write.apply(&transaction))?;
            Ok(transaction.commit()?)
        });
        committed.await.context("cannot write to the coordinator's database")
    }
}

impl Write {
    fn apply(&self, transaction: &Transaction<'_>) -> Result<()> {
        let now = Timestamp::now().as_second();
        let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| {
            anyhow::Ok(transaction.prepare_cached(sql)?.execute(values).map(drop)?)
        };
        match self {
            Self::Token(StoredToken { sha256, expires_at, uses_left, host }) => {
                run("DELETE FROM tokens WHERE expires_at < $1", params![now])?;
                let sql = "INSERT INTO tokens VALUES ($1, $2, $3, $4) ON CONFLICT (sha256) DO UPDATE SET uses_left = $3";
                run(
                    sql,
                    params![
                        sha256,
                        expires_at.as_second(),
                        uses_left,
                        host.as_ref().map(HostId::as_str)
                    ],
                )
            }
            Self::Host(host, key) => {
                let sql = "INSERT INTO hosts VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET key_sha256 = $2, record = $3";
                run(sql, params![host.id.as_str(), key.0, json(host)?])
            }
            Self::DeleteHost(host) => {
                let tables = [
                    "hosts WHERE id",
                    "tokens WHERE host",
                    "marks WHERE host",
                    "saved_settings WHERE host",
                ];
                tables.iter().try_for_each(|rows| {
                    run(&format!("DELETE FROM {rows} = $1"), params![host.as_str()])
                })
            }
            Self::Mark(host, mark) => run(
                "INSERT INTO marks VALUES ($1, $2) ON CONFLICT DO NOTHING",
                params![host.as_str(), json(mark)?],
            ),
            Self::Unmark(host, mark) => run(
                "DELETE FROM marks WHERE host = $1 AND mark = $2",
                params![host.as_str(), json(mark)?],
            ),
            Self::Cluster(name, spec) => run(
                "INSERT INTO clusters VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET spec = $2",
                params![name.as_str(), json(spec)?],
            ),
            Self::DeleteCluster(name) => {
                run("DELETE FROM clusters WHERE name = $1", params![name.as_str()])
            }
            Self::Rollout(rollout) => {
                let id = rollout.header.id();
                let sql = "INSERT INTO rollouts VALUES ($1, (SELECT COALESCE(MAX(sequence), 0) + 1 FROM rollouts), $2) \
                           ON CONFLICT (id) DO UPDATE SET header = $2";
                run(sql, params![id.as_str(), json(&rollout.header)?])?;
                run("DELETE FROM turns WHERE rollout = $1", params![id.as_str()])?;
                let mut turns = (0_i64..).zip(&rollout.turns);
                turns.try_for_each(|(place, turn)| {
                    run(
                        "INSERT INTO turns VALUES ($1, $2, $3)",
                        params![id.as_str(), place, json(turn)?],
                    )
                })
            }
            Self::Turn(id, place, turn) => run(
                "UPDATE turns SET record = $1 WHERE rollout = $2 AND place = $3",
                params![json(turn)?, id.as_str(), i64::try_from(*place)?],
            ),
            Self::DeleteRollout(id) => {
                run("DELETE FROM turns WHERE rollout = $1", params![id.as_str()])?;
                run("DELETE FROM logs WHERE step LIKE $1", params![format!("{id}.%")])?;
                run("DELETE FROM rollouts WHERE id = $1", params![id.as_str()])
            }
            Self::Event(Happening { actor, rollout, node, message }) => {
                let sql = "INSERT INTO events VALUES ((SELECT COALESCE(MAX(sequence), 0) + 1 FROM events), $1, $2, $3, $4, $5)";
                run(sql, params![now, actor, rollout, node, message])?;
                run(
                    "DELETE FROM events WHERE sequence <= (SELECT MAX(sequence) FROM events) - $1",
                    params![EVENTS_KEPT],
                )
            }
            Self::Log { host, step, title, data } => {
                let sql = "INSERT INTO logs VALUES ((SELECT COALESCE(MAX(sequence), 0) + 1 FROM logs), $1, $2, $3, $4, $5)";
                run(sql, params![now, host.as_str(), step.as_str(), title, data])
            }
            Self::SavedSettings(host, sealed) => run(
                "INSERT INTO saved_settings VALUES ($1, $2) ON CONFLICT (host) DO UPDATE SET sealed = $2",
                params![host.as_str(), sealed],
            ),
            Self::Estate { kind, name, record: Some(record) } => run(
                "INSERT INTO estate VALUES ($1, $2, $3) ON CONFLICT (kind, name) DO UPDATE SET record = $3",
                params![kind, name, record],
            ),
            Self::Estate { kind, name, record: None } => {
                run("DELETE FROM estate WHERE kind = $1 AND name = $2", params![kind, name])
            }
            Self::ForgetSavedSettings => run("DELETE FROM saved_settings", params![]),
            Self::Redirect(address) => run(
                "INSERT INTO settings VALUES ('redirect', $1) ON CONFLICT (name) DO UPDATE SET value = $1",
                params![address],
            ),
        }
    }
}
