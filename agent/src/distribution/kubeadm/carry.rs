//! Taking a host's [`Tuning`] before it leaves, handing it to the join, and seeing that it has arrived.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::Join;
use serde_json::Value;
use tempfile::TempDir;

use super::flags::FLAGS;
use super::server::{self, STATIC_PODS};
use super::tuning::Tuning;
use crate::host::files::{self, file_name};
use crate::host::state;

/// This file holds the tuning while the host is out of its cluster.
pub const SAVED_TUNING: &str = "kubeadm-tuning.json";
const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";

/// What a join that was cut short has written must not pass for the host's own. Its flags still have the holding taint.
pub fn has_own_files() -> Result<bool> {
    Ok(files::read_text(FLAGS)?.is_some_and(|flags| !flags.contains("noderoll/joining")))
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
    Ok(tuning)
}

fn read(path: &Path) -> Result<Option<Value>> {
    let parsed = files::read_text(path)?.map(|text| serde_saphyr::from_str(&text));
    parsed
        .transpose()
        .with_context(|| format!("cannot read {}, whose settings must be kept", path.display()))
}

/// A host that joins another cluster, or its first, brings none.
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
        tuning.pods.clear();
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

fn operators_patches(directory: Option<&str>) -> Result<Vec<PathBuf>> {
    let Some(directory) = directory else { return Ok(Vec::new()) };
    ensure!(
        Path::new(directory).is_dir(),
        "it has no directory {directory}, which `--patches` names"
    );
    Ok(files::entries(directory)?.into_iter().filter(|path| path.is_file()).collect())
}

/// Fails if the join has not kept a setting. An old kubeadm takes no patch for the kubelet, and says nothing.
pub fn require_kept(join: &Join) -> Result<()> {
    let now = on_disk()?;
    let mut own = for_join(join)?.moved_to(&now);
    let theirs = join.extra_args.iter().rev().find_map(|it| it.strip_prefix("--patches="));
    if operators_patches(theirs)?
        .iter()
        .any(|path| file_name(path).starts_with("kubeletconfiguration"))
    {
        own.kubelet = Value::Null;
    }
    let lost = own.lost_in(&now);
    ensure!(
        lost.is_empty(),
        "the join has changed {}; put that back as {} has it, and retry",
        lost.join(", "),
        state::path(SAVED_TUNING).display()
    );
    Ok(())
}
