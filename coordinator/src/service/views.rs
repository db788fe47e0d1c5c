//! What `get`, `status` and `watch` show.

use std::collections::BTreeMap;

use anyhow::Result;
use noderoll_engine::host::binding::Binding;
use noderoll_engine::host::{Host, Mark};
use noderoll_engine::kube::Node;
use noderoll_engine::observed::ClusterError;
use noderoll_engine::run::{Run, all_operations};
use noderoll_engine::schedule::NodeBudget;
use noderoll_engine::{ClusterName, HostId, Observed, node_patch};
use noderoll_proto::v1;

use super::{Coordinator, names};
use crate::state::{Cache, MarkNotes};
use crate::status::{is_newest, phase, rollout_status, time, with_schedule};
use crate::wire;

impl Coordinator {
    pub async fn hosts(&self) -> Vec<v1::HostStatus> {
        let cache = self.state.lock().await;
        let notes = &cache.infra.mark_notes;
        let last_changes = last_changes(&cache.runs);
        cache.infra.observe(|observed| {
            let status_of = |host: &Host, id: &HostId, node: Option<(&ClusterName, &Node)>| {
                let power = self.last_power(id, node.map(|(it, node)| (it, &node.name)), observed);
                v1::HostStatus { power, ..host_status(host, id, node, notes, observed) }
            };
            let enrolled = |host: &Host| {
                let mut shown = status_of(host, &host.id, observed.node_of(&host.id));
                shown.last_change = last_changes.get(&host.id).cloned();
                if self.authority.is_ahead_of(host.facts.authority.as_deref()) {
                    shown.status.push("OldCA".into());
                }
                shown
            };
            let mut hosts: Vec<_> = observed.hosts.values().map(enrolled).collect();
            for (cluster, view) in &observed.clusters {
                let unbound = view.snapshot.nodes.values().filter(|node| {
                    !matches!(
                        observed.bindings.binding_of(cluster, &node.name),
                        Some(Binding::Bound(_))
                    )
                });
                for node in unbound {
                    let id = observed.host_of(cluster, node);
                    hosts.push(status_of(&Host::default(), &id, Some((cluster, node))));
                }
            }
            hosts.sort_by_cached_key(|it| {
                (it.node.is_none(), it.cluster.clone(), it.node.clone(), it.hostname.clone())
            });
            hosts
        })
    }

    pub async fn rollouts(&self) -> Vec<v1::RolloutStatus> {
        let cache = self.state.lock().await;
        let runs = (0..cache.runs.len()).map(|index| run_status(&cache, index));
        let schedules = cache.infra.registry.schedules.keys();
        let yet_to_run = schedules.filter(|name| Run::latest(&cache.runs, name).is_none());
        runs.chain(yet_to_run.map(|name| with_schedule(&cache, name, None))).collect()
    }

    pub async fn rollout(&self, asked: &v1::RunName) -> Result<v1::RolloutStatus> {
        let cache = self.state.lock().await;
        Ok(match names::run(&cache, asked)? {
            Some(index) => run_status(&cache, index),
            None => with_schedule(&cache, &asked.name.as_str().into(), None),
        })
    }

    pub async fn host_named(&self, name: &str) -> Result<HostId> {
        names::host_in(&*self.state.lock().await, name)
    }

    pub async fn clusters(&self) -> Vec<v1::ClusterStatus> {
        let cache = self.state.lock().await;
        cache.infra.observe(|observed| {
            let clusters = observed.clusters.iter().map(|(name, view)| v1::ClusterStatus {
                name: name.to_string(),
                kubeconfig: view
                    .spec
                    .kubeconfig
                    .as_ref()
                    .map(|path| path.display().to_string())
                    .unwrap_or_default(),
                distribution: observed.distribution(name, None).to_string(),
                nodes: wire::count(view.snapshot.nodes.len()),
                unavailable: NodeBudget::of(name, &cache.runs, observed)
                    .outages()
                    .map(|(_, outage)| outage.to_string())
                    .collect(),
                trouble: view.error.as_ref().map(ToString::to_string),
                context: view.spec.context.clone(),
                uid: view.spec.uid.as_ref().map(ToString::to_string),
            });
            clusters.collect()
        })
    }

    pub async fn leases(&self) -> Vec<v1::LeaseStatus> {
        let cache = self.state.lock().await;
        let lease = |kind: &str, name: &str, holder: &str, status: &str| v1::LeaseStatus {
            kind: kind.into(),
            name: name.into(),
            holder: holder.into(),
            state: status.into(),
            ..Default::default()
        };
        let leader = lease("Leader", "coordinator", &format!("epoch {}", self.store.epoch), "Held");
        let mut leases =
            vec![v1::LeaseStatus { since: Some(time(cache.infra.leader_since)), ..leader }];
        for (name, registered) in &cache.infra.clusters {
            let (holder, status) = match registered.cluster().view().error() {
                Some(ClusterError::Foreign(holder)) => (holder, "Foreign"),
                Some(_) => (String::new(), "Unknown"),
                None => (super::lease_holder(name, &self.authority), "Held"),
            };
            leases.push(lease("Cluster", name.as_str(), &holder, status));
        }
        for run in &cache.runs {
            for op in run.operations.iter().filter(|op| op.lease.is_some()) {
                leases.push(v1::LeaseStatus {
                    since: op.started_at().map(time),
                    last_contact: self.agents.last_contact(&op.host).map(time),
                    ..lease("Node", op.from.name.as_str(), run.meta.name.as_str(), &phase(op))
                });
            }
        }
        leases
    }
}

/// No command reaches the finished nodes of an earlier run, so none is advised for them.
fn run_status(cache: &Cache, index: usize) -> v1::RolloutStatus {
    if is_newest(&cache.runs, index) {
        return with_schedule(cache, &cache.runs[index].meta.name, Some(index));
    }
    let mut shown = rollout_status(cache, index);
    for node in shown.nodes.iter_mut().filter(|node| node.ended_at.is_some()) {
        node.next_command.clear();
        node.other_commands.clear();
    }
    shown
}

/// Finds, for each host, the operation that changed it and was the last to end.
fn last_changes(runs: &[Run]) -> BTreeMap<&HostId, v1::LastChange> {
    let changed = all_operations(runs).filter(|(_, op)| op.has_changed_host);
    let mut ended: Vec<_> =
        changed.filter_map(|(run, op)| Some((op.finished_at()?, run, op))).collect();
    ended.sort_by_key(|(at, ..)| *at);
    let mut last = BTreeMap::new();
    for (at, run, op) in ended {
        let change = v1::LastChange {
            rollout: run.meta.name.to_string(),
            run: run.meta.run,
            outcome: phase(op),
            ended_at: time(at),
        };
        last.insert(&op.host, change);
    }
    last
}

fn host_status(
    host: &Host,
    id: &HostId,
    node_ref: Option<(&ClusterName, &Node)>,
    notes: &MarkNotes,
    observed: &Observed<'_>,
) -> v1::HostStatus {
    let facts = &host.facts;
    let node = node_ref.map(|(_, node)| node);
    let claim =
        node_ref.and_then(|(cluster, node)| observed.bindings.binding_of(cluster, &node.name));
    let flags = [
        (node.is_some_and(|node| node.ready), "Ready"),
        (node.is_some_and(|node| !node.ready), "NotReady"),
        (node.is_none() && host.is_spare(), "Spare"),
        (node.is_none() && !host.is_spare(), "Unbound"),
        (node.is_some() && claim.is_none(), "NoAgent"),
        (matches!(claim, Some(Binding::Ambiguous(_))), "Ambiguous"),
        (node.is_some_and(|node| node.unschedulable), "Cordoned"),
        (node.is_some_and(node_patch::is_quarantined), "Quarantined"),
        (observed.is_marked(id, Mark::Held), "Held"),
        (observed.is_marked(id, Mark::WrittenOff), "WrittenOff"),
        (observed.registry.is_revoked(id), "Revoked"),
        (facts.installation_error.is_some(), "Unreadable"),
        (host.has_been_copied(), "Copied"),
    ];
    v1::HostStatus {
        id: host.id.to_string(),
        hostname: facts.hostname.clone(),
        node: node.map(|node| node.name.to_string()),
        cluster: node_ref.map(|(cluster, _)| cluster.to_string()),
        connected: host.connected,
        status: wire::flags(flags),
        addresses: match node {
            Some(node) if facts.addresses.is_empty() => node.addresses.clone(),
            _ => facts.addresses.clone(),
        },
        labels: host.labels.clone(),
        distribution: host.distribution().map(|it| it.to_string()).unwrap_or_default(),
        version: node
            .map(|node| &node.kubelet_version)
            .or(facts.installation.as_ref().map(|installed| &installed.version))
            .cloned()
            .unwrap_or_default(),
        os: facts.os.clone(),
        kernel: facts.kernel.clone(),
        boot_id: facts.boot_id.clone(),
        agent_version: facts.agent_version.clone(),
        reboot_required: facts.reboot_required,
        allow_scripts: facts.allow_scripts,
        hooks: facts.hooks.iter().cloned().collect(),
        node_labels: node.map(|node| node.labels.clone()).unwrap_or_default(),
        booted_at: facts.booted_at.map(time),
        certificates_expire_at: facts.certificates_expire_at.map(time),
        last_change: None,
        held_by: notes.of(id, Mark::Held, observed),
        written_off_by: notes.of(id, Mark::WrittenOff, observed),
        power: None,
    }
}
