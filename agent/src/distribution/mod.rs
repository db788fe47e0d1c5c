//! The host's half of leaving and joining, a module for each distribution.

pub mod certificates;
mod custom;
pub mod k3s;
pub mod kubeadm;
pub mod kubelet;
pub mod leave;
mod rancher;
mod rke;
mod system_agent;
pub mod upkeep;
mod vendor;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::stream::BoxStream;
use jiff::Timestamp;
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join, Settings, Uninstall};
use parking_lot::Mutex;

use self::vendor::{VendorDeletions, VendorScript};
use crate::etcd;
use crate::host::command::Command;
use crate::host::systemd;
use crate::journal::Log;

/// One way of installing Kubernetes on a host. The agent may die in the middle of any call and make it again, so each
/// must be safe to repeat.
#[async_trait]
pub trait Distribution: Sync {
    async fn detect(&self) -> Result<Option<Installation>>;

    /// Says how to reach the etcd member that the distribution runs on this host.
    async fn etcd(&self) -> Result<Option<etcd::Access>> {
        Ok(None)
    }

    /// Lists the files that may hold a certificate which the distribution has issued to this host.
    fn certificates(&self) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    /// Is called before the host's etcd member is removed while it still runs.
    async fn forbid_restart(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the node reach the API through another `HOST` or `HOST:PORT`.
    async fn repoint(&self, _: &str, _: &Log) -> Result<()> {
        bail!("noderoll cannot repoint a node of its distribution")
    }

    /// Returns the token with which another host joins as a server.
    async fn server_token(&self) -> Result<String> {
        bail!("it is no k3s or RKE2 server")
    }

    /// Starts the kubelet afresh, whether it hangs or has stopped. Its pods keep running.
    async fn restart_kubelet(&self) -> Result<()> {
        systemd::restart("kubelet").await
    }

    /// Stops the kubelet so that it stays stopped, across a reboot too.
    async fn stop(&self, log: &Log) -> Result<()>;

    /// Lists what an uninstall deletes: the node's identity, and with `entirely` the rest too.
    async fn owned_paths(&self, entirely: bool) -> Result<Vec<PathBuf>>;

    /// Says what the distribution's own tools delete when the node leaves, which the agent cannot prevent.
    async fn vendor_deletions(&self) -> Result<VendorDeletions> {
        Ok(VendorDeletions::default())
    }

    /// Is called once those tools have run, to put back the files that [`Self::stop`] has saved from them.
    async fn put_back(&self, _: &Log) -> Result<()> {
        Ok(())
    }

    /// Changes nothing, and fails if this uninstall would remove something that a join cannot restore.
    async fn check_uninstall(&self, _: &Uninstall) -> Result<()> {
        Ok(())
    }

    /// Is called before an entire uninstall, to copy files that the operator may have nowhere else.
    async fn back_up(&self, _: &Log) -> Result<()> {
        Ok(())
    }

    async fn vendor_script(&self) -> Result<VendorScript> {
        bail!("its distribution has no uninstall script; leave `uninstall` out")
    }

    async fn export(&self, _: Recipient) -> Result<Settings> {
        Ok(Settings::default())
    }

    /// Changes nothing, and fails if the host could not join. An invitation, if there is one, has no credentials.
    async fn check_join(&self, join: &Join) -> Result<()>;

    /// Installs what the host lacks, and joins.
    async fn join(&self, join: &Join, source: &dyn ArtifactSource, log: &Log) -> Result<()>;
}

/// Supplies the large files of another host, such as the k3s program and its images.
#[async_trait]
pub trait ArtifactSource: Sync {
    async fn fetch(&self, path: &str) -> Result<BoxStream<'static, Result<Vec<u8>>>>;
}

/// A distribution that wraps another comes before it, and the catch-all comes last.
const DETECTION_ORDER: [Kind; 6] =
    [Kind::RancherSystemAgent, Kind::K3s, Kind::Rke2, Kind::Rke, Kind::Kubeadm, Kind::Custom];

pub fn of(kind: Kind) -> Result<&'static dyn Distribution> {
    Ok(match kind {
        Kind::Kubeadm => &kubeadm::Kubeadm,
        Kind::K3s => &k3s::Flavor::K3s,
        Kind::Rke2 => &k3s::Flavor::Rke2,
        Kind::Rke | Kind::RancherDocker => &rke::Rke,
        Kind::RancherSystemAgent => &system_agent::SystemAgent,
        Kind::Custom => &custom::Custom,
        Kind::Unspecified => bail!("this agent does not know that distribution; upgrade it"),
    })
}

pub async fn upkeep() -> Result<&'static dyn upkeep::Upkeep> {
    Ok(match installed().await?.1.distribution() {
        Kind::Kubeadm => &kubeadm::Kubeadm,
        Kind::K3s => &k3s::Flavor::K3s,
        Kind::Rke2 => &k3s::Flavor::Rke2,
        other => bail!(
            "that is for kubeadm, k3s and RKE2, and this is a {} node; use its own tool, or a hook",
            name(other)
        ),
    })
}

pub fn name(kind: Kind) -> String {
    kind.as_str_name().trim_start_matches("DISTRIBUTION_").to_lowercase().replace('_', "-")
}

/// If several are installed, this returns the one in use. The host counts as a server if any of them is one.
pub async fn detect() -> Result<Option<Installation>> {
    let mut found = Vec::new();
    for kind in DETECTION_ORDER {
        found.extend(of(kind)?.detect().await?);
    }
    let control_plane = found.iter().any(|installed| installed.control_plane);
    let embedded = found.iter().any(|installed| installed.etcd);
    let etcd_service = !embedded && etcd::host_service().await?.is_some();
    let etcd = embedded || etcd_service;
    let stores =
        found.iter().map(|installed| (installed.etcd_endpoints.clone(), installed.sql_datastore));
    let (etcd_endpoints, sql_datastore) =
        stores.min_by_key(|(endpoints, sql)| endpoints.is_empty() && !sql).unwrap_or_default();
    let in_use = found.into_iter().min_by_key(|installed| {
        let is_custom = installed.distribution() == Kind::Custom;
        (!installed.running, is_custom, installed.node_name.is_empty())
    });
    let etcd_alone = || {
        etcd.then(|| Installation { distribution: Kind::Custom.into(), ..Installation::default() })
    };
    Ok(in_use.or_else(etcd_alone).map(|installed| Installation {
        control_plane,
        etcd,
        etcd_service,
        etcd_endpoints,
        sql_datastore,
        ..installed
    }))
}

/// When the first of the host's certificates expires. The kubelet renews its own, but only while all is well.
pub fn first_expiry(installation: &Installation) -> Result<Option<Timestamp>> {
    let mut paths = of(installation.distribution())?.certificates()?;
    paths.push(Path::new(&installation.kubelet_dir).join("pki/kubelet-client-current.pem"));
    let dates = paths.iter().map(|path| certificates::expiry(path));
    Ok(dates.collect::<Result<Vec<_>>>()?.into_iter().flatten().min())
}

/// A kubelet of no known distribution is detected only while it runs.
pub async fn restart_kubelet(log: &Log) -> Result<()> {
    let kind = detect().await?.map_or(Kind::Custom, |installed| installed.distribution());
    log.say("restarting the kubelet");
    of(kind)?.restart_kubelet().await
}

pub async fn etcd_member() -> Result<etcd::Member> {
    etcd::Member::connect(&etcd_access().await?.context("the host runs no etcd")?).await
}

async fn etcd_access() -> Result<Option<etcd::Access>> {
    for kind in DETECTION_ORDER {
        if let Some(access) = of(kind)?.etcd().await? {
            return Ok(Some(access));
        }
    }
    etcd::host_service().await
}

/// Splits the value of an API server's `--etcd-servers`.
fn endpoints(flag: Option<String>) -> Vec<String> {
    flag.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect()
}

/// Returns `url` with another `HOST`, or `HOST:PORT`.
fn pointed_at(url: &str, target: &str) -> String {
    let has_port = |authority: &str| {
        let parts = authority.rsplit_once(':');
        parts.is_some_and(|(host, _)| !host.contains(':') || host.ends_with(']'))
    };
    let port = url.trim_end_matches('/').rsplit_once(':').and_then(|(_, port)| port.parse().ok());
    let port = port.unwrap_or(443);
    match target.parse() {
        Ok(address) => format!("https://{}", SocketAddr::new(address, port)),
        Err(_) if has_port(target) => format!("https://{target}"),
        Err(_) => format!("https://{target}:{port}"),
    }
}

pub async fn installed() -> Result<(&'static dyn Distribution, Installation)> {
    let installation = detect().await?.context("no Kubernetes is installed on this host")?;
    Ok((of(installation.distribution())?, installation))
}

/// With `auto` the host gets its address by DHCP from now on, so no address may stay pinned.
fn has_floating_address(join: &Join) -> bool {
    join.address == "auto"
}

/// Puts `address` in a comma-separated list. A dual-stack node keeps its address of the other family.
fn with_address(pinned: &str, address: IpAddr) -> String {
    let mut addresses: Vec<IpAddr> =
        pinned.split(',').filter_map(|old| old.trim().parse().ok()).collect();
    match addresses.iter_mut().find(|old| old.is_ipv4() == address.is_ipv4()) {
        Some(old) => *old = address,
        None => addresses.insert(0, address),
    }
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

pub fn invitation(join: &Join) -> Option<&Invitation> {
    join.invitation.as_ref()?.invitation.as_ref()
}

/// Returns the first word of the program's output that looks like `v1.34.3`. It is cached until the program changes.
async fn version(program: &Path, arguments: &[&str]) -> Result<String> {
    static KNOWN: LazyLock<Mutex<HashMap<(PathBuf, SystemTime), String>>> =
        LazyLock::new(Mutex::default);
    let modified = program.metadata().and_then(|file| file.modified());
    let modified = modified.with_context(|| format!("cannot find {}", program.display()))?;
    let build = (program.to_owned(), modified);
    if let Some(version) = KNOWN.lock().get(&build) {
        return Ok(version.clone());
    }
    let answer = Command::new(program).args(arguments).run().await?;
    let version = answer
        .split_whitespace()
        .find(|word| minor(word).is_some())
        .with_context(|| format!("{} does not say its version", program.display()))?;
    KNOWN.lock().insert(build, version.to_owned());
    Ok(version.to_owned())
}

fn minor(version: &str) -> Option<u32> {
    version.strip_prefix("v1.")?.split('.').next()?.parse().ok()
}

/// A kubelet may be up to three minor versions behind its API server, and never ahead.
fn check_skew(own: &str, cluster: &str) -> Result<()> {
    match minor(own).zip(minor(cluster)) {
        Some((ours, theirs)) if ours > theirs || theirs - ours > 3 => {
            bail!("its Kubernetes is {own}, which a cluster of {cluster} does not support")
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repointed_url_keeps_its_port_unless_it_is_given_one() {
        assert_eq!(pointed_at("https://old:9345/", "10.0.0.2"), "https://10.0.0.2:9345");
        assert_eq!(pointed_at("https://[fd00::1]:6443", "fd00::2"), "https://[fd00::2]:6443");
        assert_eq!(pointed_at("https://old:6443", "api.example:8443"), "https://api.example:8443");
    }
}
