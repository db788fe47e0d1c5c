//! Taking k3s or RKE2 off a host, by ourselves or by the vendor's script.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use noderoll_proto::v1::Uninstall;

use super::layout::NODE_DIR;
use super::originals;
use super::service::{STOPPED_UNIT, Service};
use super::tool::Tool;
use crate::disk::{self, Disk};
use crate::distribution::{Hazard, VendorScript, kubelet};
use crate::journal::Log;
use crate::state;
use crate::system::{self, entries};

const CNI_CONFIG: &str = "/etc/cni/net.d";
const RPM_DEADLINE: Duration = Duration::from_secs(30);

/// As much as the vendor's script removes, but for volumes, snapshots and packages.
/// The unit comes last, since all else is found through it.
pub async fn everything(service: &Service) -> Result<Vec<PathBuf>> {
    let data = service.data_dir();
    let mut paths: Vec<_> = ["agent", "bin", "data"].map(|part| data.join(part)).into();
    paths.extend(service.membership());
    paths.extend(["manifests", "static", "etc", "kine.sock"].map(|part| service.server_path(part)));
    if entries(data.join("storage"))?.is_empty() {
        paths.push(data.join("storage"));
    }
    paths.extend([service.tool.config_dir(), NODE_DIR.into(), service.share_dir()]);
    paths.extend([STOPPED_UNIT, originals::FILE].map(state::path));
    paths.extend(service.links().chain(service.scripts()));
    paths.push(service.unit.program().to_owned());
    for unit in service.units()? {
        paths.extend(unit.own_environment_files().cloned());
        paths.push(format!("/etc/systemd/system/{}.d", unit.service()).into());
        paths.extend(unit.files.first().map(|(path, _)| path.clone()));
    }
    // A package whose files are gone would still count as installed. What it has under /etc may hold a token, and goes.
    let mut unpackaged = Vec::new();
    for path in paths {
        if !(path.starts_with("/usr") && rpm_knows("--file", &path).await?) {
            unpackaged.push(path);
        }
    }
    Ok(unpackaged)
}

/// A server's manifests may be the operator's only copy.
pub fn keep_copies(service: &Service, log: &Log) -> Result<()> {
    let (from, to) = (service.server_path("manifests"), state::path("manifests"));
    let manifests = service.manifests()?;
    for path in &manifests {
        if let Some(file) = Disk::host().read(path)? {
            let copy = to.join(path.strip_prefix(&from)?);
            disk::write(&disk::file(&copy, disk::PRIVATE, file.content))?;
        }
    }
    if !manifests.is_empty() {
        log.say(format!("copied {} to {}", from.display(), to.display()));
    }
    Ok(())
}

/// Refuses the vendor's script where it would remove what no join can put back.
pub async fn check(tool: Tool, uninstall: &Uninstall) -> Result<()> {
    if !uninstall.by_script {
        return Ok(());
    }
    let keeps_cni = uninstall.data.iter().flat_map(|data| &data.keep).any(|it| it == CNI_CONFIG);
    if tool == Tool::Rke2 && keeps_cni && !entries(CNI_CONFIG)?.is_empty() {
        bail!(
            "the vendor's script would delete {CNI_CONFIG} and /opt/cni/bin, which no DaemonSet writes again; \
             leave `uninstall: Script` out"
        );
    }
    for package in [format!("{tool}-common"), format!("{tool}-selinux")] {
        ensure!(
            uninstall.entirely || !rpm_knows("--", &package).await?,
            "the vendor's script would remove the package {package}, which noderoll cannot install again; \
             leave `uninstall: Script` out"
        );
    }
    Ok(())
}

pub fn vendor_script(service: &Service) -> Result<VendorScript> {
    let (tool, [_, script]) = (service.tool, service.scripts());
    ensure!(
        system::is_executable(&script),
        "it has no {}; leave `uninstall: Script` out",
        script.display()
    );
    ensure!(
        tool != Tool::K3s || system::find_program("tailscale", &[]).is_none(),
        "the vendor's script would clear the routes that Tailscale advertises"
    );
    let mut command = system::command(script, [""; 0]);
    // It knows of a custom directory in no other way.
    command.env(tool.variable("DATA_DIR"), service.data_dir());
    let directories = vec![
        service.data_dir(),
        tool.default_data_dir(),
        tool.config_dir(),
        kubelet::DEFAULT_DIR.into(),
    ];
    let words = &["KUBE-", "CNI-", "flannel", "cali-", "cali:", "CILIUM_"];
    Ok(VendorScript { command, hazard: Hazard { directories, words } })
}

/// Whether `rpm --query` finds a package, by its name or by a file of its own.
async fn rpm_knows(by: &str, what: impl AsRef<OsStr>) -> Result<bool> {
    let Some(rpm) = system::find_program("rpm", &[]) else { return Ok(false) };
    let mut query = system::command(rpm, ["--query", by]);
    query.arg(what);
    Ok(system::attempt(query, b"", RPM_DEADLINE).await?.status.success())
}
