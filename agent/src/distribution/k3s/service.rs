//! The k3s or RKE2 unit that the host uses, and the configuration that it starts with.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::config::Config;
use super::flavor::Flavor;
use crate::distribution::kubelet;
use crate::host::disk::Disk;
use crate::host::files::{canonical, file_name};
use crate::host::state;
use crate::host::systemd::unit::{self, Unit};

/// This file names the unit that was stopped. Once that is disabled, nothing else tells RKE2's two units apart.
pub const STOPPED_UNIT: &str = "stopped-unit.json";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Server,
    Worker,
}

pub struct Service {
    pub flavor: Flavor,
    pub unit: Unit,
    pub config: Config,
    pub role: Role,
}

impl Service {
    /// The role is in the command, not in the unit's name. RKE2 installs a unit for each role,
    /// and `wanted` decides between them where the host runs neither and has neither enabled.
    pub fn find(flavor: Flavor, disk: &Disk, wanted: Option<Role>) -> Result<Option<Self>> {
        let mut services = Vec::new();
        for name in unit::names(disk, flavor.name())? {
            let unit = Unit::load(disk, &name)?;
            let role = unit.command.iter().skip(1).find_map(|word| match word.text.as_str() {
                "server" => Some(Role::Server),
                "agent" => Some(Role::Worker),
                _ => None,
            });
            if let Some(role) = role
                && file_name(unit.program()) == flavor.name()
            {
                services.push(Self {
                    flavor,
                    role,
                    config: Config::load(disk, flavor, &unit)?,
                    unit,
                });
            }
        }
        let stopped: Option<String> =
            if disk.is_over_host() { state::read(STOPPED_UNIT)? } else { None };
        Ok(services.into_iter().max_by_key(|service| {
            [
                service.unit.is_running(),
                service.unit.is_enabled(),
                Some(service.role) == wanted,
                Some(&service.unit.name) == stopped.as_ref(),
                service.has_run_as_server(),
                service.role == Role::Worker,
            ]
        }))
    }

    pub fn installed(flavor: Flavor) -> Result<Option<Self>> {
        Self::find(flavor, &Disk::host(), None)
    }

    pub fn on_host(flavor: Flavor) -> Result<Self> {
        Self::installed(flavor)?.with_context(|| format!("{flavor} is not installed on this host"))
    }

    /// Records that this is the unit in use, before it is disabled.
    pub fn record_unit(&self) -> Result<()> {
        state::write(STOPPED_UNIT, &self.unit.name)
    }

    pub fn is_server(&self) -> bool {
        self.role == Role::Server
    }

    /// A server unit that was installed and never started does not count.
    pub fn has_run_as_server(&self) -> bool {
        self.is_server() && self.server_path("tls").exists()
    }

    pub fn data_dir(&self) -> PathBuf {
        let given = self.config.value("data-dir");
        canonical(&given.map_or_else(|| self.flavor.default_data_dir(), PathBuf::from))
    }

    pub fn server_path(&self, path: &str) -> PathBuf {
        self.data_dir().join("server").join(path)
    }

    pub fn agent_path(&self, path: &str) -> PathBuf {
        self.data_dir().join("agent").join(path)
    }

    pub fn node_name(&self) -> Option<String> {
        kubelet::node_name(&std::fs::read(self.agent_path("client-kubelet.crt")).ok()?)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Server => "a server",
            Self::Worker => "a worker",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::host::disk::file;

    #[test]
    fn of_two_idle_units_the_role_is_never_guessed_from_a_directory() {
        let data = tempfile::tempdir().unwrap();
        let disk = Disk::of(&["server", "agent"].map(|role| {
            let unit = format!("/usr/lib/systemd/system/rke2-{role}.service");
            let command = format!("/usr/bin/rke2 {role} --data-dir {}", data.path().display());
            file(Path::new(&unit), 0o644, format!("[Service]\nExecStart={command}\n"))
        }));
        let role = |wanted| Service::find(Flavor::Rke2, &disk, wanted).unwrap().unwrap().role;

        assert_eq!(role(Some(Role::Server)), Role::Server);
        std::fs::create_dir_all(data.path().join("server/manifests")).unwrap();
        assert_eq!(role(None), Role::Worker);
        std::fs::create_dir(data.path().join("server/tls")).unwrap();
        assert_eq!(role(None), Role::Server);
    }
}
