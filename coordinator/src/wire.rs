//! The engine's values as protobuf messages, and the other way round.

pub mod built_in;

use jiff::Timestamp;
use noderoll_engine::control_plane::Tally;
use noderoll_engine::draft;
use noderoll_engine::finding::{Finding, Severity};
use noderoll_engine::host::{Distribution, Facts, Installation, Storage};
use noderoll_engine::job::{AgentWork, Stopper, Stopping, Uninstalling, Volumes};
use noderoll_engine::probe::{EtcdId, EtcdMember, EtcdStatus, MemberId};
use noderoll_engine::spec::{Program, Reboot, Role};
use noderoll_proto::v1::{self, command::Action, stop::Elsewhere};

const DISTRIBUTIONS: [(Distribution, v1::Distribution); 7] = [
    (Distribution::Kubeadm, v1::Distribution::Kubeadm),
    (Distribution::K3s, v1::Distribution::K3s),
    (Distribution::Rke2, v1::Distribution::Rke2),
    (Distribution::Rke, v1::Distribution::Rke),
    (Distribution::RancherDocker, v1::Distribution::RancherDocker),
    (Distribution::RancherSystemAgent, v1::Distribution::RancherSystemAgent),
    (Distribution::Custom, v1::Distribution::Custom),
];

pub fn distribution(ours: Distribution) -> v1::Distribution {
    DISTRIBUTIONS
        .iter()
        .find(|(known, _)| *known == ours)
        .map_or(v1::Distribution::Unspecified, |(_, theirs)| *theirs)
}

pub fn facts(facts: v1::Facts) -> Facts {
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let time = |second: Option<i64>| Timestamp::from_second(second?).ok();
    let installation = |installed: v1::Installation| Installation {
        distribution: DISTRIBUTIONS
            .iter()
            .find(|(_, known)| *known == installed.distribution())
            .map_or(Distribution::Custom, |(ours, _)| *ours),
        version: installed.version,
        control_plane: installed.control_plane,
        etcd: installed.etcd,
        etcd_service: installed.etcd_service,
        running: installed.running,
        node_name: given(installed.node_name).map(Into::into),
        server: installed.server,
        storage: match installed.etcd_endpoints {
            _ if installed.sql_datastore => Storage::Sql,
            none if none.is_empty() => Storage::Unknown,
            endpoints => Storage::Etcd(endpoints),
        },
    };
    Facts {
        hostname: facts.hostname,
        machine_id: facts.machine_id,
        hardware_id: facts.hardware_id,
        boot_id: facts.boot_id,
        os: facts.os,
        kernel: facts.kernel,
        architecture: facts.architecture,
        addresses: facts.addresses,
        agent_version: facts.agent_version,
        allow_scripts: facts.allow_scripts,
        hooks: facts.hooks.into_iter().collect(),
        hook_variables: facts.hook_variables.map(|variables| {
            let split = |names: String| names.split(' ').map(str::to_owned).collect();
            variables.declared.into_iter().map(|(hook, names)| (hook, split(names))).collect()
        }),
        authority: given(facts.authority_sha256),
        reboot_required: facts.reboot_required,
        booted_at: time(facts.booted_at),
        certificates_expire_at: time(facts.certificates_expire_at),
        installation: facts.installation.map(installation),
        installation_error: given(facts.installation_error),
    }
}

pub fn action(work: AgentWork) -> Action {
    match work {
        AgentWork::Run { program: own, rerunnable, revert } => {
            let revert = revert.map(|revert| v1::Revert {
                program: program(revert.program),
                unless_reconnected_within_seconds: revert
                    .unless_reconnected_within
                    .duration()
                    .as_secs(),
                on_failure: false,
            });
            Action::Run(v1::Run { program: program(own), rerunnable, revert, probe: false })
        }
        AgentWork::BuiltIn(call) => Action::Run(built_in::run(call)),
        AgentWork::Reboot(when) => {
            Action::Reboot(v1::Reboot { only_if_required: when == Reboot::IfRequired })
        }
        AgentWork::PrepareForCut => Action::PrepareForCut(v1::Nothing {}),
        AgentWork::CheckMounts => Action::CheckMounts(v1::Nothing {}),
        AgentWork::RestartKubelet => Action::RestartKubelet(v1::Nothing {}),
        AgentWork::DisarmReverts => Action::KeepChanges(v1::Nothing {}),
        AgentWork::Stop(Stopping { by, server, resigning }) => {
            let (leave_hook, elsewhere) = match by {
                Stopper::Agent => (String::new(), Elsewhere::Nothing),
                Stopper::Hook(hook) => (hook.to_string(), Elsewhere::Nothing),
                Stopper::CoordinatorNext => (String::new(), Elsewhere::Next),
                Stopper::CoordinatorDone => (String::new(), Elsewhere::Done),
            };
            Action::Stop(v1::Stop {
                leave_hook,
                server,
                resigning: resigning.map(|member| member.0),
                elsewhere: elsewhere.into(),
            })
        }
        AgentWork::Snapshot => Action::Snapshot(v1::Nothing {}),
        AgentWork::MoveLeader(heir) => Action::MoveLeader(heir.0),
        AgentWork::RemoveMember(member) => Action::RemoveMember(member.0),
        AgentWork::Repoint(target) => Action::Repoint(target),
        AgentWork::Uninstall(work) => Action::Uninstall(uninstall(work)),
        AgentWork::Clean(volumes) => Action::Clean(v1::Clean { data: data(volumes) }),
    }
}

pub fn uninstall(
    Uninstalling { entirely, by_script, custom, volumes }: Uninstalling,
) -> v1::Uninstall {
    v1::Uninstall { entirely, by_script, custom, data: data(volumes) }
}

fn data(Volumes { keep, discard }: Volumes) -> Option<v1::Data> {
    Some(v1::Data { keep, discard })
}

pub fn program(program: Program) -> Option<v1::Program> {
    let program = match program {
        Program::Hook(name) => v1::program::Program::Hook(name.to_string()),
        Program::Script(script) => v1::program::Program::Script(script),
    };
    Some(v1::Program { program: Some(program) })
}

pub fn etcd_status(report: v1::EtcdMemberReport) -> EtcdStatus {
    let listing = |v1::EtcdMember { id, name, peer_urls, client_urls, learner }| EtcdMember {
        id: MemberId(id),
        name,
        peer_urls,
        client_urls,
        learner,
    };
    EtcdStatus {
        etcd: EtcdId(report.etcd),
        member: MemberId(report.member),
        leader: MemberId(report.leader),
        members: report.members.into_iter().map(listing).collect(),
        alarms: report.alarms,
        error: report.trouble,
        raft_index: report.raft_index,
        version: report.version,
        bytes: report.bytes,
    }
}

pub fn role(role: Role) -> &'static str {
    match role {
        Role::Controlplane => "controlplane",
        Role::Etcd => "etcd",
        Role::Worker => "worker",
    }
}

pub fn is_blocker(finding: &v1::Finding) -> bool {
    finding.severity == Severity::Blocker.to_string()
}

pub fn is_unchanged(planned: &v1::Planned) -> bool {
    planned.action == draft::Difference::Unchanged.to_string()
}

/// What a client needs to know of a node's phase, which travels by name.
#[derive(Clone, Copy, PartialEq)]
pub enum PhaseKind {
    Queued,
    Done,
    /// The node failed, or the rollout went on without it.
    LeftOut,
    Other,
}

impl PhaseKind {
    pub fn of(phase: &str) -> Self {
        match phase {
            "Queued" => Self::Queued,
            "Done" | "Unneeded" => Self::Done,
            "Failed" | "Quarantined" | "Skipped" | "WrittenOff" => Self::LeftOut,
            _ => Self::Other,
        }
    }
}

pub fn count(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// Returns the names of the flags that are set.
pub fn flags<const N: usize>(flags: [(bool, &str); N]) -> Vec<String> {
    flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, name)| name.to_owned()).collect()
}

pub fn quorum(Tally { voters, healthy, failures_tolerated }: Tally) -> v1::Quorum {
    v1::Quorum {
        voters: count(voters),
        healthy: count(healthy),
        failures_tolerated: failures_tolerated.map(count),
    }
}

pub fn finding(
    Finding { check, severity, object, nodes, message, remedy }: Finding,
) -> v1::Finding {
    v1::Finding {
        check,
        severity: severity.to_string(),
        object,
        nodes: nodes.iter().map(ToString::to_string).collect(),
        message,
        remedy,
    }
}
