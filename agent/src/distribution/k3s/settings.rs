//! What another host, or this one after a reinstall, needs in order to be set up the same way.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{File, Settings};

use super::draft::Draft;
use super::flavor::Flavor;
use super::layout::NODE_DIR;
use super::service::Service;
use super::{artifacts, config};
use crate::distribution;
use crate::host;
use crate::host::disk::{self, Disk};
use crate::host::files::{entries, file_name, files_below};

/// These flags identify or admit one host. A worker's token is often the servers' own, so it is never exported.
const HOST_SPECIFIC: [&str; 12] = [
    "bind-address",
    "node-external-dns",
    "node-external-ip",
    "node-internal-dns",
    "node-ip",
    "node-label",
    "node-name",
    "node-taint",
    "token",
    "token-file",
    "vpn-auth",
    "vpn-auth-file",
];
/// These do the same among the flags that are passed on to Kubernetes' own programs.
const HOST_SPECIFIC_ARGUMENTS: [(&str, &[&str]); 3] = [
    (
        "kubelet-arg",
        &["hostname-override", "node-ip", "node-labels", "provider-id", "register-with-taints"],
    ),
    ("kube-proxy-arg", &["hostname-override"]),
    ("kube-apiserver-arg", &["advertise-address"]),
];
/// This file says which archives containerd has imported. An empty one only turns that record on.
const IMAGE_CACHE: &str = "images/.cache.json";
/// The files travel in one message, with room to spare. Those that do not fit go as artifacts.
const MAX_INLINE_BYTES: u64 = noderoll_proto::LARGEST_MESSAGE as u64 / 2;

pub async fn export(flavor: Flavor, recipient: Recipient) -> Result<Settings> {
    let service = Service::on_host(flavor)?;
    ensure!(
        !service.is_server() || recipient != Recipient::Peer,
        "it is a server, whose settings no worker may have"
    );
    if recipient == Recipient::Server {
        service.require_shared_datastore()?;
    }
    let (small, large) = exported_paths(&service, recipient)?;
    let read = small.iter().filter_map(|path| Disk::host().read(path).transpose());
    let mut files = read.collect::<Result<Vec<_>>>()?;
    if recipient == Recipient::SameHost {
        files.extend(service.links().map(|link| disk::file(&link, 0o777, "")));
        files.iter_mut().for_each(record_link);
        if service.agent_path(IMAGE_CACHE).exists() {
            files.push(disk::file(&service.agent_path(IMAGE_CACHE), 0o644, ""));
        }
    } else {
        let mut draft = Draft::new(flavor, Some(service.role), Disk::of(&files));
        strip_identity(&mut draft, recipient, &kubelet_files(&service)?)?;
        files = draft.disk.written().cloned().collect();
    }
    let describe =
        move || large.iter().map(|path| artifacts::describe(path)).collect::<Result<_>>();
    Ok(Settings {
        distribution: flavor.distribution().into(),
        version: distribution::version(service.unit.program(), &["--version"]).await?,
        files,
        artifacts: tokio::task::spawn_blocking(describe).await??,
        architecture: host::architecture().into(),
        data_dir: service.data_dir().display().to_string(),
        ..Settings::default()
    })
}

/// The coordinator may read only the files that an export lists as artifacts.
pub fn is_exported(path: &Path) -> Result<bool> {
    for flavor in Flavor::ALL {
        let Some(service) = Service::installed(flavor)? else { continue };
        for recipient in [Recipient::Peer, Recipient::Server, Recipient::SameHost] {
            if exported_paths(&service, recipient)?.1.contains(path) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Returns the paths that are sent inline, and those that are sent as artifacts.
fn exported_paths(
    service: &Service,
    recipient: Recipient,
) -> Result<(BTreeSet<PathBuf>, BTreeSet<PathBuf>)> {
    let mut small = configuration(service, recipient)?;
    let mut large = files_below(&service.agent_path("images"))?;
    large.remove(&service.agent_path(IMAGE_CACHE));
    large.insert(service.unit.program().to_owned());

    let mut rest = BTreeSet::new();
    if service.is_server() {
        rest.extend(service.manifests()?);
        rest.extend(files_below(&service.server_path("static"))?);
    }
    if recipient == Recipient::SameHost {
        rest.extend(reinstall_files(service)?);
    }
    let size = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
    let mut rest: Vec<_> = rest.difference(&small).cloned().collect();
    rest.sort_by_cached_key(|path| size(path));
    let mut total: u64 = small.iter().map(|path| size(path)).sum();
    for path in rest {
        total += size(&path);
        let set = if total <= MAX_INLINE_BYTES { &mut small } else { &mut large };
        set.insert(path);
    }
    Ok((small, large))
}

/// Lists the configuration of the service, its kubelet and its containerd.
fn configuration(service: &Service, recipient: Recipient) -> Result<BTreeSet<PathBuf>> {
    let mut paths = service.start_files(&Disk::host());
    paths.extend(service.scripts());
    paths.extend(kubelet_files(service)?);
    for path in entries(service.agent_path("etc/containerd"))? {
        if [".tmpl", ".toml.d"].iter().any(|end| file_name(&path).ends_with(end)) {
            paths.extend(files_below(&path)?);
        }
    }
    paths.extend(registry_files(service)?);
    let secrets = ["agent-token-file", "token-file", "vpn-auth-file"].into_iter();
    let secrets = secrets.filter(|flag| !identity_flags(recipient).contains(flag));
    paths.extend(secrets.filter_map(|flag| service.config.value(flag)).map(PathBuf::from));
    Ok(paths)
}

/// Lists the kubelet's configuration, without the files that the service generates at every start.
fn kubelet_files(service: &Service) -> Result<BTreeSet<PathBuf>> {
    let directory = service.agent_path("etc/kubelet.conf.d");
    let defaults = format!("00-{}-defaults.conf", service.flavor);
    let written =
        [&defaults, "10-cli-config.conf", "20-cli-config-dir"].map(|it| directory.join(it));
    let mut paths = files_below(&directory)?;
    paths.retain(|path| !written.iter().any(|written| path.starts_with(written)));
    for path in ["config", "config-dir"].iter().filter_map(|it| service.config.kubelet_flag(it)) {
        paths.extend(files_below(Path::new(path))?);
    }
    Ok(paths)
}

/// Lists `registries.yaml` and the certificates that it names.
fn registry_files(service: &Service) -> Result<Vec<PathBuf>> {
    let given = service.config.value("private-registry");
    let path =
        given.map_or_else(|| service.flavor.config_dir().join("registries.yaml"), Into::into);
    let named = config::yaml(&path, &Disk::host().text(&path)?.unwrap_or_default())?;
    let registries = named.get("configs").and_then(|configs| configs.as_object());
    let certificates = registries.into_iter().flat_map(|it| it.values()).flat_map(|registry| {
        ["ca_file", "cert_file", "key_file"].map(|key| registry["tls"][key].as_str())
    });
    Ok(certificates.flatten().map(PathBuf::from).chain([path]).collect())
}

/// Lists all else that a reinstall or the vendor's script would delete, except the node's identity and its containers.
fn reinstall_files(service: &Service) -> Result<BTreeSet<PathBuf>> {
    let mut roots = vec![service.flavor.config_dir(), service.share_dir()];
    roots.push(Path::new(NODE_DIR).join("id"));
    for unit in service.units()? {
        roots.extend(unit.files.iter().map(|(path, _)| path.clone()));
        roots.extend(unit.own_environment_files().cloned());
    }
    let kubelet_dir = service.config.kubelet_flag("root-dir").map(Path::new);
    let is_state = |path: &PathBuf| {
        ["containerd", "images", "logs"].contains(&file_name(path))
            || path.extension().is_some_and(|end| end == "log")
            || kubelet_dir.is_some_and(|directory| directory.starts_with(path))
    };
    roots.extend(entries(service.data_dir().join("agent"))?.into_iter().filter(|it| !is_state(it)));
    let identity = service.identity()?;
    let mut paths = BTreeSet::new();
    for root in roots {
        paths.extend(files_below(&root)?);
    }
    paths.retain(|path| !identity.iter().any(|part| path.starts_with(part)));
    Ok(paths)
}

fn record_link(file: &mut File) {
    file.link = fs::read_link(&file.path).map(|it| it.display().to_string()).unwrap_or_default();
}

fn identity_flags(recipient: Recipient) -> Vec<&'static str> {
    let others: &[_] = match recipient {
        Recipient::SameHost => return Vec::new(),
        Recipient::Peer => &["agent-token", "agent-token-file"],
        Recipient::Server => &["advertise-address", "cluster-init", "server"],
    };
    [&HOST_SPECIFIC, others].concat()
}

/// Takes out whatever would make another host pass for this one.
fn strip_identity(
    draft: &mut Draft,
    recipient: Recipient,
    kubelet: &BTreeSet<PathBuf>,
) -> Result<()> {
    identity_flags(recipient).iter().try_for_each(|flag| draft.unset(flag))?;
    for (list, host_specific) in HOST_SPECIFIC_ARGUMENTS {
        draft.retain(list, |argument| {
            !host_specific.contains(&config::component_flag(argument).0)
        })?;
    }
    for path in kubelet {
        if draft.disk.text(path)?.is_some_and(|text| text.contains("providerID")) {
            draft.remove_key(path, "providerID")?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: &str = "/etc/systemd/system/k3s-agent.service";

    #[test]
    fn a_peer_is_lent_no_secret_however_it_was_given() {
        let names = ["TOKEN", "AGENT_TOKEN", "VPN_AUTH"];
        let secrets = names.map(|name| format!("K3S_{name}=secret\nK3S_{name}_FILE=/secret\n"));
        let variables = "/etc/default/k3s-agent";
        let mut draft = Draft::of(&[
            (UNIT, "[Service]\nEnvironmentFile=/etc/default/%N\nExecStart=/bin/k3s agent\n"),
            (variables, &(secrets.concat() + "K3S_URL=https://a:6443\n")),
        ]);
        strip_identity(&mut draft, Recipient::Peer, &BTreeSet::new()).unwrap();
        let left = draft.disk.text(Path::new(variables)).unwrap().unwrap();
        assert_eq!(left, "K3S_URL=https://a:6443\n");
    }

    #[test]
    fn a_peer_is_lent_the_kubelets_tuning_and_not_its_identity() {
        let drop_in = "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/50-own.conf";
        let mut draft = Draft::of(&[
            (UNIT, "[Service]\nExecStart=/bin/k3s agent --kubelet-arg --provider-id=metal://1\n"),
            ("/etc/rancher/k3s/config.yaml", "kubelet-arg: [max-pods=77, node-ip=10.0.0.1]\n"),
            (drop_in, "kind: KubeletConfiguration\nproviderID: metal://1\nmaxPods: 77\n"),
        ]);
        strip_identity(&mut draft, Recipient::Peer, &[drop_in.into()].into()).unwrap();
        assert_eq!(draft.service().unwrap().config.values("kubelet-arg"), ["max-pods=77"]);
        let left = draft.disk.text(Path::new(drop_in)).unwrap().unwrap();
        assert_eq!(left, "kind: KubeletConfiguration\nmaxPods: 77\n");
    }
}
