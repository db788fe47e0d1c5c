//! Drivers, credentials, templates, pools and machines, a row for each.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use anyhow::Result;
use noderoll_engine::pools::Estate;
use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Write;
use super::read::{json, rows, text};

pub(super) fn load(db: &Connection) -> Result<Estate> {
    Ok(Estate {
        installation: String::new(),
        drivers: all(db, "driver")?,
        credentials: all(db, "credential")?,
        templates: all(db, "template")?,
        pools: all(db, "pool")?,
        machines: all(db, "machine")?,
    })
}

fn all<K: Ord + From<String>, V: DeserializeOwned>(
    db: &Connection,
    kind: &str,
) -> Result<BTreeMap<K, V>> {
    rows(db, "SELECT name, record FROM estate WHERE kind = $1", [kind], |row| {
        Ok((text(row, 0)?.into(), json(row, 1)?))
    })
}

impl Write {
    pub fn between(before: &Estate, after: &Estate) -> Result<Vec<Self>> {
        let kinds = [
            changes("driver", &before.drivers, &after.drivers)?,
            changes("credential", &before.credentials, &after.credentials)?,
            changes("template", &before.templates, &after.templates)?,
            changes("pool", &before.pools, &after.pools)?,
            changes("machine", &before.machines, &after.machines)?,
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
        Ok(Write::Estate { kind, name: name.borrow().to_owned(), record })
    };
    names.filter(|name| before.get::<K>(name) != after.get::<K>(name)).map(write).collect()
}
