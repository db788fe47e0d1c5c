//! Drivers, credentials, templates, pools, machines, schedules and refused requests, a row for each.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use anyhow::Result;
use noderoll_engine::RolloutName;
use noderoll_engine::registry::{PoolRegistry, Schedule};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::sql::sql;
use super::{Store, Write};

const SCHEDULE: &str = "schedule";

impl Store {
    pub(super) async fn registry(&self) -> Result<PoolRegistry> {
        Ok(PoolRegistry {
            installation: String::new(),
            drivers: self.all("driver").await?,
            credentials: self.all("credential").await?,
            templates: self.all("template").await?,
            pools: self.all("pool").await?,
            machines: self.all("machine").await?,
            schedules: self.all(SCHEDULE).await?,
            refused_requests: self.all("refused-request").await?,
        })
    }

    async fn all<K: Ord + From<String>, V: DeserializeOwned>(
        &self,
        kind: &str,
    ) -> Result<BTreeMap<K, V>> {
        let query = sql!("SELECT name, record FROM estate WHERE kind = $1", kind);
        self.rows(query, |row| Ok((row.text(0)?.into(), row.json(1)?))).await
    }
}

impl Write {
    pub fn schedule(name: &RolloutName, schedule: &Schedule) -> Result<Self> {
        let record = Some(serde_json::to_string(schedule)?);
        Ok(Self::PoolRegistry { kind: SCHEDULE, name: name.to_string(), record })
    }

    pub fn between(before: &PoolRegistry, after: &PoolRegistry) -> Result<Vec<Self>> {
        let kinds = [
            changes("driver", &before.drivers, &after.drivers)?,
            changes("credential", &before.credentials, &after.credentials)?,
            changes("template", &before.templates, &after.templates)?,
            changes("pool", &before.pools, &after.pools)?,
            changes("machine", &before.machines, &after.machines)?,
            changes(SCHEDULE, &before.schedules, &after.schedules)?,
            changes("refused-request", &before.refused_requests, &after.refused_requests)?,
        ];
        Ok(kinds.into_iter().flatten().collect())
    }
}

fn changes<K: Ord + Borrow<str>, V: PartialEq + Serialize>(
    kind: &'static str,
    before: &BTreeMap<K, V>,
    after: &BTreeMap<K, V>,
) -> Result<Vec<Write>> {
    let names = after.keys().chain(before.keys().filter(|name| !after.contains_key::<K>(name)));
    let write = |name: &K| {
        let record = after.get::<K>(name).map(serde_json::to_string).transpose()?;
        Ok(Write::PoolRegistry { kind, name: name.borrow().to_owned(), record })
    };
    names.filter(|name| before.get::<K>(name) != after.get::<K>(name)).map(write).collect()
}
