//! The record of a run, without its operations. Renaming one of its fields changes the format.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Version;
use crate::lifecycle::{Control, Direction, Origin, Request, RunMeta};
use crate::spec::{BlueGreen, RolloutSpec};
use crate::{RolloutName, UserName};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Record {
    #[serde(default = "Version::first")]
    version: Version,
    name: RolloutName,
    run: u32,
    applied_at: Timestamp,
    applied_by: String,
    author: Option<UserName>,
    spec: RolloutSpec,
    earlier: Vec<RolloutSpec>,
    direction: Direction,
    control: Control,
    approved: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    aborted_by: Option<String>,
    pool: Option<PoolRecord>,
    request: Option<Request>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repair: Option<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct PoolRecord {
    blue_green: Option<BlueGreen>,
    automatic: bool,
}

impl Serialize for RunMeta {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            name,
            run,
            applied_at,
            applied_by,
            author,
            spec,
            earlier,
            origin,
            direction,
            control,
            approved,
            aborted_by,
        } = self.clone();
        let repair = if let Origin::Repair { number } = origin { Some(number) } else { None };
        let (pool, request) = match origin {
            Origin::Rollout | Origin::Repair { .. } => (None, None),
            Origin::Pool { blue_green, automatic } => {
                (Some(PoolRecord { blue_green, automatic }), None)
            }
            Origin::Request(request) => (None, Some(request)),
        };
        let version = Version::CURRENT;
        Record {
            version,
            name,
            run,
            applied_at,
            applied_by,
            author,
            spec,
            earlier,
            direction,
            control,
            approved,
            aborted_by,
            pool,
            request,
            repair,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RunMeta {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let it = Record::deserialize(deserializer)?;
        let origin = match (it.pool, it.request) {
            (Some(PoolRecord { blue_green, automatic }), _) => {
                Origin::Pool { blue_green, automatic }
            }
            (None, Some(request)) => Origin::Request(request),
            (None, None) => it.repair.map_or(Origin::Rollout, |number| Origin::Repair { number }),
        };
        let Record {
            name,
            run,
            applied_at,
            applied_by,
            author,
            spec,
            earlier,
            direction,
            control,
            approved,
            aborted_by,
            ..
        } = it;
        Ok(Self {
            name,
            run,
            applied_at,
            applied_by,
            author,
            spec,
            earlier,
            origin,
            direction,
            control,
            approved,
            aborted_by,
        })
    }
}
