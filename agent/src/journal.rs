//! The journal: a directory for each step, synced before the step begins and again when it has ended.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use noderoll_proto::terminal::remark;
use noderoll_proto::v1::{Outcome, outcome::Status};
use noderoll_proto::{MOST_OUTPUT, sha256};
use serde::{Deserialize, Serialize};

use crate::{state, system};

const STEPS: &str = "steps";
const RECORD: &str = "record.json";
/// A rollout that was cut off for longer than this, and then sends an old step again, is not expected.
const KEPT_FOR: Duration = Duration::from_secs(180 * 24 * 3600);
const CHUNK: u64 = 64 << 10;

#[derive(Clone)]
pub struct Entry {
    pub step: String,
    pub directory: PathBuf,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub step: String,
    pub began_at: Timestamp,
    pub boot_id: String,
    pub ending: Option<Ending>,
    /// The coordinator's, in hex.
    #[serde(default)]
    pub memo: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ending {
    Succeeded,
    #[serde(rename_all = "camelCase")]
    Failed {
        message: String,
        exit_code: Option<i32>,
    },
    Unknown(String),
}

/// Where a step's output goes. With no file, as for `noderoll-agent clean`, it goes to the terminal.
#[derive(Clone, Default)]
pub struct Log(Option<PathBuf>);

impl Entry {
    pub fn of(step: &str) -> Self {
        Self {
            step: step.to_owned(),
            directory: state::path(STEPS).join(format!("{:.24}", sha256(step.as_bytes()))),
        }
    }

    pub fn record(&self) -> Result<Option<Record>> {
        state::read(self.directory.join(RECORD))
    }

    /// Gives the record of an earlier beginning, if there was one.
    pub fn begin(&self, memo: &[u8]) -> Result<Record> {
        let record = match self.record()? {
            Some(record) => return Ok(record),
            None => Record {
                step: self.step.clone(),
                began_at: Timestamp::now(),
                boot_id: system::boot_id()?,
                ending: None,
                memo: hex::encode(memo),
            },
        };
        state::write(self.directory.join(RECORD), &record)?;
        Ok(record)
    }

    pub fn end(&self, ending: Ending) -> Result<()> {
        state::write(
            self.directory.join(RECORD),
            &Record { ending: Some(ending), ..self.begin(&[])? },
        )
    }

    pub fn forget(&self) -> Result<()> {
        system::unless_absent(fs::remove_dir_all(&self.directory), &self.directory).map(drop)
    }

    fn output_path(&self) -> PathBuf {
        self.directory.join("output")
    }

    pub fn log(&self) -> Log {
        Log(Some(self.output_path()))
    }

    /// The next piece of its output; empty if there is none for now.
    pub fn output(&self, offset: u64) -> Result<Vec<u8>> {
        let path = self.output_path();
        let Some(file) = system::unless_absent(File::open(&path), &path)? else {
            return Ok(Vec::new());
        };
        let length = file.metadata()?.len();
        if offset == MOST_OUTPUT && length > offset {
            return Ok(format!(
                "\n[cut at {} MiB; the rest is in {}]\n",
                MOST_OUTPUT >> 20,
                path.display()
            )
            .into());
        }
        let mut data =
            vec![0; usize::try_from(length.min(MOST_OUTPUT).saturating_sub(offset).min(CHUNK))?];
        file.read_exact_at(&mut data, offset)?;
        Ok(data)
    }
}

impl Ending {
    pub fn failed(message: impl Into<String>) -> Self {
        Self::Failed { message: message.into(), exit_code: None }
    }

    pub fn into_result(self) -> Result<()> {
        match self {
            Self::Succeeded => Ok(()),
            Self::Failed { message, .. } | Self::Unknown(message) => anyhow::bail!(message),
        }
    }

    pub fn outcome(self, step: &str) -> Outcome {
        let (status, message, exit_code) = match self {
            Self::Succeeded => (Status::Succeeded, String::new(), None),
            Self::Failed { message, exit_code } => (Status::Failed, message, exit_code),
            Self::Unknown(message) => (Status::Unknown, message, None),
        };
        Outcome { step: step.to_owned(), status: status.into(), exit_code, message }
    }
}

impl Log {
    /// A line that cannot be written must not fail the step.
    pub fn say(&self, line: impl AsRef<str>) {
        match &self.0 {
            Some(path) => drop(
                File::options()
                    .create(true)
                    .append(true)
                    .open(path)
                    .and_then(|mut file| writeln!(file, "{}", line.as_ref())),
            ),
            None => remark(line),
        }
    }
}

/// The oldest first.
pub fn records() -> Result<Vec<Record>> {
    let read = system::entries(state::path(STEPS))?
        .into_iter()
        .map(|directory| state::read::<Record>(directory.join(RECORD)));
    let mut records: Vec<_> = read.filter_map(Result::transpose).collect::<Result<_>>()?;
    records.sort_by_key(|record| record.began_at);
    Ok(records)
}

pub fn memos(prefix: &str) -> Result<Vec<Vec<u8>>> {
    let records = records()?
        .into_iter()
        .filter(|record| record.step.starts_with(prefix) && !record.memo.is_empty());
    Ok(records.map(|record| hex::decode(record.memo)).collect::<Result<_, _>>()?)
}

pub fn prune() -> Result<()> {
    let is_old = |record: &Record| {
        record.ending.is_some()
            && Duration::try_from(Timestamp::now().duration_since(record.began_at))
                .is_ok_and(|age| age > KEPT_FOR)
    };
    records()?.into_iter().filter(is_old).try_for_each(|record| Entry::of(&record.step).forget())
}
