//! What the agent reports about its host.

use noderoll_proto::hooks::declared_variables;
use noderoll_proto::v1::{Facts, HookVariables};
use sysinfo::System;

use crate::connection::Connection;
use crate::distribution;
use crate::host;
use crate::host::files::{self, entries, file_name};

pub async fn gather(connection: &Connection) -> Facts {
    let (installation, installation_error) = match distribution::detect().await {
        Ok(installation) => (installation, String::new()),
        Err(cause) => (None, format!("{cause:#}")),
    };
    let mut hooks = entries(host::HOOKS).unwrap_or_default();
    hooks.retain(|path| files::is_executable(path));
    let declared = hooks.iter().filter_map(|path| {
        let names = Vec::from_iter(declared_variables(path).ok()?);
        (!names.is_empty()).then(|| (file_name(path).to_owned(), names.join(" ")))
    });
    let expiry = installation.as_ref().and_then(|it| distribution::first_expiry(it).ok()?);
    let identity = connection.identity.lock().clone();
    Facts {
        hostname: host::hostname(),
        machine_id: host::machine_id(),
        hardware_id: host::hardware_id(),
        boot_id: host::boot_id().unwrap_or_default(),
        os: System::long_os_version().unwrap_or_default(),
        kernel: host::kernel(),
        architecture: host::architecture().into(),
        addresses: host::network::addresses().iter().map(ToString::to_string).collect(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        allow_scripts: identity.allow_scripts,
        authority_sha256: identity.ca_sha256,
        hook_variables: Some(HookVariables { declared: declared.collect() }),
        hooks: hooks.iter().map(|path| file_name(path).to_owned()).collect(),
        reboot_required: host::boot::reboot_seems_due(),
        booted_at: host::boot::booted_at().ok(),
        certificates_expire_at: expiry.map(|it| it.as_second()),
        installation,
        installation_error,
    }
}
