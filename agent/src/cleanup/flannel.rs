//! The rules and routes that flannel does not mark as its own. They are recognized by the networks in its `subnet.env`.

use std::fs;
use std::net::IpAddr;

/// Returns the pod networks of the whole cluster.
pub(super) fn networks() -> Vec<String> {
    let settings = fs::read_to_string("/run/flannel/subnet.env").unwrap_or_default();
    let values = settings.lines().filter_map(|line| {
        line.strip_prefix("FLANNEL_NETWORK=").or(line.strip_prefix("FLANNEL_IPV6_NETWORK="))
    });
    values.flat_map(|networks| networks.split(',')).map(str::to_owned).collect()
}

/// Whether `inner` is a smaller network inside `outer`.
pub(super) fn is_within(inner: &str, outer: &str) -> bool {
    let parse = |network: &str| {
        let (address, length) = network.split_once('/')?;
        Some(match address.parse().ok()? {
            IpAddr::V4(address) => {
                (address.to_ipv6_mapped().to_bits(), length.parse::<u32>().ok()?.checked_add(96)?)
            }
            IpAddr::V6(address) => (address.to_bits(), length.parse().ok()?),
        })
    };
    parse(inner).zip(parse(outer)).is_some_and(|((inner, longer), (outer, length))| {
        longer > length && (inner ^ outer).leading_zeros() >= length
    })
}

/// Finds the rules that older releases of flannel put straight into the built-in chains, with no comment.
///
/// An operator may have written a rule of the same shape, so they count only where the dump also has
/// the one that nobody else would write: the exemption for this node's own subnet.
pub(super) fn unmarked_rules<'a>(dump: &'a str, networks: &[String]) -> Vec<&'a str> {
    let mut rules = Vec::new();
    for network in networks {
        let is_exemption = |rule: &str| {
            let rest = rule.strip_prefix(&format!("-A POSTROUTING ! -s {network} -d "));
            let subnet = rest.and_then(|rest| rest.strip_suffix(" -j RETURN"));
            subnet.is_some_and(|subnet| is_within(subnet, network))
        };
        let others = [
            format!("-A POSTROUTING -s {network} -d {network} -j RETURN"),
            format!("-A POSTROUTING -s {network} ! -d 224.0.0.0/4 -j MASQUERADE"),
            format!("-A POSTROUTING -s {network} ! -d ff00::/8 -j MASQUERADE"),
            format!("-A POSTROUTING ! -s {network} -d {network} -j MASQUERADE"),
            format!("-A FORWARD -s {network} -j ACCEPT"),
            format!("-A FORWARD -d {network} -j ACCEPT"),
        ];
        let is_other =
            |rule: &str| others.iter().any(|it| it == rule.trim_end_matches(" --random-fully"));
        if dump.lines().any(is_exemption) {
            rules.extend(dump.lines().filter(|rule| is_exemption(rule) || is_other(rule)));
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_to_the_whole_pod_network_is_the_operators() {
        assert!(is_within("10.42.3.0/24", "10.42.0.0/16"));
        assert!(is_within("fd00:42:0:1::/64", "fd00:42::/56"));
        for route in ["10.42.0.0/16", "10.43.0.0/24", "default", "fd00::/120"] {
            assert!(!is_within(route, "10.42.0.0/16"), "{route}");
        }
    }

    #[test]
    fn a_rule_of_the_same_shape_is_flannels_only_beside_its_exemption() {
        let networks = ["10.42.0.0/16".to_owned()];
        let forward = "-A FORWARD -s 10.42.0.0/16 -j ACCEPT";
        let own =
            "-A INPUT -s 10.42.0.0/16 -j ACCEPT\n-A POSTROUTING -s 10.42.0.0/16 -j MASQUERADE";
        assert_eq!(unmarked_rules(&format!("{own}\n{forward}\n"), &networks), [""; 0]);

        let exemption = "-A POSTROUTING ! -s 10.42.0.0/16 -d 10.42.1.0/24 -j RETURN";
        let dump = format!("{own}\n{forward}\n{exemption}\n");
        assert_eq!(unmarked_rules(&dump, &networks), [forward, exemption]);
    }
}
