//! Links, routes, routing rules, BPF filters and IPVS services. A name that an operator might use too needs more evidence.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Leftover, Site, flannel};
use crate::system;

const LINKS: [&str; 23] = [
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
const BRIDGES: [&str; 3] = ["cni0", "kube-bridge", "weave"];
const NODE_PORTS: std::ops::RangeInclusive<u16> = 30000..=32767;

/// By its name alone. `lxcbr0` and `calibre` are not.
pub fn is_pod_link(name: &str) -> bool {
    let numbered = |prefix| {
        name.strip_prefix(prefix).is_some_and(|number: &str| number.parse::<u32>().is_ok())
    };
    let hashed = |prefix, length| {
        name.strip_prefix(prefix).is_some_and(|hash: &str| {
            hash.len() == length && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
    };
    LINKS.contains(&name)
        || ["flannel.", "flannel-v6.", "flannel"].into_iter().any(numbered)
        || hashed("cali", 11)
        || hashed("lxc", 12)
        || name.starts_with("vethwe")
}

pub(super) struct Links {
    ip: PathBuf,
    all: Vec<Value>,
}

impl Links {
    pub(super) async fn list(site: &Site) -> Result<Self> {
        let ip = system::find_program("ip", &[])
            .or_else(|| system::find_program("ip", &site.tool_dirs))
            .context("the cleaner needs `ip`; install iproute2")?;
        Ok(Self { all: listing(&ip, &["-details", "address", "show"]).await?, ip })
    }

    fn has(&self, is_it: impl Fn(&str) -> bool) -> bool {
        self.all
            .iter()
            .any(|link| is_pod_link(text(&link["ifname"])) && is_it(text(&link["ifname"])))
    }

    pub(super) fn addresses(&self, name: &str) -> Vec<IpAddr> {
        let held = self
            .all
            .iter()
            .filter(|link| link["ifname"] == name)
            .filter_map(|link| link["addr_info"].as_array())
            .flatten();
        held.filter_map(|address| text(&address["local"]).parse().ok()).collect()
    }
}

/// Which network plugins have been here. It is known from their files too, which go last.
struct Evidence {
    calico: bool,
    cilium: bool,
    kube_router: bool,
    weave: bool,
}

pub(super) async fn scan(site: &Site) -> Result<Vec<Leftover>> {
    let links = Links::list(site).await?;
    let seen = |directory: &str, word: &str| {
        Path::new(directory).exists() || links.has(|name| name.contains(word))
    };
    let evidence = Evidence {
        calico: seen("/var/lib/calico", "cali"),
        cilium: seen("/run/cilium", "cilium"),
        kube_router: seen("/var/lib/kube-router", "kube-bridge")
            || links.has(|name| name == "kube-dummy-if"),
        weave: seen("/var/lib/weave", "weave"),
    };
    let mut found = virtual_services(site, &links).await?;
    found.extend(filters(&links, &evidence).await?);
    for family in ["-4", "-6"] {
        found.extend(routes(&links.ip, family, &evidence).await?);
    }
    for link in &links.all {
        let (name, kind) = (text(&link["ifname"]), text(&link["linkinfo"]["info_kind"]));
        let is_ours = is_pod_link(name)
            || kind == "veth" && BRIDGES.contains(&text(&link["master"]))
            || evidence.weave
                && matches!((name, kind), ("datapath", "openvswitch") | ("vxlan-6784", "vxlan"))
            || evidence.kube_router
                && name.starts_with("tun-")
                && matches!(kind, "ipip" | "ip6tnl");
        // A link with no kind is a real one, whatever it has been named.
        if is_ours && !kind.is_empty() {
            found.push(Leftover::removed_by("link", name, &links.ip, ["link", "delete", name]));
        } else if name == "tunl0" && evidence.calico && !links.addresses(name).is_empty() {
            // The kernel's own, which cannot be deleted.
            found.push(Leftover::removed_by(
                "addresses of link",
                name,
                &links.ip,
                ["address", "flush", "dev", name],
            ));
        }
    }
    // A bridge's ports are known only by their bridge.
    found.sort_by_key(|leftover| {
        leftover.kind == "link" && BRIDGES.contains(&leftover.name.as_str())
    });
    Ok(found)
}

/// Those on the host's own links, or on none. The rest go with their links.
async fn routes(ip: &Path, family: &str, evidence: &Evidence) -> Result<Vec<Leftover>> {
    if family == "-6" && !Path::new("/proc/net/if_inet6").exists() {
        return Ok(Vec::new());
    }
    let tables = [
        (
            evidence.kube_router,
            &["77", "78", "79", "kube-router", "kube-router-dsr", "external_ip"][..],
        ),
        (evidence.cilium, &["200", "202", "2004", "2005"]),
    ];
    let is_our_table = |entry: &Value| {
        tables.iter().any(|(seen, tables)| *seen && tables.contains(&text(&entry["table"])))
    };
    // A routing daemon that still runs, with every pod gone, is the operator's.
    let processes = system::processes()?;
    let daemon_runs = |name: &str| processes.iter().any(|process| process.name.starts_with(name));
    let (bird_is_theirs, zebra_is_theirs, flannel) =
        (daemon_runs("bird"), daemon_runs("zebra"), flannel::networks());

    let mut found = Vec::new();
    for route in listing(ip, &[family, "route", "show", "table", "all"]).await? {
        let (destination, protocol) = (text(&route["dst"]), text(&route["protocol"]));
        let by_flannel = !route["gateway"].is_null()
            && flannel.iter().any(|network| flannel::is_within(destination, network));
        let by_calico = evidence.calico
            && (protocol == "80" || matches!(protocol, "bird" | "12") && !bird_is_theirs);
        let by_kube_router = evidence.kube_router && protocol == "17" && !zebra_is_theirs;
        if is_our_table(&route)
            || (by_flannel || by_calico || by_kube_router)
                && destination != "default"
                && !is_pod_link(text(&route["dev"]))
        {
            let table = route["table"].as_str().unwrap_or("main");
            let mut words: Vec<_> =
                route["type"].as_str().into_iter().chain([destination, "table", table]).collect();
            words.extend(
                [("proto", "protocol"), ("via", "gateway")]
                    .into_iter()
                    .filter_map(|(word, key)| Some([word, route[key].as_str()?]))
                    .flatten(),
            );
            found.push(Leftover::removed_by(
                "route",
                words.join(" "),
                ip,
                [family, "route", "delete"].into_iter().chain(words),
            ));
        }
    }
    for rule in
        listing(ip, &[family, "rule", "show"]).await?.iter().filter(|rule| is_our_table(rule))
    {
        let priority = rule["priority"].to_string();
        let words = ["priority", &priority, "table", text(&rule["table"])];
        found.push(Leftover::removed_by(
            "routing rule",
            words.join(" "),
            ip,
            [family, "rule", "delete"].into_iter().chain(words),
        ));
    }
    Ok(found)
}

/// Cilium and Calico hang programs on the host's real links, which drop its traffic once their maps are gone.
async fn filters(links: &Links, evidence: &Evidence) -> Result<Vec<Leftover>> {
    let (mut found, Some(tc)) = (
        Vec::new(),
        system::find_program("tc", &[]).filter(|_| evidence.cilium || evidence.calico),
    ) else {
        return Ok(Vec::new());
    };
    for name in links.all.iter().map(|link| text(&link["ifname"])).filter(|name| !is_pod_link(name))
    {
        for side in ["ingress", "egress"] {
            // A link may have gone since it was listed, and a kernel may have no traffic control.
            for filter in
                listing(&tc, &["filter", "show", "dev", name, side]).await.unwrap_or_default()
            {
                let (program, priority) =
                    (text(&filter["options"]["bpf_name"]), filter["pref"].to_string());
                if ["cil_", "bpf_host", "bpf_netdev", "bpf_network", "bpf_overlay", "cali"]
                    .iter()
                    .any(|prefix| program.starts_with(prefix))
                {
                    found.push(Leftover::removed_by(
                        "filter",
                        format!("{program} on {name}"),
                        &tc,
                        ["filter", "delete", "dev", name, side, "pref", &priority],
                    ));
                }
            }
        }
    }
    Ok(found)
}

/// A load balancer of the operator's may use IPVS too, so only the cluster's addresses and node ports count.
async fn virtual_services(site: &Site, links: &Links) -> Result<Vec<Leftover>> {
    let addresses = [links.addresses("kube-ipvs0"), links.addresses("kube-dummy-if")].concat();
    let has_services =
        fs::read_to_string("/proc/net/ip_vs").is_ok_and(|table| table.lines().count() > 3);
    if addresses.is_empty() || !has_services {
        return Ok(Vec::new());
    }
    let program = system::find_program("ipvsadm", &site.tool_dirs)
        .context("kube-proxy left IPVS services; install ipvsadm")?;
    let saved = system::run(&program, ["--save", "--numeric"]).await?;
    let leftover = |(protocol, address): (&str, &str)| {
        Leftover::removed_by(
            "IPVS service",
            address,
            &program,
            ["--delete-service", protocol, address],
        )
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
    let output = system::run(program, ["-json"].iter().chain(arguments)).await?;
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
    fn names_that_only_look_alike_are_not_ours() {
        assert!(
            ["cni0", "flannel.1", "flannel-v6.4096", "cali0123456789a", "lxc0123456789ab"]
                .into_iter()
                .all(is_pod_link)
        );
        assert!(
            ![
                "cni-podman0",
                "cni1",
                "lxcbr0",
                "calibre",
                "flannelette",
                "veth1234",
                "docker0",
                "eth0"
            ]
            .into_iter()
            .any(is_pod_link)
        );
    }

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
