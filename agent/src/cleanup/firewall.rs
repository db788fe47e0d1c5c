//! iptables in both back ends and families, nftables and ipsets. Rules go one by one; no table is ever flushed.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::network::Links;
use super::{CleanupScope, Leftover, Removal, flannel};
use crate::host::command::{Command, find_program};

const CHAINS: [&str; 7] = ["CILIUM_", "CNI-", "FLANNEL-", "KUBE-", "OLD_CILIUM_", "WEAVE", "cali-"];
/// Network plugins put rules in the built-in chains, with comments that start with one of these.
const COMMENTS: [&str; 8] = [
    "KUBE-ROUTER rule",
    "NodeLocal DNS Cache",
    "cali:",
    "cilium:",
    "flanneld ",
    "kube-router netpol",
    "cilium-feeder:",
    // Older releases of kube-router wrote this comment without their name in front.
    "rule to explicitly ACCEPT traffic that compl",
];
const SETS: [&str; 6] = ["KUBE-", "cali40", "cali60", "cilium_", "kube-router-", "weave-"];
const NFT_TABLES: [&str; 8] = [
    "calico",
    "cni_hostport",
    "cni_plugins_masquerade",
    "flannel-ipv4",
    "flannel-ipv6",
    "kube-proxy",
    "kube-router-filter-ipv4",
    "kube-router-filter-ipv6",
];

/// A chain or a rule, as `iptables-save` gave it.
#[derive(Debug, PartialEq)]
struct Line<'a> {
    table: &'a str,
    text: &'a str,
    is_ours: bool,
}

pub(super) async fn scan(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let dns = Links::list(scope).await?.addresses("nodelocaldns");
    let mut found = Vec::new();
    for (tool, restore, dump) in dumps(scope).await? {
        for Line { table, text, .. } in lines(&dump, &dns).filter(|line| line.is_ours) {
            let rules = |first, last| Removal::Rules {
                restore: restore.clone(),
                table: table.to_owned(),
                first,
                last,
            };
            if let Some(chain) = text.strip_prefix(':').and_then(|it| it.split(' ').next()) {
                let removal = rules(format!("-F {chain}\n"), format!("-X {chain}\n"));
                found.push(Leftover::new("chain", format!("{tool} {table} {chain}"), removal));
            } else if !text.split(' ').nth(1).is_some_and(is_our_chain) {
                // A rule inside one of Kubernetes' chains is not listed, since it goes with the chain.
                let removal = rules(text.replacen("-A", "-D", 1) + "\n", String::new());
                found.push(Leftover::new("rule", format!("{tool} {table} {text}"), removal));
            }
        }
    }
    if let Some((nft, tables)) = query(scope, "nft", &["list", "tables"]).await? {
        for line in tables.lines() {
            if line.rsplit(' ').next().is_some_and(|table| NFT_TABLES.contains(&table)) {
                let removal = Removal::run(&nft, ["delete"].into_iter().chain(line.split(' ')));
                found.push(Leftover::new("nftables", line, removal));
            }
        }
    }
    if let Some((ipset, sets)) = query(scope, "ipset", &["list", "-name"]).await? {
        for set in sets.lines().filter(|set| is_our_set(set)) {
            found.push(Leftover::new("ipset", set, Removal::run(&ipset, ["destroy", set])));
        }
    }
    Ok(found)
}

/// Returns the operator's rules that contain one of these words, which is how a vendor's script picks rules to delete.
pub async fn foreign_rules_with(scope: &CleanupScope, words: &[&str]) -> Result<Vec<String>> {
    let dns = Links::list(scope).await?.addresses("nodelocaldns");
    let mut found = Vec::new();
    for (_, _, dump) in dumps(scope).await? {
        for Line { text, .. } in lines(&dump, &dns).filter(|line| !line.is_ours) {
            if words.iter().any(|word| text.to_lowercase().contains(&word.to_lowercase())) {
                found.push(text.to_owned());
            }
        }
    }
    Ok(found)
}

/// Returns the name, the `-restore` program and the dump of each iptables variant on the host.
async fn dumps(scope: &CleanupScope) -> Result<Vec<(String, PathBuf, String)>> {
    let mut dumps = Vec::new();
    for family in ["iptables", "ip6tables"] {
        let mut tools = vec![format!("{family}-legacy"), format!("{family}-nft")];
        tools.retain(|tool| find_program(&format!("{tool}-save"), &scope.tool_dirs).is_some());
        if tools.is_empty() {
            tools.push(family.to_owned());
        }
        for tool in tools {
            if let Some((save, dump)) = query(scope, &format!("{tool}-save"), &[]).await? {
                dumps.push((tool.clone(), save.with_file_name(format!("{tool}-restore")), dump));
            }
        }
    }
    Ok(dumps)
}

/// Returns `None` if the host has no such tool, or its kernel no such feature.
async fn query(
    scope: &CleanupScope,
    tool: &str,
    arguments: &[&str],
) -> Result<Option<(PathBuf, String)>> {
    let Some(program) = find_program(tool, &scope.tool_dirs) else { return Ok(None) };
    let is_unsupported = |cause: &anyhow::Error| {
        let signs = ["not supported", "Invalid argument", "Cannot open session to kernel"];
        signs.iter().any(|sign| cause.to_string().contains(sign))
    };
    match Command::new(&program).args(arguments).run().await {
        Err(cause) if is_unsupported(&cause) => Ok(None),
        output => Ok(Some((program, output?))),
    }
}

fn lines<'a>(dump: &'a str, dns: &'a [IpAddr]) -> impl Iterator<Item = Line<'a>> {
    let mut table = "";
    let flannels = flannel::unmarked_rules(dump, &flannel::networks());
    dump.lines().filter_map(move |text| {
        table = text.strip_prefix('*').unwrap_or(table);
        let is_ours = match text.as_bytes().first()? {
            b':' => is_our_chain(&text[1..]),
            b'-' => is_our_rule(text, dns) || flannels.contains(&text),
            _ => return None,
        };
        Some(Line { table, text, is_ours })
    })
}

fn is_our_chain(name: &str) -> bool {
    CHAINS.iter().any(|prefix| name.starts_with(prefix))
}

fn is_our_set(name: &str) -> bool {
    SETS.iter().any(|prefix| name.trim_start_matches("inet6:").starts_with(prefix))
}

/// A rule that merely mentions `cni0` or `KUBE-`, as an operator's may, does not count as Kubernetes'.
fn is_our_rule(rule: &str, dns: &[IpAddr]) -> bool {
    let words = shlex::split(rule).unwrap_or_default();
    let in_forward = words.get(1).is_some_and(|chain| chain == "FORWARD");
    let is_dns_cache = |network: &str| {
        let address = network.split('/').next().and_then(|address| address.parse().ok());
        address.is_some_and(|address| dns.contains(&address))
    };
    let has_cache_port = words
        .windows(2)
        .any(|pair| pair[0].ends_with("port") && matches!(pair[1].as_str(), "53" | "8080"));
    words.windows(2).any(|pair| match (pair[0].as_str(), pair[1].as_str()) {
        ("-A" | "-j" | "-g", chain) => is_our_chain(chain),
        ("--comment", comment) => COMMENTS.iter().any(|start| comment.starts_with(start)),
        ("--match-set", set) => is_our_set(set),
        ("-i" | "-o", "weave") => in_forward,
        ("-s" | "-d", network) => has_cache_port && is_dns_cache(network),
        _ => false,
    })
}

/// Uses one transaction for each table, which deletes the rules first and then the emptied chains.
pub(super) async fn remove_rules(found: &[Leftover]) -> Vec<anyhow::Error> {
    let mut scripts: BTreeMap<(&Path, &str), (String, String)> = BTreeMap::new();
    for leftover in found {
        if let Removal::Rules { restore, table, first, last } = &leftover.removal {
            let script = scripts.entry((restore, table)).or_default();
            script.0 += first;
            script.1 += last;
        }
    }
    let mut failures = Vec::new();
    for ((restore, table), (first, last)) in scripts {
        let script = format!("*{table}\n{first}{last}COMMIT\n");
        failures.extend(Command::new(restore).arg("--noflush").input(script).run().await.err());
    }
    failures
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_comment_however_odd_changes_whose_a_rule_is_or_which_table_has_it() {
        let mut random = fastrand::Rng::with_seed(11);
        let pieces = [
            "-j KUBE-X",
            "-A cali-in",
            "\"",
            "'",
            "\\",
            " ",
            "#",
            "*nat",
            "--comment cali:",
            "ü",
            "$(x)",
        ];
        for _ in 0..1000 {
            let mut dump = "# Generated by iptables-save\n".to_owned();
            let mut expected = Vec::new();
            for table in ["filter", "nat"] {
                dump += &format!("*{table}\n:INPUT ACCEPT [0:0]\n:KUBE-X - [0:0]\n");
                expected.extend([(table, false), (table, true)]);
                for _ in 0..random.usize(..4) {
                    let comment: String =
                        (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
                    // iptables-save quotes a comment this way.
                    let comment =
                        comment.replace('\\', "\\\\").replace('"', "\\\"").replace('\'', "\\'");
                    let is_ours = random.bool();
                    let target = if is_ours { "KUBE-X" } else { "DROP" };
                    dump +=
                        &format!("-A INPUT -m comment --comment \"note {comment}\" -j {target}\n");
                    expected.push((table, is_ours));
                }
                dump += "COMMIT\n";
            }
            let found: Vec<_> = lines(&dump, &[]).map(|line| (line.table, line.is_ours)).collect();
            assert_eq!(found, expected, "{dump}");
            let cut: String = dump.chars().take(random.usize(..dump.len())).collect();
            for (line, (_, is_ours)) in lines(&cut, &[]).zip(&expected) {
                assert!(!line.is_ours || *is_ours, "{cut}");
            }
        }
    }

    #[test]
    fn a_rule_is_ours_by_what_it_does_and_not_by_the_words_in_it() {
        let dns = ["169.254.20.10".parse().unwrap()];
        let ours = [
            r#"-A INPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES"#,
            r#"-A FORWARD -m comment --comment "cali:S93hcgKJrXEqnTfs" -m mark --mark 0x10000 -j ACCEPT"#,
            "-A KUBE-SVC-X -j ACCEPT",
            r#"-A INPUT -m comment --comment "KUBE-ROUTER rule to explicitly ACCEPT traffic" -j ACCEPT"#,
            "-A POSTROUTING -m set --match-set kube-router-pod-subnets src -j MASQUERADE",
            "-A PREROUTING -d 169.254.20.10/32 -p udp -m udp --dport 53 -j NOTRACK",
        ];
        let theirs = [
            "-A INPUT -i cni0 -j ACCEPT",
            "-A INPUT -i flannel.1 -j ACCEPT",
            r#"-A INPUT -p tcp -m comment --comment "do not -j KUBE-FIREWALL, it's \"mine\"" -j DROP"#,
            "-A INPUT -j MY-KUBE-RULES",
            "-A INPUT -p udp -m udp --dport 53 -j ACCEPT",
        ];
        for rule in ours.into_iter().chain(theirs) {
            assert_eq!(is_our_rule(rule, &dns), ours.contains(&rule), "{rule}");
        }
    }
}
