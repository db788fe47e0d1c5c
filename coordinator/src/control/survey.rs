//! Looking at etcd and the API servers, for the guard and for `get etcd`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use noderoll_engine::HostId;
use noderoll_engine::servers::{Datastore, Member, Plane, Survey, Testimony};
use noderoll_proto::v1::{self, answer::Answer, question::About};
use tokio::time::timeout;

use super::{Clusters, Control};
use crate::wire;

/// An agent whose host has lost power seems connected for some time yet.
const TESTIMONY_DEADLINE: Duration = Duration::from_secs(6);

impl Control {
    pub async fn survey(&self) {
        let clusters = self.state.lock().await.fleet.clusters.clone();
        self.survey_of(&clusters).await;
    }

    pub(super) async fn survey_of(&self, clusters: &Clusters) {
        let state = self.state.lock().await;
        let began_at = state.fleet.now();
        let hosts = state
            .fleet
            .hosts
            .values()
            .filter(|host| host.facts.installation.as_ref().is_some_and(|it| it.etcd));
        let hosts: Vec<_> = hosts.map(|host| host.id.clone()).collect();
        drop(state);

        let in_words = |cause: anyhow::Error| format!("{cause:#}");
        let members = hosts
            .iter()
            .map(async |host| (host.clone(), self.testimony(host).await.map_err(in_words)));
        let apis = clusters
            .iter()
            .map(async |(name, it)| (name.clone(), it.cluster().survey().await.map_err(in_words)));
        let (etcd, clusters) = tokio::join!(join_all(members), join_all(apis));

        let fleet = &mut self.state.lock().await.fleet;
        let (now, last) = (fleet.now(), &mut fleet.survey);
        // One that began before the clock was set back would pass for fresh until that time comes again.
        if last.began_at <= began_at && began_at <= now {
            *last = Survey {
                began_at,
                stopped: etcd
                    .iter()
                    .filter(|(_, said)| *said == Ok(None))
                    .map(|(host, _)| host.clone())
                    .collect(),
                etcd: etcd
                    .into_iter()
                    .map(|(host, said)| {
                        (host, said.and_then(|said| said.ok_or("it does not run".into())))
                    })
                    .collect(),
                clusters: clusters.into_iter().collect(),
            };
            self.wake.notify_one();
        }
    }

    /// `None` if its etcd is stopped.
    async fn testimony(&self, host: &HostId) -> Result<Option<Testimony>> {
        ensure!(self.hub.session(host).is_some(), "its agent is away");
        let asked =
            timeout(TESTIMONY_DEADLINE, self.hub.ask(host, About::Etcd(v1::Nothing {}))).await;
        match asked.ok().context("its agent does not answer")?? {
            Answer::Etcd(said) => Ok(Some(wire::testimony(said))),
            Answer::EtcdStopped(_) => Ok(None),
            _ => bail!("its agent said nothing of etcd"),
        }
    }

    pub async fn etcd(&self) -> Vec<v1::EtcdStatus> {
        self.refresh_facts().await;
        self.survey().await;
        self.state.lock().await.fleet.look(|world| {
            let hostname =
                |host: Option<HostId>| Some(world.hosts.get(&host?)?.facts.hostname.clone());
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
                trouble: it.trouble,
                peer_urls: it.peer_urls,
                version: it.version,
                bytes: it.bytes,
            };
            let status = |cluster| {
                let Plane { datastore, api_servers } = Plane::of(cluster, world);
                let api_servers = api_servers.into_iter().map(|(host, it)| v1::ApiServerStatus {
                    address: it.address,
                    hostname: hostname(host),
                    trouble: it.trouble,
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
            world.clusters.keys().map(status).collect()
        })
    }
}
