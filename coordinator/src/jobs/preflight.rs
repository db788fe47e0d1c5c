//! Asking the cluster and its hosts, with nothing changed, whether leaving and joining would work.

use anyhow::{Context as _, Result, bail};
use futures::StreamExt;
use noderoll_engine::checks::{Finding, Severity};
use noderoll_engine::host::Distribution;
use noderoll_engine::job::{Joining, Preflight, SettingsFrom};
use noderoll_engine::{ClusterName, HostId, NodeName, plan};
use noderoll_proto::v1::{Invitation, Join, answer::Answer, question::About};

use super::Worker;
use super::membership::{arrival, join_message};
use crate::control::{Clusters, Control};
use crate::membership::{self, Context};
use crate::wire;

/// What a cluster has said of how hosts join it.
struct WayIn {
    door: Option<String>,
    directions: Option<Invitation>,
}

impl Worker {
    pub(super) async fn preflight(&self, preflight: &Preflight) -> Result<()> {
        let mut clusters = Clusters::new();
        for name in preflight
            .leave
            .iter()
            .map(|(cluster, ..)| cluster)
            .chain(preflight.join.iter().map(|join| &join.cluster))
        {
            let registered = self.control.registered(name).await?;
            self.persist(|| async { registered.cluster().client() }).await;
            clusters.insert(name.clone(), registered);
        }
        let findings = preflight_all(
            &self.control,
            &clusters,
            &[(self.host.clone(), "it".into(), preflight.clone())],
            1,
        )
        .await;
        match findings.into_iter().find(|finding| finding.severity == Severity::Blocker) {
            Some(finding) => bail!(finding.message),
            None => Ok(()),
        }
    }
}

/// Asks each cluster once, and then each host, whether leaving and joining would work. It changes nothing.
pub async fn preflight_all(
    control: &Control,
    clusters: &Clusters,
    hosts: &[(HostId, NodeName, Preflight)],
    at_once: usize,
) -> Vec<Finding> {
    let mut ways = Vec::new();
    for (_, _, Preflight { leave, join, .. }) in hosts {
        let leave = leave.iter().map(|(cluster, distribution, _)| (cluster, *distribution));
        for way in leave.chain(join.iter().map(|join| (&join.cluster, join.distribution))) {
            if !ways.contains(&way) {
                ways.push(way);
            }
        }
    }
    let mut ways_in = Vec::new();
    for (name, distribution) in ways {
        let checked = async {
            let registered = clusters.get(name).context("it is not registered")?;
            let context = Context {
                client: registered.cluster().client()?,
                spec: &registered.spec,
                directory: &control.paths.of_cluster(name),
                log: &|_| {},
            };
            let membership = membership::of(distribution);
            membership.check(&context).await?;
            anyhow::Ok(WayIn {
                door: membership.door(&context).await?,
                directions: membership.directions(&context).await?,
            })
        };
        match checked.await {
            Ok(way_in) => ways_in.push((name.clone(), distribution, way_in)),
            Err(cause) => {
                return vec![plan::refusal(
                    "membership",
                    name,
                    format!("hosts cannot leave or join cluster {name}: {cause:#}"),
                    "mend that, and plan again",
                )];
            }
        }
    }
    let asked: Vec<_> = hosts
        .iter()
        .map(|(host, node, preflight)| ask_host(control, clusters, &ways_in, host, node, preflight))
        .collect();
    futures::stream::iter(asked).buffered(at_once).concat().await
}

async fn ask_host(
    control: &Control,
    clusters: &Clusters,
    ways_in: &[(ClusterName, Distribution, WayIn)],
    host: &HostId,
    node: &NodeName,
    preflight: &Preflight,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut note = |check: &str, answer: Result<Answer>, a_step_may_mend_it: bool| {
        findings.extend(answer.err().map(|cause| match a_step_may_mend_it {
            true => plan::warning(
                check,
                node,
                format!("{node} could not {check} now: {cause:#}"),
                "make sure that a step mends that",
            ),
            false => plan::refusal(
                check,
                node,
                format!("{node} cannot {check}: {cause:#}"),
                "mend that on the host",
            ),
        }));
    };
    if let Some((_, _, uninstalling)) = preflight.leave.clone() {
        note(
            "leave",
            control.hub.ask(host, About::CanUninstall(wire::uninstall(uninstalling))).await,
            false,
        );
    }
    if let Some((joining, registered)) =
        preflight.join.as_ref().and_then(|joining| Some((joining, clusters.get(&joining.cluster)?)))
    {
        let way_in = ways_in.iter().find_map(|(cluster, distribution, way_in)| {
            (*cluster == joining.cluster && *distribution == joining.distribution).then_some(way_in)
        });
        let asked = async {
            let join = Join {
                invitation: way_in.and_then(|way_in| way_in.directions.clone()),
                ..join_message(control, host, joining, registered).await?
            };
            control.hub.ask(host, About::CanJoin(join)).await
        };
        note(
            "join",
            asked.await,
            preflight.steps_come_first && joining.settings != SettingsFrom::Itself,
        );
        // A host that is there already has its own way in, which may be a proxy.
        if let Some(door) = way_in.and_then(|way_in| way_in.door.as_ref())
            && joining.settings != SettingsFrom::Itself
        {
            note(
                "join",
                control.hub.ask(host, About::Reach(door.clone())).await,
                preflight.steps_come_first && joining.new_address.is_some(),
            );
        }
    }
    if let Some(joining) = &preflight.join
        && let Err(cause) = check_arrival(control, clusters, host, joining).await
    {
        let message = format!("cluster {} cannot take in {node}: {cause:#}", joining.cluster);
        findings.push(match preflight.steps_come_first {
            true => plan::warning("join", node, message, "make sure that a step mends that"),
            false => plan::refusal("join", node, message, "mend that, and plan again"),
        });
    }
    findings
}

async fn check_arrival(
    control: &Control,
    clusters: &Clusters,
    host: &HostId,
    joining: &Joining,
) -> Result<()> {
    let Some(registered) = clusters.get(&joining.cluster) else { return Ok(()) };
    let context = Context {
        client: registered.cluster().client()?,
        spec: &registered.spec,
        directory: &control.paths.of_cluster(&joining.cluster),
        log: &|_| {},
    };
    membership::of(joining.distribution).check_arrival(&context, &arrival(host, joining)).await
}
