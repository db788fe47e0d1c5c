//! Making and deleting machines, through a program that an admin has named.

pub mod bootstrap;
mod exec;
mod generic;
mod machine;
mod process;
pub mod secrets;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderoll_engine::pools::Machine;
use noderoll_engine::spec::DriverSpec;
use noderoll_engine::{Span, StepId};
use noderoll_proto::sha256;
use serde::Deserialize;

use self::bootstrap::Bootstrap;
use self::process::Call;
use self::secrets::{Censor, Secrets};
use crate::child::{self, Failure};

pub type Log = dyn Fn(&str) + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum State {
    Running,
    Stopped,
    Absent,
}

/// A driver, for one machine.
pub struct Driver {
    spec: DriverSpec,
    machine: Machine,
    secrets: Secrets,
    /// There from before the machine is made until it is known to be gone.
    directory: PathBuf,
}

/// How a kind of program is told what to do.
trait Dialect: Sync {
    /// Fails if a creation could not succeed, or would harm another machine.
    fn prepare(&self, _: &Driver) -> Result<()> {
        Ok(())
    }

    fn create(&self, driver: &Driver, bootstrap: &Bootstrap) -> Vec<Call>;
    /// `None` if the program is certain to have no such machine. So too for `status`.
    fn delete(&self, driver: &Driver) -> Result<Option<Call>>;
    fn status(&self, driver: &Driver) -> Option<Call>;
    fn state(&self, answer: &[u8]) -> Result<State, &'static str>;

    /// Puts the credential into the program's own files, or takes it out of them.
    fn lend_secrets(&self, _: &Driver, _lend: bool) -> Result<()> {
        Ok(())
    }
}

pub fn directory(data: &Path, machine: &Machine) -> PathBuf {
    data.join("machines").join(machine.name.as_str())
}

impl Driver {
    pub fn new(
        spec: &DriverSpec,
        machine: &Machine,
        secrets: Secrets,
        data: &Path,
    ) -> Result<Self> {
        ensure!(
            child::is_executable(&spec.program),
            "the coordinator has no executable {}",
            spec.program.display()
        );
        let directory = directory(data, machine);
        Ok(Self { spec: spec.clone(), machine: machine.clone(), secrets, directory })
    }

    pub fn timeout(&self) -> Span {
        self.spec.timeout
    }

    /// Whether another step may have left a machine of this name.
    pub fn was_tried_before(&self, step: &StepId) -> bool {
        self.receipts().exists() && !self.receipt(step, 0).exists()
    }

    /// Each call is made once for `step`, however often the coordinator restarts.
    pub async fn create(&self, step: &StepId, bootstrap: &Bootstrap, log: &Log) -> Result<()> {
        let (lock, censor) = (
            self.begin().await?,
            Censor::of(self.secrets.expose().values().chain([&bootstrap.token])),
        );
        let made = async {
            self.dialect().prepare(self)?;
            for (number, call) in self.dialect().create(self, bootstrap).into_iter().enumerate() {
                let receipt = self.receipt(step, number);
                if receipt.exists() {
                    log(
                        "The coordinator restarted meanwhile, and lost the rest of the driver's output.\n",
                    );
                    child::judge_receipt(&receipt, call.timeout)?;
                } else {
                    call.run(&lock, &receipt, &censor, log).await?;
                }
            }
            self.require(State::Running).await
        };
        made.await.and(self.dialect().lend_secrets(self, false))
    }

    /// Safe to repeat. It waits for a creation that is still going.
    pub async fn delete(&self, log: &Log) -> Result<()> {
        let lock = self.begin().await?;
        let deleted = async {
            if let Some(call) = self.dialect().delete(self)? {
                call.run(
                    &lock,
                    &self.receipts().join("delete"),
                    &Censor::of(self.secrets.expose().values()),
                    log,
                )
                .await?;
            }
            self.require(State::Absent).await
        };
        deleted.await.and(self.dialect().lend_secrets(self, false))?;
        fs::remove_dir_all(&self.directory)
            .with_context(|| format!("cannot remove {}", self.directory.display()))
    }

    fn creation_was_cut_short(&self) -> Result<bool> {
        let receipts: Vec<_> =
            fs::read_dir(self.receipts())?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        Ok(receipts.iter().any(|path| {
            path.extension().is_some_and(|number| number == "0")
                && matches!(
                    child::judge_receipt(path, self.spec.timeout),
                    Err(Failure::TimedOut(_) | Failure::CutShort)
                )
        }))
    }

    async fn begin(&self) -> Result<File> {
        for directory in [self.receipts(), self.own_directory()] {
            fs::create_dir_all(&directory)
                .with_context(|| format!("cannot make {}", directory.display()))?;
        }
        self.directory
            .ancestors()
            .take(3)
            .try_for_each(|directory| File::open(directory)?.sync_all())?;
        let lock = process::lock(&self.directory).await?;
        self.dialect().lend_secrets(self, true).map(|()| lock)
    }

    /// An exit status of 0 is not taken for proof.
    async fn require(&self, wanted: State) -> Result<()> {
        let censor = Censor::of(self.secrets.expose().values());
        let state = match self.dialect().status(self) {
            None => State::Absent,
            Some(call) => {
                let answer = call.ask(&censor).await.context("`status` failed")?;
                self.dialect().state(&answer).map_err(|expected| {
                    anyhow::anyhow!(
                        "`status` did not print {expected}{}",
                        process::quote(&censor.clean(&answer)).unwrap_or_default()
                    )
                })?
            }
        };
        ensure!(state == wanted, "it reported success, but `status` says {state:?}");
        Ok(())
    }

    fn dialect(&self) -> &dyn Dialect {
        if self.spec.machine_driver.is_some() { &machine::DockerMachine } else { &exec::Exec }
    }

    fn call(&self, arguments: impl IntoIterator<Item = String>, input: String) -> Call {
        let words =
            [self.spec.program.display().to_string()].into_iter().chain(arguments).collect();
        Call { words, env: Vec::new(), input, timeout: self.spec.timeout }
    }

    /// Where the program may keep what it must remember.
    fn own_directory(&self) -> PathBuf {
        self.directory.join("state")
    }

    fn receipts(&self) -> PathBuf {
        self.directory.join("receipts")
    }

    fn receipt(&self, step: &StepId, number: usize) -> PathBuf {
        self.receipts().join(format!("{:.16}.{number}", sha256(step.as_str().as_bytes())))
    }
}
