//! The part of `why` that asks the host and the cluster, for a node that is down or has been changed.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use noderoll_engine::advice::{kubectl, on_host};
use noderoll_engine::lifecycle::{NodeOperation, Task};
use noderoll_engine::{HostId, HumanDuration, NodeName, node_patch};
use noderoll_proto::v1::{Explanation, Reason};
use tokio::time::timeout;

use super::Coordinator;
use crate::agents::TOO_OLD;
use crate::kubernetes::node;
use crate::state::{Cache, Registered};

const API_DEADLINE: Duration = Duration::from_secs(5);
const MOST_PODS: usize = 5;

/// What is copied from the cache, so that its lock is not held while a broken host is asked.
pub(super) struct Subject {
    host: HostId,
    /// The name by which a person would log in to it.
    address: String,
    node: Option<(Registered, NodeName)>,
    needs_kubelet: bool,
    certificates_expire_at: Option<Timestamp>,
}

impl Subject {
    /// Returns `None` if nothing suggests that the host is broken.
    pub fn of(cache: &Cache, host: &HostId, op: Option<&NodeOperation>) -> Option<Self> {
        let changed = op.filter(|op| {
            op.has_changed_host && op.is_open() || op.has_failed() && op.lease.is_some()
        });
        cache.infra.observe(|observed| {
            let found = observed.node_of(host);
            let facts = &observed.hosts.get(host)?.facts;
            let is_down = found.is_some_and(|(_, it)| !it.ready || node_patch::is_quarantined(it));
            if changed.is_none() && !is_down {
                return None;
            }
            // A host that has lost its certificate or its name may no longer be bound to its Node.
            let saved =
                changed.and_then(|op| op.saved.node.as_ref()).map(|it| (&it.cluster, &it.node));
            let node = found.map(|(cluster, node)| (cluster, &node.name)).or(saved);
            let needs_kubelet = match changed {
                Some(op) if op.is_detached() => {
                    let failed_in = op.outcome().and_then(|it| it.unfinished.front().copied());
                    op.task().or(failed_in) == Some(Task::Join)
                }
                _ => node.is_some(),
            };
            Some(Self {
                host: host.clone(),
                address: node.map_or(facts.hostname.clone(), |(_, name)| name.to_string()),
                node: node.and_then(|(cluster, name)| {
                    Some((cache.infra.clusters.get(cluster)?.clone(), name.clone()))
                }),
                needs_kubelet,
                certificates_expire_at: facts.certificates_expire_at,
            })
        })
    }
}

fn problem(what: String, next_command: String) -> Reason {
    Reason { what, next_command, ..Reason::default() }
}

impl Coordinator {
    /// Without `with_journals`, the host is not even asked for its journals.
    pub(super) async fn diagnose(
        &self,
        subject: &Subject,
        with_journals: bool,
        into: &mut Explanation,
    ) {
        let ((), of_cluster) =
            tokio::join!(self.ask_host(subject, with_journals, into), ask_cluster(subject));
        if let Some(expiry) = subject.certificates_expire_at.filter(|at| *at <= Timestamp::now()) {
            let what = format!("a Kubernetes certificate on the host expired at {expiry:.0}");
            into.problems.push(problem(what, String::new()));
        }
        into.problems.extend(of_cluster);
    }

    async fn ask_host(&self, subject: &Subject, with_journals: bool, into: &mut Explanation) {
        let Subject { host, address, .. } = subject;
        let agent_status = on_host(address, &["systemctl", "status", "noderoll-agent"]);
        if self.agents.session(host).is_none() {
            let silence = self
                .agents
                .last_contact(host)
                .map(|at| HumanDuration::between(at, Timestamp::now()));
            let since =
                silence.map(|silence| format!(" (last heard {silence} ago)")).unwrap_or_default();
            let what = format!(
                "its agent is disconnected{since}: the host is down or cut off, or the agent has stopped"
            );
            return into.problems.push(problem(what, agent_status));
        }
        let asked = self.agents.health(host, with_journals).await;
        let report = match asked.and_then(|it| it.context(TOO_OLD)) {
            Ok(report) => report,
            Err(cause) => {
                return into.problems.push(problem(
                    format!("the host could not be checked: {cause:#}"),
                    agent_status,
                ));
            }
        };
        let health = &report.health;
        for found in if subject.needs_kubelet { health.problems() } else { health.problems_of_os() }
        {
            let journal =
                report.journals.iter().find(|it| Some(&it.unit) == found.crashed_unit.as_ref());
            let fatal = journal.and_then(|it| it.fatal.as_ref()).map(|line| format!(": {line}"));
            let command: Vec<_> = found.command.iter().map(String::as_str).collect();
            into.problems
                .push(problem(found.what + &fatal.unwrap_or_default(), on_host(address, &command)));
        }
        into.differences = health.differences();
        if with_journals && subject.needs_kubelet {
            into.journals = report.journals;
        }
    }
}

/// An API server that does not answer is left out here, since the node's wait names it.
async fn ask_cluster(subject: &Subject) -> Vec<Reason> {
    let Some((registered, name)) = subject.node.as_ref().filter(|_| subject.needs_kubelet) else {
        return Vec::new();
    };
    let Ok(client) = registered.cluster().client() else { return Vec::new() };
    let asked = async {
        tokio::join!(
            node::bad_conditions(client.clone(), name),
            node::stuck_pods(client.clone(), name)
        )
    };
    let Ok((conditions, pods)) = timeout(API_DEADLINE, asked).await else { return Vec::new() };
    let conditions = conditions.into_iter().flatten().map(|condition| {
        problem(
            format!("the Node has the condition {condition}"),
            kubectl(&["describe", "node", name.as_str()]),
        )
    });
    let pods = pods.into_iter().flatten().take(MOST_PODS).map(|(pod, reason)| {
        let describe = kubectl(&["-n", &pod.namespace, "describe", "pod", &pod.name]);
        problem(format!("pod {pod} does not start: {reason}"), describe)
    });
    conditions.chain(pods).collect()
}
