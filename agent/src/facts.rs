//! What the host knows about itself.

use std::fs;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use noderoll_proto::v1::Facts;
use sysinfo::System;

use crate::steps::HOOKS;
use crate::{cleanup, distribution, system};

/// Debian's family, and SUSE's.
const REBOOT_MARKERS: [&str; 2] = ["/run/reboot-required", "/run/reboot-needed"];

pub async fn gather(allow_scripts: bool) -> Facts {
    let installation = distribution::detect().await;
    let hooks = system::entries(HOOKS)
        .unwrap_or_default()
        .into_iter()
        .filter(|path| system::is_executable(path));
    Facts {
        hostname: hostname(),
        machine_id: fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().to_owned(),
        hardware_id: fs::read_to_string("/sys/class/dmi/id/product_uuid")
            .unwrap_or_default()
            .trim()
            .to_owned(),
        boot_id: system::boot_id().unwrap_or_default(),
        os: System::long_os_version().unwrap_or_default(),
        kernel: kernel(),
        architecture: architecture().into(),
        addresses: addresses().iter().map(ToString::to_string).collect(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        allow_scripts,
        hooks: hooks.map(|path| system::file_name(&path).to_owned()).collect(),
        reboot_required: reboot_is_marked(),
        installation_error: installation
            .as_ref()
            .err()
            .map(|cause| format!("{cause:#}"))
            .unwrap_or_default(),
        installation: installation.ok().flatten(),
    }
}

pub fn hostname() -> String {
    System::host_name().unwrap_or_default()
}

/// As Kubernetes spells it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn kernel() -> String {
    System::kernel_version().unwrap_or_default()
}

pub fn reboot_is_marked() -> bool {
    REBOOT_MARKERS.iter().any(|marker| Path::new(marker).exists())
}

/// Without loopback, link-local and pod networks. That of the default route comes first.
pub fn addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter(|interface| !cleanup::is_pod_link(&interface.interface_name));
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address
            .as_sockaddr_in()
            .map(|v4| v4.ip())
            .filter(|ip| !ip.is_link_local())
            .map(IpAddr::V4);
        v4.or_else(|| {
            address
                .as_sockaddr_in6()
                .map(|v6| v6.ip())
                .filter(|ip| !ip.is_unicast_link_local())
                .map(IpAddr::V6)
        })
    };
    let mut addresses: Vec<_> = interfaces
        .filter_map(|interface| ip(interface.address?))
        .filter(|address| !address.is_loopback())
        .collect();
    // Connecting a datagram socket only looks the route up; nothing is sent to these documentation addresses.
    let source = |(any, far): (&str, &str)| {
        UdpSocket::bind(any).and_then(|socket| socket.connect(far).and(socket.local_addr())).ok()
    };
    let preferred = [("0.0.0.0:0", "192.0.2.1:9"), ("[::]:0", "[2001:db8::1]:9")]
        .into_iter()
        .find_map(source)
        .map(|local| local.ip());
    addresses.sort_by_key(|address| (Some(*address) != preferred, address.is_ipv6()));
    addresses
}
