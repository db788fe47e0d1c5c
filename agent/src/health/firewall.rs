//! The firewall rules that drop or reject traffic, without those of Kubernetes and its network plugins.

use super::within_deadline;
use crate::cleanup::firewall::IPTABLES_TABLES;
use crate::host::command::Command;

/// Their chains change with every pod and Service.
const KUBERNETES: [&str; 8] =
    ["kube-", "cali", "cilium", "cni-", "flannel", "weave", "docker", "antrea"];
const MOST_RULES: usize = 2000;

pub async fn blocking_rules() -> Vec<String> {
    let saved = |program| within_deadline(Command::new(program).args(["-t", "filter"]).run());
    let (v4, v6, nft) =
        tokio::join!(saved("iptables-save"), saved("ip6tables-save"), within_deadline(nftables()));
    let mut rules = of_iptables("iptables", &v4.unwrap_or_default());
    rules.extend(of_iptables("ip6tables", &v6.unwrap_or_default()));
    rules.extend(nft.unwrap_or_default());
    rules.truncate(MOST_RULES);
    rules
}

fn is_of_kubernetes(text: &str) -> bool {
    let text = text.to_lowercase();
    KUBERNETES.iter().any(|name| text.starts_with(name))
}

fn of_iptables(program: &str, saved: &str) -> Vec<String> {
    let blocking = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [chain, "DROP", _] => Some(format!("{program} -P {} DROP", chain.strip_prefix(':')?)),
        ["-A", chain, ..] if line.contains("-j DROP") || line.contains("-j REJECT") => {
            (!is_of_kubernetes(chain)).then(|| format!("{program} {line:.300}"))
        }
        _ => None,
    };
    saved.lines().filter_map(blocking).collect()
}

async fn nftables() -> anyhow::Result<Vec<String>> {
    let mut rules = Vec::new();
    for line in Command::new("nft").args(["list", "tables"]).run().await?.lines() {
        let [_, family, name] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        if is_of_kubernetes(name) || family.starts_with("ip") && IPTABLES_TABLES.contains(&name) {
            continue;
        }
        // Counters and the elements of sets would differ from one look to the next.
        let listing =
            Command::new("nft").args(["--stateless", "--terse", "list", "table", family, name]);
        for rule in listing.run().await?.lines() {
            if rule.split([' ', '\t', ';']).any(|word| word == "drop" || word == "reject") {
                rules.push(format!("nft table {family} {name}: {:.300}", rule.trim()));
            }
        }
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_hosts_own_blocking_rules_and_policies_are_listed() {
        let saved = "*filter\n:INPUT DROP [7:420]\n:OUTPUT ACCEPT [1:2]\n-A INPUT -p tcp -j ACCEPT\n\
            -A KUBE-SERVICES -d 10.96.0.9/32 -j REJECT\n-A OUTPUT -p tcp --dport 6443 -j DROP\nCOMMIT\n";
        assert_eq!(
            super::of_iptables("iptables", saved),
            ["iptables -P INPUT DROP", "iptables -A OUTPUT -p tcp --dport 6443 -j DROP"]
        );
    }
}
