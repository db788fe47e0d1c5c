//! A k3s or RKE2 server: its datastore, and how it is kept from founding another cluster.

use std::fs;

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::K3sInvitation;

use super::config;
use super::draft::Draft;
use super::service::Service;
use super::token::Token;
use crate::distribution;
use crate::etcd::{Access, Member};

const DEFAULT_ETCD_URL: &str = "https://127.0.0.1:2379";

#[derive(PartialEq)]
pub enum Datastore {
    Unknown,
    Embedded,
    ExternalEtcd(String),
    Sql,
    Sqlite,
}

impl Service {
    pub fn datastore(&self) -> Datastore {
        if !self.has_run_as_server() {
            return Datastore::Unknown;
        }
        match self.config.value("datastore-endpoint") {
            Some(urls) if urls.starts_with("http") => Datastore::ExternalEtcd(urls.to_owned()),
            Some(_) => Datastore::Sql,
            None if self.server_path("db/etcd/member/wal").exists() => Datastore::Embedded,
            None if self.server_path("db/state.db").exists() => Datastore::Sqlite,
            None => Datastore::Unknown,
        }
    }

    pub fn etcd_endpoints(&self) -> Vec<String> {
        distribution::endpoints(match self.datastore() {
            Datastore::Embedded => Some(self.etcd_url()),
            Datastore::ExternalEtcd(urls) => Some(urls),
            // It finds the members by itself, beginning with the server that it joined.
            Datastore::Unknown if self.config.is_on("disable-etcd") => {
                self.config.value("server").map(str::to_owned)
            }
            Datastore::Unknown | Datastore::Sql | Datastore::Sqlite => None,
        })
    }

    pub fn etcd(&self) -> Option<Access> {
        let file = |name: &str| self.server_path("tls/etcd").join(name);
        (self.datastore() == Datastore::Embedded).then(|| Access {
            url: self.etcd_url(),
            authority: Some(file("server-ca.crt")),
            client: Some((file("client.crt"), file("client.key"))),
        })
    }

    /// Which loopback address etcd listens on depends on the release and on the cluster's first IP family.
    /// The configuration that the server writes for it at every start says which.
    fn etcd_url(&self) -> String {
        let path = self.server_path("db/etcd/config");
        let keys = fs::read_to_string(&path).ok().and_then(|text| config::parse(&path, &text).ok());
        match keys.filter(|keys| keys.contains_key("listen-client-urls")) {
            Some(keys) => Access::by_flags(|name| keys.get(name).map(|urls| urls.join(","))).url,
            None => DEFAULT_ETCD_URL.into(),
        }
    }

    /// A server that has joined has company in etcd. The cluster's id proves nothing: etcd derives it from the
    /// founder's address, so a founder that starts afresh gets the same one again.
    pub async fn require_no_cluster_of_its_own(&self) -> Result<()> {
        let Some(access) = self.etcd() else { return Ok(()) };
        let report = async { Member::connect(&access).await?.report().await };
        ensure!(
            !report.await.is_ok_and(|it| it.trouble.is_none() && it.members.len() == 1),
            "it is the only member of its etcd, so it has founded a cluster of its own; \
             find what started {} before the join, and retry",
            self.unit.service()
        );
        Ok(())
    }

    pub fn server_token(&self) -> Result<String> {
        self.require_shared_datastore()?;
        let path = self.server_path("token");
        let token = fs::read_to_string(&path);
        Ok(token.with_context(|| format!("cannot read {}", path.display()))?.trim().to_owned())
    }

    pub fn require_shared_datastore(&self) -> Result<()> {
        ensure!(
            self.datastore() != Datastore::Sqlite,
            "it keeps the cluster in SQLite, which takes no second server; restart it with `cluster-init` first"
        );
        Ok(())
    }
}

/// A server with no data and no `server` would create a new cluster, and look healthy. The first server of a cluster is
/// configured that way, so this makes it join instead.
pub fn point_at_existing_server(draft: &mut Draft, invitation: &K3sInvitation) -> Result<()> {
    let config = draft.service()?.config;
    draft.unset("cluster-init")?;
    if config.value("server").is_none() && config.value("datastore-endpoint").is_none() {
        draft.set("server", vec![invitation.server.clone()])?;
    }
    // The invitation has no token when the join is only being checked.
    let Some(current) = Token::parse(&invitation.token) else { return Ok(()) };
    let own = config.token(&draft.disk)?.as_deref().and_then(Token::parse);
    let serves =
        |own: Token| own.trusts(&invitation.authority_hash) && own.secret() == current.secret();
    if !own.is_some_and(serves) {
        draft.unset("token-file")?;
        draft.set("token", vec![invitation.token.clone()])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_founder_loses_cluster_init_wherever_it_was_given() {
        let unit = "[Service]\nEnvironment=K3S_CLUSTER_INIT=true\nExecStart=/usr/local/bin/k3s server --cluster-init --debug\n";
        let mut draft = Draft::of(&[
            ("/etc/systemd/system/k3s.service", unit),
            ("/etc/rancher/k3s/config.yaml", "cluster-init: true\ntoken: rotated-since\n"),
        ]);
        let invitation = K3sInvitation {
            server: "https://s2:6443".into(),
            token: "K10ab::server:secret".into(),
            ..Default::default()
        };
        point_at_existing_server(&mut draft, &invitation).unwrap();

        let config = draft.service().unwrap().config;
        let flags = ["cluster-init", "server", "token", "debug"].map(|flag| config.value(flag));
        assert_eq!(
            flags,
            [None, Some("https://s2:6443"), Some("K10ab::server:secret"), Some("true")]
        );
    }

    #[test]
    fn etcd_is_asked_where_it_listens() {
        let data = tempfile::tempdir().unwrap();
        for directory in ["server/tls", "server/db/etcd/member/wal"] {
            fs::create_dir_all(data.path().join(directory)).unwrap();
        }
        let unit = format!("[Service]\nExecStart=/bin/k3s server -d {}\n", data.path().display());
        let service = Draft::of(&[("/etc/systemd/system/k3s.service", &unit)]).service().unwrap();
        for (listens, expected) in [
            ("https://[::1]:2379,https://[fd00::11]:2379", "https://[::1]:2379"),
            ("https://[fd00::11]:2379,https://127.0.0.1:2379", "https://127.0.0.1:2379"),
        ] {
            let text = format!("listen-client-urls: {listens}\nclient-transport-security: {{}}\n");
            fs::write(service.server_path("db/etcd/config"), text).unwrap();
            assert_eq!(service.etcd().unwrap().url, expected);
            assert_eq!(service.etcd_endpoints(), [expected]);
        }
    }
}
