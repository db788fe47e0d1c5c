//! What cannot hold in a cluster.

use super::power::{power, repair};
use super::rollout::{drain, settings};
use super::{Problem, require};
use crate::spec::{ClusterSpec, RolloutSpec};

pub fn cluster(spec: &ClusterSpec) -> Result<(), Problem> {
    let zero = spec.max_unavailable.is_some_and(|amount| amount.is_zero());
    require(
        !zero,
        &["maxUnavailable"],
        "with `maxUnavailable: 0` no node could ever be taken; write 1 or more",
    )?;
    let relative = spec.kubeconfig.as_ref().is_some_and(|path| path.is_relative());
    require(
        !relative,
        &["kubeconfig"],
        "`kubeconfig` is a file on the coordinator; give its absolute path",
    )?;
    let empty = spec.context.as_deref() == Some("");
    require(!empty, &["context"], "`context` is empty; name one, or leave it out")?;
    let relative = spec.rke.as_ref().is_some_and(|rke| rke.config.is_relative());
    require(
        !relative,
        &["rke", "config"],
        "`config` is a file on the coordinator; give its absolute path",
    )?;
    let is_url = |url: &String| {
        let rest = url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or_default();
        !rest.is_empty() && !rest.contains(|it: char| it.is_whitespace() || "?#".contains(it))
    };
    require(
        spec.releases.mirror.as_ref().is_none_or(is_url),
        &["releases", "mirror"],
        "`mirror` is the URL of a directory, such as https://mirror.example/k3s",
    )?;
    drain(&spec.drain)?;
    // A host's own change may end in a reboot, and so may any rollout that takes the defaults.
    let message = "only a rollout can say that its change needs no drain";
    require(spec.drain.enabled != Some(false), &["drain", "enabled"], message)?;
    require(
        spec.host_requests.drain.enabled != Some(false),
        &["hostRequests", "drain", "enabled"],
        message,
    )?;
    spec.power.as_ref().map_or(Ok(()), power).map_err(Problem::within("power"))?;
    repair(spec).map_err(Problem::within("repair"))?;
    host_requests(&spec.host_requests).map_err(Problem::within("hostRequests"))?;
    let ways = [
        ("rke", spec.rke.is_some()),
        ("rancher", spec.rancher.is_some()),
        ("custom", spec.custom.is_some()),
    ];
    let second = ways.iter().filter(|(_, given)| *given).nth(1);
    second.map_or(Ok(()), |(key, _)| {
        require(false, &[key], "give only one of `rke`, `rancher` and `custom`")
    })
}

fn host_requests(spec: &RolloutSpec) -> Result<(), Problem> {
    let allowed = RolloutSpec {
        allow_control_plane_downtime: spec.allow_control_plane_downtime,
        hooks: spec.hooks.clone(),
        env: spec.env.clone(),
        windows: spec.windows.clone(),
        drain: spec.drain.clone(),
        verify_timeout: spec.verify_timeout,
        settle_timeout: spec.settle_timeout,
        gates: spec.gates.clone(),
        waive: spec.waive.clone(),
        ..RolloutSpec::default()
    };
    let message = "`hostRequests` takes only `drain`, `gates`, `windows`, `hooks`, `env`, `waive`, `verifyTimeout`, `settleTimeout` and `allowControlPlaneDowntime`";
    require(allowed == *spec, &[], message)?;
    settings(spec)
}
