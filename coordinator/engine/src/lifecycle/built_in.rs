//! What a host is told of a built-in step.

use super::NodeOperation;
use crate::host::Distribution;
use crate::job::{BuiltInWork, Upgrade};
use crate::spec::{BuiltIn, RolloutSpec, Step, StepKind};
use crate::{HumanDuration, Observed};

pub(crate) fn work(
    step: &BuiltIn,
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> BuiltInWork {
    match step {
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

/// The built-in steps that are for the OS which the host has now.
pub(crate) fn preparable(spec: &RolloutSpec) -> impl Iterator<Item = (&Step, &BuiltIn)> {
    let steps = spec.steps.iter().take_while(|step| !matches!(step.kind, StepKind::Reinstall(_)));
    steps.filter_map(|step| Some((step, step.built_in()?)))
}

pub(super) fn download_timeout(spec: &RolloutSpec) -> HumanDuration {
    let timeouts = preparable(spec).filter_map(|(step, _)| step.timeout());
    timeouts.fold(HumanDuration::ZERO, HumanDuration::plus)
}
