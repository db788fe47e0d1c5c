//! Removing k3s or RKE2 from a host, directly or by the vendor's script.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use noderoll_proto::v1::Uninstall;

use super::flavor::Flavor;
use super::layout::NODE_DIR;
use super::originals;
use super::service::{STOPPED_UNIT, Service};
use crate::cleanup::{CNI_CONFIG, CNI_STATE, mounts};
use crate::distribution::{VendorDeletions, VendorScript, kubelet};
use crate::host::command::{Command, find_program};
use crate::host::disk::{self, Disk};
use crate::host::files::{self, canonical, entries, file_name};
use crate::host::state;
use crate::journal::Log;

const RPM_DEADLINE: Duration = Duration::from_secs(30);

/// Lists what the vendor's script would remove, except volumes and packages.
/// The unit comes last, since all else is found through it.
pub async fn everything(service: &Service) -> Result<Vec<PathBuf>> {
    let data = service.data_dir();
    let mut paths: Vec<_> = ["agent", "bin", "data"].map(|part| data.join(part)).into();
    paths.extend(service.membership());
    paths.extend(copies_of_etcd(service)?);
    paths.extend(["manifests", "static", "etc", "kine.sock"].map(|part| service.server_path(part)));
    if entries(data.join("storage"))?.is_empty() {
        paths.push(data.join("storage"));
    }
    paths.extend([service.flavor.config_dir(), NODE_DIR.into(), service.share_dir()]);
    paths.extend([STOPPED_UNIT, originals::FILE].map(state::path));
    paths.extend(service.links().chain(service.scripts()));
    paths.push(service.unit.program().to_owned());
    for unit in service.units()? {
        paths.extend(unit.own_environment_files().cloned());
        paths.push(format!("/etc/systemd/system/{}.d", unit.service()).into());
        paths.extend(unit.files.first().map(|(path, _)| path.clone()));
    }
    // A package's files under /usr stay, since it would still count as installed without them. Its files under /etc may
    // hold a token, and go.
    let mut unpackaged = Vec::new();
    for path in paths {
        if !(path.starts_with("/usr") && rpm_finds("--file", &path).await?) {
            unpackaged.push(path);
        }
    }
    Ok(unpackaged)
}

/// These hold every Secret. A snapshot's name ends in the time at which it was taken.
fn copies_of_etcd(service: &Service) -> Result<Vec<PathBuf>> {
    let database = canonical(&service.server_path("db"));
    let mut copies = Vec::from_iter(entries(&database)?);
    copies.retain(|path| file_name(path).starts_with("etcd-old-"));
    let snapshots = database.join("snapshots");
    // A directory that is elsewhere may be where all the servers keep their backups.
    if !snapshots.is_symlink() && !mounts::table()?.contains(&snapshots) {
        let is_snapshot = |path: &PathBuf| {
            let time = file_name(path).trim_end_matches(".zip").rsplit('-').next();
            time.is_some_and(|time| time.len() == 10 && time.parse::<u64>().is_ok())
        };
        copies.extend(entries(snapshots)?.into_iter().filter(is_snapshot));
    }
    Ok(copies)
}

/// A server's manifests may be the operator's only copy.
pub fn back_up(service: &Service, log: &Log) -> Result<()> {
    let from = service.server_path("manifests");
    let to = state::path("manifests");
    let manifests = service.manifests()?;
    for path in &manifests {
        if let Some(file) = Disk::host().read(path)? {
            let copy = to.join(path.strip_prefix(&from)?);
            files::write(copy, disk::PRIVATE, file.content)?;
        }
    }
    if !manifests.is_empty() {
        log.say(format!("copied {} to {}", from.display(), to.display()));
    }
    Ok(())
}

/// Refuses the vendor's script where it would remove what no join can put back.
pub async fn check(flavor: Flavor, uninstall: &Uninstall) -> Result<()> {
    if !uninstall.by_script {
        return Ok(());
    }
    let keeps_cni = uninstall.data.iter().flat_map(|data| &data.keep).any(|it| it == CNI_CONFIG);
    if flavor == Flavor::Rke2 && keeps_cni && !entries(CNI_CONFIG)?.is_empty() {
        bail!(
            "the vendor's script would delete {CNI_CONFIG} and /opt/cni/bin, which no DaemonSet writes again; \
             leave `uninstall: Script` out"
        );
    }
    for package in [format!("{flavor}-common"), format!("{flavor}-selinux")] {
        ensure!(
            uninstall.entirely || !rpm_finds("--", &package).await?,
            "the vendor's script would remove the package {package}, which noderoll cannot install again; \
             leave `uninstall: Script` out"
        );
    }
    Ok(())
}

pub fn vendor_script(service: &Service) -> Result<VendorScript> {
    let flavor = service.flavor;
    let [_, script] = service.scripts();
    ensure!(
        files::is_executable(&script),
        "it has no {}; leave `uninstall: Script` out",
        script.display()
    );
    ensure!(
        flavor != Flavor::K3s || find_program("tailscale", &[]).is_none(),
        "the vendor's script would clear the routes that Tailscale advertises"
    );
    // The script learns of a custom data directory only from this variable.
    let command = Command::new(script).envs([(flavor.variable("DATA_DIR"), service.data_dir())]);
    let directories = vec![
        service.data_dir(),
        flavor.default_data_dir(),
        flavor.config_dir(),
        kubelet::DEFAULT_DIR.into(),
        CNI_STATE.into(),
    ];
    let words = &["KUBE-", "CNI-", "flannel", "cali-", "cali:", "CILIUM_"];
    Ok(VendorScript { command, deletions: VendorDeletions { directories, words } })
}

async fn rpm_finds(by: &str, what: impl AsRef<OsStr>) -> Result<bool> {
    let Some(rpm) = find_program("rpm", &[]) else { return Ok(false) };
    let query = Command::new(rpm).args(["--query", by]).arg(what).deadline(RPM_DEADLINE);
    Ok(query.output().await?.status.success())
}
