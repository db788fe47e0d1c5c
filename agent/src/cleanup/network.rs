//! Links, routes, routing rules, BPF filters and IPVS services.
//!
//! A name that an operator might use too needs more evidence.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cni::PodNetworks;
use super::{CleanupScope, Leftover, Removal, flannel};
use crate::host::command::{Command, find_program};
use crate::host::files::{entries, file_name};
use crate::host::network::is_pod_link;
use crate::host::process;

const BRIDGES: [&str; 3] = ["cni0", "kube-bridge", "weave"];
const BPF_PROGRAMS: [&str; 6] =
    ["cil_", "bpf_host", "bpf_netdev", "bpf_network", "bpf_overlay", "cali"];
const BPF_MAPS: &str = "/sys/fs/bpf/tc/globals";
const NODE_PORTS: std::ops::RangeInclusive<u16> = 30000..=32767;

pub(super) struct Links {
    ip: PathBuf,
    all: Vec<Value>,
}

impl Links {
    pub(super) async fn list(scope: &CleanupScope) -> Result<Self> {
        let ip = find_program("ip", &[])
            .or_else(|| find_program("ip", &scope.tool_dirs))
            .context("the cleaner needs `ip`; install iproute2")?;
        Ok(Self { all: listing(&ip, &["-details", "address", "show"]).await?, ip })
    }

    fn has(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.names().any(|name| is_pod_link(name) && matches(name))
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.all.iter().map(|link| text(&link["ifname"]))
    }

    pub(super) fn addresses(&self, name: &str) -> Vec<IpAddr> {
        let links = self.all.iter().filter(|link| link["ifname"] == name);
        let held = links.filter_map(|link| link["addr_info"].as_array()).flatten();
        held.filter_map(|address| text(&address["local"]).parse().ok()).collect()
    }

    /// Lists the addresses that have no network around them, each with its link.
    pub(super) fn single_addresses(&self) -> impl Iterator<Item = (&str, IpAddr)> {
        self.all.iter().flat_map(|link| {
            link["addr_info"].as_array().into_iter().flatten().filter_map(|held| {
                let address = text(&held["local"]).parse().ok()?;
                (held["prefixlen"] == bits(address)).then(|| (text(&link["ifname"]), address))
            })
        })
    }

    pub(super) async fn delete_address(&self, link: &str, address: IpAddr) -> Result<()> {
        let address = format!("{address}/{}", bits(address));
        Command::new(&self.ip)
            .args(["address", "delete", &address, "dev", link])
            .run()
            .await
            .map(drop)
    }
}

fn bits(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

/// Says which network plugins have run here. Their files count as evidence too, and are deleted in the last stage.
struct Plugins {
    calico: bool,
    cilium: bool,
    kube_router: bool,
    weave: bool,
}

pub(super) async fn scan(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let links = Links::list(scope).await?;
    let seen = |directory: &str, word: &str| {
        Path::new(directory).exists() || links.has(|name| name.contains(word))
    };
    let plugins = Plugins {
        calico: seen("/var/lib/calico", "cali"),
        cilium: seen("/run/cilium", "cilium"),
        kube_router: seen("/var/lib/kube-router", "kube-bridge")
            || links.has(|name| name == "kube-dummy-if"),
        weave: seen("/var/lib/weave", "weave"),
    };
    let mut found = virtual_services(scope, &links).await?;
    found.extend(filters(&links, &plugins).await?);
    for family in ["-4", "-6"] {
        found.extend(routes(&links.ip, family, &plugins).await?);
    }
    for link in &links.all {
        let name = text(&link["ifname"]);
        let kind = text(&link["linkinfo"]["info_kind"]);
        let is_ours = is_pod_link(name)
            || kind == "veth" && BRIDGES.contains(&text(&link["master"]))
            || plugins.weave
                && matches!((name, kind), ("datapath", "openvswitch") | ("vxlan-6784", "vxlan"))
            || plugins.kube_router && is_tunnel_name(name) && matches!(kind, "ipip" | "ip6tnl");
        // A link with no kind is a physical one, whatever it has been named.
        if is_ours && !kind.is_empty() {
            let removal = Removal::run(&links.ip, ["link", "delete", name]);
            found.push(Leftover::new("link", name, removal));
        } else if name == "tunl0" && plugins.calico && !links.addresses(name).is_empty() {
            // This link is the kernel's own, and cannot be deleted.
            let removal = Removal::run(&links.ip, ["address", "flush", "dev", name]);
            found.push(Leftover::new("addresses of link", name, removal));
        }
    }
    // Bridges go last, since their ports are recognized only while they are attached.
    found.sort_by_key(|leftover| {
        leftover.kind == "link" && BRIDGES.contains(&leftover.name.as_str())
    });
    Ok(found)
}

/// kube-router names a tunnel by the digits of its peer's address, or by a hash of them.
fn is_tunnel_name(name: &str) -> bool {
    let peer = name.strip_prefix("tun-");
    peer.is_some_and(|peer| peer.len() >= 4 && peer.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Finds the routes on the host's own links, or on none. The rest disappear with their links.
async fn routes(ip: &Path, family: &str, plugins: &Plugins) -> Result<Vec<Leftover>> {
    if family == "-6" && !Path::new("/proc/net/if_inet6").exists() {
        return Ok(Vec::new());
    }
    // Every pod is gone by now, so a routing daemon that still runs is the operator's.
    let processes = process::all()?;
    let daemon_runs = |name: &str| processes.iter().any(|process| process.name.starts_with(name));
    let bird_is_theirs = daemon_runs("bird");
    let zebra_is_theirs = daemon_runs("zebra");
    let flannel = flannel::networks();

    let delete = |object: &str, words: &[&str]| {
        Removal::run(ip, [&[family, object, "delete"], words].concat())
    };
    let mut found = Vec::new();
    for route in listing(ip, &[family, "route", "show", "table", "all"]).await? {
        let destination = text(&route["dst"]);
        let protocol = text(&route["protocol"]);
        let by_flannel = !route["gateway"].is_null()
            && flannel.iter().any(|network| flannel::is_within(destination, network));
        let by_calico = plugins.calico
            && (protocol == "80" || matches!(protocol, "bird" | "12") && !bird_is_theirs);
        let by_kube_router = plugins.kube_router && protocol == "17" && !zebra_is_theirs;
        if plugins.made_local_route(&route)
            || (by_flannel || by_calico || by_kube_router)
                && destination != "default"
                && !is_pod_link(text(&route["dev"]))
        {
            let table = route["table"].as_str().unwrap_or("main");
            let mut words: Vec<_> =
                route["type"].as_str().into_iter().chain([destination, "table", table]).collect();
            for (word, key) in [("proto", "protocol"), ("via", "gateway")] {
                if let Some(value) = route[key].as_str() {
                    words.extend([word, value]);
                }
            }
            found.push(Leftover::new("route", words.join(" "), delete("route", &words)));
        }
    }
    let networks = PodNetworks::read()?;
    for rule in listing(ip, &[family, "rule", "show"]).await? {
        if plugins.made_rule(&rule, |subnet| networks.has_subnet(subnet)) {
            // The kernel deletes the first rule that has all of these, and the operator's may share some of them.
            let mut line = format!("priority {}", rule["priority"]);
            if let Some(source) = source(&rule) {
                line += &format!(" from {source}");
            }
            if let Some(mark) = rule["fwmark"].as_str() {
                line +=
                    &format!(" fwmark {mark}/{}", rule["fwmask"].as_str().unwrap_or("0xffffffff"));
            }
            line += &format!(" table {}", text(&rule["table"]));
            let removal = delete("rule", &line.split(' ').collect::<Vec<_>>());
            found.push(Leftover::new("routing rule", line, removal));
        }
    }
    Ok(found)
}

/// An operator may have chosen the same number for a routing table, so each entry is judged by its shape.
impl Plugins {
    fn made_rule(&self, rule: &Value, is_pod_subnet: impl Fn(&str) -> bool) -> bool {
        let priority = rule["priority"].as_u64();
        let mark = text(&rule["fwmark"]);
        match text(&rule["table"]) {
            "200" => self.cilium && matches!(mark, "0xd00" | "0xe00"),
            "202" => self.cilium && priority == Some(112),
            "2004" => self.cilium && mark == "0x200",
            "2005" => self.cilium && matches!(mark, "0xa00" | "0xb00"),
            "77" | "kube-router" => {
                self.kube_router && source(rule).is_some_and(|subnet| is_pod_subnet(&subnet))
            }
            "78" | "kube-router-dsr" => {
                self.kube_router && priority == Some(32764) && !mark.is_empty()
            }
            "79" | "external_ip" => {
                self.kube_router && priority == Some(32765) && source(rule).is_none()
            }
            // Calico takes any free table for WireGuard.
            _ => self.calico && priority == Some(99) && rule["fwmask"] == "0x100000",
        }
    }

    /// The other routes in the plugins' tables are on their own links, and go with those.
    fn made_local_route(&self, route: &Value) -> bool {
        let is_default = route["dst"] == "default";
        route["type"] == "local"
            && match text(&route["table"]) {
                "200" => self.cilium && !is_default,
                "2004" => self.cilium && is_default,
                "78" | "kube-router-dsr" => self.kube_router && is_default,
                _ => false,
            }
    }
}

/// Returns the network that a routing rule is for, unless that is a single address or all of them.
fn source(rule: &Value) -> Option<String> {
    Some(format!("{}/{}", rule["src"].as_str()?, rule["srclen"].as_u64()?))
}

/// Cilium and Calico attach BPF programs to the host's own links. Those drop the host's traffic once their maps are
/// gone.
async fn filters(links: &Links, plugins: &Plugins) -> Result<Vec<Leftover>> {
    let mut found = Vec::new();
    if !plugins.cilium && !plugins.calico {
        return Ok(found);
    }
    let Some(tc) = find_program("tc", &[]) else {
        ensure!(
            bpf_maps()?.is_empty(),
            "the network plugin uses BPF, and the cleaner needs `tc` to remove its filters; install it"
        );
        return Ok(found);
    };
    for name in links.names().filter(|name| !is_pod_link(name)) {
        for side in ["ingress", "egress"] {
            // A link may have gone since it was listed, and a kernel may have no traffic control.
            let filters = listing(&tc, &["filter", "show", "dev", name, side]).await;
            for filter in filters.unwrap_or_default() {
                let program = text(&filter["options"]["bpf_name"]);
                if BPF_PROGRAMS.iter().any(|prefix| program.starts_with(prefix)) {
                    let priority = filter["pref"].to_string();
                    let words = ["filter", "delete", "dev", name, side, "pref", &priority];
                    let removal = Removal::run(&tc, words);
                    found.push(Leftover::new("filter", format!("{program} on {name}"), removal));
                }
            }
        }
    }
    Ok(found)
}

pub(super) fn bpf_maps() -> Result<Vec<PathBuf>> {
    let is_ours =
        |path: &PathBuf| ["cali_", "cilium_"].iter().any(|it| file_name(path).starts_with(it));
    Ok(entries(BPF_MAPS)?.into_iter().filter(is_ours).collect())
}

/// A load balancer of the operator's may use IPVS too, so only the cluster's addresses and node ports count.
async fn virtual_services(scope: &CleanupScope, links: &Links) -> Result<Vec<Leftover>> {
    let addresses = [links.addresses("kube-ipvs0"), links.addresses("kube-dummy-if")].concat();
    let has_services =
        fs::read_to_string("/proc/net/ip_vs").is_ok_and(|table| table.lines().count() > 3);
    if addresses.is_empty() || !has_services {
        return Ok(Vec::new());
    }
    let program = find_program("ipvsadm", &scope.tool_dirs)
        .context("kube-proxy has made IPVS services, and the cleaner needs `ipvsadm` to remove them; install it")?;
    let saved = Command::new(&program).args(["--save", "--numeric"]).run().await?;
    let leftover = |(protocol, address): (&str, &str)| {
        let removal = Removal::run(&program, ["--delete-service", protocol, address]);
        Leftover::new("IPVS service", address, removal)
    };
    Ok(cluster_services(&saved, &addresses).map(leftover).collect())
}

fn cluster_services<'a>(
    saved: &'a str,
    addresses: &'a [IpAddr],
) -> impl Iterator<Item = (&'a str, &'a str)> {
    saved.lines().filter_map(move |line| {
        let ["-A", protocol, address, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let service: std::net::SocketAddr = address.parse().ok()?;
        (addresses.contains(&service.ip()) || NODE_PORTS.contains(&service.port()))
            .then_some((protocol, address))
    })
}

async fn listing(program: &Path, arguments: &[&str]) -> Result<Vec<Value>> {
    let output = Command::new(program).arg("-json").args(arguments).run().await?;
    ensure!(
        output.is_empty() || output.starts_with('['),
        "{} gives no JSON; the cleaner needs iproute2 4.17 or later",
        program.display()
    );
    Ok(if output.trim().is_empty() { Vec::new() } else { serde_json::from_str(&output)? })
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_operators_virtual_services_stay() {
        let saved = "-A -t 10.43.0.1:443 -s rr\n-a -t 10.43.0.1:443 -r 10.0.0.1:6443 -m\n-A -u 10.0.0.5:30053 -s rr\n-A -t 10.0.0.9:80 -s wlc\n-A -f 7 -s rr\n";
        let addresses = ["10.43.0.1".parse().unwrap()];
        assert_eq!(
            cluster_services(saved, &addresses).collect::<Vec<_>>(),
            [("-t", "10.43.0.1:443"), ("-u", "10.0.0.5:30053")]
        );
    }
}
