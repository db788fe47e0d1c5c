//! `kind: Cluster`: how to reach a cluster, and how hosts leave and join it.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amount, HookName, Place, PowerSpec, RepairSpec, RolloutSpec, Window};
use crate::{Uid, drain};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ClusterSpec {
    /// A file on the coordinator.
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context. By default, the one that is current when the cluster is registered.
    pub context: Option<String>,
    /// The UID of `kube-system`. By default, the one that is first seen. Any other cluster is refused.
    pub uid: Option<Uid>,
    /// A limit that every rollout must fit. A percentage is of the cluster's nodes.
    pub max_unavailable: Option<Amount>,
    /// If there are any, no rollout starts a node outside them.
    pub windows: Vec<Window>,
    /// The defaults of every rollout, pool and host request.
    pub drain: drain::Settings,
    /// The settings under which hosts are taken that ask for it themselves.
    pub host_requests: RolloutSpec,
    /// How its hosts are switched off and on.
    pub power: Option<PowerSpec>,
    /// What is done for a node that stays NotReady.
    pub repair: RepairSpec,
    pub join: JoinSpec,
    pub releases: Releases,
    pub rke: Option<RkeSpec>,
    pub rancher: Option<RancherSpec>,
    pub custom: Option<CustomSpec>,
}

impl ClusterSpec {
    /// Fills in what this leaves out of the way to the cluster. Another kubeconfig has contexts of its
    /// own, but must lead to the same cluster.
    pub fn keep_access_of(&mut self, before: &Self) {
        self.kubeconfig = self.kubeconfig.take().or_else(|| before.kubeconfig.clone());
        self.uid = self.uid.take().or_else(|| before.uid.clone());
        if self.context.is_none() && self.kubeconfig == before.kubeconfig {
            self.context.clone_from(&before.context);
        }
    }

    pub fn has_access_of(&self, other: &Self) -> bool {
        self.kubeconfig == other.kubeconfig
            && self.context == other.context
            && self.uid == other.uid
    }

    /// Whether applying this would change nothing.
    pub fn is_stored_as(&self, stored: &Self) -> bool {
        let host_requests = self.host_requests.as_in_format_1();
        self == stored || *stored == Self { host_requests, ..self.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct JoinSpec {
    /// Added to the distribution's own join.
    pub extra_args: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "{mirror: URL}")]
pub struct Releases {
    /// Where `upgradeKubernetes` downloads from, in place of the distribution's own site.
    pub mirror: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RkeSpec {
    /// The `cluster.yml` on the coordinator, with its state file beside it.
    pub config: PathBuf,
    /// By default, `rke` on the coordinator's PATH.
    pub program: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RancherSpec {
    pub url: String,
    /// Holds a Rancher API token.
    pub credential: Credential,
    /// A PEM file on the coordinator, trusted for `url` in place of the system's authorities.
    pub certificate_authority: Option<PathBuf>,
}

/// An absolute path names a file on the coordinator; anything else a Secret, as `NAME` or `NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Credential(pub String);

/// The hooks that leave and join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CustomSpec {
    pub leave: HookName,
    pub join: HookName,
    #[serde(default)]
    pub run_on: Place,
}
