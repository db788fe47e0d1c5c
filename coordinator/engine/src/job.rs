//! The work that the engine asks of the coordinator, and what that reports back.

use std::collections::BTreeMap;

use crate::host::Distribution;
use crate::kube::{NodeRef, ObjectName};
use crate::node_patch::NodePatch;
use crate::power::{PowerAction, Reading, Switch};
use crate::probe::MemberId;
use crate::registry::Machine;
use crate::spec::{
    Gate, HookName, Network, NewAddress, Packages, Program, Reboot, Revert, Roles, Tests,
};
use crate::{
    ClusterName, HostId, HumanDuration, LeaseId, NodeName, RolloutName, RunId, StepId, Uid, Wait,
    drain,
};

/// The engine lists a job in every pass for as long as it wants it. The coordinator starts it once, keeps its
/// report, and cancels it when it is no longer listed. After a crash it is listed again, so every job is safe to repeat.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub id: StepId,
    pub host: HostId,
    pub work: Work,
}

pub type Env = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    Agent(StepParams, AgentWork),
    /// Work for the agent of this other host, on behalf of the job's host.
    OnPeer(HostId, StepParams, AgentWork),
    /// Probes etcd and the API servers, until it is cancelled.
    Probe,
    /// Brings up to date what a plan goes by: every agent's facts, the coordinator's hooks, and the probe.
    RefreshFacts,
    /// Asks the host how far it got in each restored run, and brings those up to date.
    ReadJournal,
    /// Writes a checkpoint of the operation to its host's journal, if the agent is connected. It never fails.
    WriteJournal,
    /// A hook on the coordinator's own host.
    LocalHook {
        hook: HookName,
        env: Env,
        timeout: HumanDuration,
        rerunnable: bool,
    },
    Patch(ClusterName, NodePatch),
    Drain(NodeRef, drain::Policy),
    RestoreReplicas(NodeRef),
    Preflight(Preflight),
    SaveSettings,
    Deregister(NodeRef, Distribution),
    Join(StepParams, Joining),
    /// Ends when the kubelet next renews its Lease.
    Heartbeat(NodeRef),
    Gate {
        gate: Box<Gate>,
        cluster: ClusterName,
        node: NodeName,
        env: Env,
    },
    /// Calls the host's fence agent, and reports a [`Reading`].
    Power(Box<Switch>, PowerAction),
    /// Deletes a terminating pod without its kubelet, whose machine is off.
    DeletePod(ClusterName, ObjectName, Uid),
    Revoke,
    /// Records the machine. Unless it is a spare host, has its driver make it, and waits for it to enrol.
    Provision(Box<Machine>),
    /// Has its driver delete it. With `or_revoke`, one that cannot be deleted is revoked.
    DeleteMachine {
        or_revoke: bool,
    },
    /// Deletes the machine's record, and the identity of its host if that no longer exists.
    DeleteMachineRecord,
}

/// What goes with every command to an agent.
#[derive(Clone, Debug, PartialEq)]
pub struct StepParams {
    pub lease: Option<LeaseId>,
    /// The step is sent only to the OS that has this enrollment, since a reinstalled one would run it a second time.
    pub enrollment: u32,
    pub timeout: HumanDuration,
    pub env: Env,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AgentWork {
    Run {
        program: Program,
        rerunnable: bool,
        revert: Option<Revert>,
    },
    BuiltIn(BuiltInCall),
    Reboot(Reboot),
    /// Waits for inhibitor locks, notes the mounts and flushes the disks, as a reboot would.
    PrepareForCut,
    /// Fails unless the mounts that were noted before the last boot are back.
    CheckMounts,
    RestartKubelet,
    DisarmReverts,
    Stop(Stopping),
    Snapshot,
    MoveLeader(MemberId),
    RemoveMember(MemberId),
    /// To this `HOST` or `HOST:PORT`.
    Repoint(String),
    Uninstall(Uninstalling),
    Clean(Volumes),
}

/// The first two may report [`Report::Unneeded`].
#[derive(Clone, Debug, PartialEq)]
pub enum BuiltInCall {
    Test(Tests),
    Prepare { steps: Vec<BuiltInWork>, reboot_if_required: bool },
    Apply(BuiltInWork),
}

/// A built-in step, with all that its host must be told.
#[derive(Clone, Debug, PartialEq)]
pub enum BuiltInWork {
    Network(NetworkWork),
    Packages(Packages),
    UpgradeKubernetes(Box<Upgrade>),
    RenewCertificates,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NetworkWork {
    pub settings: Network,
    /// A plan has no run yet.
    pub run: Option<(RolloutName, RunId)>,
    pub is_undo: bool,
    pub node: NodeName,
    pub node_address: Option<NewAddress>,
    pub name: Option<NodeName>,
    pub address: Option<NewAddress>,
}

impl BuiltInWork {
    /// Its key in a file.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Network(_) => "network",
            Self::Packages(_) => "packages",
            Self::UpgradeKubernetes(_) => "upgradeKubernetes",
            Self::RenewCertificates => "renewCertificates",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Upgrade {
    pub distribution: Distribution,
    /// The name of the release, such as `v1.34.3+k3s1`.
    pub version: String,
    pub architecture: String,
    pub mirror: Option<String>,
    /// The version that the Node shows.
    pub running: String,
    /// kubeadm's configuration has the new version, since another server has gone first.
    pub cluster_is_upgraded: bool,
    pub kubeadm_options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stopping {
    pub by: Stopper,
    /// The plan knows that the host is a server.
    pub server: bool,
    /// The member to remove first, while it still runs.
    pub resigning: Option<MemberId>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stopper {
    Agent,
    Hook(HookName),
    /// A hook on the coordinator is about to stop the node.
    CoordinatorNext,
    /// A hook on the coordinator has stopped the node.
    CoordinatorDone,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volumes {
    pub keep: Vec<String>,
    pub discard: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Uninstalling {
    /// The program, unit, configuration and images go too.
    pub entirely: bool,
    pub by_script: bool,
    pub custom: bool,
    pub volumes: Volumes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Joining {
    pub cluster: ClusterName,
    pub distribution: Distribution,
    pub node: NodeName,
    pub address: String,
    /// Set if the plan gave it that address in place of the one it had.
    pub new_address: Option<NewAddress>,
    pub settings: SettingsFrom,
    /// The host still has this distribution's settings for the cluster that it leaves.
    pub moving: bool,
    pub roles: Roles,
    /// For a server, the existing server that lets it in, with its address.
    pub join_server: Option<(HostId, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SettingsFrom {
    /// They are still on the host.
    Itself,
    /// They were saved before its OS was reinstalled.
    Saved,
    Peer(HostId, NodeName),
    /// It has none for this cluster, and no peer can lend any.
    Nowhere,
}

/// Asks the cluster and the host, changing nothing, whether leaving and joining would work.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preflight {
    pub leave: Option<(ClusterName, Distribution, Uninstalling)>,
    pub join: Option<Joining>,
    /// The operator's steps run before the join, and may bring the program or the route that it lacks now.
    pub steps_come_first: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Pending(Wait),
    Succeeded,
    /// A built-in step or test has found that the host needs nothing.
    Unneeded,
    Failed {
        message: String,
        exit_code: Option<i32>,
    },
    /// It began, and nothing shows how it ended.
    Unknown(String),
    /// The host was cut off, or its `network` step failed, and it ran its reverts.
    Reverted(String),
    Power(Reading),
}

impl Report {
    pub fn failed(message: impl Into<String>) -> Self {
        Self::Failed { message: message.into(), exit_code: None }
    }
}

pub type Reports = BTreeMap<StepId, Report>;
