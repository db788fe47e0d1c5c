//! What `get etcd` shows.

use noderoll_engine::HostId;
use noderoll_engine::control_plane::{ControlPlane, Datastore, Member};
use noderoll_proto::v1;

use super::Coordinator;
use crate::wire;

impl Coordinator {
    pub async fn etcd(&self) -> Vec<v1::EtcdStatus> {
        self.executor.refresh_facts().await;
        self.executor.probe(&self.state.clusters()).await;
        self.state.lock().await.infra.observe(|observed| {
            let hostname =
                |host: Option<HostId>| Some(observed.hosts.get(&host?)?.facts.hostname.clone());
            let member = |it: Member| v1::MemberStatus {
                id: it.id.to_string(),
                name: it.name,
                hostname: hostname(it.host),
                role: if it.learner {
                    "Learner"
                } else if it.leader {
                    "Leader"
                } else {
                    "Voter"
                }
                .into(),
                trouble: it.error,
                peer_urls: it.peer_urls,
                version: it.version,
                bytes: it.bytes,
            };
            let status = |cluster| {
                let ControlPlane { datastore, api_servers } = ControlPlane::of(cluster, observed);
                let api_servers = api_servers.into_iter().map(|(host, it)| v1::ApiServerStatus {
                    address: it.address,
                    hostname: hostname(host),
                    trouble: it.error,
                    version: it.version,
                });
                let status = v1::EtcdStatus {
                    cluster: cluster.to_string(),
                    api_servers: api_servers.collect(),
                    ..Default::default()
                };
                match datastore {
                    Datastore::Sql => v1::EtcdStatus { datastore: "Sql".into(), ..status },
                    Datastore::Unknown(cause) => v1::EtcdStatus {
                        datastore: "Unknown".into(),
                        trouble: Some(cause),
                        ..status
                    },
                    Datastore::Etcd(etcd) => v1::EtcdStatus {
                        datastore: "Etcd".into(),
                        id: etcd.id.to_string(),
                        quorum: Some(wire::quorum(etcd.tally())),
                        alarms: etcd.alarms,
                        members: etcd.members.into_iter().map(member).collect(),
                        ..status
                    },
                }
            };
            observed.clusters.keys().map(status).collect()
        })
    }
}
