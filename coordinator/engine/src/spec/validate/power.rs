//! What cannot hold in a cluster's `power` and `repair`.

use std::collections::{BTreeMap, BTreeSet};

use super::{Problem, require};
use crate::HumanDuration;
use crate::spec::{
    ClusterSpec, Parameters, PowerSpec, Remedy, check_parameter, is_secret_parameter,
    parameter_name,
};

/// These say how to talk to a device, and not which machine is meant.
const OF_THE_CONNECTION: [&str; 8] =
    ["username", "password_script", "lanplus", "cipher", "auth", "privlvl", "delay", "method"];

pub(super) fn power(spec: &PowerSpec) -> Result<(), Problem> {
    let is_name = !spec.agent.is_empty() && !spec.agent.contains(['/', ' ']);
    require(
        is_name || spec.agent.starts_with('/'),
        &["agent"],
        "`agent` is a fence agent on the coordinator; give its name, such as fence_ipmilan, or its absolute path",
    )?;
    require(
        spec.timeout >= HumanDuration::seconds(1),
        &["timeout"],
        "a timeout cannot be zero; give a time such as 1m",
    )?;
    parameters(&spec.parameters).map_err(Problem::within("parameters"))?;
    let mut machines = BTreeMap::new();
    for (host, own) in &spec.hosts {
        parameters(own).map_err(Problem::within(host)).map_err(Problem::within("hosts"))?;
        let machine = machine(spec.parameters_with(own));
        require(
            !own.is_empty(),
            &["hosts", host],
            format!("{host} has no parameters; say which machine it is, as with `ip` or `plug`"),
        )?;
        if let Some(other) = machines.insert(machine, host) {
            let message = format!(
                "{other} and {host} have the same parameters, so a cut of one would hit the other; correct one"
            );
            require(false, &["hosts", host], message)?;
        }
    }
    Ok(())
}

fn parameters(parameters: &Parameters) -> Result<(), Problem> {
    let mut names = BTreeSet::new();
    for (written, value) in parameters {
        check_parameter(written, value).or_else(|cause| require(false, &[written], cause))?;
        let name = parameter_name(written);
        let message = format!("`{name}` is given twice, under two of its names; keep one");
        require(names.insert(name), &[written], message)?;
    }
    Ok(())
}

/// The parameters that tell one machine from another, however they were typed.
fn machine(mut parameters: Parameters) -> Parameters {
    parameters.retain(|name, _| {
        let is_timing = name.ends_with("_timeout") || name.ends_with("_wait");
        !is_timing && !is_secret_parameter(name) && !OF_THE_CONNECTION.contains(&name.as_str())
    });
    parameters.values_mut().for_each(|value| *value = value.trim().to_owned());
    if let Some(address) = parameters.get_mut("ip") {
        address.make_ascii_lowercase();
    }
    parameters
}

pub(super) fn repair(cluster: &ClusterSpec) -> Result<(), Problem> {
    let spec = &cluster.repair;
    require(
        !spec.remedies.is_empty() && spec.remedies.is_sorted_by(|milder, next| milder < next),
        &["remedies"],
        "list one or more of RestartKubelet, Reboot, PowerCycle and Replace, each once and in that order",
    )?;
    require(
        !spec.is_on() || spec.remedies != [Remedy::PowerCycle] || cluster.power.is_some(),
        &["remedies"],
        "`PowerCycle` needs the cluster's `power`",
    )?;
    let off =
        "no node could ever be repaired; write 1 or more, or turn repair off with `after: 0s`";
    require(!spec.max_down.is_zero(), &["maxDown"], off)?;
    require(spec.max_repairs > 0, &["maxRepairs"], off)?;
    require(
        spec.boot_timeout > HumanDuration::ZERO,
        &["bootTimeout"],
        "a timeout cannot be zero; give a time such as 10m",
    )
}
