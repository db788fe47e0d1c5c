//! The built-in steps as protobuf messages.

use noderoll_engine::HumanDuration;
use noderoll_engine::job::{BuiltInCall, BuiltInWork, NetworkWork};
use noderoll_engine::spec::{NewAddress, Packages};
use noderoll_proto::v1::built_in::Step;
use noderoll_proto::v1::built_in_call::Call;
use noderoll_proto::v1::network::Stage;
use noderoll_proto::v1::{self, program::Program};

/// Every call is safe to repeat, so a power cut needs no `retry`.
pub(super) fn run(call: BuiltInCall) -> v1::Run {
    let seconds = |time: Option<HumanDuration>| time.map(|it| it.duration().as_secs());
    let revert = match &call {
        BuiltInCall::Apply(BuiltInWork::Network(work)) => Some(revert(work)),
        _ => None,
    };
    let call = match call {
        BuiltInCall::Test(tests) => Call::Test(v1::Tests {
            uptime_over_seconds: seconds(tests.uptime_over),
            reboot_required: tests.reboot_required,
            certificates_expire_within_seconds: seconds(tests.certificates_expire_within),
        }),
        BuiltInCall::Prepare { steps, reboot_if_required } => Call::Prepare(v1::Preparation {
            steps: steps.into_iter().map(step).collect(),
            reboot_if_required,
        }),
        BuiltInCall::Apply(work) => Call::Apply(step(work)),
    };
    v1::Run { program: program(call), rerunnable: true, revert, probe: false }
}

fn program(call: Call) -> Option<v1::Program> {
    Some(v1::Program { program: Some(Program::BuiltIn(v1::BuiltInCall { call: Some(call) })) })
}

pub fn step(work: BuiltInWork) -> v1::BuiltIn {
    let step = match work {
        BuiltInWork::Network(work) => Step::Network(network(work)),
        BuiltInWork::Packages(packages) => Step::Packages(v1::Packages {
            security_only: packages == Packages::Security,
            names: if let Packages::Named(names) = packages { names } else { Vec::new() },
        }),
        BuiltInWork::UpgradeKubernetes(upgrade) => Step::UpgradeKubernetes(v1::Upgrade {
            release: Some(v1::Release {
                distribution: super::distribution(upgrade.distribution).into(),
                version: upgrade.version,
                architecture: upgrade.architecture,
                mirror: upgrade.mirror.unwrap_or_default(),
            }),
            running: upgrade.running,
            cluster_is_upgraded: upgrade.cluster_is_upgraded,
            options: upgrade.kubeadm_options,
        }),
        BuiltInWork::RenewCertificates => Step::RenewCertificates(v1::Renewing {}),
    };
    v1::BuiltIn { step: Some(step) }
}

/// The release whose files the host may need for this call.
pub fn release(call: &v1::BuiltInCall) -> Option<&v1::Release> {
    let steps = match call.call.as_ref()? {
        Call::Prepare(preparation) => &preparation.steps,
        Call::Apply(step) => std::slice::from_ref(step),
        _ => return None,
    };
    steps.iter().find_map(|it| match it.step.as_ref()? {
        Step::UpgradeKubernetes(upgrade) => upgrade.release.as_ref(),
        _ => None,
    })
}

fn network(work: NetworkWork) -> v1::Network {
    let (rollout, run) =
        work.run.map(|(rollout, run)| (rollout.to_string(), run.to_string())).unwrap_or_default();
    v1::Network {
        stage: if work.is_undo { Stage::Undo } else { Stage::Change }.into(),
        rollout,
        run,
        node: work.node.to_string(),
        node_address: work
            .node_address
            .filter(|it| *it != NewAddress::Auto)
            .map(String::from)
            .unwrap_or_default(),
        new_name: work.name.map(|name| name.to_string()).unwrap_or_default(),
        new_address: work.address.map(String::from).unwrap_or_default(),
        prefix_length: work.settings.prefix_length.map(u32::from),
        gateway: work.settings.gateway.map(|gateway| gateway.to_string()).unwrap_or_default(),
        nameservers: work.settings.nameservers.iter().flatten().map(ToString::to_string).collect(),
        patience_seconds: work.settings.patience().duration().as_secs(),
    }
}

fn revert(work: &NetworkWork) -> v1::Revert {
    let step = Step::Network(v1::Network { stage: Stage::Revert.into(), ..network(work.clone()) });
    v1::Revert {
        program: program(Call::Apply(v1::BuiltIn { step: Some(step) })),
        unless_reconnected_within_seconds: work.settings.reverts_after().duration().as_secs(),
        on_failure: true,
    }
}

/// The heading of a call's output in the host's log.
pub fn title(call: &v1::BuiltInCall) -> &'static str {
    match &call.call {
        Some(Call::Test(_)) => "needed",
        Some(Call::Apply(v1::BuiltIn { step: Some(step) })) => match step {
            Step::Network(_) => "network",
            Step::Packages(_) => "packages",
            Step::UpgradeKubernetes(_) => "upgradeKubernetes",
            Step::RenewCertificates(_) => "renewCertificates",
        },
        _ => "download",
    }
}
