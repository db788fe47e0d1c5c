//! Asks a cluster and its hosts whether leaving and joining would work. It changes nothing.

use std::fmt::Display;

use anyhow::{Context as _, Result, bail};
use futures::StreamExt;
use noderoll_engine::finding::{self, Finding, Severity};
use noderoll_engine::host::Distribution;
use noderoll_engine::job::{Preflight, SettingsFrom};
use noderoll_engine::{ClusterName, HostId, NodeName};
use noderoll_proto::v1::{Invitation, Join, question::About};

use super::join::{join_message, join_params};
use super::{Executor, JobContext};
use crate::distribution::{self, Context};
use crate::state::Clusters;
use crate::wire;

const HOSTS_AT_ONCE: usize = 32;
const STEP_REMEDY: &str = "make sure that a step mends that";
const PLAN_REMEDY: &str = "fix that, and plan again";

/// How the hosts of one distribution join one cluster.
struct JoinInfo {
    cluster: ClusterName,
    distribution: Distribution,
    endpoint: Option<String>,
    invitation: Option<Invitation>,
}

impl JobContext {
    pub(super) async fn preflight(&self, preflight: &Preflight) -> Result<()> {
        let mut clusters = Clusters::new();
        for (name, _) in clusters_of(preflight) {
            let registered = self.executor.state.registered(name)?;
            self.retry_forever(|| async { registered.cluster().client() }).await;
            clusters.insert(name.clone(), registered);
        }
        let hosts = [(self.host.clone(), "it".into(), preflight.clone())];
        let findings = self.executor.preflight(&clusters, &hosts).await;
        match findings.into_iter().find(|finding| finding.severity == Severity::Blocker) {
            Some(finding) => bail!(finding.message),
            None => Ok(()),
        }
    }
}

impl Executor {
    /// Checks each cluster once, and then each host.
    pub async fn preflight(
        &self,
        clusters: &Clusters,
        hosts: &[(HostId, NodeName, Preflight)],
    ) -> Vec<Finding> {
        let mut infos: Vec<JoinInfo> = Vec::new();
        for (_, _, preflight) in hosts {
            for (name, distribution) in clusters_of(preflight) {
                if find(&infos, name, distribution).is_some() {
                    continue;
                }
                match self.check_cluster(clusters, name, distribution).await {
                    Ok(info) => infos.push(info),
                    Err(cause) => {
                        let message =
                            format!("hosts cannot leave or join cluster {name}: {cause:#}");
                        return vec![finding::refusal("membership", name, message, PLAN_REMEDY)];
                    }
                }
            }
        }
        let checks: Vec<_> =
            hosts.iter().map(|host| self.check_host(clusters, &infos, host)).collect();
        futures::stream::iter(checks).buffered(HOSTS_AT_ONCE).concat().await
    }

    async fn check_cluster(
        &self,
        clusters: &Clusters,
        name: &ClusterName,
        distribution: Distribution,
    ) -> Result<JoinInfo> {
        let registered = clusters.get(name).context("it is not registered")?;
        let client = registered.cluster().client()?;
        let directory = &self.paths.of_cluster(name);
        let context = Context { client, spec: &registered.spec, directory, log: &|_| {} };
        let adapter = distribution::of(distribution);
        adapter.check(&context).await?;
        Ok(JoinInfo {
            cluster: name.clone(),
            distribution,
            endpoint: adapter.join_endpoint(&context).await?,
            invitation: adapter.dry_run_invitation(&context).await?,
        })
    }

    async fn check_host(
        &self,
        clusters: &Clusters,
        infos: &[JoinInfo],
        (host, node, preflight): &(HostId, NodeName, Preflight),
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Some((_, _, uninstalling)) = preflight.leave.clone()
            && let Err(cause) =
                self.agents.ask(host, About::CanUninstall(wire::uninstall(uninstalling))).await
        {
            findings.push(host_finding("leave", node, cause, false));
        }
        let Some(joining) = &preflight.join else { return findings };
        let Some(registered) = clusters.get(&joining.cluster) else { return findings };
        let info = find(infos, &joining.cluster, joining.distribution);
        let is_in_cluster = joining.settings == SettingsFrom::Itself;

        let asked = async {
            let invitation = info.and_then(|info| info.invitation.clone());
            let join = Join { invitation, ..join_message(self, host, joining, registered).await? };
            self.agents.ask(host, About::CanJoin(join)).await
        };
        if let Err(cause) = asked.await {
            let may_be_fixed = preflight.steps_come_first && !is_in_cluster;
            findings.push(host_finding("join", node, cause, may_be_fixed));
        }
        // A host that is in the cluster has its own way to the API, which may be a proxy.
        if !is_in_cluster
            && let Some(endpoint) = info.and_then(|info| info.endpoint.clone())
            && let Err(cause) = self.agents.ask(host, About::Reach(endpoint)).await
        {
            let may_be_fixed = preflight.steps_come_first && joining.new_address.is_some();
            findings.push(host_finding("join", node, cause, may_be_fixed));
        }

        let accepted = async {
            let client = registered.cluster().client()?;
            let directory = &self.paths.of_cluster(&joining.cluster);
            let context = Context { client, spec: &registered.spec, directory, log: &|_| {} };
            let params = join_params(host, joining);
            distribution::of(joining.distribution).check_join(&context, &params).await
        };
        if let Err(cause) = accepted.await {
            let message = format!("cluster {} cannot take in {node}: {cause:#}", joining.cluster);
            findings.push(if preflight.steps_come_first {
                finding::warning("join", node, message, STEP_REMEDY)
            } else {
                finding::refusal("join", node, message, PLAN_REMEDY)
            });
        }
        findings
    }
}

/// Returns the cluster that the host leaves, and then the one that it joins.
fn clusters_of(preflight: &Preflight) -> Vec<(&ClusterName, Distribution)> {
    let leave = preflight.leave.iter().map(|(cluster, distribution, _)| (cluster, *distribution));
    leave.chain(preflight.join.iter().map(|join| (&join.cluster, join.distribution))).collect()
}

fn find<'a>(
    infos: &'a [JoinInfo],
    cluster: &ClusterName,
    distribution: Distribution,
) -> Option<&'a JoinInfo> {
    infos.iter().find(|info| info.cluster == *cluster && info.distribution == distribution)
}

/// A failure that one of the rollout's steps may fix is only a warning.
fn host_finding(check: &str, node: &NodeName, cause: impl Display, may_be_fixed: bool) -> Finding {
    if may_be_fixed {
        finding::warning(
            check,
            node,
            format!("{node} could not {check} now: {cause:#}"),
            STEP_REMEDY,
        )
    } else {
        let message = format!("{node} cannot {check}: {cause:#}");
        finding::refusal(check, node, message, "fix that on the host")
    }
}
