//! The stored form of the engine's types: in the coordinator's database, in backups, and in agents' journals.
//!
//! Each stored key is written here, beside the field that it holds, so renaming a field changes no format and
//! forgetting one does not compile. An unknown key is an error, and so is a missing one unless its value is optional.
//! What operators write is stored as they wrote it, in the form that `spec` reads.

mod operation;
mod run;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::host::clone_detection::Boots;
use crate::host::{Distribution, Facts, Host, Installation, Mark, Storage};
use crate::kube::{Assigned, Kind, NodeRef, ObjectName, Owner, Taint};
use crate::lifecycle::{
    Control, Direction, Failure, NodeIdentity, NodeLease, OutcomeKind, Phase, PhaseSpan, Request,
    SavedPower, Timeline,
};
use crate::node_patch::SavedNodeMetadata;
use crate::observed::HostSnapshot;
use crate::readiness::{Baseline, Sighting};
use crate::registry::{
    Actor, Credential, CredentialSource, Driver, Machine, MachineStatus, MissedStart, Pool,
    RefusedRequest, Schedule, Template,
};
use crate::spec::{DriverSpec, NewAddress, PoolSpec, Roles, RolloutSpec, TemplateSpec};
use crate::{
    ChangeName, ClusterName, HostId, HumanDuration, NodeName, PoolName, TemplateName, Uid, UserName,
};

/// Of the records of runs and operations. Version 1 has no key for it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "u32")]
struct Version(u32);

impl Version {
    const CURRENT: Self = Self(2);

    fn first() -> Self {
        Self(1)
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        if version > Self::CURRENT.0 {
            return Err(format!(
                "a newer noderoll wrote this record (version {version}); run that version"
            ));
        }
        Ok(Self(version))
    }
}

/// Declares the record of a type, and has serde store the type as that.
macro_rules! record {
    ($model:ident { $($key:literal => $field:ident: $type:ty,)* $(_ => $unstored:ident: $its:ty,)* }) => {
        record!(@ $model struct Record {
            $(#[serde(rename = $key)] $field: $type,)* $(#[serde(skip)] $unstored: $its,)*
        });
    };
    ($model:ident [$($key:literal => $variant:ident $(($type:ty))? $({ $field:ident: $its:ty })?),*]) => {
        record!(@ $model enum Record { $(#[serde(rename = $key)] $variant $(($type))? $({ $field: $its })?),* });
    };
    (@ $model:ident $($record:tt)*) => {
        const _: () = {
            type Model = $model;
            #[derive(Serialize, Deserialize)]
            #[serde(remote = "Model", deny_unknown_fields)]
            $($record)*
            impl Serialize for Model {
                fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    Record::serialize(self, serializer)
                }
            }
            impl<'de> Deserialize<'de> for Model {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    Record::deserialize(deserializer)
                }
            }
        };
    };
}

type Labels = BTreeMap<String, String>;

// Hosts.
record!(Host {
    "id" => id: HostId,
    "labels" => labels: Labels,
    "enrolment" => enrollment: u32,
    "facts" => facts: Facts,
    "boots" => boots: Boots,
    _ => connected: bool,
    _ => hosts_coordinator: bool,
});
record!(Facts {
    "hostname" => hostname: String,
    "machineId" => machine_id: String,
    "hardwareId" => hardware_id: String,
    "bootId" => boot_id: String,
    "os" => os: String,
    "kernel" => kernel: String,
    "architecture" => architecture: String,
    "addresses" => addresses: Vec<String>,
    "agentVersion" => agent_version: String,
    "allowScripts" => allow_scripts: bool,
    "hooks" => hooks: BTreeSet<String>,
    "hookVariables" => hook_variables: Option<BTreeMap<String, BTreeSet<String>>>,
    "authority" => authority: Option<String>,
    "rebootRequired" => reboot_required: bool,
    "bootedAt" => booted_at: Option<Timestamp>,
    "certificatesExpireAt" => certificates_expire_at: Option<Timestamp>,
    "installation" => installation: Option<Installation>,
    "installationError" => installation_error: Option<String>,
});
record!(Installation {
    "distribution" => distribution: Distribution,
    "version" => version: String,
    "controlPlane" => control_plane: bool,
    "etcd" => etcd: bool,
    "etcdService" => etcd_service: bool,
    "running" => running: bool,
    "nodeName" => node_name: Option<NodeName>,
    "server" => server: String,
    "storage" => storage: Storage,
});
record!(Boots { "earlier" => earlier: Vec<String>, "ofCopies" => of_copies: Vec<String>, });
record!(Storage ["Unknown" => Unknown, "Sql" => Sql, "Etcd" => Etcd(Vec<String>)]);
record!(Mark ["Held" => Held, "WrittenOff" => WrittenOff]);
record!(Distribution [
    "Kubeadm" => Kubeadm, "K3s" => K3s, "Rke2" => Rke2, "Rke" => Rke, "RancherDocker" => RancherDocker,
    "RancherSystemAgent" => RancherSystemAgent, "Custom" => Custom
]);

// The registry.
record!(Driver { "spec" => spec: DriverSpec, "active" => active: bool, });
record!(Credential { "owner" => owner: UserName, "source" => source: CredentialSource, });
record!(CredentialSource ["Secret" => Secret(ClusterName), "File" => File(PathBuf)]);
record!(Template { "owner" => owner: UserName, "spec" => spec: TemplateSpec, });
record!(Pool {
    "spec" => spec: PoolSpec,
    "deleting" => deleting: bool,
    "before" => before: Option<Box<(PoolName, PoolSpec)>>,
});
record!(Machine {
    "name" => name: NodeName,
    "cluster" => cluster: ClusterName,
    "pool" => pool: Option<PoolName>,
    "template" => template: TemplateName,
    "madeAs" => template_spec: TemplateSpec,
    "isMade" => has_driver: bool,
    "standing" => status: MachineStatus,
    "since" => since: Timestamp,
});
record!(MachineStatus ["Member" => Member, "Retiring" => Retiring, "Revoked" => Revoked]);
record!(Schedule {
    "spec" => spec: RolloutSpec,
    "author" => author: Actor,
    "paused" => paused: bool,
    "handledUntil" => handled_until: Timestamp,
    "resumedAfter" => resumed_after: u32,
    "missed" => missed: Option<MissedStart>,
});
record!(Actor { "name" => name: UserName, "admin" => is_admin: bool, });
record!(MissedStart {
    "due" => due: Timestamp,
    "reason" => reason: String,
    "firstTriedAt" => first_tried_at: Timestamp,
    "retryAt" => retry_at: Option<Timestamp>,
});
record!(RefusedRequest {
    "host" => host: HostId,
    "change" => change: ChangeName,
    "reason" => reason: String,
    "since" => since: Timestamp,
    "lastAskedAt" => last_asked_at: Timestamp,
    "bootId" => boot_id: String,
});

// Parts of a run.
record!(Direction ["Forward" => Forward, "Back" => Back { automatic: bool }]);
record!(Control ["Go" => Go, "Paused" => Paused, "Aborted" => Aborted]);
record!(Request {
    "host" => host: HostId,
    "change" => change: ChangeName,
    "revision" => revision: Option<String>,
    "hold" => hold: HumanDuration,
    "finished" => finished: bool,
});

// Parts of an operation.
record!(Roles { "controlPlane" => control_plane: bool, "etcd" => etcd: bool, "worker" => worker: bool, });
record!(NodeIdentity {
    "cluster" => cluster: ClusterName,
    "name" => name: NodeName,
    "address" => address: Option<NewAddress>,
});
record!(NodeLease { "cluster" => cluster: ClusterName, "extra" => is_extra: bool, });
record!(NodeRef { "cluster" => cluster: ClusterName, "node" => node: NodeName, "uid" => uid: Uid, });
record!(OutcomeKind [
    "Done" => Done, "Unneeded" => Unneeded, "Failed" => Failed(Failure), "Quarantined" => Quarantined,
    "Skipped" => Skipped, "WrittenOff" => WrittenOff, "Cancelled" => Cancelled
]);
record!(Failure ["Task" => Task, "Gate" => Gate, "Drain" => Drain, "Reverted" => Reverted, "WrongPowerEntry" => WrongPowerEntry]);
record!(SavedNodeMetadata {
    "cluster" => cluster: ClusterName,
    "labels" => labels: Labels,
    "annotations" => annotations: Labels,
    "taints" => taints: Vec<Taint>,
    "cordoned" => cordoned: bool,
    "assigned" => assigned: Option<Assigned>,
});
record!(SavedPower {
    "readBy" => read_by: Option<Timestamp>,
    "off" => is_off: bool,
    "bootId" => boot_id: Option<String>,
    "cut" => is_cut: bool,
    "strayCut" => has_stray_cut: bool,
    "cycled" => has_cycled: bool,
});
record!(Assigned { "providerID" => provider_id: Option<String>, "podCIDRs" => pod_cidrs: Option<Vec<String>>, });
record!(Taint {
    "key" => key: String,
    "value" => value: String,
    "effect" => effect: String,
    "timeAdded" => time_added: Option<Timestamp>,
});
record!(Baseline { "ready" => ready: Vec<(Owner, usize)>, "ailing" => unhealthy: Vec<Owner>, });
record!(Sighting { "pod" => pod: Uid, "startedAt" => started_at: Timestamp, "bootId" => boot_id: String, });
record!(Owner { "kind" => kind: Kind, "name" => name: ObjectName, });
record!(Kind [
    "DaemonSet" => DaemonSet, "Deployment" => Deployment, "ReplicaSet" => ReplicaSet,
    "StatefulSet" => StatefulSet, "Job" => Job, "CronJob" => CronJob, "Other" => Other(String)
]);
record!(Timeline {
    "queuedFor" => queued_for: Vec<String>,
    "stints" => spans: Vec<PhaseSpan>,
    "before" => before: HostSnapshot,
    "after" => after: HostSnapshot,
});
record!(PhaseSpan {
    "phase" => phase: Phase,
    "since" => since: Timestamp,
    "waitedFor" => waited_for: Vec<String>,
});
record!(Phase [
    "Queued" => Queued, "Prepare" => Prepare, "Create" => Create, "Gate" => Gate, "Snapshot" => Snapshot,
    "Cordon" => Cordon, "Drain" => Drain, "Leave" => Leave, "Clean" => Clean, "Steps" => Steps, "Join" => Join,
    "Verify" => Verify, "Uncordon" => Uncordon, "Settle" => Settle, "Soak" => Soak, "Delete" => Delete,
    "RestartKubelet" => RestartKubelet, "Reboot" => Reboot, "CheckPower" => CheckPower, "PowerOff" => PowerOff,
    "MovePods" => MovePods, "PowerOn" => PowerOn
]);
