//! A k3s or RKE2 server: its datastore, what ties it to its cluster, and how it is kept from founding another.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::K3sInvitation;

use super::{Service, Tool, edit};
use crate::disk::Disk;
use crate::distribution;
use crate::etcd::Access;

const EMBEDDED_ETCD: &str = "https://127.0.0.1:2379";
/// Snapshots, manifests and an SQLite database are beside these, and stay.
const MEMBERSHIP: [&str; 7] =
    ["db/etcd", "db/etcd-tmp", "tls", "cred", "token", "node-token", "agent-token"];

#[derive(PartialEq)]
pub enum Datastore {
    Unknown,
    Embedded,
    ExternalEtcd(String),
    Sql,
    Sqlite,
}

impl Service {
    fn server_path(&self, path: &str) -> PathBuf {
        self.data_dir().join("server").join(path)
    }

    /// A unit that was installed and never started makes no server.
    pub(super) fn has_served(&self) -> bool {
        self.is_server && self.server_path("tls").exists()
    }

    pub(super) fn datastore(&self) -> Datastore {
        match self.config.value("datastore-endpoint") {
            _ if !self.has_served() => Datastore::Unknown,
            Some(urls) if urls.starts_with("http") => Datastore::ExternalEtcd(urls.to_owned()),
            Some(_) => Datastore::Sql,
            None if self.server_path("db/etcd/member/wal").exists() => Datastore::Embedded,
            None if self.server_path("db/state.db").exists() => Datastore::Sqlite,
            None => Datastore::Unknown,
        }
    }

    pub(super) fn etcd_endpoints(&self) -> Vec<String> {
        distribution::endpoints(match self.datastore() {
            Datastore::Embedded => Some(EMBEDDED_ETCD.into()),
            Datastore::ExternalEtcd(urls) => Some(urls),
            // It finds the members by itself, beginning with the server that it joined.
            Datastore::Unknown if self.config.is_on("disable-etcd") => {
                self.config.value("server").map(str::to_owned)
            }
            Datastore::Unknown | Datastore::Sql | Datastore::Sqlite => None,
        })
    }

    pub(super) fn etcd(&self) -> Option<Access> {
        let file = |name: &str| self.server_path("tls/etcd").join(name);
        (self.datastore() == Datastore::Embedded).then(|| Access {
            url: EMBEDDED_ETCD.into(),
            authority: Some(file("server-ca.crt")),
            client: Some((file("client.crt"), file("client.key"))),
        })
    }

    pub(super) fn server_token(&self) -> Result<String> {
        self.require_room_for_servers()?;
        let path = self.server_path("token");
        Ok(fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()))?
            .trim()
            .to_owned())
    }

    pub(super) fn require_room_for_servers(&self) -> Result<()> {
        ensure!(
            self.datastore() != Datastore::Sqlite,
            "it keeps the cluster in SQLite, which takes no second server; restart it with `cluster-init` first"
        );
        Ok(())
    }

    pub(super) fn membership(&self) -> Vec<PathBuf> {
        if !self.is_server {
            return Vec::new();
        }
        // RKE2 writes the control plane's static pods here at every start.
        let pods = [
            "etcd",
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "cloud-controller-manager",
        ];
        let pods =
            pods.map(|name| self.data_dir().join(format!("agent/pod-manifests/{name}.yaml")));
        MEMBERSHIP.iter().map(|path| self.server_path(path)).chain(pods).collect()
    }
}

/// With no data and no `server`, a server founds a new cluster, and looks healthy. The first one is set up that way.
pub fn point_at_survivor(tool: Tool, disk: &mut Disk, survivor: &K3sInvitation) -> Result<()> {
    let config = edit::service(tool, disk)?.config;
    edit::unset(tool, disk, "cluster-init")?;
    if config.value("server").is_none() && config.value("datastore-endpoint").is_none() {
        edit::set(tool, disk, "server", vec![survivor.server.clone()])?;
    }
    let secret = |token: &str| token.trim().rsplit(':').next().map(str::to_owned);
    if config.token(disk)?.as_deref().and_then(secret) != secret(&survivor.token) {
        edit::unset(tool, disk, "token-file")?;
        edit::set(tool, disk, "token", vec![survivor.token.clone()])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::file;

    #[test]
    fn a_founder_loses_cluster_init_wherever_it_was_given() {
        let unit = "[Service]\nEnvironment=K3S_CLUSTER_INIT=true\nExecStart=/usr/local/bin/k3s server --cluster-init --debug\n";
        let mut disk = Disk::of(&[
            file("/etc/systemd/system/k3s.service".as_ref(), 0o644, unit),
            file(
                "/etc/rancher/k3s/config.yaml".as_ref(),
                0o600,
                "cluster-init: true\ntoken: rotated-since\n",
            ),
        ]);
        let survivor = K3sInvitation {
            server: "https://s2:6443".into(),
            token: "K10ab::server:secret".into(),
        };
        point_at_survivor(Tool::K3s, &mut disk, &survivor).unwrap();

        let config = edit::service(Tool::K3s, &disk).unwrap().config;
        let flags = ["cluster-init", "server", "token", "debug"].map(|flag| config.value(flag));
        assert_eq!(
            flags,
            [None, Some("https://s2:6443"), Some("K10ab::server:secret"), Some("true")]
        );
    }
}
