//! Why a node does not work, from what its agent sees now and saw just before the change.

mod differences;
mod problems;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

pub use problems::Problem;

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub now: HostState,
    /// From just before the change in question. Without it, nothing can be blamed on that change.
    pub before: Option<HostState>,
    /// How far the host's clock is ahead of the coordinator's.
    pub clock_offset: SignedDuration,
}

#[derive(Clone, Debug, Default)]
pub struct HostState {
    /// By a name that a person can read.
    pub facts: BTreeMap<String, String>,
    pub failed_units: BTreeSet<String>,
    pub mounts: BTreeSet<String>,
    /// Those that drop or reject.
    pub firewall_rules: BTreeSet<String>,
    /// The hash of each configuration file. A file may hold a secret, so its hash is never shown.
    pub files: BTreeMap<String, String>,
    pub kubelet: Option<Service>,
    pub runtime: Option<Service>,
    pub disks: Vec<Disk>,
    pub runtime_error: Option<String>,
    pub network_error: Option<String>,
    pub api_server: String,
    pub api_server_error: Option<String>,
    pub boot_id: String,
    /// By the host's clock. Within one boot, it moves only when that clock is set.
    pub booted_at: Timestamp,
}

/// A systemd service, in systemd's words.
#[derive(Clone, Debug, Default)]
pub struct Service {
    pub unit: String,
    pub active: String,
    pub enabled: String,
    pub result: String,
    pub status: i32,
}

#[derive(Clone, Debug, Default)]
pub struct Disk {
    pub path: String,
    pub bytes: u64,
    pub free_bytes: u64,
    pub out_of_inodes: bool,
    pub read_only: bool,
}

impl HostState {
    fn fact(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(String::as_str)
    }
}
