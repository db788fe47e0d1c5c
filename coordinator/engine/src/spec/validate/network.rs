//! What cannot hold of a `network` step.

use super::{Problem, require};
use crate::HumanDuration;
use crate::spec::{Method, Network, NewAddress, RolloutSpec, Step};

pub(super) fn steps(spec: &RolloutSpec) -> Result<(), Problem> {
    let places = |steps: &[Step]| -> Vec<String> {
        (0..steps.len())
            .filter(|&at| steps[at].network().is_some())
            .map(|at| at.to_string())
            .collect()
    };
    let (forward, back) = (places(&spec.steps), places(&spec.undo));
    for (key, places) in [("steps", &forward), ("undo", &back)] {
        if let Some(second) = places.get(1) {
            require(
                false,
                &[key, second],
                "one `network` step makes the whole change; merge the two",
            )?;
        }
    }
    if let (Some(at), Some(network)) = (back.first(), spec.undo.iter().find_map(Step::network)) {
        let message = "under `undo`, `network` takes back the one under `steps`, and there is none";
        require(!forward.is_empty(), &["undo", at], message)?;
        let message = "under `undo`, `network` puts back what the host had; write `network: {}`";
        require(*network == Network::default(), &["undo", at], message)?;
    }
    let (Some(at), Some(network)) = (forward.first(), spec.steps.iter().find_map(Step::network))
    else {
        return Ok(());
    };
    let message = "a rollback would leave the new name and address; add `network: {}` to `undo`";
    require(spec.undo.is_empty() || !back.is_empty(), &["undo"], message)?;
    require(
        spec.method != Method::Remove,
        &["steps", at],
        "`network` cannot go with `method: Remove`",
    )?;
    settings(network, spec, at)
}

fn settings(network: &Network, spec: &RolloutSpec, at: &str) -> Result<(), Problem> {
    let key = |key| ["steps", at, "network", key];
    require(
        network.reverts_after() >= HumanDuration::seconds(1),
        &key("unlessReconnectedWithin"),
        "`unlessReconnectedWithin` must be at least 1s",
    )?;
    require(
        network.nameservers.as_ref().is_none_or(|all| !all.is_empty()),
        &key("nameservers"),
        "`nameservers` is empty; name one, or leave the key out to keep the host's",
    )?;
    let fits = |most| network.prefix_length.is_none_or(|length| (1..=most).contains(&length));
    let bad_length = "a prefix length is from 1 to 32 for IPv4, and up to 128 for IPv6";
    require(fits(128), &key("prefixLength"), bad_length)?;
    for (node, change) in &spec.overrides {
        match change.address {
            None => {}
            Some(NewAddress::Auto) => require(
                network.prefix_length.is_none()
                    && network.gateway.is_none()
                    && network.nameservers.is_none(),
                &["overrides", node.as_str(), "address"],
                "with `auto`, DHCP gives the prefix length, the gateway and the nameservers; take them out of `network`",
            )?,
            Some(NewAddress::Fixed(address)) => {
                require(address.is_ipv6() || fits(32), &key("prefixLength"), bad_length)?;
                require(
                    network.gateway.is_none_or(|gateway| gateway.is_ipv4() == address.is_ipv4()),
                    &key("gateway"),
                    format!(
                        "the gateway is not of the same IP family as {address}, which {node} is to have"
                    ),
                )?;
            }
        }
    }
    Ok(())
}
