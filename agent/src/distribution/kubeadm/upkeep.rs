//! `kubeadm upgrade` and `kubeadm certs renew`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use noderoll_proto::terminal::say;
use noderoll_proto::v1;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::carry::{self, KUBELET_CONFIG};
use super::server::{self, API_SERVER, ETCD, STATIC_PODS, StaticPod};
use super::tuning::Tuning;
use super::{DEADLINE, Kubeadm, edits, flags, program};
use crate::cleanup::cri::Runtime;
use crate::distribution::kubelet::socket_path;
use crate::distribution::upkeep::{Installer, Part, Upkeep, local_endpoint};
use crate::host::command::{Command, find_program};
use crate::host::disk::Disk;
use crate::host::systemd::unit::Unit;
use crate::host::systemd::{self, systemctl};
use crate::host::{files, state};

/// This file is there from the start of an upgrade until its end.
const BEFORE_UPGRADE: &str = "kubeadm-upgrade.json";
/// This file holds the certificates during a renewal, since kubeadm syncs nothing and a power cut may leave them empty.
const BEFORE_RENEWAL: &str = "kubeadm-certificates.json";
const DEFAULT_SOCKET: &str = "/run/containerd/containerd.sock";
const GRACE_SECONDS: i64 = 30;

#[derive(Serialize, Deserialize)]
struct BeforeUpgrade {
    #[serde(rename = "kubelet")]
    kubelet: Value,
    /// The static pods as kubeadm would write them for the old version.
    #[serde(rename = "stock")]
    stock: BTreeMap<String, Value>,
}

#[async_trait]
impl Upkeep for Kubeadm {
    async fn parts(&self, _: &str) -> Result<Vec<Part>> {
        let part = |name: &str, path, version_arguments| Part {
            name: name.into(),
            path,
            version_arguments,
        };
        let kubelet = Unit::load(&Disk::host(), "kubelet")?.program().to_owned();
        ensure!(
            files::file_name(&kubelet) == "kubelet",
            "kubelet.service does not start a program named kubelet; use a hook"
        );
        let mut parts = vec![
            part("kubeadm", program()?, &["version", "--output=short"][..]),
            part("kubelet", kubelet, &["--version"]),
        ];
        parts.extend(
            find_program("kubectl", &[])
                .map(|path| part("kubectl", path, &["version", "--client"])),
        );
        Ok(parts)
    }

    fn is_half_upgraded(&self, version: &str) -> Result<bool> {
        let is_behind = images()?.iter().any(|image| edits::retagged(image, version) != *image);
        Ok(is_behind || state::path(BEFORE_UPGRADE).exists())
    }

    async fn pull_images(&self, version: &str) -> Result<()> {
        for image in images()?.iter().map(|image| edits::retagged(image, version)) {
            say(format!("pulling {image}"));
            runtime()
                .await?
                .pull_if_absent(&image)
                .await
                .with_context(|| format!("cannot pull {image}"))?;
        }
        Ok(())
    }

    async fn upgrade(&self, upgrade: &v1::Upgrade, installer: &dyn Installer) -> Result<()> {
        let version = upgrade.release.as_ref().map_or("", |it| &it.version);
        let parts = self.parts("").await?;
        let (kubeadm, others) = parts.split_at(1);
        let mut own = carry::on_disk()?;
        let before = match state::read(BEFORE_UPGRADE)? {
            Some(before) => before,
            None => {
                let stock = old_stock_pods(&own, installer.install(kubeadm)).await?;
                BeforeUpgrade { kubelet: own.kubelet.clone(), stock }
            }
        };
        state::write(BEFORE_UPGRADE, &before)?;
        installer.install(kubeadm).await?;

        own.kubelet = before.kubelet;
        // kubeadm keeps this in a file of its own.
        if let Some(kubelet) = own.kubelet.as_object_mut() {
            kubelet.remove("containerRuntimeEndpoint");
        }
        let mut patches = own.patches(&Tuning::default());
        for (name, new) in stock_pods(&own, version).await? {
            let (Some(old), Some(ours)) = (before.stock.get(&name), own.pods.get(&name)) else {
                continue;
            };
            let [metadata, spec] = ["metadata", "spec"]
                .map(|part| edits::carried(&old[part], &ours[part], &new[part]));
            if metadata != new["metadata"] || spec != new["spec"] {
                say(format!("keeping this host's own settings of {name}"));
                patches.push((
                    format!("{name}~own+merge.json"),
                    json!({"metadata": metadata, "spec": spec}),
                ));
            }
        }
        let theirs = upgrade.options.iter().rev().find_map(|it| it.strip_prefix("--patches="));
        let directory = carry::patch_directory(patches, theirs)?;
        let is_first = own.pods.contains_key(API_SERVER) && !upgrade.cluster_is_upgraded;
        let how = if is_first { vec!["apply", version, "--yes"] } else { vec!["node"] };
        let options = upgrade.options.iter().filter(|it| !it.starts_with("--patches="));
        let command = Command::new(program()?).arg("upgrade").args(how).args(options);
        command.arg("--patches").arg(directory.path()).shown().run().await?;
        if let Some(mended) =
            own.mended_kubelet(&carry::on_disk()?, carry::patches_kubelet(theirs)?)
        {
            files::write(KUBELET_CONFIG, 0o644, serde_saphyr::to_string(&mended)?)?;
        }

        installer.install(others).await?;
        systemd::reload().await?;
        systemctl(["restart", "kubelet"]).await?;
        state::remove(BEFORE_UPGRADE)
    }

    /// A worker has only the kubelet's certificate, which the kubelet renews.
    async fn certified_endpoints(&self) -> Result<Vec<String>> {
        server::require_ca_key()?;
        let mut endpoints = Vec::new();
        // The last two sign their own at each start, so a new one shows that they have restarted.
        for (name, port) in STATIC_PODS.into_iter().zip([6443, 10257, 10259]) {
            let Some(pod) = StaticPod::read(name)? else { continue };
            let [bound, own_port] = ["bind-address", "secure-port"].map(|flag| pod.flag(flag));
            if name == API_SERVER || pod.flag("tls-cert-file").or(pod.flag("cert-dir")).is_none() {
                endpoints.push(local_endpoint(bound.as_deref(), own_port.as_deref(), port));
            }
        }
        Ok(endpoints)
    }

    async fn renew_certificates(&self) -> Result<()> {
        let saved: BTreeMap<PathBuf, String> = state::read(BEFORE_RENEWAL)?.unwrap_or_default();
        for (path, text) in
            saved.iter().filter(|(path, _)| path.metadata().is_ok_and(|it| it.len() == 0))
        {
            files::write(path, 0o600, text)?;
        }
        let read = |path: PathBuf| fs::read_to_string(&path).map(|text| (path, text));
        let present = server::certificates()?.into_iter().filter(|path| path.exists());
        state::write(BEFORE_RENEWAL, &present.map(read).collect::<Result<BTreeMap<_, _>, _>>()?)?;
        let renew = Command::new(program()?).args(["certs", "renew", "all", "--cert-dir"]);
        renew.arg(server::certificates_dir()?).shown().run().await?;
        crate::host::writeback::flush().await?;
        state::remove(BEFORE_RENEWAL)?;

        // The kubelet starts them again. Moving their manifests away would leave them stopped after a power cut.
        let runtime = runtime().await?;
        for container in runtime.containers().await? {
            let label = |key: &str| {
                container.labels.get(&format!("io.kubernetes.{key}")).map_or("", String::as_str)
            };
            let name = label("container.name");
            if STATIC_PODS.contains(&name)
                && label("pod.namespace") == "kube-system"
                && label("pod.name").starts_with(name)
            {
                runtime.stop_container(container.id.clone(), GRACE_SECONDS).await?;
            }
        }
        Ok(())
    }
}

/// Lists the images of the static pods whose tag is Kubernetes' version.
fn images() -> Result<Vec<String>> {
    let pods = carry::on_disk()?.pods.into_iter().filter(|(name, _)| name != ETCD);
    Ok(pods
        .filter_map(|(_, pod)| Some(pod["spec"]["containers"][0]["image"].as_str()?.to_owned()))
        .collect())
}

/// The old kubeadm knows best what it wrote, but cannot read a configuration that a newer one has converted.
async fn old_stock_pods(
    own: &Tuning,
    install_kubeadm: impl Future<Output = Result<()>>,
) -> Result<BTreeMap<String, Value>> {
    let images = images()?;
    let tag = images.first().and_then(|image| image.split('@').next()?.rsplit_once(':'));
    let version = tag.map_or("", |(_, tag)| tag);
    if let Ok(stock) = stock_pods(own, version).await {
        return Ok(stock);
    }
    install_kubeadm.await?;
    stock_pods(own, version).await
}

/// What the installed kubeadm would write for this version from the cluster's configuration. It leaves out etcd.
async fn stock_pods(own: &Tuning, version: &str) -> Result<BTreeMap<String, Value>> {
    let mut pods = own.pods.clone();
    pods.remove(ETCD);
    if !pods.is_empty() {
        let diff =
            Command::new(program()?).args(["upgrade", "diff", version, "--context-lines=100000"]);
        pods.extend(edits::stock_pods(&diff.run().await?)?);
    }
    Ok(pods)
}

async fn runtime() -> Result<Runtime> {
    let socket = socket_path(Some(
        flags::read()?.get(flags::RUNTIME).map_or(DEFAULT_SOCKET, String::as_str),
    ));
    let runtime = Runtime::with_deadline(Path::new(&socket), DEADLINE).await;
    runtime.with_context(|| format!("no container runtime answers at {socket}; start it"))
}
