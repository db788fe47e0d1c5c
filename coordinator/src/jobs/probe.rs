//! Probes etcd and the API servers, for the quorum guard and for `get etcd`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use noderoll_engine::HostId;
use noderoll_engine::probe::{ControlPlaneProbe, EtcdStatus};
use noderoll_proto::v1::{self, answer::Answer, question::About};
use tokio::time::timeout;

use super::Executor;
use crate::state::Clusters;
use crate::wire;

/// An agent whose host has lost power seems connected for some time yet.
const ETCD_DEADLINE: Duration = Duration::from_secs(6);

impl Executor {
    /// Leaves the result in the cache, unless a later probe has ended first.
    pub async fn probe(&self, clusters: &Clusters) {
        let cache = self.state.lock().await;
        let began_at = cache.infra.now();
        let hosts = cache.infra.hosts.values();
        let hosts = hosts.filter(|host| host.facts.installation.as_ref().is_some_and(|it| it.etcd));
        let hosts: Vec<_> = hosts.map(|host| host.id.clone()).collect();
        drop(cache);

        let describe = |cause: anyhow::Error| format!("{cause:#}");
        let members = hosts
            .iter()
            .map(async |host| (host.clone(), self.etcd_status(host).await.map_err(describe)));
        let apis = clusters
            .iter()
            .map(async |(name, it)| (name.clone(), it.cluster().probe().await.map_err(describe)));
        let (etcd, clusters) = tokio::join!(join_all(members), join_all(apis));

        let infra = &mut self.state.lock().await.infra;
        // A probe that began before the clock was set back would pass for fresh until that time
        // came again.
        if infra.probe.began_at <= began_at && began_at <= infra.now() {
            let stopped = etcd.iter().filter(|(_, status)| *status == Ok(None));
            let stopped = stopped.map(|(host, _)| host.clone()).collect();
            let running = |status: Option<_>| status.ok_or("it does not run".into());
            let etcd = etcd.into_iter().map(|(host, status)| (host, status.and_then(running)));
            let clusters = clusters.into_iter().collect();
            infra.probe = ControlPlaneProbe { began_at, stopped, etcd: etcd.collect(), clusters };
            self.state.wake.for_a_pass();
        }
    }

    /// Returns `None` if the host's etcd is stopped.
    async fn etcd_status(&self, host: &HostId) -> Result<Option<EtcdStatus>> {
        ensure!(self.agents.session(host).is_some(), "its agent is disconnected");
        let asked =
            timeout(ETCD_DEADLINE, self.agents.ask(host, About::Etcd(v1::Nothing {}))).await;
        match asked.ok().context("its agent does not answer")?? {
            Answer::Etcd(report) => Ok(Some(wire::etcd_status(report))),
            Answer::EtcdStopped(_) => Ok(None),
            _ => bail!("its agent reported nothing about etcd"),
        }
    }
}
