//! Every change to the store.

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::host::{Host, Mark};
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::registry::Actor;
use noderoll_engine::run::Run;
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::{ClusterName, HostId, RunId, StepId};
use serde_json::to_string as json;

use super::sql::{Statement, sql};
use super::{Store, StoredToken};
use crate::pki::KeyFingerprint;
use crate::users::User;

/// This is enough for several rollouts of the largest cluster.
const EVENTS_KEPT: i64 = 500_000;
const AUDIT_KEPT: i64 = 500_000;

pub enum Write {
    Token(StoredToken),
    /// The token goes by the hash of its secret.
    DeleteToken(String),
    Host(Box<Host>, KeyFingerprint),
    DeleteHost(HostId),
    User(KeyFingerprint, User),
    DeleteUser(KeyFingerprint),
    Mark(HostId, Mark),
    Unmark(HostId, Mark),
    Cluster(ClusterName, Box<ClusterSpec>),
    DeleteCluster(ClusterName),
    Rollout(Box<Run>),
    Operation(RunId, usize, Box<NodeOperation>),
    DeleteRollout(RunId),
    Event(Event),
    /// An event that someone brought about. It goes into both the event log and the audit log.
    Audit(Event),
    Log {
        host: HostId,
        step: StepId,
        title: String,
        data: Vec<u8>,
    },
    /// The step begins in the data directory with this id.
    LocalStep(StepId, String),
    SavedSettings(HostId, Vec<u8>),
    ForgetSavedSettings,
    Setting(Setting, String),
    /// The row is deleted if `record` is `None`.
    PoolRegistry {
        kind: &'static str,
        name: String,
        record: Option<String>,
    },
}

#[derive(Clone, Copy)]
pub enum Setting {
    /// The CA's certificate and key, and the former CAs' certificates, as JSON.
    Authority,
    /// The key that seals saved settings and checkpoints, in hex.
    SealingKey,
    /// Addresses, with commas between them.
    Redirect,
    /// Who put each mark on its host and why, as JSON.
    MarkNotes,
}

impl Setting {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Authority => "authority",
            Self::SealingKey => "vault-key",
            Self::Redirect => "redirect",
            Self::MarkNotes => "mark-notes",
        }
    }
}

#[derive(Clone, Default)]
pub struct Event {
    pub actor: String,
    pub rollout: String,
    pub node: String,
    pub message: String,
}

impl Store {
    /// Stores the writes in one transaction, and only while this process is the leader.
    pub async fn commit(&self, writes: &[Write]) -> Result<()> {
        let mut statements = Vec::new();
        for write in writes {
            statements.extend(write.statements(Timestamp::now().as_second())?);
        }
        if !statements.is_empty() {
            self.write(statements).await?;
        }
        for write in writes {
            if let Write::Audit(entry) = write {
                entry.log();
            }
        }
        Ok(())
    }

    /// Returns the setting. On the first start, it makes and stores it.
    pub async fn setting_or(
        &self,
        setting: Setting,
        make: impl FnOnce() -> Result<String>,
    ) -> Result<String> {
        if let Some(value) = self.setting(setting).await? {
            return Ok(value);
        }
        let value = make()?;
        self.commit(&[Write::Setting(setting, value.clone())]).await.map(|()| value)
    }
}

impl Event {
    pub fn log(&self) {
        let [actor, rollout, node] =
            [&self.actor, &self.rollout, &self.node].map(|it| Some(it).filter(|it| !it.is_empty()));
        tracing::info!(actor, rollout, node, "{}", noderoll_proto::printable(&self.message));
    }

    fn append(&self, table: &str, kept: i64, now: i64) -> [Statement; 2] {
        let Self { actor, rollout, node, message } = self.clone();
        let last = format!("(SELECT COALESCE(MAX(sequence), 0) FROM {table})");
        let insert = format!("INSERT INTO {table} VALUES ({last} + 1, $1, $2, $3, $4, $5)");
        [
            sql!(insert, now, actor, rollout, node, message),
            sql!(format!("DELETE FROM {table} WHERE sequence <= {last} - $1"), kept),
        ]
    }
}

/// Returns an entry for the audit log. `rollout` and `node` may be empty.
pub fn audit(actor: &Actor, rollout: &str, node: &str, message: impl Into<String>) -> Write {
    Write::Audit(Event {
        actor: actor.name.to_string(),
        rollout: rollout.into(),
        node: node.into(),
        message: message.into(),
    })
}

impl Write {
    pub fn run(run: Run) -> Self {
        Self::Rollout(Box::new(run))
    }

    fn statements(&self, now: i64) -> Result<Vec<Statement>> {
        Ok(match self {
            Self::Token(StoredToken { sha256, expires_at, uses_left, host }) => {
                let text = "INSERT INTO tokens VALUES ($1, $2, $3, $4) ON CONFLICT (sha256) DO UPDATE SET uses_left = $3";
                let uses_left = uses_left.map(i64::from);
                let host = host.as_ref().map(HostId::as_str);
                vec![
                    sql!("DELETE FROM tokens WHERE expires_at < $1", now),
                    sql!(text, sha256, expires_at.as_second(), uses_left, host),
                ]
            }
            Self::DeleteToken(sha256) => vec![sql!("DELETE FROM tokens WHERE sha256 = $1", sha256)],
            Self::Host(host, key) => {
                let text = "INSERT INTO hosts VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET key_sha256 = $2, record = $3";
                vec![sql!(text, host.id.as_str(), &key.0, json(host)?)]
            }
            Self::DeleteHost(host) => {
                let rows = [
                    "hosts WHERE id",
                    "tokens WHERE host",
                    "marks WHERE host",
                    "saved_settings WHERE host",
                ];
                rows.map(|rows| sql!(format!("DELETE FROM {rows} = $1"), host.as_str())).into()
            }
            Self::User(key, user) => {
                vec![sql!("INSERT INTO users VALUES ($1, $2)", &key.0, json(user)?)]
            }
            Self::DeleteUser(key) => vec![sql!("DELETE FROM users WHERE key_sha256 = $1", &key.0)],
            Self::Mark(host, mark) => vec![sql!(
                "INSERT INTO marks VALUES ($1, $2) ON CONFLICT DO NOTHING",
                host.as_str(),
                json(mark)?
            )],
            Self::Unmark(host, mark) => vec![sql!(
                "DELETE FROM marks WHERE host = $1 AND mark = $2",
                host.as_str(),
                json(mark)?
            )],
            Self::Cluster(name, spec) => {
                let text = "INSERT INTO clusters VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET spec = $2";
                vec![sql!(text, name.as_str(), json(spec)?)]
            }
            Self::DeleteCluster(name) => {
                vec![sql!("DELETE FROM clusters WHERE name = $1", name.as_str())]
            }
            Self::Rollout(run) => whole(run)?,
            Self::Operation(id, place, op) => {
                let text = "UPDATE turns SET record = $1 WHERE rollout = $2 AND place = $3";
                vec![sql!(text, json(op)?, id.as_str(), i64::try_from(*place)?)]
            }
            Self::DeleteRollout(id) => vec![
                sql!("DELETE FROM turns WHERE rollout = $1", id.as_str()),
                sql!("DELETE FROM logs WHERE step LIKE $1", format!("{id}.%")),
                sql!("DELETE FROM local_steps WHERE step LIKE $1", format!("{id}.%")),
                sql!("DELETE FROM rollouts WHERE id = $1", id.as_str()),
            ],
            Self::Event(event) => event.append("events", EVENTS_KEPT, now).into(),
            Self::Audit(entry) => entry
                .append("events", EVENTS_KEPT, now)
                .into_iter()
                .chain(entry.append("audit", AUDIT_KEPT, now))
                .collect(),
            Self::Log { host, step, title, data } => {
                let text = "INSERT INTO logs VALUES ((SELECT COALESCE(MAX(sequence), 0) + 1 FROM logs), $1, $2, $3, $4, $5)";
                vec![sql!(text, now, host.as_str(), step.as_str(), title, data.clone())]
            }
            Self::LocalStep(step, directory) => {
                vec![sql!("INSERT INTO local_steps VALUES ($1, $2)", step.as_str(), directory)]
            }
            Self::SavedSettings(host, sealed) => {
                let text = "INSERT INTO saved_settings VALUES ($1, $2) ON CONFLICT (host) DO UPDATE SET sealed = $2";
                vec![sql!(text, host.as_str(), sealed.clone())]
            }
            Self::ForgetSavedSettings => vec![sql!("DELETE FROM saved_settings")],
            Self::Setting(setting, value) => {
                let text = "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";
                vec![sql!(text, setting.name(), value)]
            }
            Self::PoolRegistry { kind, name, record: Some(record) } => {
                let text = "INSERT INTO estate VALUES ($1, $2, $3) ON CONFLICT (kind, name) DO UPDATE SET record = $3";
                vec![sql!(text, *kind, name, record)]
            }
            Self::PoolRegistry { kind, name, record: None } => {
                vec![sql!("DELETE FROM estate WHERE kind = $1 AND name = $2", *kind, name)]
            }
        })
    }
}

fn whole(run: &Run) -> Result<Vec<Statement>> {
    let id = run.meta.id();
    let text = "INSERT INTO rollouts VALUES ($1, (SELECT COALESCE(MAX(sequence), 0) + 1 FROM rollouts), $2) \
                ON CONFLICT (id) DO UPDATE SET header = $2";
    let mut statements = vec![
        sql!(text, id.as_str(), json(&run.meta)?),
        sql!("DELETE FROM turns WHERE rollout = $1", id.as_str()),
    ];
    for (place, op) in (0_i64..).zip(&run.operations) {
        let text = "INSERT INTO turns VALUES ($1, $2, $3)";
        statements.push(sql!(text, id.as_str(), place, json(op)?));
    }
    Ok(statements)
}
