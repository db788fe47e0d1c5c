//! The `generic` driver of `docker-machine`, which makes no machine but takes over the host at an
//! address.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use noderoll_engine::registry::Machine;
use parking_lot::Mutex;

use crate::json_file;

/// This file is in the machine's directory, so it is deleted with the machine.
const CLAIM: &str = "address.json";

/// Returns the host's `ADDRESS:PORT`.
pub(super) fn target(machine: &Machine) -> Result<String> {
    let address = machine.generic_address();
    let address = address.context("its template lacks the parameter `generic-ip-address`")?;
    let port =
        machine.template_spec.parameters.get("generic-ssh-port").map_or("22", String::as_str);
    Ok(format!("{address}:{port}"))
}

/// Fails if another machine is that host, since `create` would rename it and restart its Docker.
/// `directory` is the machine's own, and the other machines' lie beside it.
pub(super) fn claim(directory: &Path, target: &str) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock();
    for other in fs::read_dir(directory.parent().unwrap_or(directory))? {
        let other = other?;
        let claimed = json_file::read::<String>(&other.path().join(CLAIM))?;
        if other.path() != directory && claimed.as_deref() == Some(target) {
            bail!(
                "the host at its `generic-ip-address` is already the machine {}; \
                 give each host a template of its own, or use the driver `inventory`",
                other.file_name().display()
            );
        }
    }
    json_file::write(&directory.join(CLAIM), &target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_one_machine_until_that_is_deleted() {
        let machines = tempfile::tempdir().unwrap();
        let [a, b, c] = ["a", "b", "c"].map(|name| machines.path().join(name));
        claim(&a, "10.0.0.1:22").unwrap();
        claim(&a, "10.0.0.1:22").unwrap();
        claim(&b, "10.0.0.1:2222").unwrap();
        assert!(claim(&c, "10.0.0.1:22").unwrap_err().to_string().contains("the machine a;"));
        fs::remove_dir_all(a).unwrap();
        claim(&c, "10.0.0.1:22").unwrap();
    }
}
