//! Stop, uninstall and clean: what is the same for every distribution.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use noderoll_proto::Exit;
use noderoll_proto::v1::{Data, Distribution as Kind, Installation, Stop, Uninstall};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{Distribution, detect, installed, kubelet};
use crate::cleanup::{self, Site, Stage, containers, mounts, real};
use crate::journal::Log;
use crate::{etcd, state, system};

const FILE: &str = "departure.json";
const STOP_DEADLINE: Duration = Duration::from_secs(30);
const SCRIPT_DEADLINE: Duration = Duration::from_secs(5 * 60);
const SCRIPT_REFUSED: &str =
    "the vendor's script would destroy what must be kept; leave `uninstall: Script` out";

/// What can be read only while the host is still set up. It is kept until the host has joined again.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Departure {
    distribution: i32,
    kubelet_dir: PathBuf,
    runtime_socket: PathBuf,
    data_dir: PathBuf,
    /// The administrator's mounts that hold its data.
    mounts: Vec<PathBuf>,
    /// What the uninstall has left for the cleaning to delete.
    doomed: Vec<PathBuf>,
}

impl Departure {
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

    fn site(&self, data: &Data) -> Site {
        let given = |path: &PathBuf| Some(path.clone()).filter(|path| path.is_absolute());
        Site {
            kubelet_dir: given(&self.kubelet_dir).unwrap_or_else(|| kubelet::DEFAULT_DIR.into()),
            runtime_socket: given(&self.runtime_socket),
            tool_dirs: given(&self.data_dir)
                .iter()
                .flat_map(|data| {
                    ["data/current/bin/aux", "data/current/bin"].map(|tools| data.join(tools))
                })
                .collect(),
            is_server: false,
            doomed: self
                .doomed
                .iter()
                .cloned()
                .chain(data.discard.iter().flat_map(contents))
                .collect(),
            keep: data.keep.iter().map(PathBuf::from).collect(),
        }
    }
}

/// A discarded volume that is a disk of its own is emptied, and stays mounted.
fn contents(volume: impl Into<PathBuf>) -> Vec<PathBuf> {
    let volume = volume.into();
    let is_a_mount = mounts::table().is_ok_and(|table| table.contains(&volume));
    let inside = is_a_mount.then(|| system::entries(&volume).ok()).flatten();
    inside.map_or_else(|| vec![volume], Vec::from_iter)
}

/// For `scan` and `clean` by hand.
pub async fn site() -> Result<Site> {
    let installation = detect().await?;
    let departure = installation
        .as_ref()
        .map_or_else(Departure::load, |installed| Ok(Departure::of(installed)))?;
    Ok(Site {
        is_server: installation.is_some_and(|installed| installed.control_plane || installed.etcd),
        ..departure.site(&Data::default())
    })
}

/// Says why the host could not leave, before anything is changed.
pub async fn check(uninstall: &Uninstall) -> Result<()> {
    let (distribution, installation) = installed().await?;
    let site = Departure::of(&installation).site(&uninstall.data.clone().unwrap_or_default());
    if !uninstall.custom {
        distribution
            .hazard()
            .await?
            .require_out_of_reach(&site, &[])
            .await
            .context("its distribution would destroy what must be kept")?;
        distribution.check_uninstall(uninstall).await?;
    }
    if uninstall.by_script {
        let (script, own) =
            (distribution.vendor_script().await?, distribution.belongings(true).await?);
        script.hazard.require_out_of_reach(&site, &own).await.context(SCRIPT_REFUSED)?;
    }
    Ok(())
}

/// What comes before the stop, whoever does that.
pub async fn prepare(stop: &Stop, log: &Log) -> Result<()> {
    let Some(installation) = detect().await? else { return Ok(()) };
    ensure!(
        stop.server || !installation.control_plane && !installation.etcd,
        "it has become an etcd or control-plane host; `noderoll skip` it, and apply a rollout for it"
    );
    // A second attempt, which may find the host half stopped, leaves the first note as it is.
    if installation.running || !state::path(FILE).exists() {
        state::write(FILE, &Departure::of(&installation))?;
    }
    match stop.resigning {
        Some(member) => {
            super::of(installation.distribution())?.forbid_restart().await?;
            etcd::resign(member, log).await
        }
        None if installation.etcd => etcd::require_not_one_of_two_voters().await,
        None => Ok(()),
    }
}

pub fn forget_departure() -> Result<()> {
    state::remove(FILE)
}

pub async fn stop(stop: &Stop, log: &Log) -> Result<()> {
    prepare(stop, log).await?;
    // A host whose join failed early has nothing to stop.
    if detect().await?.is_some() {
        Departure::load()?.distribution()?.stop(log).await?;
    }
    confirm_stopped(stop, log).await
}

pub async fn confirm_stopped(stop: &Stop, log: &Log) -> Result<()> {
    let stopped = async {
        while require_kubelet_stopped().await.is_err() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    if timeout(STOP_DEADLINE, stopped).await.is_err() {
        require_kubelet_stopped().await?;
    }
    log.say("the kubelet has stopped");
    let site = Departure::load()?.site(&Data::default());
    if !stop.server {
        return containers::end_pods(&site).await;
    }
    // etcd and the API server may be pods, and must be down before its member is removed.
    containers::let_api_server_sign_off(&site).await;
    containers::end_pods(&site).await?;
    Stage::Shims.clear(&site, log).await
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
    let (mut departure, data) = (Departure::load()?, uninstall.data.clone().unwrap_or_default());
    let is_rke = [Kind::Rke, Kind::RancherDocker].map(i32::from).contains(&departure.distribution);
    // `rke up` has removed the containers by which RKE is detected, but not all of its files.
    let belongings = if !uninstall.custom && (is_rke || detect().await?.is_some()) {
        let entirely = uninstall.entirely || uninstall.by_script;
        Some(departure.distribution()?.belongings(entirely).await?)
    } else {
        None
    };
    let table = mounts::table()?;
    let holder = |path: &Path| {
        table
            .iter()
            .filter(|mount| real(path).starts_with(mount))
            .max_by_key(|mount| mount.as_os_str().len())
            .cloned()
    };
    let held = [&departure.kubelet_dir, &departure.data_dir]
        .into_iter()
        .cloned()
        .chain(data.keep.iter().map(PathBuf::from))
        // etcd may have a disk of its own inside the data directory.
        .chain(
            belongings
                .iter()
                .flatten()
                .filter(|it| {
                    it.starts_with(&departure.data_dir) && departure.data_dir.is_absolute()
                })
                .cloned(),
        );
    // RKE binds the kubelet's directory onto itself, and a reboot rightly ends that.
    let is_rkes = |mount: &PathBuf| is_rke && *mount == departure.kubelet_dir;
    departure.mounts = held
        .filter_map(|path| holder(&path))
        .filter(|mount| mount.parent().is_some() && !is_rkes(mount))
        .collect();
    departure.mounts.dedup();
    let Some(belongings) = belongings else { return state::write(FILE, &departure) };
    let distribution = departure.distribution()?;
    if uninstall.entirely {
        distribution.keep_copies(log).await?;
    }
    departure.doomed.extend(
        belongings
            .iter()
            .filter(|path| !departure.doomed.contains(path))
            .cloned()
            .collect::<Vec<_>>(),
    );
    state::write(FILE, &departure)?;
    if uninstall.by_script {
        let (script, site) = (distribution.vendor_script().await?, departure.site(&data));
        for stage in
            [Stage::Containers, Stage::Shims, Stage::Mounts, Stage::Firewall, Stage::Network]
        {
            stage.clear(&site, log).await?;
        }
        script.hazard.require_out_of_reach(&site, &belongings).await.context(SCRIPT_REFUSED)?;
        // Its exit status proves little. The cleaning that follows looks for itself.
        let ended = system::attempt(script.command, b"", SCRIPT_DEADLINE).await?;
        log.say(format!("the vendor's script ended with {}", ended.status));
    }
    Ok(())
}

pub async fn clean(data: Data, log: &Log) -> Result<()> {
    require_kubelet_stopped().await?;
    let departure = Departure::load()?;
    let site = departure.site(&data);
    data.keep.iter().for_each(|volume| log.say(format!("keeping {volume}")));
    cleanup::clean(&site, log).await?;
    // Directories that are now empty, up to the vendor's own. One that holds anything stays.
    let parents = departure.doomed.iter().flat_map(|path| path.ancestors().skip(1));
    let is_vendors = |path: &&Path| {
        path.iter().any(|part| part == "rancher")
            || departure.data_dir.is_absolute() && path.starts_with(&departure.data_dir)
    };
    parents.filter(is_vendors).for_each(|path| drop(std::fs::remove_dir(path)));
    if departure
        .doomed
        .iter()
        .any(|path| path.extension().is_some_and(|extension| extension == "service"))
    {
        system::systemctl(["daemon-reload"]).await?;
    }
    state::write(FILE, &Departure { doomed: Vec::new(), ..departure })
}

/// A node that starts on the bare directory beneath a missing disk looks new, to itself and to its storage.
pub fn require_mounts_back() -> Result<()> {
    let table = mounts::table()?;
    match Departure::load()?.mounts.iter().find(|mount| !table.contains(mount)) {
        Some(mount) => bail!(
            "{} held the node's data when it left, and is not mounted now; mount it, then retry",
            mount.display()
        ),
        None => Ok(()),
    }
}
