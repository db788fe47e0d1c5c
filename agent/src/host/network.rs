//! The host's own addresses, and which of its links belong to a pod network.

use std::net::{IpAddr, UdpSocket};

use nix::sys::socket::SockaddrStorage;

const POD_LINKS: [&str; 23] = [
    "bpfin.cali",
    "bpfout.cali",
    "cilium_geneve",
    "cilium_host",
    "cilium_net",
    "cilium_vxlan",
    "cilium_wg0",
    "cni0",
    "flannel-wg",
    "flannel-wg-v6",
    "flannel.ipip",
    "kube-bridge",
    "kube-dummy-if",
    "kube-ipvs0",
    "kube-tunnel-if",
    "kube-tunnel-v6",
    "lxc_health",
    "nodelocaldns",
    "vxlan-v6.calico",
    "vxlan.calico",
    "weave",
    "wg-v6.cali",
    "wireguard.cali",
];

/// Decides by the name alone. Similar names, such as `lxcbr0` and `calibre`, do not match.
pub fn is_pod_link(name: &str) -> bool {
    let numbered = |prefix| {
        name.strip_prefix(prefix).is_some_and(|number: &str| number.parse::<u32>().is_ok())
    };
    let hashed = |prefix, length| {
        name.strip_prefix(prefix).is_some_and(|hash: &str| {
            hash.len() == length && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
    };
    POD_LINKS.contains(&name)
        || ["flannel.", "flannel-v6.", "flannel"].into_iter().any(numbered)
        || hashed("cali", 11)
        || hashed("lxc", 12)
        || name.starts_with("vethwe")
}

/// Leaves out loopback, link-local and pod networks. The source address of the default route comes first.
pub fn addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let mut addresses: Vec<_> = interfaces
        .filter(|interface| !is_pod_link(&interface.interface_name))
        .filter_map(|interface| unless_link_local(interface.address?))
        .filter(|address| !address.is_loopback())
        .collect();
    // Connecting a datagram socket only looks the route up; nothing is sent to these documentation addresses.
    let source = |any, far| {
        let socket = UdpSocket::bind(any).ok()?;
        Some(socket.connect(far).and(socket.local_addr()).ok()?.ip())
    };
    let preferred =
        source("0.0.0.0:0", "192.0.2.1:9").or_else(|| source("[::]:0", "[2001:db8::1]:9"));
    addresses.sort_by_key(|address| (Some(*address) != preferred, address.is_ipv6()));
    addresses
}

fn unless_link_local(address: SockaddrStorage) -> Option<IpAddr> {
    match (address.as_sockaddr_in(), address.as_sockaddr_in6()) {
        (Some(v4), _) if !v4.ip().is_link_local() => Some(v4.ip().into()),
        (_, Some(v6)) if !v6.ip().is_unicast_link_local() => Some(v6.ip().into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_only_look_alike_are_not_ours() {
        let ours = ["cni0", "flannel.1", "flannel-v6.4096", "cali0123456789a", "lxc0123456789ab"];
        assert!(ours.into_iter().all(is_pod_link));
        let others = "cni-podman0 cni1 lxcbr0 calibre flannelette veth1234 docker0 eth0";
        assert!(!others.split(' ').any(is_pod_link));
    }
}
