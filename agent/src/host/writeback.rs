//! Getting a step's writes to the disk before its success is recorded. A power cut would lose them otherwise.

use std::path::Path;

use anyhow::{Context, Result};

use super::command::Command;

/// These are on the file systems of the OS and of Kubernetes. A plain `sync` would also wait for a pod's dead NFS mount.
const PLACES: [&str; 11] = [
    "/",
    "/boot",
    "/boot/efi",
    "/etc",
    "/opt",
    "/usr",
    "/usr/local",
    "/var",
    "/var/lib",
    "/var/lib/kubelet",
    "/var/lib/rancher",
];

pub fn places() -> impl Iterator<Item = &'static str> {
    PLACES.into_iter().filter(|place| Path::new(place).exists())
}

pub async fn flush() -> Result<()> {
    let flushed = Command::new("sync").arg("-f").args(places()).run().await;
    flushed.map(drop).context("its writes did not reach the disk; check the disk, then retry")
}
