//! The host's running processes, as /proc shows them.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub struct Process {
    pub id: i32,
    pub parent: i32,
    pub name: String,
}

/// Leaves out zombies.
pub fn all() -> Result<Vec<Process>> {
    let stats = procfs::process::all_processes()?.filter_map(|process| process.ok()?.stat().ok());
    let alive = stats.filter(|stat| stat.state != 'Z');
    Ok(alive.map(|stat| Process { id: stat.pid, parent: stat.ppid, name: stat.comm }).collect())
}

/// Returns the processes of this name that are not inside a container.
pub fn named(name: &str) -> Result<impl Iterator<Item = Process>> {
    Ok(all()?
        .into_iter()
        .filter(move |process| process.name == name && process.in_host_namespace()))
}

/// Ignores errors, since the process may have ended already.
pub fn signal(id: i32, signal: Signal) {
    let _ = kill(Pid::from_raw(id), signal);
}

impl Process {
    /// Returns false for a process in a container, such as part of a test cluster that the operator runs.
    pub fn in_host_namespace(&self) -> bool {
        fs::read_link(format!("/proc/{}/ns/pid", self.id)).ok()
            == fs::read_link("/proc/self/ns/pid").ok()
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        flag_in(&procfs::process::Process::new(self.id).ok()?.cmdline().ok()?, name)
    }

    /// Returns the variables that it was started with, or none if it has ended.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let variables = procfs::process::Process::new(self.id).and_then(|it| it.environ());
        let texts = variables
            .into_iter()
            .flatten()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        texts.collect()
    }

    /// Returns a line for each hierarchy, which ends in the path of the process's cgroup there.
    pub fn cgroups(&self) -> String {
        fs::read_to_string(format!("/proc/{}/cgroup", self.id)).unwrap_or_default()
    }

    pub fn belongs_to_unit(&self, unit: &str) -> bool {
        self.cgroups().lines().any(|group| group.ends_with(&format!("/{unit}")))
    }
}

/// Returns the value of the last `-flag=value` or `-flag value`, with any number of dashes.
pub fn flag_in(words: &[String], name: &str) -> Option<String> {
    words.iter().enumerate().rev().find_map(|(at, word)| {
        match word.strip_prefix('-')?.trim_start_matches('-').strip_prefix(name)? {
            "" => words.get(at + 1).cloned(),
            rest => rest.strip_prefix('=').map(str::to_owned),
        }
    })
}
