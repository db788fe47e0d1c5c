//! Stop, uninstall and clean: what is the same for every distribution.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use noderoll_proto::Exit;
use noderoll_proto::v1::{Data, Distribution as Kind, Installation, Join, Stop, Uninstall};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{Distribution, detect, installed, kubeadm, kubelet};
use crate::cleanup::containers::{self, GracePeriods};
use crate::cleanup::{self, CleanupScope, Stage, mounts, shims, virtual_addresses};
use crate::etcd;
use crate::host::files::{canonical, entries};
use crate::host::process::Process;
use crate::host::{state, systemd};
use crate::journal::Log;

const FILE: &str = "departure.json";
const STOP_DEADLINE: Duration = Duration::from_secs(30);
/// This is Kubernetes' default, and the node has been drained of the pods that hold work.
const MAX_POD_GRACE: Duration = Duration::from_secs(30);
const SCRIPT_DEADLINE: Duration = Duration::from_secs(5 * 60);
const SCRIPT_REFUSED: &str =
    "the vendor's script would destroy what must be kept; leave `uninstall: Script` out";

/// Records what can be read only while the host is still set up. It is kept until the host has joined again.
#[derive(Default, Serialize, Deserialize)]
pub struct LeaveRecord {
    #[serde(rename = "distribution")]
    distribution: i32,
    #[serde(rename = "kubeletDir")]
    kubelet_dir: PathBuf,
    #[serde(rename = "runtimeSocket")]
    runtime_socket: PathBuf,
    #[serde(rename = "dataDir")]
    data_dir: PathBuf,
    /// The operator's mounts that hold the node's data.
    #[serde(rename = "mounts")]
    mounts: Vec<PathBuf>,
    /// The paths that the uninstall has left for the cleanup to delete.
    #[serde(rename = "doomed")]
    to_delete: Vec<PathBuf>,
    #[serde(rename = "virtualAddresses", default, skip_serializing_if = "BTreeSet::is_empty")]
    virtual_addresses: BTreeSet<IpAddr>,
}

impl LeaveRecord {
    fn of(installation: &Installation) -> Self {
        Self {
            distribution: installation.distribution,
            kubelet_dir: installation.kubelet_dir.clone().into(),
            runtime_socket: installation.runtime_socket.clone().into(),
            data_dir: installation.data_dir.clone().into(),
            ..Self::default()
        }
    }

    fn load() -> Result<Self> {
        Ok(state::read(FILE)?.unwrap_or_default())
    }

    fn distribution(&self) -> Result<&'static dyn Distribution> {
        super::of(Kind::try_from(self.distribution)?)
    }

    fn scope(&self, data: &Data) -> CleanupScope {
        let given = |path: &PathBuf| Some(path.clone()).filter(|path| path.is_absolute());
        let tool_dirs = |data_dir: PathBuf| {
            ["data/current/bin/aux", "data/current/bin"].map(|it| data_dir.join(it))
        };
        let discarded = data.discard.iter().flat_map(contents);
        CleanupScope {
            kubelet_dir: given(&self.kubelet_dir).unwrap_or_else(|| kubelet::DEFAULT_DIR.into()),
            runtime_socket: given(&self.runtime_socket),
            tool_dirs: given(&self.data_dir).into_iter().flat_map(tool_dirs).collect(),
            kubelet_credentials: kubeadm::IDENTITY.map(PathBuf::from).into(),
            to_delete: self.to_delete.iter().cloned().chain(discarded).collect(),
            keep: data.keep.iter().map(PathBuf::from).collect(),
        }
    }
}

/// A discarded volume that is a disk of its own is emptied, and stays mounted.
fn contents(volume: impl Into<PathBuf>) -> Vec<PathBuf> {
    let volume = volume.into();
    if mounts::table().is_ok_and(|table| table.contains(&canonical(&volume)))
        && let Ok(inside) = entries(&volume)
    {
        return Vec::from_iter(inside);
    }
    vec![volume]
}

/// Deletion stops at a symlink or a mount, so the data behind one would stay. It is not what the plan showed, either.
fn require_discardable(data: &Data) -> Result<()> {
    let table = mounts::table()?;
    let named: Vec<_> =
        data.keep.iter().chain(&data.discard).map(|it| canonical(it.as_ref())).collect();
    for volume in &data.discard {
        let path: PathBuf = Path::new(volume).components().collect();
        ensure!(
            !path.is_symlink() || !path.exists(),
            "the discarded volume {volume} is a symlink to {}, which the plan does not name; \
             delete that yourself, or take the volume out of `discard`",
            canonical(&path).display()
        );
        let top = canonical(&path);
        let is_hidden = |mount: &&PathBuf| mount.starts_with(&top) && !named.contains(mount);
        if let Some(mount) = table.iter().find(is_hidden) {
            bail!(
                "the discarded volume {volume} has a mount at {}, which the plan does not name; \
                 unmount it, or take the volume out of `discard`",
                mount.display()
            );
        }
    }
    Ok(())
}

/// Returns the scope for a cleanup that is not part of a rollout.
pub async fn scope() -> Result<CleanupScope> {
    let installation = detect().await?;
    let record = match &installation {
        Some(installed) => LeaveRecord::of(installed),
        None => LeaveRecord::load()?,
    };
    let mut scope = record.scope(&Data::default());
    // A server's control plane uses the same CA file.
    if installation.is_some_and(|installed| installed.control_plane || installed.etcd) {
        scope.kubelet_credentials.clear();
    }
    Ok(scope)
}

/// Changes nothing, and fails if the host could not leave.
pub async fn check(uninstall: &Uninstall) -> Result<()> {
    let (distribution, installation) = installed().await?;
    let data = uninstall.data.clone().unwrap_or_default();
    let scope = LeaveRecord::of(&installation).scope(&data);
    require_discardable(&data)?;
    cleanup::require_tools(&scope).await?;
    if !uninstall.custom {
        let deletions = distribution.vendor_deletions().await?;
        let checked = deletions.require_harmless(&scope, &[]).await;
        checked
            .context("its distribution would destroy what must be kept; move this away first")?;
        distribution.check_uninstall(uninstall).await?;
    }
    if uninstall.by_script {
        let script = distribution.vendor_script().await?;
        let own = distribution.owned_paths(true).await?;
        script.deletions.require_harmless(&scope, &own).await.context(SCRIPT_REFUSED)?;
    }
    Ok(())
}

/// Records how the host is set up, and makes it safe for etcd to stop. It runs before any stop, also one by a hook.
pub async fn prepare(stop: &Stop, log: &Log) -> Result<()> {
    let Some(installation) = detect().await? else { return Ok(()) };
    ensure!(
        stop.server || !installation.control_plane && !installation.etcd,
        "it has become an etcd or control-plane host; skip it, and apply a new rollout for it"
    );
    // A second attempt may find the host half stopped, so it keeps the record of the first.
    if installation.running || !state::path(FILE).exists() {
        let virtual_addresses = virtual_addresses::claimed()?;
        state::write(FILE, &LeaveRecord { virtual_addresses, ..LeaveRecord::of(&installation) })?;
    }
    if let Some(id) = stop.resigning {
        super::of(installation.distribution())?.forbid_restart().await?;
        if let Some(access) = super::etcd_access().await? {
            etcd::remove_own_member(&access, id, log).await?;
        }
    } else if installation.etcd
        && let Ok(member) = super::etcd_member().await
    {
        etcd::require_not_one_of_two_voters(&member).await?;
    }
    Ok(())
}

pub fn remove_record() -> Result<()> {
    state::remove(FILE)
}

pub async fn stop(stop: &Stop, log: &Log) -> Result<()> {
    prepare(stop, log).await?;
    let record = LeaveRecord::load()?;
    // The runtime of k3s and RKE2 stops with the kubelet, and cannot be asked afterwards.
    let grace_periods = containers::grace_periods(&record.scope(&Data::default())).await;
    // A host whose join failed early has nothing to stop.
    if detect().await?.is_some() {
        record.distribution()?.stop(log).await?;
    }
    end_pods(stop, &grace_periods, log).await
}

pub async fn confirm_stopped(stop: &Stop, log: &Log) -> Result<()> {
    end_pods(stop, &GracePeriods::new(), log).await
}

async fn end_pods(stop: &Stop, grace_periods: &GracePeriods, log: &Log) -> Result<()> {
    let stopped = async {
        while require_kubelet_stopped().await.is_err() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    if timeout(STOP_DEADLINE, stopped).await.is_err() {
        require_kubelet_stopped().await?;
    }
    log.say("the kubelet has stopped");
    let record = LeaveRecord::load()?;
    let scope = record.scope(&Data::default());
    // A pod may hold something of the host's, such as a virtual address, that it gives up only when asked to stop.
    let began = Instant::now();
    containers::stop_gracefully(&scope, MAX_POD_GRACE).await;
    let is_last = |process: &Process| ["etcd", "kube-apiserver"].contains(&process.name.as_str());
    shims::stop_containers(grace_periods, MAX_POD_GRACE.saturating_sub(began.elapsed()), is_last)
        .await?;
    virtual_addresses::release(&record.virtual_addresses, &scope, log).await?;
    if !stop.server {
        return containers::remove_pods(&scope).await;
    }
    // etcd and the API server may be pods, and must be down before its member is removed.
    containers::stop_api_server(&scope).await;
    containers::remove_pods(&scope).await?;
    Stage::Shims.clear(&scope, log).await
}

pub async fn require_kubelet_stopped() -> Result<()> {
    match detect().await?.filter(|installed| installed.running) {
        Some(installed) => Err(Exit::Refused.because(format!(
            "the kubelet ({}) is running; drain the node and stop it first",
            super::name(installed.distribution())
        ))),
        None => Ok(()),
    }
}

pub async fn uninstall(uninstall: &Uninstall, log: &Log) -> Result<()> {
    require_kubelet_stopped().await?;
    if uninstall.entirely {
        etcd::delete_snapshots(log)?;
    }
    let mut record = LeaveRecord::load()?;
    let data = uninstall.data.clone().unwrap_or_default();
    let is_rke = [Kind::Rke, Kind::RancherDocker].map(i32::from).contains(&record.distribution);
    // `rke up` has removed the containers by which RKE is detected, but not all of its files.
    let owned_paths = if !uninstall.custom && (is_rke || detect().await?.is_some()) {
        let entirely = uninstall.entirely || uninstall.by_script;
        Some(record.distribution()?.owned_paths(entirely).await?)
    } else {
        None
    };
    let mut stored = vec![record.kubelet_dir.clone(), record.data_dir.clone()];
    stored.extend(data.keep.iter().map(PathBuf::from));
    if record.data_dir.is_absolute() {
        // etcd may have a disk of its own inside the data directory.
        let owned = owned_paths.iter().flatten();
        stored.extend(owned.filter(|path| path.starts_with(&record.data_dir)).cloned());
    }
    record.mounts = mounts_holding(&stored)?;
    if is_rke {
        // RKE bind-mounts the kubelet's directory onto itself, and that mount need not survive a reboot.
        record.mounts.retain(|mount| *mount != record.kubelet_dir);
    }
    record.mounts.dedup();
    let Some(owned_paths) = owned_paths else { return state::write(FILE, &record) };
    let distribution = record.distribution()?;
    distribution.put_back(log).await?;
    if uninstall.entirely {
        distribution.back_up(log).await?;
    }
    let mut new = owned_paths.clone();
    new.retain(|path| !record.to_delete.contains(path));
    record.to_delete.extend(new);
    state::write(FILE, &record)?;
    if uninstall.by_script {
        let script = distribution.vendor_script().await?;
        let scope = record.scope(&data);
        for stage in
            [Stage::Containers, Stage::Shims, Stage::Mounts, Stage::Firewall, Stage::Network]
        {
            stage.clear(&scope, log).await?;
        }
        script.deletions.require_harmless(&scope, &owned_paths).await.context(SCRIPT_REFUSED)?;
        // The script's exit status proves little, so it is only logged. The cleanup that follows scans for itself.
        let ended = script.command.deadline(SCRIPT_DEADLINE).output().await?;
        log.say(format!("the vendor's script ended with {}", ended.status));
    }
    Ok(())
}

/// Returns the innermost mount that holds each path, unless that is the root file system.
fn mounts_holding(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let table = mounts::table()?;
    let innermost = |path: &PathBuf| {
        let above = table.iter().filter(|mount| canonical(path).starts_with(mount));
        above.max_by_key(|mount| mount.as_os_str().len())
    };
    Ok(paths.iter().filter_map(innermost).filter(|it| it.parent().is_some()).cloned().collect())
}

pub async fn clean(data: Data, log: &Log) -> Result<()> {
    require_kubelet_stopped().await?;
    require_discardable(&data)?;
    let record = LeaveRecord::load()?;
    let scope = record.scope(&data);
    data.keep.iter().for_each(|volume| log.say(format!("keeping {volume}")));
    cleanup::clean(&scope, log).await?;
    // Parent directories that are now empty are removed, up to the vendor's own.
    let parents = record.to_delete.iter().flat_map(|path| path.ancestors().skip(1));
    let is_vendors = |path: &&Path| {
        path.iter().any(|part| part == "rancher")
            || record.data_dir.is_absolute() && path.starts_with(&record.data_dir)
    };
    parents.filter(is_vendors).for_each(|path| drop(std::fs::remove_dir(path)));
    if record.to_delete.iter().any(|path| path.extension() == Some("service".as_ref())) {
        systemd::reload().await?;
    }
    state::write(FILE, &LeaveRecord { to_delete: Vec::new(), ..record })
}

/// If a disk is not mounted again, the node would start on the empty directory beneath it and appear to have no data.
pub fn require_mounts_restored(join: &Join) -> Result<()> {
    let expected = match state::read::<LeaveRecord>(FILE)? {
        Some(record) => record.mounts,
        // A fresh OS has no record, and knows of its disks only by the settings that were saved.
        None => join.settings.iter().flat_map(|it| &it.mounts).map(PathBuf::from).collect(),
    };
    let table = mounts::table()?;
    match expected.iter().find(|mount| !table.contains(&canonical(mount))) {
        Some(mount) => bail!(
            "{} held the node's data when it left, and is not mounted now; mount it, then retry",
            mount.display()
        ),
        None => Ok(()),
    }
}
