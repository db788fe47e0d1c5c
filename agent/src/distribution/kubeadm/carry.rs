//! Taking a host's [`Tuning`] before it leaves, handing it to the join, and seeing that it has arrived.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use noderoll_proto::v1::Join;
use serde_json::Value;
use tempfile::TempDir;

use super::flags;
use super::server::{self, STATIC_PODS};
use super::tuning::Tuning;
use crate::host::files::{self, file_name};
use crate::host::state;
use crate::host::systemd::systemctl;
use crate::journal::Log;

/// This file holds the tuning while the host is out of its cluster.
pub const SAVED_TUNING: &str = "kubeadm-tuning.json";
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// The kubelet does not start if these name another policy than its configuration.
const POLICY_CHECKPOINTS: [&str; 2] =
    ["/var/lib/kubelet/cpu_manager_state", "/var/lib/kubelet/memory_manager_state"];

/// What a join that was cut short has written must not pass for the host's own. Its flags still have the holding taint.
pub fn has_own_files() -> Result<bool> {
    let has_joined = flags::as_written()?.is_some_and(|flags| !flags.contains("noderoll/joining"));
    Ok(has_joined && Path::new(KUBELET_CONFIG).exists())
}

/// Returns the host's tuning, or the saved one if it has left.
pub fn own() -> Result<Tuning> {
    if has_own_files()? { on_disk() } else { Ok(state::read(SAVED_TUNING)?.unwrap_or_default()) }
}

pub fn on_disk() -> Result<Tuning> {
    let mut tuning = Tuning {
        kubelet: read(Path::new(KUBELET_CONFIG))?.unwrap_or_default(),
        ..Tuning::default()
    };
    for name in STATIC_PODS {
        tuning.pods.extend(read(&server::manifest(name))?.map(|pod| (name.to_owned(), pod)));
    }
    let kubeadms = server::owned_paths()?;
    tuning.needs =
        tuning.paths_read().filter(|it| it.is_file() && !kubeadms.contains(it)).collect();
    Ok(tuning)
}

/// A new server takes after a running one, or it could not read the Secrets that the others have encrypted.
pub fn for_another_server() -> Result<Tuning> {
    Ok(Tuning { kubelet: Value::Null, ..own()? })
}

/// Fails if the join could not keep something.
pub fn check(join: &Join) -> Result<()> {
    if let Some(how) = own()?.hidden_etcd_data() {
        bail!(
            "its etcd {how}, which a join cannot keep; change the server in place, or keep all of etcd's data under one path"
        );
    }
    // They may hold keys, so it is for the operator to put them on a new host.
    let missing = for_join(join)?.needs.into_iter().filter(|path| !path.exists());
    let missing: Vec<_> = missing.map(|path| path.display().to_string()).collect();
    ensure!(
        missing.is_empty(),
        "it lacks {}, which the control plane's flags name; put that there in its image or in a step",
        missing.join(", ")
    );
    Ok(())
}

fn read(path: &Path) -> Result<Option<Value>> {
    let parsed = files::read_text(path)?.map(|text| serde_saphyr::from_str(&text));
    parsed
        .transpose()
        .with_context(|| format!("cannot read {}, whose settings must be kept", path.display()))
}

/// A worker that joins another cluster, or its first, brings none.
pub fn for_join(join: &Join) -> Result<Tuning> {
    let mut tuning: Tuning = match &join.settings {
        _ if join.moving => Tuning::default(),
        None => state::read(SAVED_TUNING)?.unwrap_or_default(),
        Some(settings) => match settings.files.iter().find(|file| file.path == SAVED_TUNING) {
            Some(file) => serde_json::from_slice(&file.content)?,
            None => Tuning::default(),
        },
    };
    if !join.server {
        tuning = Tuning { kubelet: tuning.kubelet, ..Tuning::default() };
    }
    if let Some(kubelet) = tuning.kubelet.as_object_mut() {
        // The join's own file says which runtime it is.
        kubelet.remove("containerRuntimeEndpoint");
        // kubeadm names this file where systemd-resolved runs, which a fresh OS may not have.
        kubelet.retain(|key, value| {
            key != "resolvConf" || value != "/run/systemd/resolve/resolv.conf"
        });
        for key in
            ["address", "healthzBindAddress"].into_iter().filter(|_| !join.address.is_empty())
        {
            let pinned = kubelet.get(key).and_then(|it| it.as_str()?.parse::<IpAddr>().ok());
            if pinned.is_some_and(|it| !it.is_loopback() && !it.is_unspecified()) {
                let new: IpAddr = join.address.parse().with_context(|| {
                    format!("`{key}` in {KUBELET_CONFIG} pins the old address; give the new one in place of `auto`")
                })?;
                kubelet.insert(key.into(), new.to_string().into());
            }
        }
    }
    Ok(tuning)
}

/// Returns a directory with these patches, and those in the operator's.
pub fn patch_directory(patches: Vec<(String, Value)>, theirs: Option<&str>) -> Result<TempDir> {
    let directory = TempDir::new_in(state::path(""))?;
    for path in operators_patches(theirs)? {
        fs::copy(&path, directory.path().join(file_name(&path)))
            .with_context(|| format!("cannot read the patch {}", path.display()))?;
    }
    for (name, patch) in patches {
        fs::write(directory.path().join(name), patch.to_string())?;
    }
    Ok(directory)
}

pub fn patches_kubelet(theirs: Option<&str>) -> Result<bool> {
    Ok(operators_patches(theirs)?
        .iter()
        .any(|it| file_name(it).starts_with("kubeletconfiguration")))
}

fn operators_patches(directory: Option<&str>) -> Result<Vec<PathBuf>> {
    let Some(directory) = directory else { return Ok(Vec::new()) };
    ensure!(
        Path::new(directory).is_dir(),
        "it has no directory {directory}, which `--patches` names"
    );
    Ok(files::entries(directory)?.into_iter().filter(|path| path.is_file()).collect())
}

/// Puts back what the join could not take as a patch, which before kubeadm 1.25 is all of the kubelet's settings.
/// Fails if a static pod lacks a flag.
pub async fn complete(join: &Join, log: &Log) -> Result<()> {
    let now = on_disk()?;
    let own = for_join(join)?.moved_to(&now);
    let theirs = join.extra_args.iter().rev().find_map(|it| it.strip_prefix("--patches="));
    if let Some(mended) = own.mended_kubelet(&now, patches_kubelet(theirs)?) {
        log.say(format!("putting the host's own settings back in {KUBELET_CONFIG}"));
        systemctl(["stop", "kubelet"]).await?;
        files::write(KUBELET_CONFIG, 0o644, serde_saphyr::to_string(&mended)?)?;
        POLICY_CHECKPOINTS.iter().try_for_each(|path| files::remove_file(Path::new(path)))?;
    }
    let lost = own.lost_in(&now);
    ensure!(
        lost.is_empty(),
        "the join has not kept {}; see what kubeadm said of its patches, and retry",
        lost.join(", ")
    );
    Ok(())
}
