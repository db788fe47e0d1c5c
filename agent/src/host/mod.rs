//! The machine itself: its programs, processes, files, network and systemd. No other module is imported here.

pub mod boot;
pub mod command;
pub mod disk;
pub mod files;
pub mod kernels;
pub mod network;
pub mod packages;
pub mod process;
pub mod redact;
pub mod selinux;
pub mod state;
pub mod systemd;
pub mod writeback;

use std::fs;

use anyhow::{Context, Result};
use sysinfo::System;

pub const HOOKS: &str = "/etc/noderoll/hooks";

pub fn hostname() -> String {
    System::host_name().unwrap_or_default()
}

/// Returns the name that Kubernetes uses.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn kernel() -> String {
    System::kernel_version().unwrap_or_default()
}

/// Returns an empty text where the host has none, as [`hardware_id`] does.
pub fn machine_id() -> String {
    first_line("/etc/machine-id")
}

pub fn hardware_id() -> String {
    first_line("/sys/class/dmi/id/product_uuid")
}

fn first_line(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// Returns the path of this program. The kernel adds " (deleted)" to it once an upgrade has replaced the file.
pub fn own_program() -> Result<String> {
    Ok(std::env::current_exe()?.display().to_string().trim_end_matches(" (deleted)").to_owned())
}

pub fn boot_id() -> Result<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    Ok(id.context("cannot read the boot id")?.trim().to_owned())
}
