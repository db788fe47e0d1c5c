//! What a host is told of a built-in step.

use super::{Direction, NodeOperation, RunMeta};
use crate::host::Distribution;
use crate::job::{BuiltInWork, NetworkWork, Upgrade};
use crate::spec::{BuiltIn, Network, RolloutSpec, Step, StepKind};
use crate::{HumanDuration, Observed};

pub(crate) fn work(
    step: &BuiltIn,
    meta: Option<&RunMeta>,
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> BuiltInWork {
    match step {
        BuiltIn::Network(settings) => BuiltInWork::Network(network(settings, meta, op, spec)),
        BuiltIn::Packages(packages) => BuiltInWork::Packages(packages.clone()),
        BuiltIn::UpgradeKubernetes => {
            BuiltInWork::UpgradeKubernetes(Box::new(upgrade(op, spec, observed)))
        }
        BuiltIn::RenewCertificates => BuiltInWork::RenewCertificates,
    }
}

fn upgrade(op: &NodeOperation, spec: &RolloutSpec, observed: &Observed<'_>) -> Upgrade {
    let host = observed.hosts.get(&op.host);
    let distribution = host.and_then(|host| host.distribution()).unwrap_or(Distribution::Custom);
    let first_build = match distribution {
        Distribution::K3s => "+k3s1",
        Distribution::Rke2 => "+rke2r1",
        _ => "",
    };
    let version =
        spec.kubernetes_version.as_ref().map(|it| it.tag(first_build)).unwrap_or_default();
    let cluster = observed.clusters.get(&spec.cluster).map(|view| view.spec);
    // These two say how the hosts differ from what kubeadm expects, which holds for an upgrade as for a join.
    let is_for_upgrades =
        |it: &&String| it.starts_with("--patches=") || it.starts_with("--ignore-preflight-errors=");
    let options = cluster.iter().flat_map(|it| &it.join.extra_args).filter(is_for_upgrades);
    let node = observed.node(&spec.cluster, &op.from.name);
    Upgrade {
        distribution,
        architecture: host.map(|host| host.facts.architecture.clone()).unwrap_or_default(),
        mirror: cluster.and_then(|it| it.releases.mirror.clone()),
        running: node.map(|node| node.kubelet_version.clone()).unwrap_or_default(),
        cluster_is_upgraded: observed
            .probe
            .api_of(&spec.cluster)
            .is_some_and(|api| api.kubeadm_version == version),
        kubeadm_options: options.cloned().collect(),
        version,
    }
}

fn network(
    settings: &Network,
    meta: Option<&RunMeta>,
    op: &NodeOperation,
    spec: &RolloutSpec,
) -> NetworkWork {
    // A host whose Node keeps its name keeps its hostname too, unless `overrides` spells that name out.
    let is_named = op.to.name != op.from.name
        || spec.overrides.values().any(|it| it.name.as_ref() == Some(&op.to.name));
    NetworkWork {
        // Under `undo` the step has no settings of its own, and waits as long as the one that it takes back.
        settings: spec.steps.iter().find_map(Step::network).unwrap_or(settings).clone(),
        run: meta.map(|meta| (meta.name.clone(), meta.id())),
        is_undo: meta.is_some_and(|meta| meta.direction != Direction::Forward),
        node: op.from.name.clone(),
        node_address: op.from.address,
        name: is_named.then(|| op.to.name.clone()),
        address: op.to.address,
    }
}

/// The step of a rollback that can tell before the drain whether it would work.
pub(super) fn undoable(spec: &RolloutSpec) -> Option<&BuiltIn> {
    spec.undo_steps().iter().find(|step| step.network().is_some())?.built_in()
}

/// The built-in steps that are for the OS which the host has now.
pub(crate) fn preparable(spec: &RolloutSpec) -> impl Iterator<Item = (&Step, &BuiltIn)> {
    let steps = spec.steps.iter().take_while(|step| !matches!(step.kind, StepKind::Reinstall(_)));
    steps.filter_map(|step| Some((step, step.built_in()?)))
}

pub(super) fn download_timeout(spec: &RolloutSpec) -> HumanDuration {
    let timeouts = preparable(spec).filter_map(|(step, _)| step.timeout());
    timeouts.fold(HumanDuration::ZERO, HumanDuration::plus)
}
