//! What another host, or this one after a reinstall, needs in order to be set up the same way.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{Artifact, Settings};
use parking_lot::Mutex;
use ring::digest;

use super::{NODE_DIR, Service, Tool, config, edit};
use crate::disk::Disk;
use crate::distribution;
use crate::system::entries;

/// What names or admits one host. A worker's token is often the servers' own, which no other host may be given.
const PERSONAL: [&str; 12] = [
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

pub async fn export(tool: Tool, recipient: Recipient) -> Result<Settings> {
    let (service, host) = (Service::on_host(tool)?, Disk::host());
    ensure!(
        !service.is_server || recipient != Recipient::Peer,
        "it is a server, whose settings no worker may have"
    );
    if recipient == Recipient::Server {
        service.require_room_for_servers()?;
    }
    let mut paths = files(&service, &host)?;
    paths.extend(service.scripts());
    paths.extend(
        host.list(&service.data_dir().join("agent/etc/containerd"))?
            .into_iter()
            .filter(|path| path.extension().is_some_and(|end| end == "tmpl")),
    );
    let registries = service
        .config
        .value("private-registry")
        .map_or_else(|| tool.config_dir().join("registries.yaml"), PathBuf::from);
    let named = config::yaml(&registries, &host.text(&registries)?.unwrap_or_default())?;
    let registry_settings = named
        .get("configs")
        .and_then(|configs| configs.as_object())
        .into_iter()
        .flat_map(|configs| configs.values());
    let certificates = registry_settings.flat_map(|registry| {
        ["ca_file", "cert_file", "key_file"].map(|key| registry["tls"][key].as_str())
    });
    paths.extend(certificates.flatten().map(PathBuf::from).chain([registries]));
    let secrets = ["agent-token-file", "token-file", "vpn-auth-file"].into_iter();
    let secrets = secrets.filter(|flag| !withheld(recipient).contains(flag));
    paths.extend(secrets.filter_map(|flag| service.config.value(flag)).map(PathBuf::from));
    if recipient == Recipient::SameHost {
        paths.extend(host.list(&tool.config_dir())?);
        paths.insert(Path::new(NODE_DIR).join("id"));
    }
    let mut disk = Disk::of(
        &paths.iter().filter_map(|path| host.read(path).transpose()).collect::<Result<Vec<_>>>()?,
    );
    withheld(recipient).iter().try_for_each(|flag| edit::unset(tool, &mut disk, flag))?;
    let (lent, version) = (
        artifacts(&service)?,
        distribution::version(service.unit.program(), &["--version"]).await?,
    );
    let artifacts = tokio::task::spawn_blocking(move || {
        lent.iter().map(|path| describe(path)).collect::<Result<_>>()
    })
    .await??;
    Ok(Settings {
        distribution: tool.distribution().into(),
        version,
        files: disk.written().cloned().collect(),
        artifacts,
    })
}

fn withheld(recipient: Recipient) -> Vec<&'static str> {
    let others: &[_] = match recipient {
        Recipient::SameHost => return Vec::new(),
        Recipient::Peer => &["agent-token", "agent-token-file"],
        Recipient::Server => &["advertise-address", "cluster-init", "server"],
    };
    [&PERSONAL, others].concat()
}

/// Those that say how the service starts.
pub fn files(service: &Service, disk: &Disk) -> Result<BTreeSet<PathBuf>> {
    let unit =
        service.unit.files.iter().map(|(path, _)| path).chain(service.unit.own_environment_files());
    let present = |path: &&PathBuf| disk.read(path).is_ok_and(|file| file.is_some());
    Ok(unit.chain(&service.config.files).filter(present).cloned().collect())
}

fn artifacts(service: &Service) -> Result<Vec<PathBuf>> {
    let images =
        entries(service.data_dir().join("agent/images"))?.into_iter().filter(|path| path.is_file());
    Ok([service.unit.program().to_owned()].into_iter().chain(images).collect())
}

pub fn lends(path: &Path) -> Result<bool> {
    for tool in Tool::ALL {
        if Service::find(tool, &Disk::host())?
            .map(|service| artifacts(&service))
            .transpose()?
            .is_some_and(|lent| lent.iter().any(|lent| lent == path))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Each joining host's plan asks, and the images may come to a gigabyte, so a hash is worked out once.
fn describe(path: &Path) -> Result<Artifact> {
    /// Its device, its inode and when it last changed.
    type Version = (u64, u64, i64, i64);
    static HASHES: LazyLock<Mutex<HashMap<Version, String>>> = LazyLock::new(Mutex::default);
    let mut file = File::open(path)?;
    let (about, mut hashes) = (file.metadata()?, HASHES.lock());
    let version = (about.dev(), about.ino(), about.ctime(), about.ctime_nsec());
    if let Entry::Vacant(unknown) = hashes.entry(version) {
        let (mut digest, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 16]);
        while let length @ 1.. = file.read(&mut buffer)? {
            digest.update(&buffer[..length]);
        }
        unknown.insert(hex::encode(digest.finish()));
    }
    Ok(Artifact {
        path: path.display().to_string(),
        mode: about.mode() & 0o777,
        size: about.len(),
        sha256: hashes.get(&version).cloned().unwrap_or_default(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk;

    #[test]
    fn a_peer_is_lent_no_secret_however_it_was_given() {
        let names = ["TOKEN", "AGENT_TOKEN", "VPN_AUTH"];
        let secrets = names.map(|name| format!("K3S_{name}=secret\nK3S_{name}_FILE=/secret\n"));
        let files = [
            (
                "/etc/systemd/system/k3s-agent.service",
                "[Service]\nEnvironmentFile=/etc/default/%N\nExecStart=/usr/local/bin/k3s agent\n",
            ),
            ("/etc/default/k3s-agent", &(secrets.concat() + "K3S_URL=https://a:6443\n")),
        ];
        let mut disk =
            Disk::of(&files.map(|(path, text)| disk::file(Path::new(path), 0o600, text)));
        for flag in withheld(Recipient::Peer) {
            edit::unset(Tool::K3s, &mut disk, flag).unwrap();
        }
        assert_eq!(disk.text(Path::new(files[1].0)).unwrap().unwrap(), "K3S_URL=https://a:6443\n");
    }
}
