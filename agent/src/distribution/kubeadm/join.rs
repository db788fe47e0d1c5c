//! `kubeadm join`, and the file that it is given.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use noderoll_proto::v1::{Join, KubeadmInvitation};
use serde_json::{Value, json};

use super::carry::KUBELET_CONFIG;
use super::flags::{
    self, ADVERTISED, EXTRA_FLAGS, FLAGS, Flags, INSTANCE_CONFIG, PORT, RUNTIME, SAVED,
};
use super::server;
use super::tuning::Tuning;
use super::{IDENTITY, carry, pins, program, run_with, version};
use crate::cleanup::kubelets_certificates;
use crate::distribution::{has_floating_address, minor, with_address};
use crate::host::command::Command;
use crate::host::redact::redact;
use crate::host::systemd::systemctl;
use crate::host::{disk, files};
use crate::journal::Log;

const PKI: &str = "/var/lib/kubelet/pki";

/// kubeadm syncs nothing, so a power cut may leave any of its files empty.
pub fn has_lost_writes() -> bool {
    let written = [FLAGS, INSTANCE_CONFIG, KUBELET_CONFIG].into_iter().chain(IDENTITY);
    let serving = ["kubelet.crt", "kubelet.key"].map(|name| Path::new(PKI).join(name));
    written
        .map(PathBuf::from)
        .chain(serving)
        .any(|path| path.metadata().is_ok_and(|it| it.len() == 0))
}

pub async fn run(join: &Join, invitation: &KubeadmInvitation, log: &Log) -> Result<()> {
    let mut flags = match &join.settings {
        None => flags::read()?,
        Some(settings) => match settings.files.iter().find(|file| file.path == SAVED) {
            Some(file) => serde_json::from_slice(&file.content)?,
            None => Flags::new(),
        },
    };
    for file in join.settings.iter().flat_map(|settings| &settings.files) {
        if EXTRA_FLAGS.contains(&file.path.as_str()) && !Path::new(&file.path).exists() {
            disk::write(file)?;
        }
    }
    if let Ok(address) = join.address.parse() {
        let pinned = flags.entry("node-ip".into()).or_default();
        *pinned = with_address(pinned, address);
        flags.insert(ADVERTISED.into(), address.to_string());
    }
    if has_floating_address(join) {
        flags.remove("node-ip");
        flags.remove(ADVERTISED);
    }
    pins::update(join, log).await?;
    systemctl(["stop", "kubelet"]).await?;
    IDENTITY.iter().try_for_each(|path| files::remove_file(Path::new(path)))?;
    // A power cut in an earlier attempt may have left them empty, and no kubelet starts with those.
    kubelets_certificates(Path::new(PKI))?.iter().try_for_each(|path| files::remove_file(path))?;

    // kubeadm refuses these two flags beside `--config`, so they move into the file.
    let mut extra = join.extra_args.clone();
    let mut take = |flag: &str| {
        let last = extra.extract_if(.., |argument| argument.starts_with(flag)).last()?;
        last.strip_prefix(flag).map(str::to_owned)
    };
    flags.extend(take("--cri-socket=").map(|socket| (RUNTIME.to_owned(), socket)));
    let patches = take("--patches=");

    let mut configuration =
        configuration(join, invitation, flags, minor(&version(&program()?).await?))?;
    configuration["patches"] =
        json!(patches.as_ref().map(|directory| json!({"directory": directory})));
    let secrets = [invitation.token.as_str(), &invitation.certificate_key];
    let own = carry::for_join(join)?;
    let fresh = match own.pods.is_empty() {
        true => Tuning::default(),
        false => fresh_static_pods(&configuration, &secrets, log).await?,
    };
    let directory =
        carry::patch_directory(own.moved_to(&fresh).patches(&fresh), patches.as_deref())?;
    configuration["patches"] = json!({"directory": directory.path()});
    let joined = run_with(&["join"], &configuration.to_string(), &extra, &secrets, log).await;
    if joined.is_err() {
        // kubeadm says only that the kubelet did not come up, and the kubelet's log says why.
        let options = ["--quiet", "--output=cat", "--lines=10", "--unit=kubelet"];
        let journal = Command::new("journalctl").args(options).run().await.unwrap_or_default();
        journal.lines().for_each(|line| log.say(redact(line)));
    }
    joined
}

/// Has kubeadm write them, and takes them away again. The kubelet is stopped, so they never run.
async fn fresh_static_pods(configuration: &Value, secrets: &[&str], log: &Log) -> Result<Tuning> {
    // The phase that writes only the manifests cannot find the cluster by itself.
    let words = ["join", "phase", "control-plane-prepare", "all"];
    let written = run_with(&words, &configuration.to_string(), &[], secrets, log).await;
    let fresh = carry::on_disk();
    server::owned_paths()?.iter().try_for_each(|path| files::remove_file(path))?;
    written.and(fresh)
}

fn configuration(
    join: &Join,
    invitation: &KubeadmInvitation,
    mut flags: Flags,
    minor: Option<u32>,
) -> Result<Value> {
    let (key, effect) = join.holding_taint.split_once(':').context("the taint has no effect")?;
    let socket = flags.remove(RUNTIME);
    let advertised = flags.remove(ADVERTISED);
    let port = flags.remove(PORT);
    // kubeadm sets these again by itself.
    flags.retain(|name, _| {
        !["hostname-override", "pod-infra-container-image", "register-with-taints"]
            .contains(&name.as_str())
    });
    let mut taints = json!([{"key": key, "effect": effect}]);
    let mut control_plane = Value::Null;
    if join.server {
        // kubeadm would taint a server at the end of its join, which may be after the taint was lifted.
        flags.insert("register-with-taints".into(), join.holding_taint.clone());
        taints = json!([]);
        let endpoint = json!({"advertiseAddress": advertised, "bindPort": port.and_then(|port| port.parse::<u16>().ok())});
        control_plane =
            json!({"certificateKey": invitation.certificate_key, "localAPIEndpoint": endpoint});
    }
    let (api, flags) = match minor {
        Some(..=30) => ("v1beta3", json!(flags)),
        _ => (
            "v1beta4",
            flags.iter().map(|(name, value)| json!({"name": name, "value": value})).collect(),
        ),
    };
    Ok(json!({
        "apiVersion": format!("kubeadm.k8s.io/{api}"),
        "kind": "JoinConfiguration",
        "controlPlane": control_plane,
        "discovery": {"bootstrapToken": {"apiServerEndpoint": invitation.endpoint, "token": invitation.token, "caCertHashes": invitation.ca_hashes}},
        "nodeRegistration": {"name": join.node_name, "criSocket": socket, "kubeletExtraArgs": flags, "taints": taints},
    }))
}
