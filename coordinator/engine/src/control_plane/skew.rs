//! Kubernetes' version skew policy.

use crate::kube::minor_version;
use crate::probe::ApiProbe;

/// How many minor versions a kubelet may be behind an API server.
const KUBELET_LAG: u32 = 3;

/// The oldest and the newest minor version among the API servers.
pub fn range(api: &ApiProbe) -> Option<(u32, u32)> {
    let versions = api.servers.iter().map(|server| &server.version).chain([&api.version]);
    let minors = versions.filter_map(|version| minor_version(version));
    minors.clone().min().zip(minors.max())
}

/// Why a kubelet of this minor version may not talk to API servers of these.
pub fn of_kubelet(kubelet: u32, (oldest, newest): (u32, u32)) -> Option<String> {
    if kubelet > oldest {
        Some(format!("a kubelet of 1.{kubelet} is ahead of an API server of 1.{oldest}"))
    } else {
        (newest > kubelet + KUBELET_LAG).then(|| {
            format!("a kubelet of 1.{kubelet} is more than {KUBELET_LAG} versions behind an API server of 1.{newest}")
        })
    }
}
