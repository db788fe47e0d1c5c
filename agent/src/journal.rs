//! The journal: a directory for each step, synced before the step begins and again when it has ended.

use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use noderoll_proto::terminal::remark;
use noderoll_proto::{MOST_OUTPUT, sha256};
use serde::{Deserialize, Serialize};

use crate::host::files::{entries, unless_absent};
use crate::host::{self, state};

const STEPS: &str = "steps";
const RECORD: &str = "record.json";
/// A step that is sent again after this long would run again. No rollout is expected to stall for so long.
const RETENTION: Duration = Duration::from_secs(180 * 24 * 3600);
const CHUNK: u64 = 64 << 10;

#[derive(Clone)]
pub struct Entry {
    pub step: String,
    pub directory: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    #[serde(rename = "step")]
    pub step: String,
    #[serde(rename = "beganAt")]
    pub began_at: Timestamp,
    #[serde(rename = "bootId")]
    pub boot_id: String,
    #[serde(rename = "ending")]
    pub outcome: Option<StepOutcome>,
    /// The coordinator's sealed checkpoint, in hex. A coordinator that is restored from a backup reads it back.
    #[serde(rename = "memo")]
    pub checkpoint: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum StepOutcome {
    #[serde(rename = "succeeded")]
    Succeeded,
    #[serde(rename = "failed")]
    Failed {
        #[serde(rename = "message")]
        message: String,
        #[serde(rename = "exitCode")]
        exit_code: Option<i32>,
    },
    #[serde(rename = "unknown")]
    Unknown(String),
}

/// Receives a step's output. With no file, as for `noderoll-agent clean`, it prints to the terminal.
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

    /// Returns the existing record, if the step has begun before.
    pub fn begin(&self, checkpoint: &[u8]) -> Result<Record> {
        if let Some(record) = self.record()? {
            return Ok(record);
        }
        let record = Record {
            step: self.step.clone(),
            began_at: Timestamp::now(),
            boot_id: host::boot_id()?,
            outcome: None,
            checkpoint: hex::encode(checkpoint),
        };
        state::write(self.directory.join(RECORD), &record)?;
        Ok(record)
    }

    pub fn end(&self, outcome: StepOutcome) -> Result<()> {
        let record = Record { outcome: Some(outcome), ..self.begin(&[])? };
        state::write(self.directory.join(RECORD), &record)
    }

    pub fn remove(&self) -> Result<()> {
        unless_absent(fs::remove_dir_all(&self.directory), &self.directory).map(drop)
    }

    fn output_path(&self) -> PathBuf {
        self.directory.join("output")
    }

    pub fn log(&self) -> Log {
        Log(Some(self.output_path()))
    }

    /// Returns the next chunk of the step's output, which is empty if there is no more for now.
    pub fn output(&self, offset: u64) -> Result<Vec<u8>> {
        let path = self.output_path();
        let Some(file) = unless_absent(File::open(&path), &path)? else {
            return Ok(Vec::new());
        };
        let length = file.metadata()?.len();
        if offset == MOST_OUTPUT && length > offset {
            let limit = MOST_OUTPUT >> 20;
            let notice = format!("\n[cut at {limit} MiB; its end is in {}]\n", path.display());
            return Ok(notice.into());
        }
        let mut data =
            vec![0; usize::try_from(length.min(MOST_OUTPUT).saturating_sub(offset).min(CHUNK))?];
        file.read_exact_at(&mut data, offset)?;
        Ok(data)
    }
}

impl StepOutcome {
    pub fn failed(message: impl Into<String>) -> Self {
        Self::Failed { message: message.into(), exit_code: None }
    }
}

impl fmt::Display for StepOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Succeeded => "succeeded",
            Self::Failed { message, .. } | Self::Unknown(message) => message,
        })
    }
}

impl Log {
    /// Ignores errors, since a line that cannot be written must not fail the step.
    pub fn say(&self, line: impl AsRef<str>) {
        let Some(path) = &self.0 else { return remark(line) };
        if let Ok(mut file) = File::options().create(true).append(true).open(path) {
            let _ = writeln!(file, "{}", line.as_ref());
        }
    }
}

/// Returns the oldest first.
pub fn records() -> Result<Vec<Record>> {
    let read = entries(state::path(STEPS))?
        .into_iter()
        .map(|directory| state::read::<Record>(directory.join(RECORD)));
    let mut records: Vec<_> = read.filter_map(Result::transpose).collect::<Result<_>>()?;
    records.sort_by_key(|record| record.began_at);
    Ok(records)
}

pub fn checkpoints(prefix: &str) -> Result<Vec<Vec<u8>>> {
    let records = records()?
        .into_iter()
        .filter(|record| record.step.starts_with(prefix) && !record.checkpoint.is_empty());
    Ok(records.map(|record| hex::decode(record.checkpoint)).collect::<Result<_, _>>()?)
}

pub fn prune() -> Result<()> {
    let is_old = |record: &Record| {
        record.outcome.is_some()
            && Duration::try_from(Timestamp::now().duration_since(record.began_at))
                .is_ok_and(|age| age > RETENTION)
    };
    records()?.into_iter().filter(is_old).try_for_each(|record| Entry::of(&record.step).remove())
}
