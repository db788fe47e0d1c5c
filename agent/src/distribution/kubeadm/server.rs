//! What kubeadm puts on a control-plane host: static pods, kubeconfigs, certificates and etcd's data.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::UploadCertificates;
use serde_json::{Value, json};

pub(super) use super::tuning::{API_SERVER, ETCD};
use crate::etcd::Access;
use crate::host::files::{self, entries, file_name};
use crate::host::process::flag_in;
use crate::host::state;
use crate::journal::Log;

const HOME: &str = "/etc/kubernetes";
pub(super) const STATIC_PODS: [&str; 4] =
    [API_SERVER, "kube-controller-manager", "kube-scheduler", ETCD];
const KUBECONFIGS: [&str; 4] = ["admin", "super-admin", "controller-manager", "scheduler"];
/// These are named one by one, since operators keep other keys beside them.
const CERTIFICATES: [&str; 6] =
    ["ca", "apiserver", "apiserver-kubelet-client", "front-proxy-ca", "front-proxy-client", "sa"];
/// With an etcd that is not stacked, files of these names are the operator's.
const ETCD_CERTIFICATES: [&str; 5] =
    ["apiserver-etcd-client", "etcd/ca", "etcd/server", "etcd/peer", "etcd/healthcheck-client"];

/// The command line of a static pod.
pub(super) struct StaticPod(Vec<String>);

impl StaticPod {
    pub fn read(name: &str) -> Result<Option<Self>> {
        let path = manifest(name);
        let Some(text) = files::read_text(&path)? else {
            return Ok(None);
        };
        let pod: Value = serde_saphyr::from_str(&text)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let words = ["command", "args"]
            .into_iter()
            .filter_map(|part| pod["spec"]["containers"][0][part].as_array());
        Ok(Some(Self(words.flatten().filter_map(Value::as_str).map(str::to_owned).collect())))
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        flag_in(&self.0, name)
    }
}

pub(super) fn manifest(name: &str) -> PathBuf {
    format!("{HOME}/manifests/{name}.yaml").into()
}

pub(super) fn has_static_pods() -> bool {
    STATIC_PODS.iter().any(|name| manifest(name).exists())
}

pub(super) fn certificates_dir() -> Result<PathBuf> {
    let authority = StaticPod::read(API_SERVER)?.and_then(|pod| pod.flag("client-ca-file"));
    Ok(authority
        .and_then(|file| Some(Path::new(&file).parent()?.to_owned()))
        .unwrap_or_else(|| Path::new(HOME).join("pki")))
}

pub(super) fn etcd() -> Result<Option<Access>> {
    Ok(StaticPod::read(ETCD)?.map(|pod| Access::by_flags(|name| pod.flag(name))))
}

/// A join keeps their settings, but not their comments.
pub(super) fn back_up_manifests(log: &Log) -> Result<()> {
    let copies = state::path("manifests");
    for path in STATIC_PODS.map(manifest).into_iter().filter(|path| path.exists()) {
        state::make_directory(&copies)?;
        fs::copy(&path, copies.join(file_name(&path)))?;
        log.say(format!("kept a copy of {} in {}", path.display(), copies.display()));
    }
    Ok(())
}

pub(super) fn owned_paths() -> Result<Vec<PathBuf>> {
    let directory = certificates_dir()?;
    let etcd = StaticPod::read(ETCD)?;
    let mut names = CERTIFICATES.to_vec();
    if etcd.is_some() {
        names.extend(ETCD_CERTIFICATES);
    }
    let certificates = names
        .iter()
        .flat_map(|name| ["crt", "key", "pub"].map(|end| directory.join(format!("{name}.{end}"))));
    let kubeconfigs = KUBECONFIGS.map(|name| PathBuf::from(format!("{HOME}/{name}.conf")));
    let data = etcd.and_then(|pod| pod.flag("data-dir")).map(|it| Path::new(&it).join("member"));
    Ok(certificates.chain(kubeconfigs).chain(data).chain(STATIC_PODS.map(manifest)).collect())
}

pub(super) fn certificates() -> Result<Vec<PathBuf>> {
    let mut paths = if has_static_pods() { owned_paths()? } else { Vec::new() };
    paths.retain(|path| path.extension().is_some_and(|end| end == "crt" || end == "conf"));
    Ok(paths)
}

/// `kubeadm upgrade` leaves these, and they hold every Secret.
pub(super) fn copies_of_etcd() -> Result<Vec<PathBuf>> {
    let backups = entries(Path::new(HOME).join("tmp"))?.into_iter();
    Ok(backups.filter(|path| file_name(path).starts_with("kubeadm-backup-etcd-")).collect())
}

pub(super) fn require_ca_key() -> Result<()> {
    let key = certificates_dir()?.join("ca.key");
    ensure!(
        !manifest(API_SERVER).exists() || key.exists(),
        "it has no {}, so kubeadm could not issue its certificates again; change it in place with your own hooks, or by `custom` hooks",
        key.display()
    );
    Ok(())
}

pub async fn upload_certificates(upload: &UploadCertificates, log: &Log) -> Result<()> {
    let cluster: Value = serde_saphyr::from_str(&upload.cluster_configuration)
        .context("cannot read the cluster's kubeadm configuration")?;
    let own = json!({"apiVersion": cluster["apiVersion"], "kind": "InitConfiguration", "certificateKey": upload.key});
    let configuration = format!("---\n{own}\n---\n{cluster}\n");
    let words = ["init", "phase", "upload-certs", "--upload-certs"];
    super::run_with(&words, &configuration, &[], &[&upload.key], log).await
}
