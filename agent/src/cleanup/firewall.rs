//! iptables in both back ends and families, nftables and ipsets. Rules go one by one; no table is ever flushed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::cni::PodNetworks;
use super::names::{CHAINS, CNI_NFT_TABLES, COMMENTS, NFT_TABLES, SETS};
use super::network::Links;
use super::{CleanupScope, Leftover, Removal, flannel};
use crate::host::command::{Command, find_program};

/// iptables keeps its rules in these tables of nftables.
pub const IPTABLES_TABLES: [&str; 5] = ["filter", "mangle", "nat", "raw", "security"];

/// What the host shows of whose a rule is, apart from the rule itself.
#[derive(Default)]
struct Evidence {
    /// The addresses of NodeLocal DNS.
    dns: Vec<IpAddr>,
    networks: PodNetworks,
}

/// A chain or a rule, as `iptables-save` gave it.
#[derive(Debug, PartialEq)]
struct Line<'a> {
    table: &'a str,
    text: &'a str,
    is_ours: bool,
}

pub(super) async fn scan(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let evidence = Evidence::gather(scope).await?;
    let nft = query(scope, "nft", &["list", "chains"]).await?;
    let dumps = dumps(scope).await?;
    require_readable(&dumps, nft.as_ref().map(|(_, chains)| chains.as_str()))?;
    let has_ipset = find_program("ipset", &scope.tool_dirs).is_some();
    let mut found = Vec::new();
    for (tool, restore, dump) in dumps {
        let ours: Vec<_> = lines(&dump, &evidence).filter(|line| line.is_ours).collect();
        let chains: BTreeSet<_> =
            ours.iter().filter_map(|line| Some((line.table, declared(line.text)?))).collect();
        for Line { table, text, .. } in ours {
            ensure!(
                has_ipset || !text.split(" --match-set ").skip(1).any(starts_with_our_set),
                "the network plugin has made ipsets, and the cleaner needs `ipset` to remove them; install it"
            );
            let rules = |first, last| Removal::Rules {
                restore: restore.clone(),
                table: table.to_owned(),
                first,
                last,
            };
            if let Some(chain) = declared(text) {
                let removal = rules(format!("-F {chain}\n"), format!("-X {chain}\n"));
                found.push(Leftover::new("chain", format!("{tool} {table} {chain}"), removal));
            } else if !text.split(' ').nth(1).is_some_and(|it| chains.contains(&(table, it))) {
                // A rule inside one of Kubernetes' chains is not listed, since it goes with the chain.
                let removal = rules(text.replacen("-A", "-D", 1) + "\n", String::new());
                found.push(Leftover::new("rule", format!("{tool} {table} {text}"), removal));
            }
        }
    }
    if let Some((nft, tables)) = query(scope, "nft", &["list", "tables"]).await? {
        let has_cni_alone = evidence.networks.others()?.is_empty();
        let is_ours = |table| NFT_TABLES.has(table) || has_cni_alone && CNI_NFT_TABLES.has(table);
        for line in tables.lines() {
            if line.rsplit(' ').next().is_some_and(is_ours) {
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
    let evidence = Evidence::gather(scope).await?;
    let mut found = Vec::new();
    for (_, _, dump) in dumps(scope).await? {
        for Line { text, .. } in lines(&dump, &evidence).filter(|line| !line.is_ours) {
            if words.iter().any(|word| text.to_lowercase().contains(&word.to_lowercase())) {
                found.push(text.to_owned());
            }
        }
    }
    Ok(found)
}

impl Evidence {
    async fn gather(scope: &CleanupScope) -> Result<Self> {
        let dns = Links::list(scope).await?.addresses("nodelocaldns");
        Ok(Self { dns, networks: PodNetworks::read()? })
    }
}

/// `iptables-save` leaves out a table that has a rule which it cannot read, and still succeeds. Such a table counts as
/// clean only if `nft list chains` shows none of Kubernetes' in it.
fn require_readable(dumps: &[(String, PathBuf, String)], nft_chains: Option<&str>) -> Result<()> {
    let Some(listing) = nft_chains else {
        for (tool, _, dump) in dumps {
            let is_omission = |line: &&str| line.starts_with('#') && line.contains("incompatible");
            if let Some(line) = dump.lines().find(is_omission) {
                bail!(
                    "{tool}-save says \"{line}\", so Kubernetes' rules may be there; install nftables"
                );
            }
        }
        return Ok(());
    };
    let is_dumped = |program: &str, table: &str| {
        dumps.iter().any(|(tool, _, dump)| {
            tool.trim_end_matches("-nft") == program
                && dump.lines().any(|line| line.strip_prefix('*') == Some(table))
        })
    };
    let mut unread = None;
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["table", family @ ("ip" | "ip6"), table, ..] if IPTABLES_TABLES.contains(&table) => {
                unread =
                    Some((family, table)).filter(|_| !is_dumped(&format!("{family}tables"), table));
            }
            ["table", ..] => unread = None,
            ["chain", chain, ..] if CHAINS.has(chain) || chain.starts_with("CNI-HOSTPORT-") => {
                if let Some((family, table)) = unread {
                    bail!(
                        "the nftables table `{family} {table}` has Kubernetes' chain {chain}, and {family}tables-save \
                         cannot read that table; install a newer iptables, or move the rules that were written with \
                         `nft` to a table of their own"
                    );
                }
            }
            _ => {}
        }
    }
    Ok(())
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
        let cause = cause.to_string();
        // iptables says "not supported" of a rule that it cannot parse, too.
        signs.iter().any(|sign| cause.contains(sign)) && !cause.contains("Parsing nftables rule")
    };
    match Command::new(&program).args(arguments).run().await {
        Err(cause) if is_unsupported(&cause) => Ok(None),
        output => Ok(Some((program, output?))),
    }
}

fn lines<'a>(dump: &'a str, evidence: &'a Evidence) -> impl Iterator<Item = Line<'a>> {
    let mut table = "";
    let flannels = flannel::unmarked_rules(dump, &flannel::networks());
    let cni_chains = evidence.networks.chains(dump);
    dump.lines().filter_map(move |text| {
        table = text.strip_prefix('*').unwrap_or(table);
        let is_our_chain = |name: &str| CHAINS.has(name) || cni_chains.contains(name);
        let is_ours = match text.as_bytes().first()? {
            b':' => declared(text).is_some_and(is_our_chain),
            b'-' => is_our_rule(text, &evidence.dns, is_our_chain) || flannels.contains(&text),
            _ => return None,
        };
        Some(Line { table, text, is_ours })
    })
}

/// Returns the chain that a line of a dump declares.
fn declared(line: &str) -> Option<&str> {
    line.strip_prefix(':')?.split(' ').next()
}

/// kube-router and kube-proxy each have their own way to mark the IPv6 twin of a set.
fn is_our_set(name: &str) -> bool {
    SETS.has(&name.trim_start_matches("inet6:").replacen("KUBE-6-", "KUBE-", 1))
}

fn starts_with_our_set(words: &str) -> bool {
    words.split(' ').next().is_some_and(is_our_set)
}

/// A rule that merely mentions `cni0` or `KUBE-`, as an operator's may, does not count as Kubernetes'.
fn is_our_rule(rule: &str, dns: &[IpAddr], is_our_chain: impl Fn(&str) -> bool) -> bool {
    let words = shlex::split(rule).unwrap_or_default();
    let has = |options: &[&str]| words.iter().any(|word| options.contains(&word.as_str()));
    // Weave's own rules are about all the traffic of its bridge.
    let is_like_weaves = words.get(1).is_some_and(|chain| chain == "FORWARD")
        && !has(&["-s", "-d", "-p", "--comment"]);
    let is_dns_cache = |network: &str| {
        let address = network.split('/').next().and_then(|address| address.parse().ok());
        address.is_some_and(|address| dns.contains(&address))
    };
    let has_cache_port = words
        .windows(2)
        .any(|pair| pair[0].ends_with("port") && matches!(pair[1].as_str(), "53" | "8080"));
    let is_calicos_hash = |comment: &str| {
        comment.strip_prefix("cali:").is_some_and(|hash| hash.len() == 16 && !hash.contains(' '))
    };
    words.windows(2).any(|pair| match (pair[0].as_str(), pair[1].as_str()) {
        ("-A" | "-j" | "-g", chain) => is_our_chain(chain),
        ("--comment", comment) => COMMENTS.has(comment) || is_calicos_hash(comment),
        ("--match-set", set) => is_our_set(set),
        ("-i" | "-o", "weave") => is_like_weaves,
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
        let none = Evidence::default();
        let pieces = [
            "-j KUBE-SVC-X",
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
                dump += &format!("*{table}\n:INPUT ACCEPT [0:0]\n:KUBE-SVC-X - [0:0]\n");
                expected.extend([(table, false), (table, true)]);
                for _ in 0..random.usize(..4) {
                    let comment: String =
                        (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
                    // iptables-save quotes a comment this way.
                    let comment =
                        comment.replace('\\', "\\\\").replace('"', "\\\"").replace('\'', "\\'");
                    let is_ours = random.bool();
                    let target = if is_ours { "KUBE-SVC-X" } else { "DROP" };
                    dump +=
                        &format!("-A INPUT -m comment --comment \"note {comment}\" -j {target}\n");
                    expected.push((table, is_ours));
                }
                dump += "COMMIT\n";
            }
            let found: Vec<_> =
                lines(&dump, &none).map(|line| (line.table, line.is_ours)).collect();
            assert_eq!(found, expected, "{dump}");
            let cut: String = dump.chars().take(random.usize(..dump.len())).collect();
            for (line, (_, is_ours)) in lines(&cut, &none).zip(&expected) {
                assert!(!line.is_ours || *is_ours, "{cut}");
            }
        }
    }

    #[test]
    fn a_table_that_was_not_dumped_is_clean_only_if_nft_shows_that() {
        let dump = "# Table `filter' is incompatible, use 'nft' tool.\n*nat\nCOMMIT\n";
        let dumps = [("iptables-nft", dump), ("iptables-legacy", "*filter\nCOMMIT\n")]
            .map(|(tool, dump)| (tool.to_owned(), PathBuf::new(), dump.to_owned()));
        let with = |table: &str, chain: &str| {
            let listing = format!("table {table} {{\n\tchain {chain} {{\n\t}}\n}}\n");
            require_readable(&dumps, Some(&listing)).is_ok()
        };
        assert!(with("ip filter", "office") && with("ip nat", "KUBE-SERVICES"));
        assert!(!with("ip filter", "KUBE-SERVICES") && !with("ip6 nat", "KUBE-SERVICES"));
        assert!(require_readable(&dumps, None).is_err());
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
            "-A INPUT -j KUBE-ALLOW-ADMINS",
            r#"-A INPUT -m comment --comment "flanneld vxlan (added by ops)" -j ACCEPT"#,
            r#"-A INPUT -m comment --comment "cali: BGP peers" -j ACCEPT"#,
            "-A INPUT -m set --match-set KUBE-ADMINS src -j ACCEPT",
            "-A FORWARD -d 10.9.0.0/16 -i weave -j DROP",
            "-A INPUT -p udp -m udp --dport 53 -j ACCEPT",
        ];
        for rule in ours.into_iter().chain(theirs) {
            assert_eq!(
                is_our_rule(rule, &dns, |it| CHAINS.has(it)),
                ours.contains(&rule),
                "{rule}"
            );
        }
    }
}
