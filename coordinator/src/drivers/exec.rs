//! Any program: the verb is its argument, and the request is JSON on its standard input.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::bootstrap::Bootstrap;
use super::call::Call;
use super::{Driver, MachineState, Protocol};

pub(super) struct Exec;

#[derive(Deserialize)]
struct Status {
    state: MachineState,
}

impl Protocol for Exec {
    fn create(&self, driver: &Driver, bootstrap: &Bootstrap) -> Vec<Call> {
        vec![call(driver, "create", Some(bootstrap))]
    }

    fn delete(&self, driver: &Driver) -> Result<Option<Call>> {
        Ok(Some(call(driver, "delete", None)))
    }

    fn status(&self, driver: &Driver) -> Option<Call> {
        Some(call(driver, "status", None))
    }

    fn state(&self, answer: &[u8]) -> Result<MachineState, &'static str> {
        let status = serde_json::from_slice::<Status>(answer);
        status
            .map(|status| status.state)
            .map_err(|_| r#"{"state": "Running"}, or "Stopped" or "Absent""#)
    }
}

fn call(driver: &Driver, verb: &str, bootstrap: Option<&Bootstrap>) -> Call {
    let machine = &driver.machine;
    let request = json!({
        "name": machine.name,
        "cluster": machine.cluster,
        "pool": machine.pool,
        "parameters": machine.template_spec.parameters,
        "credential": driver.secrets.expose(),
        "directory": driver.own_directory().display().to_string(),
        "enrolment": bootstrap,
    });
    driver.call([verb.to_owned()], format!("{request}\n"))
}
