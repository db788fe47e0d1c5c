//! `rancher-machine` and `docker-machine`, each machine with a store of its own.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::bootstrap::Bootstrap;
use super::call::Call;
use super::{Driver, MachineState, Protocol, generic};
use crate::{json_file, process};

pub(super) struct DockerMachine;

impl Protocol for DockerMachine {
    fn prepare(&self, driver: &Driver) -> Result<()> {
        // The program's built-in SSH client asks for a terminal, on which the enrollment script
        // never ends.
        let path = std::env::var_os("PATH").unwrap_or_default();
        ensure!(
            std::env::split_paths(&path).any(|place| process::is_executable(&place.join("ssh"))),
            "the coordinator has no `ssh` on its PATH; install OpenSSH's client"
        );
        if driver.spec.takes_over_hosts() {
            generic::claim(&driver.directory, &generic::target(&driver.machine)?)?;
        }
        Ok(())
    }

    fn create(&self, driver: &Driver, bootstrap: &Bootstrap) -> Vec<Call> {
        let name = driver.machine.name.as_str();
        let plugin = driver.spec.machine_driver.as_deref().unwrap_or_default();
        let parameters = driver.machine.template_spec.parameters.iter();
        let flags: Vec<_> = parameters.map(|(flag, value)| format!("--{flag}={value}")).collect();
        let create = ["create", "--driver", plugin]
            .into_iter()
            .chain(flags.iter().map(String::as_str))
            .chain([name]);
        let script = if driver.spec.takes_over_hosts() {
            &bootstrap.script_for_used_host
        } else {
            &bootstrap.script
        };
        vec![
            call(driver, create),
            Call { input: script.clone(), ..call(driver, ["ssh", name, "sudo sh"]) },
        ]
    }

    // This never passes --force, with which the program forgets a machine that it could not delete.
    fn delete(&self, driver: &Driver) -> Result<Option<Call>> {
        let name = driver.machine.name.as_str();
        let Some(saved) = json_file::read::<Value>(&config(driver))? else { return Ok(None) };
        // Without that id, `rm` succeeds and leaves the machine running.
        ensure!(
            !(saved["Driver"]["MachineId"] == "" && driver.creation_was_cut_short()?),
            "its creation was interrupted before its id was saved; delete any machine called {name} by hand, and then `noderoll delete host {name}`"
        );
        Ok(Some(call(driver, ["rm", "-y", name])))
    }

    fn status(&self, driver: &Driver) -> Option<Call> {
        config(driver).exists().then(|| call(driver, ["status", driver.machine.name.as_str()]))
    }

    fn state(&self, answer: &[u8]) -> Result<MachineState, &'static str> {
        match String::from_utf8_lossy(answer).lines().next_back() {
            Some("Running") => Ok(MachineState::Running),
            Some(
                "Paused" | "Saved" | "Stopped" | "Stopping" | "Starting" | "Error" | "Timeout",
            ) => Ok(MachineState::Stopped),
            _ => Err("a state, such as Running"),
        }
    }

    /// The program saves its password at creation and would use it for ever, so between runs its
    /// file holds a placeholder.
    fn expose_secrets(&self, driver: &Driver, expose: bool) -> Result<()> {
        let Some(mut saved) = json_file::read::<Value>(&config(driver))? else { return Ok(()) };
        for (key, secret) in driver.secrets.expose().iter().filter(|(_, secret)| !secret.is_empty())
        {
            let stand_in = &format!("noderoll-credential:{key}");
            let (from, to) = if expose { (stand_in, secret) } else { (secret, stand_in) };
            if let Some(settings) = saved.get_mut("Driver") {
                swap(settings, from, to);
            }
        }
        json_file::write(&config(driver), &saved)
    }
}

fn swap(value: &mut Value, from: &str, to: &str) {
    match value {
        Value::String(text) if text == from => to.clone_into(text),
        Value::Object(fields) => fields.values_mut().for_each(|field| swap(field, from, to)),
        _ => {}
    }
}

/// The program writes this file before it creates the machine, and removes it once the machine is
/// deleted.
fn config(driver: &Driver) -> PathBuf {
    driver.own_directory().join("machines").join(driver.machine.name.as_str()).join("config.json")
}

/// Other users can see arguments, so the credential is passed in the flags' environment variables.
fn call<'a>(driver: &Driver, arguments: impl IntoIterator<Item = &'a str>) -> Call {
    let store = ["--storage-path".to_owned(), driver.own_directory().display().to_string()];
    let no_crash_reports = ("MACHINE_BUGSNAG_API_TOKEN".to_owned(), "no-report".to_owned());
    let env = driver.secrets.expose().clone().into_iter().chain([no_crash_reports]).collect();
    let arguments = store.into_iter().chain(arguments.into_iter().map(str::to_owned));
    Call { env, ..driver.call(arguments, String::new()) }
}
