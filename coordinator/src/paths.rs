//! The layout of the coordinator's data directory.

use std::path::PathBuf;

use anyhow::Result;
use noderoll_engine::{ClusterName, StepId};
use noderoll_proto::{random, sha256};

use crate::json_file;

#[derive(Clone)]
pub struct Paths {
    pub data: PathBuf,
    pub hooks: PathBuf,
    /// This id tells the data directory from those of other coordinators.
    pub id: String,
}

impl Paths {
    pub fn new(data: PathBuf, hooks: PathBuf) -> Result<Self> {
        let file = data.join("id.json");
        let id = json_file::read(&file)?.map_or_else(|| random::<8>().map(hex::encode), Ok)?;
        if !file.exists() {
            json_file::write(&file, &id)?;
        }
        Ok(Self { data, hooks, id })
    }

    /// A hook that runs on the coordinator leaves its output and exit status here.
    pub fn of_step(&self, step: &StepId) -> PathBuf {
        self.data.join("steps").join(sha256(step.as_str().as_bytes()))
    }

    pub fn of_cluster(&self, name: &ClusterName) -> PathBuf {
        self.data.join("clusters").join(name.as_str())
    }
}
