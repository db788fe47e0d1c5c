//! The tables, and the way from each released format to the present one.

use anyhow::Result;
use noderoll_proto::Exit;

use super::Store;
use super::sql::{Connection, Statement, sql};

/// These are applied in order. One that has been released is never edited.
const MIGRATIONS: [&str; 1] = [include_str!("0001.sql")];

/// Every format has these tables, since they are read before the lease is held.
const FOUNDATION: &str = "CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS leader (id BIGINT PRIMARY KEY, epoch BIGINT NOT NULL, pulse BIGINT NOT NULL, held BIGINT NOT NULL);
    INSERT INTO leader SELECT 1, 0, 0, 0 WHERE NOT EXISTS (SELECT 1 FROM leader)";

/// A backup holds these tables, and `logs`.
pub(super) const TABLES: [&str; 13] = [
    "settings",
    "tokens",
    "hosts",
    "marks",
    "clusters",
    "rollouts",
    "turns",
    "events",
    "saved_settings",
    "estate",
    "audit",
    "users",
    "local_steps",
];

fn statements(script: &'static str) -> impl Iterator<Item = Statement> {
    script.split(';').map(str::trim).filter(|text| !text.is_empty()).map(|text| sql!(text))
}

/// Returns how many migrations the database has had. A newer format is refused.
pub(super) async fn applied(database: &dyn Connection) -> Result<i64> {
    let asked =
        statements(FOUNDATION).chain([sql!("SELECT version FROM migrations ORDER BY version")]);
    let rows = database.transact(asked.collect()).await?;
    let format = rows.iter().flatten().next_back().map_or(Ok(0), |row| row.number(0))?;
    if format > MIGRATIONS.len().try_into()? {
        return Err(Exit::Refused
            .because(format!("a newer noderoll wrote it (format {format}); run that version")));
    }
    Ok(format)
}

impl Store {
    /// Only a leader migrates, or a newer standby would change the tables under an older leader.
    pub(super) async fn migrate(&self) -> Result<()> {
        let applied = applied(&*self.shared.writer).await?;
        let due = (1..).zip(MIGRATIONS).filter(|(version, _)| *version > applied);
        let steps = due.flat_map(|(version, script): (i64, _)| {
            statements(script).chain([sql!("INSERT INTO migrations VALUES ($1)", version)])
        });
        self.write(steps.collect()).await
    }
}
