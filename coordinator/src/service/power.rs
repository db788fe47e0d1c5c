//! What people are shown of each host's power, in `plan` and `get hosts`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use noderoll_engine::finding::{Finding, refusal};
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::plan::{self, PowerEntry};
use noderoll_engine::power::{Reading, Reliance, Switch};
use noderoll_engine::spec::{PowerSpec, RolloutSpec};
use noderoll_engine::{ClusterName, HostId, NodeName, Observed};
use noderoll_proto::v1;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Coordinator;
use crate::fence;
use crate::state::Clusters;
use crate::users::Role;

/// A broken entry should be known before it is needed, and controllers take few sessions.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// A table is not held up for longer by a controller that does not answer.
const REFRESH_DEADLINE: Duration = Duration::from_secs(10);
/// For all of a plan's readings together. The command that asked for the plan gives up after ten minutes.
const PLAN_DEADLINE: Duration = Duration::from_secs(5 * 60);
const READ_AT_ONCE: usize = 16;

impl Coordinator {
    pub async fn survey_power(&self) -> Infallible {
        loop {
            self.read_all_power().await;
            sleep(SURVEY_INTERVAL).await;
        }
    }

    /// The readings that are late go on, and show in a later list.
    pub async fn refresh_power(self: Arc<Self>) {
        let reading = tokio::spawn(async move { self.read_all_power().await });
        let _ = timeout(REFRESH_DEADLINE, reading).await;
    }

    async fn read_all_power(&self) {
        let clusters = self.state.synced_clusters().await;
        let entries: Vec<_> = self.state.lock().await.infra.observe(|observed| {
            observed.clusters.keys().flat_map(|it| plan::power_entries(it, observed)).collect()
        });
        self.executor.readings.keep_only(&entries.iter().map(|entry| &entry.switch).collect());
        let clusters = &clusters;
        let read = |entry: PowerEntry| async move {
            self.executor.read_power(&entry.host, &entry.switch, clusters).await;
        };
        futures::stream::iter(entries).for_each_concurrent(READ_AT_ONCE, read).await;
    }

    async fn read_before(
        &self,
        deadline: Instant,
        entry: PowerEntry,
        clusters: &Clusters,
    ) -> (PowerEntry, Reading) {
        let late = || Reading::Unknown("too many devices are slow to answer".into());
        if deadline <= Instant::now() {
            return (entry, late());
        }
        let read = self.executor.read_power(&entry.host, &entry.switch, clusters);
        let reading = timeout_at(deadline, read).await.unwrap_or_else(|_| late());
        (entry, reading)
    }

    /// Returns `None` for a host with no entry. A spare host may have one in any cluster, under its hostname.
    pub(super) fn last_power(
        &self,
        host: &HostId,
        node: Option<(&ClusterName, &NodeName)>,
        observed: &Observed<'_>,
    ) -> Option<v1::PowerStatus> {
        let hostname = || Some(observed.hosts.get(host)?.facts.hostname.as_str().into());
        let name: NodeName = node.map(|(_, name)| name.clone()).or_else(hostname)?;
        let mut clusters =
            observed.clusters.iter().filter(|(it, _)| node.is_none_or(|(own, _)| own == *it));
        let switch = clusters.find_map(|(_, view)| Switch::of(view.spec, host, &name))?;
        Some(match self.executor.readings.get(&switch) {
            Some(reading) => shown(&name, &reading),
            None => {
                v1::PowerStatus { node: name.to_string(), state: "Unread".into(), trouble: None }
            }
        })
    }

    /// Checks the `power` of a Cluster document. `clusters` has the cluster as it would be once applied.
    pub(super) async fn plan_cluster_power(
        &self,
        name: &ClusterName,
        clusters: &Clusters,
        findings: &mut Vec<Finding>,
    ) -> Vec<v1::PowerStatus> {
        let power = clusters.get(name).and_then(|it| it.spec.power.as_ref());
        let Some(power) = power else { return Vec::new() };
        if let Some(refusal) = self.power_refusal(name, power).await {
            findings.push(refusal);
            return Vec::new();
        }
        let entries = self.state.lock().await.infra.observe_with(clusters, |observed| {
            findings.extend(plan::power_advice(name, observed));
            plan::power_entries(name, observed)
        });
        self.plan_entries(entries, clusters, findings).await
    }

    async fn power_refusal(&self, cluster: &ClusterName, power: &PowerSpec) -> Option<Finding> {
        if let Err(cause) = fence::find(&power.agent) {
            let remedy = "install it there; most distributions have it in the package fence-agents";
            return Some(refusal("power", cluster, cause.to_string(), remedy));
        }
        // Its owner could otherwise give the fence agent any parameter, and some of those name a program to run.
        let name = power.credential.as_ref()?;
        let owner = self.state.lock().await.infra.registry.credentials.get(name)?.owner.clone();
        let is_admin =
            self.users.all().iter().any(|(_, it)| it.name == owner && it.role == Role::Admin);
        let message = format!("credential {name} belongs to {owner}, who is no admin");
        let remedy = format!("`noderoll delete credential {name}`, and set it again as an admin");
        (!is_admin).then(|| refusal("power", cluster, message, remedy))
    }

    pub(super) async fn plan_rollout_power(
        &self,
        operations: &[NodeOperation],
        spec: &RolloutSpec,
        clusters: &Clusters,
        findings: &mut Vec<Finding>,
    ) -> Vec<v1::PowerStatus> {
        let entry =
            |op: &NodeOperation| PowerEntry::of(op, spec, &clusters.get(&op.from.cluster)?.spec);
        self.plan_entries(operations.iter().filter_map(entry).collect(), clusters, findings).await
    }

    async fn plan_entries(
        &self,
        entries: Vec<PowerEntry>,
        clusters: &Clusters,
        findings: &mut Vec<Finding>,
    ) -> Vec<v1::PowerStatus> {
        let deadline = Instant::now() + PLAN_DEADLINE;
        let read =
            futures::stream::iter(entries).map(|it| self.read_before(deadline, it, clusters));
        let read: Vec<_> = read.buffered(READ_AT_ONCE).collect().await;
        findings
            .extend(read.iter().filter_map(|(it, reading)| reading.finding(&it.name, it.reliance)));
        read.iter().map(|(entry, reading)| shown(&entry.name, reading)).collect()
    }
}

fn shown(node: &NodeName, reading: &Reading) -> v1::PowerStatus {
    v1::PowerStatus {
        node: node.to_string(),
        state: reading.state().into(),
        trouble: reading.finding(node, Reliance::Fallback).map(|finding| finding.message),
    }
}
