//! The files that operators write.

mod amount;
mod built_in;
mod cluster;
mod driver_access;
mod export;
mod file;
mod gate;
mod gate_access;
mod needed;
mod network;
mod pace;
mod pool;
mod power;
mod roles;
mod rollout;
mod schedule;
mod schema;
mod step;
mod tags;
mod validate;
mod window;

pub use amount::Amount;
pub use built_in::{BuiltIn, Packages};
pub use cluster::{ClusterSpec, Credential, CustomSpec, JoinSpec, RancherSpec, RkeSpec};
pub use export::{ExportError, Reader};
pub use file::{BadFile, Document, LARGEST_FILE, read};
pub use gate::{Gate, HttpProbe, PodNetworkProbe, Probe, PrometheusProbe, ResourceProbe};
pub use gate_access::{is_local_address, names_local_address};
pub use needed::{Needed, Tests};
pub use network::Network;
pub use pace::Pace;
pub use pool::{
    AutoReplace, BlueGreen, DriverSpec, Effect, GivenTaint, INVENTORY, MOST_NODES, PoolSpec,
    TemplateSpec,
};
pub use power::{
    Parameters, PowerSpec, Remedy, RepairSpec, check_parameter, is_secret_parameter, parameter_name,
};
pub use roles::{Role, Roles};
pub use rollout::{
    Canary, Hooks, Irreversible, Method, MoveTo, NewAddress, Nodes, OnGateFailure, Override,
    RolloutSpec, Uninstaller, VolumeName, Waiver, WavePause,
};
pub use schedule::ScheduleSpec;
pub use schema::schema;
pub use step::{HookName, Place, Program, Reboot, Revert, Step, StepKind};
pub use tags::first_tag;
pub(crate) use validate::is_node_name;
pub use validate::is_plain_name;
pub use window::Window;
pub(crate) use window::Windows;
