//! Making and deleting machines, through a program that an admin has named.

pub mod bootstrap;
mod call;
mod exec;
mod generic;
mod machine;
pub mod secrets;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use noderoll_engine::registry::Machine;
use noderoll_engine::spec::DriverSpec;
use noderoll_engine::{HumanDuration, StepId};
use noderoll_proto::sha256;
use serde::Deserialize;

use self::bootstrap::Bootstrap;
use self::call::Call;
use self::secrets::{Redactor, Secrets};
use crate::process::{self, Failure};

pub type Log = dyn Fn(&str) + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum MachineState {
    Running,
    Stopped,
    Absent,
}

/// A driver, bound to one machine. Its program can outlive the coordinator, so each call holds the
/// machine's lock and records its exit status in the machine's directory.
pub struct Driver {
    spec: DriverSpec,
    machine: Machine,
    secrets: Secrets,
    /// This exists from before the machine is made until it is known to be gone.
    directory: PathBuf,
}

/// How a kind of program is told what to do.
trait Protocol: Sync {
    /// Fails if a creation could not succeed, or would harm another machine.
    fn prepare(&self, _: &Driver) -> Result<()> {
        Ok(())
    }

    fn create(&self, driver: &Driver, bootstrap: &Bootstrap) -> Vec<Call>;
    /// This and `status` return `None` if the program is certain to have no such machine.
    fn delete(&self, driver: &Driver) -> Result<Option<Call>>;
    fn status(&self, driver: &Driver) -> Option<Call>;
    fn state(&self, answer: &[u8]) -> Result<MachineState, &'static str>;

    /// Puts the credential into the program's own files, or takes it out of them.
    fn expose_secrets(&self, _: &Driver, _expose: bool) -> Result<()> {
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
            process::is_executable(&spec.program),
            "the coordinator has no executable {}",
            spec.program.display()
        );
        if let Some((key, _)) =
            secrets.expose().iter().find(|(key, value)| !spec.takes_credential(key, value))
        {
            bail!(
                "its credential sets {key}, which is no part of a login; \
                 take that out, or have an admin add `credentialKeys: [{key}]` to the driver"
            );
        }
        let directory = directory(data, machine);
        Ok(Self { spec: spec.clone(), machine: machine.clone(), secrets, directory })
    }

    pub fn timeout(&self) -> HumanDuration {
        self.spec.timeout
    }

    /// Returns whether another step may have left a machine of this name.
    pub fn was_tried_before(&self, step: &StepId) -> bool {
        self.exit_files().exists() && !self.exit_file(step, 0).exists()
    }

    /// Each call is made once for `step`, however often the coordinator restarts.
    pub async fn create(&self, step: &StepId, bootstrap: &Bootstrap, log: &Log) -> Result<()> {
        let lock = self.begin().await?;
        let redactor = Redactor::of(self.secrets.expose().values().chain([&bootstrap.token]));
        let made = async {
            self.protocol().prepare(self)?;
            for (number, call) in self.protocol().create(self, bootstrap).into_iter().enumerate() {
                let exit_file = self.exit_file(step, number);
                if exit_file.exists() {
                    log(
                        "The coordinator restarted meanwhile, and lost the rest of the driver's output.\n",
                    );
                    process::check_exit_file(&exit_file, call.timeout)?;
                } else {
                    call.run(&lock, &exit_file, &redactor, log).await?;
                }
            }
            self.require(MachineState::Running).await
        };
        made.await.and(self.protocol().expose_secrets(self, false))
    }

    /// Waits for a creation that is still running, and is safe to repeat.
    pub async fn delete(&self, log: &Log) -> Result<()> {
        let lock = self.begin().await?;
        let deleted = async {
            if let Some(call) = self.protocol().delete(self)? {
                let redactor = Redactor::of(self.secrets.expose().values());
                call.run(&lock, &self.exit_files().join("delete"), &redactor, log).await?;
            }
            self.require(MachineState::Absent).await
        };
        deleted.await.and(self.protocol().expose_secrets(self, false))?;
        fs::remove_dir_all(&self.directory)
            .with_context(|| format!("cannot remove {}", self.directory.display()))
    }

    fn creation_was_cut_short(&self) -> Result<bool> {
        let exit_files: Vec<_> = fs::read_dir(self.exit_files())?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<_>>()?;
        Ok(exit_files.iter().any(|path| {
            path.extension().is_some_and(|number| number == "0")
                && matches!(
                    process::check_exit_file(path, self.spec.timeout),
                    Err(Failure::TimedOut(_) | Failure::CutShort)
                )
        }))
    }

    async fn begin(&self) -> Result<File> {
        for directory in [self.exit_files(), self.own_directory(), self.working_directory()] {
            fs::create_dir_all(&directory)
                .with_context(|| format!("cannot make {}", directory.display()))?;
        }
        for directory in self.directory.ancestors().take(3) {
            File::open(directory)?.sync_all()?;
        }
        let lock = call::lock(&self.directory).await?;
        self.protocol().expose_secrets(self, true).map(|()| lock)
    }

    /// Asks the driver for the machine's state, since an exit status of 0 is no proof.
    async fn require(&self, wanted: MachineState) -> Result<()> {
        let redactor = Redactor::of(self.secrets.expose().values());
        let state = match self.protocol().status(self) {
            None => MachineState::Absent,
            Some(call) => {
                let answer = call.query(&redactor).await.context("`status` failed")?;
                self.protocol().state(&answer).map_err(|expected| {
                    anyhow::anyhow!(
                        "`status` did not print {expected}{}",
                        call::quote(&redactor.redact(&answer)).unwrap_or_default()
                    )
                })?
            }
        };
        ensure!(state == wanted, "it reported success, but `status` says {state:?}");
        Ok(())
    }

    fn protocol(&self) -> &dyn Protocol {
        if self.spec.machine_driver.is_some() { &machine::DockerMachine } else { &exec::Exec }
    }

    fn call(&self, arguments: impl IntoIterator<Item = String>, input: String) -> Call {
        let arguments = arguments.into_iter().collect();
        let program = self.spec.program.clone();
        let directory = self.working_directory();
        Call { program, arguments, directory, env: Vec::new(), input, timeout: self.spec.timeout }
    }

    /// The program may keep its own files here.
    fn own_directory(&self) -> PathBuf {
        self.directory.join("state")
    }

    /// Nothing is put here, so a parameter that is a relative path names none of the coordinator's files.
    fn working_directory(&self) -> PathBuf {
        self.directory.join("work")
    }

    fn exit_files(&self) -> PathBuf {
        self.directory.join("receipts")
    }

    fn exit_file(&self, step: &StepId, number: usize) -> PathBuf {
        self.exit_files().join(format!("{:.16}.{number}", sha256(step.as_str().as_bytes())))
    }
}
